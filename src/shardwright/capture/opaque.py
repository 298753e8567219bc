"""A call of an autograd.Function as one operator, which runs the function again in each step."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.call import PLAIN
from shardwright.capture.foreign import equivalents
from shardwright.capture.precision import MixedPrecision
from shardwright.capture.recorder import Recorder
from shardwright.capture.state import own_attributes
from shardwright.capture.strides import STRIDED, may_be_strides
from shardwright.capture.watch import likeness
from shardwright.graph.ir import Node, Op, Value
from shardwright.layout.layout import Shape
from shardwright.ops.isolation import Isolated
from shardwright.rules.selections import ROW_WISE_FUNCTIONS
from shardwright.symbols import SYMBOLIC, symbolic_in, with_numbers


def as_one_operator(
    recorder: Recorder,
    apply: Any,
    cls: type,
    arguments: Any,
    precision: str | None,
    then: Callable[[Any], None],
    has_kernels: bool,
) -> Any:
    """`then` is given the function's result, and what it does to tensors is not recorded either."""
    leaves, spec = torch_private.tree_flatten(arguments)
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *PLAIN, type, torch.SymInt, torch.SymFloat)) and not _is_bare_function(leaf):
            raise recorder.refuse(f"it gives {cls.__name__} a {type(leaf).__name__}")
    tensors = [recorder.stand_in(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    others = with_numbers(tuple(... if isinstance(leaf, Tensor) else leaf for leaf in leaves), torch_private.fixed)
    attributes, casting, launches = list(map(own_attributes, tensors)), recorder.casting(), recorder.launches

    def call(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = torch_private.tree_unflatten([next(remaining) if x is ... else x for x in others], spec)
        return apply(cls, *args, **kwargs)

    def function(*tensors: Tensor) -> list[Tensor]:
        return torch_private.tree_tensors(as_called(*tensors))

    def as_called(*tensors: Tensor) -> Any:
        """A program has its casts as operators, and runs without the modes that made them."""
        mixing = MixedPrecision() if precision == "bf16" else contextlib.nullcontext()
        with torch.autocast(*casting, cache_enabled=False), mixing:
            return call(*map(_with_attributes, tensors, attributes))

    function.__name__, before = cls.__name__, list(map(likeness, tensors))
    with_rows = [x for position, x in enumerate(arguments[0]) if position in ROW_WISE_FUNCTIONS.get(cls, ())]
    given = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    if rows := [index for index, x in enumerate(given) if any(x is other for other in with_rows)]:
        vars(function)["row_operands"] = rows  # it is known to write only to its own tensors
        return _by_rows(recorder, cls, call, function, tensors, rows)
    # What it decides from a size, such as how many tiles to loop over, it decides again when it runs.
    with recorder.paused(cls.__name__), torch_private.leaving_no_conditions(tensors[0].fake_mode):  # type: ignore[attr-defined]
        then(result := call(*tensors))
    has_kernels |= recorder.launches > launches
    if may_be_strides(leaves, is_restored=True, any_integer=has_kernels):
        raise recorder.refuse(STRIDED.format(cls.__name__))
    if list(map(likeness, tensors)) != before or any(map(own_attributes, torch_private.tree_tensors(result))):
        raise recorder.refuse(f"{cls.__name__} sets an attribute of a tensor")
    held = _held(tensors, made := torch_private.tree_tensors(result))
    if any(x.grad_fn for x in made) and (name := next(filter(None, map(recorder.changed_source, tensors)), None)):
        raise recorder.refuse(f"it changes {name}, and then gives it to {cls.__name__}, whose backward may do so too")
    result = torch_private.tree_map_only(
        Tensor, lambda x: recorder.like(x.shape, x.stride(), x.dtype, x.device, x.requires_grad), result
    )
    operands, results = tuple(map(recorder.operand, tensors, held)), torch_private.tree_tensors(result)
    recorder.note(Isolated(function, cls.__name__, operands, casting, has_kernels), tensors, {}, results)
    for x in itertools.compress((*tensors, *results), held):
        recorder.read_only.setdefault(recorder.root(x), f"a tensor that {cls.__name__} holds")
    sizes = symbolic_in(shapes := tuple(tuple(x.shape) for x in tensors))
    if sizes and not any(map(torch_private.is_from_data, sizes)):  # those are known only as it runs
        check = _result_check(as_called, tensors)
        key = cls, str(spec), repr(others), str(shapes)
        recorder.assumptions[key] = Node(check, (shapes, _described(result)), {}, [Value((), torch.bool)])
    return result


def _by_rows(recorder: Recorder, cls: type, call: Op, function: Op, tensors: list[Tensor], rows: list[int]) -> Any:
    """A few rows on the CPU show its results, so that it needs no size from data and launches no kernel of its own."""
    shapes = [(2, *x.shape[1:]) if index in rows else x.shape for index, x in enumerate(tensors)]
    few = [
        recorder.like(s, None, x.dtype, torch.device("cpu"), x.requires_grad)
        for s, x in zip(shapes, tensors, strict=True)
    ]
    device, (count, *_) = tensors[rows[0]].device, tensors[rows[0]].shape
    casting = torch.autocast("cpu", torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type))
    with recorder.paused(cls.__name__), casting:
        result = call(*few)
    result = torch_private.tree_map_only(
        Tensor, lambda x: recorder.like((count, *x.shape[1:]), x.stride(), x.dtype, device, x.requires_grad), result
    )
    recorder.note(function, tensors, {}, torch_private.tree_tensors(result))
    return result


def _held(operands: list[Tensor], results: list[Tensor]) -> list[bool]:
    """For each, whether the context has it as an attribute. Backward then sees what is written to it meanwhile."""
    attributes = [getattr(x.grad_fn, "__dict__", {}) for x in results]
    kept = {id(x.untyped_storage()) for x in torch_private.tree_tensors(attributes) if x.layout == torch.strided}
    return [id(x.untyped_storage()) in kept for x in (*operands, *results)]


def _with_attributes(x: Tensor, attributes: dict[str, Any]) -> Tensor:
    if attributes:  # one that needs a gradient is this call's own object already
        vars(x := x if x.requires_grad else x.view_as(x)).update(attributes)
    return x


def _described(result: Any) -> tuple[Any, ...]:
    """With its numbers, which the graph has as constants or in terms of its sizes."""
    leaves = [x for x in torch_private.tree_flatten(result)[0] if isinstance(x, (Tensor, *PLAIN, *SYMBOLIC))]
    return tuple((tuple(x.shape), x.dtype) if isinstance(x, Tensor) else x for x in leaves)


def _result_check(function: Op, like: list[Tensor]) -> Op:
    """Whether operands of some shapes give the results that the graph expects at those sizes."""
    kinds = [(x.dtype, x.device, x.requires_grad) for x in like]

    def gives(shapes: tuple[Shape, ...], expected: tuple[Any, ...]) -> bool:
        mode = torch_private.StandInMode()
        tensors = [torch_private.stand_in(mode, shape, None, *kind) for shape, kind in zip(shapes, kinds, strict=True)]
        try:
            with torch_private.on_fake_tensors(mode), torch_private.compiling_nothing(), equivalents():
                return _described(function(*tensors)) == expected
        except Exception:  # the next capture will say why
            return False

    return gives


def _is_bare_function(leaf: Any) -> bool:
    return inspect.isbuiltin(leaf) or (isinstance(leaf, types.FunctionType) and not leaf.__closure__)

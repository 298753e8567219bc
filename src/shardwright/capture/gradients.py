"""What a model says about its gradients other than by operators: custom functions, hooks and `.data`."""

import inspect
import types
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from shardwright import torch_private
from shardwright.capture.call import PLAIN
from shardwright.capture.recorder import Recorder
from shardwright.graph.ir import Node, Op, Value
from shardwright.layout.layout import Shape
from shardwright.symbols import Symbols, symbolic_in, with_numbers

OUTSIDE_OPERATORS = {
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook", "retain_grad"), "hooks into backward"),
    **dict.fromkeys(("backward", "grad"), "takes gradients itself"),
    **dict.fromkeys(("numpy", "__array__", "data_ptr", "__dlpack__", "__repr__"), "reads a tensor's memory"),
}


class BesideOperators(TorchFunctionMode):
    """Sees what is done to tensors without the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        refuse, kwargs = self._recorder.refuse, kwargs or {}
        if name in OUTSIDE_OPERATORS:
            raise refuse(f"it {OUTSIDE_OPERATORS[name]}, with {name}")
        if attribute == "grad" or (name, attribute) == ("__set__", "data"):
            raise refuse(f"it uses a tensor's .{attribute}")
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            with mock.patch.object(self._recorder, "is_detaching", True):
                return self._recorder.stand_in(args[0] if args else kwargs["input"]).detach()
        if name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad"):
            wanted = args[1] if args[1:] else kwargs.get("requires_grad", True)
            if isinstance(args[0], torch.nn.Parameter) and args[0].requires_grad != wanted:
                raise refuse("it freezes or thaws a parameter")
        if name == "tolist":
            return self._recorder.stand_in(args[0]).tolist()
        return func(*args, **kwargs)


class Functions:
    """A call of an autograd.Function is one opaque operator, since its backward is not that of its forward.

    One that needs no gradient is traced like other code, unless it is known to loop over a size that varies.
    """

    def __init__(self, recorder: Recorder, symbols: Symbols, looping: frozenset[type]) -> None:
        self._recorder, self._symbols, self._looping = recorder, symbols, looping
        self.found_looping: set[type] = set()

    def __call__(self, apply: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # what to recompute is the plan's choice
            return args[0](*args[2:])
        if cls.__module__.startswith("torch.nn.modules"):
            raise self._recorder.refuse("it has a backward hook")
        if self._recorder.is_paused:
            return apply(cls, *args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if trains or (cls in self._looping and symbolic_in(tuple(tuple(x.shape) for x in tensors))):
            return _as_one_operator(self._recorder, apply, cls, args, kwargs)
        fixed, result = self._symbols.fixed(), apply(cls, *args, **kwargs)
        if self._symbols.fixed() != fixed and cls not in self._looping:
            self.found_looping.add(cls)
        return result


def _as_one_operator(recorder: Recorder, apply: Any, cls: type, args: Any, kwargs: Any) -> Any:
    leaves, spec = torch_private.tree_flatten((args, kwargs))
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *PLAIN, type, torch.SymInt, torch.SymFloat)) and not _is_bare_function(leaf):
            raise recorder.refuse(f"it gives {cls.__name__} a {type(leaf).__name__}")
    tensors = [recorder.stand_in(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    others = with_numbers(tuple(... if isinstance(leaf, Tensor) else leaf for leaf in leaves), torch_private.fixed)

    def call(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = torch_private.tree_unflatten([next(remaining) if x is ... else x for x in others], spec)
        return apply(cls, *args, **kwargs)

    def function(*tensors: Tensor) -> list[Tensor]:
        return [leaf for leaf in torch_private.tree_flatten(call(*tensors))[0] if isinstance(leaf, Tensor)]

    function.__name__, versions = cls.__name__, list(map(torch_private.version, tensors))
    recorder.is_paused = True
    try:
        # What it decides from a size, such as how many tiles to loop over, it decides again when it runs.
        with torch_private.leaving_no_conditions(tensors[0].fake_mode):  # type: ignore[attr-defined]
            result = call(*tensors)
    finally:
        recorder.is_paused = False
    if versions != list(map(torch_private.version, tensors)):
        raise recorder.refuse(f"{cls.__name__} changes its input in place")
    result = torch_private.tree_map_only(
        Tensor, lambda x: recorder.like(x.shape, x.stride(), x.dtype, x.device, x.requires_grad), result
    )
    results = [x for x in torch_private.tree_flatten(result)[0] if isinstance(x, Tensor)]
    recorder.note(function, tensors, {}, results)
    if symbolic_in(shapes := tuple(tuple(x.shape) for x in tensors)):
        check = _result_check(function, tensors)
        key = cls, str(spec), repr(others), str(shapes)
        recorder.assumptions[key] = Node(check, (shapes, _described(results)), {}, [Value((), torch.bool)])
    return result


def _described(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple((tuple(x.shape), x.dtype) for x in tensors)


def _result_check(function: Op, like: list[Tensor]) -> Op:
    """Whether operands of some shapes give the results that the graph expects at those sizes."""
    kinds, device = [(x.dtype, x.device, x.requires_grad) for x in like], like[0].device.type
    casting = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def gives(shapes: tuple[Shape, ...], expected: tuple[Any, ...]) -> bool:
        mode = torch_private.StandInMode()
        tensors = [torch_private.stand_in(mode, shape, None, *kind) for shape, kind in zip(shapes, kinds, strict=True)]
        try:
            with torch_private.on_fake_tensors(mode), torch.autocast(*casting):
                return _described(function(*tensors)) == expected
        except Exception:  # the next capture will say why
            return False

    return gives


def _is_bare_function(leaf: Any) -> bool:
    return inspect.isbuiltin(leaf) or (isinstance(leaf, types.FunctionType) and not leaf.__closure__)

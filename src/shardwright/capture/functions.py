"""A call of an autograd.Function is one opaque operator, since its backward is not that of its forward.

The operator runs the function again in each step, but not the Python around it.
"""

import inspect
import types
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from shardwright import torch_private
from shardwright.capture.call import PLAIN
from shardwright.capture.reach import reachable
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported
from shardwright.capture.watch import Watch
from shardwright.graph.ir import Node, Op, Value
from shardwright.layout.layout import Shape
from shardwright.symbols import SYMBOLIC, Symbols, symbolic_in, with_numbers


class Functions:
    """One that needs no gradient is traced like other code, unless it is known to loop over a size that varies."""

    def __init__(self, recorder: Recorder, symbols: Symbols, watches: list[Watch], looping: frozenset[type]) -> None:
        self._recorder, self._symbols, self._watches, self._looping = recorder, symbols, watches, looping
        self._calls: list[tuple[str, str, Watch]] = []  # the function's name, its module, and what it has read
        self._kept: dict[Any, tuple[str, str]] = {}  # the classes and functions that operators hold on to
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
            return self._watched(apply, cls, args, kwargs)
        fixed, result = self._symbols.fixed(), apply(cls, *args, **kwargs)
        if self._symbols.fixed() != fixed and cls not in self._looping:
            self.found_looping.add(cls)
        return result

    def check_state(self) -> None:
        """With the call's writes undone, the functions must find what they did in the midst of it."""
        for name, module, watch in self._calls:
            for _, changed in watch.writes():
                raise Unsupported(f"it changes {changed}, which {name} reads. Pass that to apply", module)

    def check_kept(self, modules: Container[int]) -> None:
        """A class that forward defines may close over its locals, which are this one call's."""
        for kept, (name, module) in self._kept.items():
            for x in reachable([kept]):
                if type(x) in (torch_private.FakeTensor, *SYMBOLIC) or id(x) in modules:
                    kind = "module" if isinstance(x, nn.Module) else "tensor" if isinstance(x, Tensor) else "number"
                    raise Unsupported(f"{name} closes over a {kind} of forward's. Pass its values to apply", module)

    def _watched(self, apply: Any, cls: Any, args: Any, kwargs: Any) -> Any:
        watch, place = Watch(), (cls.__name__, self._recorder.module)
        given = [x for x in torch_private.tree_flatten((args, kwargs))[0] if isinstance(x, type | types.FunctionType)]
        for each in (cls, cls.forward, cls.setup_context, *given):
            watch.meet(each)
        self._kept |= dict.fromkeys([cls, *given], place)
        self._calls.append((*place, watch))
        self._watches.append(watch)
        try:
            result = _as_one_operator(self._recorder, apply, cls, args, kwargs)
        finally:
            self._watches.remove(watch)
        for _, changed in watch.writes():
            raise self._recorder.refuse(f"{cls.__name__} changes {changed}")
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

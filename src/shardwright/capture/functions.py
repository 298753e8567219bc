"""Which calls of an autograd.Function can be one operator. Their backward is not that of their forward.

The operator runs apart from the Python that was around the call, and perhaps for another rank.
"""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Container
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from shardwright import torch_private
from shardwright.capture.foreign import CAST_OPERANDS, kernels_of
from shardwright.capture.opaque import as_one_operator
from shardwright.capture.reach import reachable
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported
from shardwright.capture.state import own_attributes
from shardwright.capture.target import Target
from shardwright.capture.watch import Watch
from shardwright.rules.selections import ROW_WISE_FUNCTIONS
from shardwright.symbols import SYMBOLIC, Symbols, symbolic_in


class Functions:
    """One that needs no gradient is traced like other code, unless it has kernels or loops over a size that varies."""

    def __init__(self, recorder: Recorder, symbols: Symbols, watches: list[Watch], target: Target) -> None:
        self._recorder, self._symbols, self._watches, self._target = recorder, symbols, watches, target
        self._calls: list[tuple[str, str, Watch]] = []  # the function's name, its module, and what it has read
        self._kept: dict[int, tuple[Any, str, str]] = {}  # what operators hold on to, with such a name and module
        self.found_looping: set[type] = set()
        self._kernels_of, self._attribute_set_by = functools.cache(kernels_of), functools.cache(_attribute_set_by)

    def __call__(self, apply: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # what to recompute is the plan's choice
            with mock.patch.object(self._recorder, "is_in_reentrant_checkpoint", True):
                return args[0](*args[2:])
        if cls.__module__.startswith("torch.nn.modules"):
            raise self._recorder.refuse("it has a backward hook")
        if self._recorder.is_paused:
            return apply(cls, *args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if (
            trains
            or cls in ROW_WISE_FUNCTIONS
            or (tensors and self._kernels_of(cls))
            or (cls in self._target.looping and symbolic_in(tuple(tuple(x.shape) for x in tensors)))
        ):
            return self._watched(apply, cls, (self._with_cast(cls, args), kwargs))
        fixed, result = self._symbols.fixed(), apply(cls, *args, **kwargs)
        if self._symbols.fixed() != fixed and cls not in self._target.looping:
            self.found_looping.add(cls)
        return result

    def values_read(self) -> list[list[str]]:
        """Which must be equal on ranks that serve each other's calls."""
        return [sorted(map(repr, watch.values)) for *_, watch in self._calls if self._target.serves_others]

    def check_state(self) -> None:
        """With the call's writes undone, the functions must find what they did in the midst of it."""
        for name, module, watch in self._calls:
            for _, changed in watch.writes():
                raise Unsupported(f"it changes {changed}, which {name} may read. Pass what it needs to apply", module)

    def check_kept(self, own: Container[int]) -> None:
        """A class may close over forward's locals, which are this one call's, or the model's `own` parts."""
        for kept, name, module in self._kept.values():
            for x in reachable([kept]):
                if type(x) in (torch_private.FakeTensor, *SYMBOLIC) or id(x) in own:
                    kind = "module" if isinstance(x, nn.Module) else "tensor" if isinstance(x, Tensor) else "number"
                    raise Unsupported(f"{name} holds a {kind} of the model's. Pass what it needs to apply", module)

    def _with_cast(self, cls: type, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A weight that is cast before the function can be gathered in 16 bits, unless something else reads it."""
        index, device = CAST_OPERANDS.get(cls, len(args)), self._recorder.device.type
        if index >= len(args) or not torch.is_autocast_enabled(device):
            return args
        weight = self._recorder.value(args[index])
        # In float16 a scaled gradient could overflow, where the function's own in float32 doesn't.
        if torch.get_autocast_dtype(device) != torch.bfloat16 or any(
            weight in x.node.operands for x in self._recorder.trace
        ):
            return args
        return *args[:index], args[index].bfloat16(), *args[index + 1 :]

    def _watched(self, apply: Any, cls: Any, arguments: Any) -> Any:
        watch, place, target = Watch(), (cls.__name__, self._recorder.module), self._target
        leaves = torch_private.tree_flatten(arguments)[0]
        kept = [cls, *(x for x in leaves if isinstance(x, type | types.FunctionType))]
        kept += [value for x in leaves if isinstance(x, Tensor) for value in own_attributes(x).values()]
        if any(isinstance(x, nn.Parameter) for x in leaves) and (name := self._attribute_set_by(cls)):
            raise self._recorder.refuse(f"the backward of {cls.__name__} may set a weight's attribute: {name}")
        self._kept |= {id(x): (x, *place) for x in kept}
        self._calls.append((*place, watch))

        def rehearse_backward(result: Any) -> None:
            """To learn what it reads and changes, since it would run for every rank's call."""
            results = result if isinstance(result, tuple) else (result,)
            context = next((x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn), None)
            if context and target.serves_others:
                for each in self._watches:
                    each.meet(cls.backward)
                with torch.no_grad():
                    cls.backward(context, *(torch.ones_like(x) if isinstance(x, Tensor) else None for x in results))

        self._watches.append(watch)
        try:
            kernels = {id(kernel): kernel for kernel in self._kernels_of(cls)}
            for each in self._watches:
                each.met |= kernels  # what they keep from compiling and tuning is no state of the model's
                each.meet((cls.forward, cls.setup_context, *kept))
            result = as_one_operator(
                self._recorder, apply, cls, arguments, target.precision, rehearse_backward, bool(kernels)
            )
        finally:
            self._watches.remove(watch)
        for _, changed in watch.writes():
            raise self._recorder.refuse(f"{cls.__name__} changes {changed}")
        if target.serves_others and any(isinstance(x, Tensor) for x in watch.met.values()):
            raise self._recorder.refuse(f"{cls.__name__} reads a tensor that it isn't given, which may be one rank's")
        return result


def _attribute_set_by(cls: Any) -> str:
    """By its backward or a function of the same file, as a program has only a stand-in for the weight to give them."""
    for helper in reachable([cls.backward]):
        if isinstance(helper, types.FunctionType) and helper.__module__ == cls.backward.__module__:
            is_method = inspect.unwrap(cls.backward) is helper or helper.__code__.co_varnames[:1] == ("self",)
            own = helper.__code__.co_varnames[:is_method]
            for target, store in itertools.pairwise(dis.get_instructions(helper)):
                last = target.argval[-1:] if isinstance(target.argval, tuple) else (target.argval,)  # two loads in one
                is_store = store.opname == "STORE_ATTR" and last != own and not hasattr(Tensor, store.argval)
                if is_store or (store.opname, store.argval) == ("LOAD_GLOBAL", "setattr"):
                    return f"`{store.argval}` in {helper.__name__}"
    return ""

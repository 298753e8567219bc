"""What `parallelize` returns in DDP's place: a second face of the model, whose `module` is the model itself.

It is of a subclass and has the model's very `__dict__`, so the two differ only in what happens around a call, of which
each has its own hooks.
"""

import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parallel import DistributedDataParallel

from shardwright import torch_private
from shardwright.capture.state import Slot, replaced
from shardwright.runtime.accumulation import SYNC_FLAG
from shardwright.runtime.entry import ATTRIBUTE, uncompiled
from shardwright.runtime.wrapping import Wrapping

SETTINGS = {  # of DDP's, that scripts read
    **dict.fromkeys(("broadcast_buffers", "find_unused_parameters"), True),
    **dict.fromkeys(("static_graph", "gradient_as_bucket_view"), False),
    **dict.fromkeys(("device_ids", "output_device")),
    torch_private.SET_STATIC_GRAPH: lambda: None,
}


def wrapper_of(model: nn.Module) -> nn.Module:
    """Or the model itself, if it is one, no rank has its own call, or `module` means something else."""
    if isinstance(model, _Wrapper) or not vars(model)[ATTRIBUTE].local or getattr(model, "module", model) is not model:
        return model
    wrapper: nn.Module = object.__new__(_subclass(cast(Any, type(model))))
    object.__setattr__(wrapper, "__dict__", vars(model))
    return wrapper


def inside(model: nn.Module) -> nn.Module:
    return vars(model)[ATTRIBUTE].module if isinstance(model, _Wrapper) else model


def wrapping_of(model: object) -> Wrapping:
    return vars(model)[ATTRIBUTE].local.wrapping


@functools.cache
def _subclass(kind: type) -> Any:
    """Scripts and libraries unwrap what is an instance of DDP."""
    torch_private.hide_virtual_ddp_from_checkpoints()
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__class__": property(lambda _: kind)}
    names |= {name: _own(name) for name in torch_private.around_call(nn.Module())}
    return DistributedDataParallel.register(type(kind)(kind.__name__, (_Wrapper, kind), names))


def _own(name: str) -> property:
    return property(lambda self: wrapping_of(self).own[name], lambda self, x: wrapping_of(self).own.update({name: x}))


def _call(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (wrapping := wrapping_of(wrapper)).use()
    with wrapping.around():
        return inside(wrapper)(*args, **kwargs)


class _Wrapper:
    def __init_subclass__(cls) -> None:
        """The model's class may keep a registry of its subclasses."""

    __call__ = nn.Module.__call__  # the model's class may have its own, which must run once

    def named_modules(self: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """A hook that is put on each of them must see the module's own calls too."""
        return inside(self).named_modules(*args, **kwargs)

    def apply(self: Any, fn: Callable[[nn.Module], None]) -> nn.Module:
        inside(self).apply(fn)
        return self

    @property
    def forward(self) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return uncompiled(cast(Any, self), _call, args, kwargs)

        return wrapping_of(self).forward or functools.wraps(vars(self)["forward"])(forward)

    @forward.setter
    def forward(self, value: Callable[..., Any]) -> None:
        wrapping_of(self).forward = value

    @forward.deleter
    def forward(self) -> None:
        wrapping_of(self).forward = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name not in SETTINGS:
                raise
            return SETTINGS[name]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Also one that DDP's wrapper has saved, whose names begin with `module`."""
        if all(name.startswith("module.") for name in state_dict):
            state_dict = torch_private.with_versions(dict(state_dict), copy.copy(torch_private.versions_of(state_dict)))
            consume_prefix_in_state_dict_if_present(state_dict, "module.")
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    @property
    def module(self) -> nn.Module:
        wrapping_of(self).use()
        return vars(self)[ATTRIBUTE].module

    @property
    def require_forward_param_sync(self) -> bool:
        return wrapping_of(self).buffers.are_due

    @require_forward_param_sync.setter
    def require_forward_param_sync(self, value: bool) -> None:
        wrapping_of(self).buffers.are_due = value

    @property
    def reducer(self) -> object:
        return types.SimpleNamespace(prepare_for_backward=wrapping_of(self).sync_next_backward)

    @property
    def __deepcopy__(self) -> Callable[[dict[int, Any]], nn.Module]:
        def copied(memo: dict[int, Any]) -> nn.Module:
            """As DDP's copy does, it averages its gradients."""
            twin = copy.deepcopy(vars(self)[ATTRIBUTE].module, memo)
            if ATTRIBUTE not in vars(twin):
                vars(twin).update(_with_hooks(twin, copy.deepcopy(wrapping_of(self).own, memo)), module=twin)
                return twin
            vars(twin)[SYNC_FLAG] = vars(self)[SYNC_FLAG]
            wrapping_of(twin).own = copy.deepcopy(wrapping_of(self).own, memo)
            return wrapper_of(twin)

        return copied

    @property
    def __reduce_ex__(self) -> Callable[[int], Any]:  # type: ignore[override]
        def reduced(protocol: int) -> Any:
            tables = _with_hooks(model := inside(cast(Any, self)), wrapping_of(self).own)
            with replaced([(Slot(vars(model), name), table) for name, table in tables.items()]):
                return model.__reduce_ex__(protocol)

        return reduced


def _with_hooks(model: nn.Module, own: dict[str, Any]) -> dict[str, Any]:
    """A plain copy stands for both, so it has the wrapper's hooks around the model's."""
    pairs = {name: (vars(model)[name], table) for name, table in own.items() if isinstance(table, dict)}
    return {name: outer | inner if "_pre_" in name else inner | outer for name, (inner, outer) in pairs.items()}

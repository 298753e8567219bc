"""The tensors that show a parameter's memory, such as `weight.detach()`. They go on showing the sharded one."""

import gc
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import named_buffers
from shardwright.errors import ShardwrightError


class Replaced(Tensor):
    """A parameter, or a view of one, that the script holds from before parallelize. Each use goes to its successor."""

    successor: Tensor

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("successor", "__class__", "__torch_function__", "__torch_dispatch__")
        return object.__getattribute__(self, name) if is_own else getattr(self.successor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.successor, name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.tree_map_only(cls, lambda old: old.successor, (args, kwargs or {}))
        return func(*args, **kwargs)


class Alias(NamedTuple):
    tensor: Tensor
    offset: int | None  # from the parameter's first element, unless it shows the same ones in the same way

    def of(self, parameter: Tensor) -> Tensor:
        x = self.tensor
        base = parameter.view_as(parameter) if x.grad_fn else parameter.detach()
        view = base if self.offset is None else base.view(-1)[self.offset :].as_strided(x.shape, x.stride())
        return view if x.grad_fn else view.requires_grad_(x.requires_grad)


def find_aliases(model: nn.Module) -> dict[str, list[Alias]]:
    """By the parameter's name. Nothing links a tensor to its aliases, so all are looked at if it has any."""
    shared: dict[object, list[tuple[str, Tensor]]] = {}
    for name, p in model.named_parameters():
        if p.numel() and not p.is_meta and torch_private.shares_memory(p):
            shared.setdefault(p.untyped_storage(), []).append((name, p))
    held, own = {id(x): (name, x) for name, x in named_buffers(model)}, set(map(id, model.parameters()))
    others = {id(x): x for x in (gc.get_objects() if shared else ()) if type(x) in (Tensor, nn.Parameter)}
    found: dict[str, list[Alias]] = {}
    for x in (others | {key: x for key, (_, x) in held.items()}).values():
        for name, parameter in shared.get(torch_private.storage_of(x), ()) if id(x) not in own and x.numel() else ():
            (start, end), (first, last) = span(x), span(parameter)
            if x.dtype == parameter.dtype and x.is_set_to(parameter):
                found.setdefault(name, []).append(Alias(x, None))
            elif x.dtype == parameter.dtype and parameter.is_contiguous() and first <= start and end <= last:
                found.setdefault(name, []).append(Alias(x, (start - first) // x.element_size()))
            elif id(x) in held and start < last and first < end:
                raise ShardwrightError(
                    f"{held[id(x)][0]} shares memory with {name}, and is no view that its shards could give. "
                    "Take the view in forward, or clone it."
                )
    return found


def span(x: Tensor) -> tuple[int, int]:
    """Of its addresses."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()

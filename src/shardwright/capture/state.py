"""The tensors that a module holds, and data-free stand-ins for them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright import torch_private


class Slot(NamedTuple):
    """Where a value is kept: an attribute, a global or an item."""

    table: dict[Any, Any]
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.table), self.key

    def get(self) -> Any:
        return dict.get(self.table, self.key, MISSING)


MISSING: Any = type("Missing", (), {})()


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Tensors kept as ordinary attributes. They count as buffers."""
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """What a script has attached to it. On other tensors than weights, private names are libraries' caches."""
    is_weight, is_fake = isinstance(tensor, nn.Parameter), type(tensor) is torch_private.FakeTensor
    names = (name for name in vars(tensor) if is_weight or name[0] != "_")
    return {name: vars(tensor)[name] for name in names if not (is_fake and torch_private.is_stand_ins_own(name))}


def has_channels_last(tensor: Tensor) -> bool:
    """A shard is always contiguous, so a sharded weight carries a note of how it was."""
    is_so = tensor.ndim in (4, 5) and tensor.stride(1) == 1 < tensor.shape[1] and not tensor.is_contiguous()
    return vars(tensor).get("_channels_last", is_so)


def named_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    """By name, as each process may have registered them in another order."""
    found = dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}".lstrip("."): tensor for name, tensor in plain_tensors(module).items()}
    return sorted(found.items())


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Under each of their names, with those that are plain attributes."""
    return dict((*model.named_parameters(remove_duplicate=False), *named_buffers(model)))


def registered_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, under each of their names."""
    return dict((*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)))


def tensor_slots(model: nn.Module, prefix: str = "") -> tuple[dict[str, Slot], dict[str, Slot]]:
    """Of the parameters and of the buffers, under all their names."""
    found: tuple[dict[str, Slot], dict[str, Slot]] = {}, {}
    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        parameters, buffers = torch_private.own_tensors(module)
        for slots, table in zip((*found, found[1]), (parameters, buffers, vars(module)), strict=True):
            slots.update({f"{path}.{k}".lstrip("."): Slot(table, k) for k, x in table.items() if isinstance(x, Tensor)})
    return found[0], {name: found[1][name] for name in sorted(found[1])}


@contextlib.contextmanager
def replaced(changes: list[tuple[Slot, Any]]) -> Iterator[None]:
    originals = [slot.get() for slot, _ in changes]
    try:
        for slot, value in changes:
            slot.table[slot.key] = value
        yield
    finally:
        for (slot, _), original in zip(changes, originals, strict=True):
            slot.table[slot.key] = original


def ambient(device: torch.device) -> tuple[Any, ...]:
    """The settings of this thread that decide which operators run."""
    casting = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return torch.is_grad_enabled(), casting, torch.get_default_dtype()

"""What a graph has baked in of a model, read on every call so that a change is never ignored."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import SETTINGS

ADDED = ("forward", "plan", "no_sync", "shardwright_runner")  # to the root, by parallelize


def baked_in(model: nn.Module) -> tuple[Hashable, ...]:
    """Attributes' values, buffers' shapes, and which modules, functions and hooks there are. Objects aren't entered."""
    found: list[Hashable] = []
    for module in model.modules():
        found.append(id(module))
        for name, value in vars(module).items():
            if type(value) in SETTINGS:
                found.append(value)
            elif (isinstance(value, tuple | Tensor) or callable(value)) and not (module is model and name in ADDED):
                found.append(_describe(value))
        found += map(_describe, torch_private.own_tensors(module)[1].values())
        if module is not model:  # the root's hooks run around the graph
            found += torch_private.forward_hook_ids(module)
    return tuple(found)


def _describe(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    return value if type(value) in SETTINGS else id(value)

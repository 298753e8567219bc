"""safetensors reads a tensor at its address, so it is handed sharded ones whole, as torch.save would write them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
from torch import nn

from shardwright.checkpoint.libraries import Library
from shardwright.ranks.world import World
from shardwright.tensors.sharded import ShardedTensor


class Safetensors(Library):
    def adopt(self, model: nn.Module, world: World) -> None:
        _extend()


@functools.cache
def _extend() -> None:
    """Scripts have imported save_file by now, so what changes is the function that it calls, under either name."""
    for name in {"_flatten", "_flatten_as_ptr"} & vars(safetensors.torch).keys():
        setattr(safetensors.torch, name, functools.partial(_with_wholes, getattr(safetensors.torch, name)))


def _with_wholes(flatten: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, Mapping):
        tensors = {name: x.for_saving() if isinstance(x, ShardedTensor) else x for name, x in tensors.items()}
    return flatten(tensors, *args, **kwargs)

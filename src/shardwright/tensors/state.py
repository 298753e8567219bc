"""State dicts of a sharded model, which always have the original names and shapes."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.ranks.world import control_of
from shardwright.tensors.parameters import ties
from shardwright.tensors.sharded import ShardedTensor, whole_tensor


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The whole state as plain CPU tensors with their original names and shapes. Every rank must call it."""
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"The model is a {type(model).__name__}. Pass the nn.Module that parallelize returned.")
    state, wholes = model.state_dict(keep_vars=True), {}
    for mesh in {x.device_mesh: None for x in state.values() if isinstance(x, ShardedTensor) and not x.is_whole}:
        control_of(mesh).begin("gather the state dict")
    for tensor in state.values():
        if isinstance(tensor, Tensor) and id(tensor) not in wholes:
            wholes[id(tensor)] = whole_on_cpu(tensor)
    return {name: wholes.get(id(value), value) for name, value in state.items()}


@torch.no_grad()
def whole_on_cpu(tensor: Tensor) -> Tensor:
    whole = whole_tensor(tensor)
    return torch.empty(whole.shape, dtype=whole.dtype, device="cpu").copy_(whole)


def distinct_state(model: nn.Module) -> dict[str, Tensor]:
    """The very parameters and persistent buffers, each under its first name."""
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise ShardwrightError(f"{name} is a {type(value).__name__}, and only tensors are saved. Use a buffer.")
    return {first: state[first] for first, *_ in ties(state.items())}

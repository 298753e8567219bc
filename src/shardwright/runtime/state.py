"""State dicts of a sharded model, which always have the original names and shapes."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright.errors import ShardwrightError
from shardwright.runtime.parameters import note_shape, ties, whole_tensor
from shardwright.runtime.shards import Sharding


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The whole state as plain CPU tensors with their original names and shapes. Every rank must call it."""
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"The model is a {type(model).__name__}. Pass the nn.Module that parallelize returned.")
    state, wholes = model.state_dict(keep_vars=True), {}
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


def translate_state_dicts(model: nn.Module, shardings: dict[str, Sharding]) -> None:
    """Make state_dict hide factored shapes, and load_state_dict take whole tensors."""
    for path, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
        if own := {name: shardings[f"{path}.{name}".lstrip(".")] for name in names}:
            module.register_state_dict_post_hook(functools.partial(_unfactor, own))
            module.register_load_state_dict_pre_hook(functools.partial(_shard, own))


def _unfactor(own: dict[str, Sharding], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, sharding in own.items():
        note_shape(getattr(module, name), sharding)
        value = state.get(prefix + name)
        # keep_vars=True asks for the parameters themselves.
        if sharding.view != sharding.shape and isinstance(value, DTensor) and not isinstance(value, nn.Parameter):
            mesh, whole = sharding.device_mesh, whole_tensor(value).reshape(sharding.shape)
            rows = [Shard(0) if placement.is_shard() else placement for placement in sharding.placements]
            state[prefix + name] = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, rows)


def _shard(own: dict[str, Sharding], module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, sharding in own.items():
        value, parameter = state.get(prefix + name), getattr(module, name)
        if not isinstance(value, Tensor) or value.shape != sharding.shape:
            continue  # load_state_dict reports it
        spec = (value.device_mesh, value.placements, value.shape) if isinstance(value, DTensor) else None
        if spec != (sharding.device_mesh, sharding.placements, sharding.view):
            whole = whole_tensor(value).detach()
            state[prefix + name] = sharding.wrap(sharding.cut(whole, parameter.dtype, parameter.device))

"""Save a job's state, and resume it under any plan."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.checkpoint import manifest
from shardwright.checkpoint.folders import shared_folder
from shardwright.checkpoint.parts import Part, read_parts, write_parts
from shardwright.errors import ShardwrightError
from shardwright.runtime.agreement import require_equal
from shardwright.runtime.runner import Runner, runner_of
from shardwright.runtime.state import distinct_state
from shardwright.runtime.tensors import ShardedTensor
from shardwright.runtime.world import World

RECORD = "record.pt"  # all that is not sharded or a buffer


def save(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Replace the folder's checkpoint, atomically. Every rank must call it.

    `extra` is plain data or tensors that `load` returns, such as the step and a scheduler's state. Rank 0's is kept.
    """
    runner = runner_of(model)
    world, path = runner.world, shared_folder(folder, runner.world)
    _check_optimizer(optimizer, world)
    record, parts = world.together(lambda: _contents(runner, optimizer, extra))
    data = manifest.begin(path, world)
    write_parts(data, parts, world)
    world.from_first(lambda: manifest.write_durably(data / RECORD, record))
    manifest.commit(data, world)


def load(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Resume, on any mesh and plan, and return the `extra` that was saved. Every rank must call it.

    Nothing changes until every rank has read all that it needs.
    """
    runner = runner_of(model)
    _check_optimizer(optimizer, runner.world)
    data = manifest.current(shared_folder(folder, runner.world), runner.world)
    record, values, optimizer_state = runner.world.together(lambda: _read(data, runner, optimizer))
    if optimizer is not None:
        optimizer.load_state_dict(optimizer_state)
    with torch.no_grad():
        for name, tensor in distinct_state(model).items():
            _local(tensor).copy_(values.pop(name))
    runner.seed, runner.random_calls = record["random"]
    return record["extra"]


def _check_optimizer(optimizer: object, world: World) -> None:
    require_equal(world, {"the optimizer": type(optimizer).__name__}, "Pass it on every rank")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise ShardwrightError(
            f"optimizer is a {type(optimizer).__name__}. Pass the optimizer itself. Other state is saved as extra=."
        )


def _contents(runner: Runner, optimizer: Optimizer | None, extra: Any) -> tuple[bytes, dict[str, Part]]:
    state = distinct_state(runner.model)
    parts = {f"model.{name}": _part(runner, name, _local(tensor)) for name, tensor in state.items()}
    record = {"shapes": _shapes(state), "random": (runner.seed, runner.random_calls), "extra": extra}
    if optimizer is not None:
        groups, saved = _group_names(optimizer, state), optimizer.state_dict()
        names = [name for group in groups for name in group]
        plain: dict[str, dict[str, Any]] = {names[index]: {} for index in saved["state"]}
        sharded = []
        for index, entries in saved["state"].items():
            name = names[index]
            for key, value in entries.items():
                if not isinstance(value, ShardedTensor) or (value.is_whole and value.shape != state[name].shape):
                    plain[name][key] = value
                elif value.sharding.matches(runner.shardings[name]) and not value.partial:
                    sharded.append((name, key, value.dtype))
                    parts[f"optimizer.{name}.{key}"] = _part(runner, name, _local(value))
                else:
                    raise ShardwrightError(
                        f"The optimizer's {key} is not split like {name}, so another plan couldn't load it. "
                        "Use an optimizer that keeps its state by element, such as AdamW, or save without it."
                    )
        record["optimizer"] = (type(optimizer).__name__, groups, saved["param_groups"], plain, sharded)
    return _serialised(record), parts


def _read(data: Path, runner: Runner, optimizer: Optimizer | None) -> tuple[Any, dict[str, Tensor], dict[str, Any]]:
    record, state = torch.load(data / RECORD, map_location="cpu", weights_only=True), distinct_state(runner.model)
    shapes = _shapes(state)
    for name in shapes | record["shapes"]:
        if shapes.get(name) != record["shapes"].get(name):
            raise ShardwrightError(
                f"{data.parent} is for another model: {name} is {record['shapes'].get(name, 'missing')} there, and "
                f"{shapes.get(name, 'missing')} here. Build the model as it was built for the save."
            )
    parts: dict[str, Part] = {}

    def to_be_read(key: str, name: str, dtype: torch.dtype) -> Tensor:
        local = torch.empty(_local(state[name]).shape, dtype=dtype, device="cpu")
        parts[key] = _part(runner, name, local)
        return local

    values = {name: to_be_read(f"model.{name}", name, tensor.dtype) for name, tensor in state.items()}
    if optimizer is None:
        read_parts(data, parts)
        return record, values, {}
    groups, settings, entries, sharded = _saved_optimizer(data.parent, record, optimizer, state)
    shards = {(name, key): to_be_read(f"optimizer.{name}.{key}", name, dtype) for name, key, dtype in sharded}
    read_parts(data, parts)
    for (name, key), local in shards.items():
        entries[name][key] = runner.shardings[name].wrap(local.to(runner.world.device))
    names = [name for group in groups for name in group]
    by_index = {index: entries[name] for index, name in enumerate(names) if name in entries}
    return record, values, {"state": by_index, "param_groups": settings}


def _saved_optimizer(folder: Path, record: Any, optimizer: Optimizer, state: dict[str, Tensor]) -> Any:
    if "optimizer" not in record:
        raise ShardwrightError(f"{folder} was saved without an optimizer. Load only the model.")
    kind, saved_groups, *rest = record["optimizer"]
    groups = _group_names(optimizer, state)
    if kind != type(optimizer).__name__ or list(map(set, groups)) != list(map(set, saved_groups)):
        raise ShardwrightError(
            f"{folder} is for another optimizer: {kind} with groups of {list(map(len, saved_groups))} parameters, not "
            f"this {type(optimizer).__name__} with {list(map(len, groups))}. Build it with the same parameters in the "
            "same groups, or load only the model."
        )
    return groups, *rest


def _group_names(optimizer: Optimizer, state: dict[str, Tensor]) -> list[list[str]]:
    names = {id(tensor): name for name, tensor in state.items()}
    if any(id(tensor) not in names for group in optimizer.param_groups for tensor in group["params"]):
        raise ShardwrightError("The optimizer holds a tensor that isn't this model's. Build it after parallelize.")
    return [[names[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]


def _serialised(record: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(record, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ShardwrightError(
            "extra or the optimizer's state holds an object that couldn't be loaded safely. Save only numbers, "
            "strings and tensors, in lists and dictionaries: scheduler.state_dict(), not the scheduler."
        ) from error
    return buffer.getvalue()


def _part(runner: Runner, name: str, local: Tensor) -> Part:
    if sharding := runner.shardings.get(name):
        return Part(sharding.shape, sharding.blocks(local))
    return Part(tuple(local.shape), [(tuple(map(range, local.shape)), local)] if local.numel() else [])


def _local(tensor: Tensor) -> Tensor:
    return (torch_private.local_tensor(tensor) if isinstance(tensor, ShardedTensor) else tensor).detach()


def _shapes(state: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in state.items()}

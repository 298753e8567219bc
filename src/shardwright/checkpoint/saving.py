"""Save a job's state, and resume it under any plan."""

import contextlib
import copy
import io
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.checkpoint import manifest
from shardwright.checkpoint.folders import shared_folder
from shardwright.checkpoint.parts import Part, read_parts, write_parts
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import require_equal
from shardwright.ranks.world import World
from shardwright.runtime.model import ShardedModel, sharded_of
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.state import distinct_state, whole_on_cpu

RECORD = "record.pt"  # all that is not sharded or a buffer


def save(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, extra: Any = None
) -> None:
    """Replace the folder's checkpoint, atomically. Every rank must call it.

    `extra` is plain data or tensors that `load` returns, such as the step and a scheduler's state. Rank 0's is kept.
    A DTensor in it is saved whole.
    """
    owner = sharded_of(model)
    world, path = owner.world, shared_folder(folder, owner.world, "save a checkpoint")
    _check_optimizer(optimizer, world)
    record, parts = world.together(lambda: _contents(owner, optimizer, extra))
    serialised = _serialised(record, world)
    with manifest.replacing(path, world) as data:
        write_parts(data, parts, world)
        world.from_first(lambda: manifest.write_durably(data / RECORD, serialised))


def load(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Resume, on any mesh and plan, and return the `extra` that was saved. Every rank must call it.

    Nothing changes until every rank has read all that it needs.
    """
    owner = sharded_of(model)
    world, path = owner.world, shared_folder(folder, owner.world, "load a checkpoint")
    _check_optimizer(optimizer, world)
    record, values, optimizer_state = manifest.read_current(path, world, lambda data: _read(data, owner, optimizer))
    if optimizer is not None:
        optimizer.load_state_dict(optimizer_state)
    with torch.no_grad():
        for name, tensor in distinct_state(model).items():
            value = values.pop(name)
            tensor.copy_(tensor.sharding.wrap(value) if isinstance(tensor, ShardedTensor) else value)
    owner.seed, owner.random_calls = record["random"]
    return record["extra"]


def _check_optimizer(optimizer: object, world: World) -> None:
    require_equal(world, {"the optimizer": type(optimizer).__name__}, "Pass it on every rank")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise ShardwrightError(
            f"optimizer is a {type(optimizer).__name__}. Pass the optimizer itself. Other state is saved as extra=."
        )


def _contents(owner: ShardedModel, optimizer: Optimizer | None, extra: Any) -> tuple[dict[str, Any], dict[str, Part]]:
    state = distinct_state(owner.model)
    parts = {f"model.{name}": _part(owner, name, _local(tensor)) for name, tensor in state.items()}
    if owner.world.rank:  # the first rank's buffers are kept
        parts = {key: part for key, part in parts.items() if key.removeprefix("model.") in owner.shardings}
    record = {"shapes": _shapes(state), "random": (owner.seed, owner.random_calls), "extra": extra}
    if optimizer is not None:
        groups, saved = _group_names(optimizer, state), optimizer.state_dict()
        names = [name for group in groups for name in group]
        by_name = {names[index]: entries for index, entries in saved["state"].items() if isinstance(index, int)}
        plain: dict[str, dict[str, Any]] = {name: {} for name in by_name}
        sharded = []
        for name, entries in by_name.items():
            for key, value in entries.items():
                if _is_split_like(value, state[name]):
                    sharded.append((name, key, value.dtype))
                    parts[f"optimizer.{name}.{key}"] = _part(owner, name, _local(value))
                else:
                    plain[name][key] = value
        record["optimizer"] = (type(optimizer).__name__, groups, saved["param_groups"], plain, sharded)
        shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        record["rest of the optimizer"] = saved | {"state": shared, "param_groups": None}
    return record, parts


def _is_split_like(value: Any, parameter: Tensor) -> bool:
    if not isinstance(value, ShardedTensor) or not isinstance(parameter, ShardedTensor):
        return False
    return value.sharding.matches(parameter.sharding) and not value.partial and not _local(value).is_meta  # a view


def _read(
    data: Path, owner: ShardedModel, optimizer: Optimizer | None
) -> tuple[Any, dict[str, Tensor], dict[str, Any]]:
    record, state = (
        torch.load(data / RECORD, map_location="cpu", weights_only=True),
        distinct_state(owner.model),
    )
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
        parts[key] = _part(owner, name, local)
        return local

    values = {name: to_be_read(f"model.{name}", name, tensor.dtype) for name, tensor in state.items()}
    if optimizer is None:
        read_parts(data, parts)
        return record, values, {}
    groups, settings, entries, sharded = _saved_optimizer(data.parent, record, optimizer, state)
    shards = {(name, key): to_be_read(f"optimizer.{name}.{key}", name, dtype) for name, key, dtype in sharded}
    read_parts(data, parts)
    for (name, key), local in shards.items():
        entries[name][key] = owner.shardings[name].wrap(local.to(owner.world.device))
    gathered = {id(tensor) for tensor in record.get("gathered", ())}
    for name, entry in entries.items():
        wholes = {id(x): _spread(owner, name, x) for x in _tensors_in(entry) if id(x) in gathered}
        entries[name] = _with_replaced(entry, wholes) if wholes else entry
    names = [name for group in groups for name in group]
    by_index = {index: entries[name] for index, name in enumerate(names) if name in entries}
    rest = record.get("rest of the optimizer", {"state": {}})
    return record, values, rest | {"state": by_index | rest["state"], "param_groups": settings}


def _spread(owner: ShardedModel, name: str, whole: Tensor) -> Tensor:
    """State of a parameter's optimizer as a DTensor: split like the parameter if it has that shape, else replicated."""
    sharding = owner.shardings[name]
    sharding = sharding if whole.shape == sharding.shape else sharding.replica(tuple(whole.shape))
    return sharding.wrap(sharding.cut(whole, whole.dtype, owner.world.device))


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


def _serialised(record: dict[str, Any], world: World) -> bytes:
    """On the first rank. A DTensor would pickle only that rank's shard, so all ranks first gather it."""

    def serialise() -> bytes:
        buffer = io.BytesIO()
        with _only_plain_data():
            torch.save(_with_replaced(record, wholes) | {"gathered": list(wholes.values())}, buffer)
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        return buffer.getvalue()

    found = [x for x in world.together(lambda: _tensors_in(record)) if isinstance(x, DTensor | ShardedTensor)]
    split = [x for x in found if not (isinstance(x, ShardedTensor) and x.is_whole)]
    facts = {f"DTensor {index} of extra and the optimizer": (list(x.shape), x.dtype) for index, x in enumerate(split)}
    require_equal(world, facts, "Pass the same DTensors in the same order on every rank, since each holds a part")
    wholes = {}
    with world.control.running("gather tensors for a checkpoint"):
        for tensor in found:
            whole = whole_on_cpu(tensor)
            if world.rank == 0:
                wholes[id(tensor)] = whole
    return world.together(lambda: b"" if world.rank else serialise())


@contextlib.contextmanager
def _only_plain_data() -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ShardwrightError(
            "extra or the optimizer's state holds an object that couldn't be loaded safely. Save only numbers, "
            "strings and tensors, in lists and dictionaries: scheduler.state_dict(), not the scheduler."
        ) from error


def _tensors_in(data: Any) -> list[Tensor]:
    """Wherever pickling would find them."""
    found: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return id(found.setdefault(id(value), value)) if isinstance(value, Tensor) else None

    with _only_plain_data():
        Finder(io.BytesIO()).dump(data)
    return list(found.values())


def _with_replaced(data: Any, tensors: dict[int, Tensor]) -> Any:
    """A copy with other tensors in place of those with these ids. It shares the remaining ones."""
    return copy.deepcopy(data, {id(tensor): tensor for tensor in _tensors_in(data)} | tensors)


def _part(owner: ShardedModel, name: str, local: Tensor) -> Part:
    if sharding := owner.shardings.get(name):
        return Part(sharding.shape, sharding.blocks(local))
    return Part(tuple(local.shape), [(tuple(map(range, local.shape)), local)] if local.numel() else [])


def _local(tensor: Tensor) -> Tensor:
    return (torch_private.local_tensor(tensor) if isinstance(tensor, ShardedTensor) else tensor).detach()


def _shapes(state: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in state.items()}

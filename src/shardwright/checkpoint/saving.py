"""Save a job's state, and resume it under any plan."""

import contextlib
import os
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwright.checkpoint import background, manifest
from shardwright.checkpoint.folders import owner_of, shared_folder
from shardwright.checkpoint.modules import SavedModel, State, described, model_parts, undoing_a_failure
from shardwright.checkpoint.optimizers import SavedOptimizer, named_groups, optimizer_contents
from shardwright.checkpoint.parts import Part, copied_to_host, read_into, write_parts
from shardwright.checkpoint.records import read_record, serialised
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import require_equal
from shardwright.ranks.world import World
from shardwright.runtime.model import ShardedModel
from shardwright.tensors.state import distinct_state

RECORD = "record.pt"  # all that is not sharded or a buffer
_copies: "weakref.WeakKeyDictionary[ShardedModel, dict[str, Part]]" = weakref.WeakKeyDictionary()  # for the next save


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    wait: bool = True,
) -> Future[None] | None:
    """Replace the folder's checkpoint, atomically. Every rank must call it.

    `extra` is plain data or tensors that `load` returns, such as the step and a scheduler's state. Rank 0's is kept.
    A DTensor in it is saved whole.

    With `wait=False` it returns a future once the shards are copied to the host's memory. The next save or load, or
    the job's end, waits for it, and raises its error unless the script has taken that from the future.
    """
    owner = owner_of(model)
    world, path = owner.world, shared_folder(folder, owner.world, "save a checkpoint")
    require_equal(world, {"wait=": wait}, "Pass the same on every rank")
    if not isinstance(wait, bool):
        raise ShardwrightError(f"wait is {wait!r}. Pass True or False.")
    _check_optimizer(optimizer, world)
    state = world.together(owner.model.state_dict)
    record, parts = world.together(lambda: _contents(owner, state, optimizer, extra))
    record["generators"] = owner.seeds.states(world)
    contents, parts = serialised(record, world), model_parts(state, world) | parts
    writers = world if wait else background.beside(world)
    if not wait:
        parts = _copies[owner] = world.together(lambda: copied_to_host(parts, _copies.pop(owner, {})))
    stack = contextlib.ExitStack()
    data = stack.enter_context(manifest.replacing(path.absolute(), writers))  # the script may change directory

    def finish() -> None:
        with stack:
            write_parts(data, parts, writers)
            writers.from_first(lambda: manifest.write_durably(data / RECORD, contents))

    if not wait:
        return background.start(world, finish, str(path))
    finish()
    return None


def load(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> Any:
    """Resume, on any mesh and plan, and return the `extra` that was saved. Every rank must call it.

    Nothing changes until every rank has read all that it needs.
    """
    owner = owner_of(model)
    world, path = owner.world, shared_folder(folder, owner.world, "load a checkpoint")
    _check_optimizer(optimizer, world)
    state = world.together(owner.model.state_dict)
    record, saved, moments = manifest.read_current(path, world, lambda data: _read(data, owner, state, optimizer))
    with undoing_a_failure(owner.model, world):
        world.together(saved.load)
        if optimizer is not None:
            world.together(lambda: optimizer.load_state_dict(moments))
    owner.seeds.resume(_generator_states(record), world.rank)
    return record["extra"]


def _check_optimizer(optimizer: object, world: World) -> None:
    require_equal(world, {"the optimizer": type(optimizer).__name__}, "Pass it on every rank")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise ShardwrightError(
            f"optimizer is a {type(optimizer).__name__}. Pass the optimizer itself. Other state is saved as extra=."
        )


def _contents(
    owner: ShardedModel, state: State, optimizer: Optimizer | None, extra: Any
) -> tuple[dict[str, Any], dict[str, Part]]:
    record = {"shapes": _shapes(state), "extra": extra}
    record |= described(state)
    if optimizer is None:
        return record, {}
    entries, parts = optimizer_contents(optimizer, named_groups(optimizer, owner.model, state))
    return record | entries, parts


def _read(
    data: Path, owner: ShardedModel, state: State, optimizer: Optimizer | None
) -> tuple[dict[str, Any], SavedModel, dict[str, Any]]:
    record, moments = read_record(data / RECORD), None
    saved = SavedModel(data.parent, record, owner.model, state, owner.world.device)
    if optimizer is not None:
        moments = SavedOptimizer(data.parent, record, optimizer, named_groups(optimizer, owner.model, state))
    read_into(data, saved.tensors + (moments.tensors if moments else []))
    saved.check_ties()
    return record, saved, moments.state_dict(owner.world) if moments else {}


def _generator_states(record: dict[str, Any]) -> list[torch.Tensor]:
    """The first releases kept a seed and a count of calls, which still decide the masks that follow."""
    if "generators" in record:
        return record["generators"]
    seed, calls = record["random"]
    return [torch.Generator().manual_seed(hash((seed, calls)) % 2**63).get_state()] if calls else []


def _shapes(state: State) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in distinct_state(state)[0].items()}

"""Plain data and whole tensors in one file, which opens without running code."""

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError, refusing
from shardwright.ranks.agreement import require_equal
from shardwright.ranks.world import World
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.state import whole_on_cpu


def serialised(record: dict[str, Any], world: World) -> bytes:
    """On the first rank. A DTensor would pickle only that rank's shard, so all ranks first gather it."""

    def serialise() -> bytes:
        buffer = io.BytesIO()
        with _only_plain_data():
            torch.save(with_tensors(record, lambda x: wholes.get(id(x), x)), buffer)
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        return buffer.getvalue()

    found = world.together(lambda: dtensors_in(record))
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


def read_record(path: Path) -> dict[str, Any]:
    with refusing(f"{path} is damaged, or holds more than plain data", "Copy the checkpoint again."):
        return torch.load(path, map_location="cpu", weights_only=True)


def tensors_in(data: Any) -> list[Tensor]:
    """Wherever pickling would find them."""
    found: dict[int, Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return id(found.setdefault(id(value), value)) if isinstance(value, Tensor) else None

    with _only_plain_data():
        Finder(io.BytesIO()).dump(data)
    return list(found.values())


def dtensors_in(data: Any) -> list[Tensor]:
    return [x for x in tensors_in(data) if isinstance(x, DTensor | ShardedTensor)]


def with_tensors(data: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy, with what `convert` gives for each tensor."""
    return copy.deepcopy(data, {id(x): convert(x) for x in tensors_in(data)})


@contextlib.contextmanager
def _only_plain_data() -> Iterator[None]:
    try:
        yield
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ShardwrightError(
            "extra, a module's extra state or the optimizer's state holds an object that couldn't be loaded safely. "
            "Save only numbers, strings and tensors, in lists and dictionaries: scheduler.state_dict(), not the "
            "scheduler. Or allow its class with torch.serialization.add_safe_globals."
        ) from error

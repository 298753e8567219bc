"""The index of a torch.distributed.checkpoint: read without running code, and proved to hold every element once."""

import io
import itertools
import math
import operator
import pickle
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.checkpoint.folders import is_inside
from shardwright.comm.routes import Box
from shardwright.errors import refusing

METADATA = ".metadata"


class Chunk(NamedTuple):
    """A box of a tensor, and the bytes that hold it."""

    box: Box
    file: str
    offset: int
    length: int


def read_chunks(folder: Path) -> dict[str, list[Chunk]]:
    with refusing(f"{folder / METADATA} is damaged, or not a checkpoint's index", "Copy the checkpoint again."):
        return chunks_in(_Unpickler(io.BytesIO((folder / METADATA).read_bytes())).load())


def chunks_in(metadata: Any) -> dict[str, list[Chunk]]:
    """By the tensor's name."""
    places = {(index.fqn, tuple(index.offset)): place for index, place in metadata.storage_data.items()}

    def chunk(name: str, starts: Sequence[int], sizes: Sequence[int]) -> Chunk:
        place = places[name, tuple(starts)]
        if not is_inside(place.relative_path):
            raise ValueError(f"it names the file {place.relative_path!r}, which is outside its folder")
        box = tuple(range(start, start + size) for start, size in zip(starts, sizes, strict=True))
        return Chunk(box, place.relative_path, operator.index(place.offset), operator.index(place.length))

    tensors = metadata.state_dict_metadata.items()
    return {name: [chunk(name, x.offsets, x.sizes) for x in tensor.chunks] for name, tensor in tensors}


def flaw(shape: Sequence[int], boxes: Sequence[Box]) -> str | None:
    """What keeps the boxes from covering a tensor exactly once, as the end of a sentence about it.

    A box adds 1 to all elements from its first corner on, and its other corners take back what lies beyond it. So the
    boxes cover the tensor once just if their corners cancel those of the whole, which takes one pass.
    """
    corners = Counter({(0,) * len(shape): -1} if math.prod(shape) else {})
    for box in filter(all, boxes):
        if len(box) != len(shape) or any(x.start < 0 or x.stop > n for x, n in zip(box, shape, strict=True)):
            return f"has elements at {_slices(box)}, outside its shape {list(shape)}"
        ends = [[(x.start, 1), *[(x.stop, -1)] * (x.stop < n)] for x, n in zip(box, shape, strict=True)]
        for corner in itertools.product(*ends):
            corners[tuple(index for index, _ in corner)] += math.prod(sign for _, sign in corner)
    if not (left := [corner for corner, count in corners.items() if count]):
        return None
    first = min(left)
    stops = [min((x[dim] for x in left if x[dim] > first[dim]), default=n) for dim, n in enumerate(shape)]
    where = _slices(tuple(map(range, first, stops)))
    if corners[first] > 0:
        return f"has the elements {where} more than once"
    count = sum(math.prod(map(len, box)) for box in boxes)
    return f"lacks the elements {where}, and has {count} of {math.prod(shape)} in all"


def within(outer: Box, other: Box) -> Box:
    """Where two boxes meet, counted from the corner of the first."""
    sides = zip(outer, other, strict=True)
    return tuple(range(max(b.start - a.start, 0), max(min(a.stop, b.stop) - a.start, 0)) for a, b in sides)


def _slices(box: Box) -> str:
    return f"[{', '.join(f'{side.start}:{side.stop}' for side in box)}]"


class _Fields:
    """Stands for any class or function that a pickle names, and does nothing but hold attributes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    """It imports nothing, so it also reads the classes of any other release of PyTorch."""

    def find_class(self, module: str, name: str) -> type:
        return tuple if (module, name) == ("torch", "Size") else _Fields

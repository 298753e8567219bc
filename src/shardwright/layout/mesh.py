"""Named axes over ranks."""

import itertools
import math
from collections.abc import Sequence

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.limits import MAX_MESH_AXES, MAX_RANKS, check_limit

Coordinates = tuple[int, ...]
MICRO_BATCHES = "micro-batches in turn"  # an axis whose ranks are one device at different times


class Mesh:
    """A grid of ranks with named axes. The last axis is innermost: its ranks are neighbours."""

    def __init__(self, /, **axes: int) -> None:
        if not axes:
            raise ShardwrightError("A mesh needs at least one axis, as in Mesh(dp=4).")
        check_limit("The number of a mesh's axes", len(axes.keys() - {MICRO_BATCHES}), MAX_MESH_AXES)
        for name, size in axes.items():
            if type(size) is not int or size < 1:
                raise ShardwrightError(f"Mesh axis {name!r} has size {size!r}. Give it a whole number of at least 1.")
            check_limit(f"The size of the mesh axis {name!r}", size, MAX_RANKS)
        self.names = tuple(axes)
        self.shape = tuple(axes.values())
        self.size = math.prod(self.shape)
        check_limit(f"The number of ranks in {self}", self.size // axes.get(MICRO_BATCHES, 1), MAX_RANKS)

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name}={size}' for name, size in zip(self.names, self.shape, strict=True))})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.names, self.shape) == (other.names, other.shape)

    def __hash__(self) -> int:
        return hash((self.names, self.shape))


def axis_index(mesh: Mesh, name: str, user: str) -> int:
    """The position of the axis that `user`, a pin or a recipe, names."""
    if name not in mesh.names:
        raise ShardwrightError(
            f"{user} names the axis {name!r}, which {mesh} lacks.{did_you_mean(str(name), mesh.names)} "
            "Use one of the mesh's axes, or add it to the mesh."
        )
    return mesh.names.index(name)


def coordinates(mesh: Mesh, rank: int) -> Coordinates:
    return tuple(rank // math.prod(mesh.shape[axis + 1 :]) % size for axis, size in enumerate(mesh.shape))


def peers(mesh: Mesh, here: Coordinates, axes: Sequence[int]) -> list[Coordinates]:
    """The ranks that differ from `here` only on `axes`, itself included, in rank order."""
    return list(itertools.product(*(range(size) if a in axes else [here[a]] for a, size in enumerate(mesh.shape))))


def chunk_sizes(length: int, parts: int) -> list[int]:
    """Shard sizes by the rule of torch.chunk and DTensor: the last ones may be short or empty."""
    step = -(-length // parts)
    return [max(0, min(step, length - part * step)) for part in range(parts)]


def checked_rank(rank: int, mesh: Mesh) -> int:
    if not isinstance(rank, int) or not 0 <= rank < mesh.size:
        raise ShardwrightError(f"{mesh} has no rank {rank!r}. Pass a number from 0 to {mesh.size - 1}.")
    return rank

"""The steps from one layout to another. The cost model prices these, and the lowering emits them."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardwright.layout.layout import (
    PARTIAL,
    REPLICATED,
    Layout,
    Placement,
    Split,
    data_layout,
    disjoint,
    gradient_layout,
    largest_share,
)
from shardwright.layout.mesh import Mesh
from shardwright.symbols import cached

StepKind = Literal["slice", "reduce_scatter", "all_to_all", "all_reduce", "all_gather", "pad"]
# Steps that shrink the tensor come first and those that grow it last, so that the least is sent.
PREFERENCE: tuple[StepKind, ...] = ("slice", "reduce_scatter", "all_to_all", "all_reduce", "all_gather", "pad")


class Step(NamedTuple):
    """A collective, or a local step: "slice" keeps a shard, and "pad" makes a partial sum by adding zeros."""

    kind: StepKind
    axes: tuple[int, ...]
    source: Layout
    target: Layout

    @property
    def communicates(self) -> bool:
        return self.kind not in ("slice", "pad")

    def sent_share(self, mesh: Mesh) -> float:
        """The fraction of the whole tensor that the busiest rank sends."""
        ranks = math.prod(mesh.shape[axis] for axis in self.axes)
        others = (ranks - 1) / ranks
        times = {"all_gather": ranks - 1, "reduce_scatter": others, "all_to_all": others, "all_reduce": 2 * others}
        return times.get(self.kind, 0) * largest_share(self.source, mesh)


def forward_path(source: Layout, target: Layout) -> tuple[Step, ...]:
    return path(data_layout(source), data_layout(target))


def backward_path(source: Layout, target: Layout) -> tuple[Step, ...]:
    """The gradient's way back, for a value that went from `source` to `target`."""
    return path(gradient_layout(target), gradient_layout(source))


@cached
def path(source: Layout, target: Layout) -> tuple[Step, ...]:
    if source == target:
        return ()
    unsettled = [axis for axis in range(len(source)) if not _settled(source, target, axis)]
    moves = list(_direct_moves(source, target, unsettled))
    if moves:
        kind, axis, placement = min(moves, key=lambda move: PREFERENCE.index(move[0]))
    else:  # the splits are in each other's way: undo the innermost
        axis = max(axis for axis in unsettled if isinstance(source[axis], Split))
        kind, placement = "all_gather", REPLICATED
    middle = (*source[:axis], placement, *source[axis + 1 :])
    rest = path(middle, target)
    if rest and rest[0].kind == kind and kind != "all_to_all":
        return (Step(kind, tuple(sorted((axis, *rest[0].axes))), source, rest[0].target), *rest[1:])
    return (Step(kind, (axis,), source, middle), *rest)


def _settled(source: Layout, target: Layout, axis: int) -> bool:
    """Equal splits mean the same only under the same outer axes."""
    placement = source[axis]
    return placement == target[axis] and (
        not isinstance(placement, Split)
        or all((source[a] == placement) == (target[a] == placement) for a in range(axis))
    )


def _direct_moves(source: Layout, target: Layout, axes: list[int]) -> Iterator[tuple[StepKind, int, Placement]]:
    for axis in axes:
        now, goal = source[axis], target[axis]
        if isinstance(now, Split) and now in source[axis + 1 :]:
            continue
        if isinstance(goal, Split):
            if _has_room(source, target, axis, goal):
                yield (
                    "all_to_all" if isinstance(now, Split) else "reduce_scatter" if now == PARTIAL else "slice",
                    axis,
                    goal,
                )
        elif goal == PARTIAL:
            yield "pad", axis, goal
        else:
            yield "all_reduce" if now == PARTIAL else "all_gather", axis, goal


def _has_room(source: Layout, target: Layout, axis: int, goal: Split) -> bool:
    for other, placement in enumerate(source):
        if other < axis and target[other] == goal:
            if placement != goal:
                return False
        elif isinstance(placement, Split) and (placement == goal or not disjoint(placement, goal)):
            return False
    return True

"""How one tensor lies on a mesh: a placement for each axis."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Final, Literal, NamedTuple

from shardwright.layout.mesh import Coordinates, Mesh
from shardwright.symbols import cached, example, length, simplified, span

Shape = tuple[int, ...]


class Split(NamedTuple):
    """See dimension `dim` as [outer, size, the rest], and chunk `size` over the axis.

    Axes with equal splits chunk it in turn, in mesh order. A split that divides evenly is written with the axis's own
    size, so that two layouts are equal exactly when they put the same elements on the same ranks.
    """

    dim: int
    outer: int
    size: int


class Held(NamedTuple):
    """Only the rank at this place on the axis has the tensor. The others have none of its first dimension.

    It is how a pipeline stores parameters and hands out outputs. No operator's strategy has it.
    """

    place: int


REPLICATED: Final = "replicated"
PARTIAL: Final = "partial"  # the tensor is the sum of what the ranks hold
PARTIAL_GRAD: Final = "partial gradient"  # replicated, but the ranks put it to different uses

Placement = Split | Held | Literal["replicated", "partial", "partial gradient"]
Layout = tuple[Placement, ...]
Pin = tuple[str | tuple[str, ...] | None, ...]


def replicated(mesh: Mesh) -> Layout:
    return tuple(REPLICATED for _ in mesh.shape)


def splits(layout: Layout) -> list[Split]:
    return [placement for placement in layout if isinstance(placement, Split)]


def holder(layout: Layout) -> tuple[int, int] | None:
    """The axis on which one rank holds the tensor, and its place."""
    return next(((axis, x.place) for axis, x in enumerate(layout) if isinstance(x, Held)), None)


def unheld(layout: Layout) -> Layout:
    return tuple(REPLICATED if isinstance(placement, Held) else placement for placement in layout)


@cached
def data_layout(layout: Layout) -> Layout:
    """Where the values are, whatever becomes of their gradient."""
    return tuple(REPLICATED if placement == PARTIAL_GRAD else placement for placement in layout)


@cached
def gradient_layout(layout: Layout) -> Layout:
    transposed: dict[Placement, Placement] = {PARTIAL: REPLICATED, PARTIAL_GRAD: PARTIAL}
    return tuple(transposed.get(placement, placement) for placement in layout)


def disjoint(a: Split, b: Split) -> bool:
    """Whether one shape has both as dimensions."""
    return a.dim != b.dim or b.outer % (a.outer * a.size) == 0 or a.outer % (b.outer * b.size) == 0


def nest(split: Split, parts: Iterable[int]) -> list[Split]:
    """The placements of axes of these sizes that chunk one factor in turn."""
    nested, even = [], True
    for count in parts:
        even = even and split.size % count == 0
        nested.append(split._replace(size=count) if even else split)
        if even:
            split = Split(split.dim, split.outer * count, split.size // count)
    return nested


@cached
def canonical(layout: Layout, mesh: Mesh) -> Layout | None:
    """The one way to write this layout, or None if two of its splits overlap."""
    result, families = list(layout), []
    for split in dict.fromkeys(splits(layout)):
        axes = [axis for axis, placement in enumerate(layout) if placement == split]
        families.append(nest(split, [mesh.shape[axis] for axis in axes]))
        for axis, nested in zip(axes, families[-1], strict=True):
            result[axis] = nested
    pairs = (pair for one, other in itertools.combinations(families, 2) for pair in itertools.product(one, other))
    return tuple(result) if all(a != b and disjoint(a, b) for a, b in pairs) else None


def held(layout: Layout, mesh: Mesh, here: Coordinates) -> dict[Split, range]:
    """The indices of each split factor that a rank holds."""
    indices: dict[Split, range] = {}
    for placement, parts, index in zip(layout, mesh.shape, here, strict=True):
        if isinstance(placement, Split):
            whole = indices.get(placement, span(0, placement.size))
            step = (length(whole) + parts - 1) // parts
            start = min(whole.start + index * step, whole.stop)
            indices[placement] = span(start, whole.stop if index == parts - 1 else min(start + step, whole.stop))
    return indices


@cached
def local_shape(shape: Shape, layout: Layout, mesh: Mesh, here: Coordinates) -> Shape:
    local = list(shape)
    for split, indices in held(layout, mesh, here).items():
        local[split.dim] = local[split.dim] // split.size * length(indices)
    if (place := holder(layout)) and here[place[0]] != place[1]:
        local[0] = 0
    return tuple(map(simplified, local))


@cached
def largest_share(layout: Layout, mesh: Mesh) -> float:
    """The fraction of the tensor on the first rank. No other holds more."""
    first = held(layout, mesh, (0,) * len(layout))
    return math.prod(example(length(indices)) / example(split.size) for split, indices in first.items())


def factored(shape: Shape, cuts: Iterable[Split]) -> tuple[Shape, dict[Split, int]]:
    """A view of the shape in which each of these splits is a dimension, and which dimension that is."""
    sizes: list[int] = []
    positions = {}
    ordered = sorted(set(cuts))
    for dim, extent in enumerate(shape):
        seen, first = 1, len(sizes)
        for split in (cut for cut in ordered if cut.dim == dim):
            sizes += [split.outer // seen] if split.outer > seen else []
            positions[split] = len(sizes)
            sizes.append(split.size)
            seen = split.outer * split.size
        sizes += [extent // seen] if extent > seen or len(sizes) == first else []
    return tuple(sizes), positions


def chunked(shape: Shape, dims: Sequence[int | None], mesh: Mesh) -> Layout | None:
    """The layout in which each axis chunks a whole dimension, as DTensor's Shard does."""
    return canonical(tuple(REPLICATED if dim is None else Split(dim, 1, shape[dim]) for dim in dims), mesh)


def split_dims(layout: Layout) -> list[int | None]:
    return [placement.dim if isinstance(placement, Split) else None for placement in layout]


def is_chunked(shape: Shape, layout: Layout, mesh: Mesh) -> bool:
    return layout == chunked(shape, split_dims(layout), mesh)


def as_chunked(shape: Shape, layout: Layout, mesh: Mesh) -> tuple[Shape, list[int | None]]:
    """A view of the shape, and for each axis the dimension of it whose chunks give this layout."""
    if is_chunked(shape, unheld(layout), mesh):
        return shape, split_dims(layout)
    sizes, positions = factored(shape, splits(layout))
    return sizes, [positions[placement] if isinstance(placement, Split) else None for placement in layout]


def as_pin(ndim: int, layout: Layout, mesh: Mesh) -> Pin:
    """For each dimension, the axes that split it, outermost first."""
    ordered = sorted((placement, axis) for axis, placement in enumerate(layout) if isinstance(placement, Split))
    by_dim = [tuple(mesh.names[axis] for split, axis in ordered if split.dim == dim) for dim in range(ndim)]
    return tuple(names[0] if len(names) == 1 else names or None for names in by_dim)

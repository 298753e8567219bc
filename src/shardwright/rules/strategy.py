"""Strategies, which give each mesh axis a factor to split, and one rank's share of a strategy."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.comm.group import Group
from shardwright.graph.ir import Node, Value
from shardwright.layout.layout import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATED,
    Layout,
    Placement,
    Shape,
    Split,
    canonical,
    held,
    largest_share,
    local_shape,
)
from shardwright.layout.mesh import Coordinates, Mesh, chunk_sizes, coordinates
from shardwright.rules.implementation import Exchanges
from shardwright.rules.rule import OWN_ROUTES, Place, Rule
from shardwright.symbols import cached, span


class Cut(NamedTuple):
    """The factor with this name, or with `size` given, the part of it that is [outer, size, the rest]."""

    name: str
    outer: int = 1
    size: int | None = None

    def at(self, place: Place) -> Split:
        return Split(place.dim, place.outer * self.outer, self.size or place.size)


# An axis that splits nothing repeats the work, and may let partial gradients through unreduced.
Choice = Cut | Literal["replicated", "partial gradient"]
Groups = Callable[[tuple[int, ...]], Group]


def cut_for(rule: Rule, tensor: int, split: Split) -> Cut | None:
    """The cut that splits one of a rule's tensors in this way, or for a contiguous factor, along the same lines."""
    for name, place in rule.places[tensor].items():
        outer, misaligned = split.outer // place.outer, split.outer % place.outer
        if place.dim == split.dim and not misaligned and place.size % (outer * split.size) == 0:
            if name in rule.contiguous:
                return Cut(name) if outer == 1 else None
            return Cut(name) if split.size == place.size else Cut(name, outer, split.size)
    return None


@dataclass(frozen=True, eq=False)
class Strategy:
    rule: Rule
    choices: tuple[Choice, ...]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    def axes(self, *names: str) -> tuple[int, ...]:
        return tuple(a for a, choice in enumerate(self.choices) if isinstance(choice, Cut) and choice.name in names)

    def work_share(self, mesh: Mesh) -> float:
        """The fraction of the arithmetic that the busiest rank does."""
        names = list(self.rule.sizes)
        space: Layout = tuple(
            choice.at(Place(names.index(choice.name), 1, self.rule.sizes[choice.name]))
            if isinstance(choice, Cut)
            else REPLICATED
            for choice in self.choices
        )
        served = (name for name, role in self.rule.roles.items() if role == OWN_ROUTES)
        calls = math.prod(mesh.shape[axis] for axis in self.axes(*served))
        return calls * largest_share(canonical(space, mesh) or space, mesh)


def make_strategy(node: Node, rule: Rule, choices: tuple[Choice, ...], mesh: Mesh) -> Strategy | None:
    """None if the choices contradict each other, or the implementation can't honour them."""
    layouts = []
    for index, (value, places) in enumerate(zip((*node.operands, *node.results), rule.places, strict=True)):
        is_result = index >= len(node.operands)
        layout = canonical(tuple(_placement(choice, rule, places, value, is_result) for choice in choices), mesh)
        if layout is None:
            return None
        layouts.append(layout)
    strategy = Strategy(rule, choices, tuple(layouts[: len(node.operands)]), tuple(layouts[len(node.operands) :]))
    if rule.admits and not rule.admits({name: strategy.axes(name) for name in rule.sizes}):
        return None
    return strategy


def choices_of(rule: Rule, layout: Layout) -> tuple[Choice, ...]:
    """Those that give the result of a parameter or an identity this layout's shards."""
    return tuple(
        Cut(rule.factor_at(-1, p.dim), p.outer, p.size) if isinstance(p, Split) else REPLICATED for p in layout
    )


def _placement(choice: Choice, rule: Rule, places: dict[str, Place], value: Value, is_result: bool) -> Placement:
    if not isinstance(choice, Cut):
        return choice if value.requires_grad else REPLICATED
    if choice.name in places:
        return choice.at(places[choice.name])
    if is_result and rule.roles.get(choice.name) != OWN_ROUTES:
        return REPLICATED if choice.name in rule.combined else PARTIAL
    return PARTIAL_GRAD if value.requires_grad else REPLICATED


@dataclass(frozen=True)
class Share:
    """What one rank does under a strategy."""

    node: Node
    strategy: Strategy
    mesh: Mesh
    here: Coordinates
    groups: Groups
    flops_per_byte: Callable[[tuple[int, ...]], float] = lambda axes: 0.0  # in the time that one crosses these axes

    def _shapes(self, values: Sequence[Value], layouts: Sequence[Layout]) -> list[Shape]:
        return [local_shape(v.shape, layout, self.mesh, self.here) for v, layout in zip(values, layouts, strict=True)]

    @functools.cached_property
    def operand_shapes(self) -> list[Shape]:
        return self._shapes(self.node.operands, self.strategy.operands)

    @functools.cached_property
    def result_shapes(self) -> list[Shape]:
        return self._shapes(self.node.results, self.strategy.results)

    @functools.cached_property
    def exchanges(self) -> Exchanges:
        declared = self.strategy.rule.implementation.exchanges
        forward, backward = declared(self) if declared else ((), ())
        return [t for t in forward if t.group.size > 1], [t for t in backward if t.group.size > 1]

    @property
    def is_empty(self) -> bool:
        """Whether some factor was too short to reach this rank."""
        wholes = [value.shape for value in (*self.node.operands, *self.node.results)]
        parts = [*self.operand_shapes, *self.result_shapes]
        return any(0 in part and 0 not in whole for part, whole in zip(parts, wholes, strict=True))

    def group(self, *names: str) -> Group:
        """The ranks between which these factors are split."""
        return self.groups(self.strategy.axes(*names))

    def indices(self, name: str, extent: int) -> range:
        """This rank's part of a contiguous factor."""
        return _indices(extent, self.strategy.axes(name), self.mesh, self.here)

    def sizes(self, name: str, extent: int) -> list[int]:
        """The length of that part on each rank of the factor's group."""
        sizes = [extent]
        for axis in self.strategy.axes(name):
            sizes = [part for size in sizes for part in chunk_sizes(size, self.mesh.shape[axis])]
        return sizes


@cached
def _indices(extent: int, axes: tuple[int, ...], mesh: Mesh, here: Coordinates) -> range:
    whole = Split(0, 1, extent)
    layout: Layout = tuple(whole if axis in axes else REPLICATED for axis in range(len(here)))
    return held(layout, mesh, here).get(whole, span(0, extent))


def unconnected_groups(mesh: Mesh, here: Coordinates) -> Groups:
    """Groups for planning, which know a rank's place and have no processes."""

    @functools.cache
    def group(axes: tuple[int, ...]) -> Group:
        size, index = 1, 0
        for axis in axes:
            size, index = size * mesh.shape[axis], index * mesh.shape[axis] + here[axis]
        return Group(tuple(mesh.names[axis] for axis in axes), size, index)

    return group


def planned_share(node: Node, strategy: Strategy, mesh: Mesh, rank: int = 0) -> Share:
    here = coordinates(mesh, rank)
    return Share(node, strategy, mesh, here, unconnected_groups(mesh, here))


def whole_share(node: Node, rule: Rule) -> Share:
    """All of the work, on a single device."""
    whole: tuple[Layout] = ((REPLICATED,),)
    strategy = Strategy(rule, (REPLICATED,), whole * len(node.operands), whole * len(node.results))
    return planned_share(node, strategy, Mesh(alone=1))

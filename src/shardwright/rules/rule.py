"""A rule names the factors of an operator's dimensions, as an einsum does.

Splitting a factor splits every tensor that has it. A result that lacks it is a partial sum, and an operand that lacks
it gets a partial gradient. Strategies, local shapes and both directions' collectives all follow from that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardwright.graph.ir import Node, Op, Value
from shardwright.rules.implementation import Backward, Implementation


class Factor(NamedTuple):
    """A part of a dimension. An axis given to any of its names splits it; with no name it stays whole."""

    names: tuple[str, ...]
    size: int


Dim = tuple[Factor, ...]  # outermost first
Dims = tuple[Dim, ...]
# What a factor means to a recipe. The batch and the sequence need no entry: they spread from inputs and attention.
Role = Literal[
    "heads", "classes", "patches", "experts", "routes", "own routes", "ring", "panels", "grid row", "grid column"
]
# Between ranks that each have a call of their own. It splits only weights, and each rank works for all.
OWN_ROUTES: Role = "own routes"
# An axis given to one of these carries the implementation's own pipeline of transfers.
PIPELINES: frozenset[Role] = frozenset({"routes", OWN_ROUTES, "ring", "panels", "grid row", "grid column"})


@dataclass(frozen=True, eq=False)
class Rule:
    operands: Sequence[Dims]
    results: Sequence[Dims]
    name: str = ""  # tells an operator's implementations apart
    flops: float = 0  # of the whole forward; zero for operators that memory traffic bounds
    rate: float = 1.0  # of its arithmetic, as a share of a large product's
    roles: Mapping[str, Role] = field(default_factory=dict)  # by the factor's name
    looks_up: bool = False  # reads only some rows of its first operand
    contiguous: frozenset[str] = frozenset()  # factors of which a rank needs one unbroken range
    combined: frozenset[str] = frozenset()  # factors over which ranks communicate, so that no result is partial
    admits: Callable[[Mapping[str, tuple[int, ...]]], bool] | None = None  # given each name's axes
    assumes: str = ""  # of the data, in its costs
    implementation: Implementation = Implementation()  # noqa: RUF009

    def but(self, **changes: Any) -> "Rule":
        return dataclasses.replace(self, **changes)

    def implemented(self, forward: Op | None = None, backward: Backward = "traced", **rest: Any) -> "Rule":
        return self.but(implementation=Implementation(forward, backward, **rest))

    def keep_whole(self, *names: str) -> "Rule":
        def without(dims: Dims) -> Dims:
            return tuple(
                tuple(Factor(tuple(n for n in f.names if n not in names), f.size) for f in dim) for dim in dims
            )

        return self.but(operands=[without(dims) for dims in self.operands], results=[without(r) for r in self.results])

    @property
    def heavy(self) -> bool:
        """Products and look-ups decide a plan; the other operators follow them."""
        return bool(self.flops or self.looks_up)

    @property
    def eager(self) -> bool:
        """Whether it runs under autograd on each step."""
        return self.implementation.backward in ("autograd", "opaque")

    @property
    def opaque(self) -> bool:
        return self.implementation.backward == "opaque"

    @property
    def is_cheap(self) -> bool:
        """To run again. An eager implementation may wait for the host, or for other ranks."""
        return not self.heavy and not self.eager

    @property
    def sends_panels(self) -> bool:
        """Such a rule gives one name to factors that have nothing else in common."""
        return not PIPELINES.isdisjoint(self.roles.values())

    @property
    def entangled(self) -> frozenset[str]:
        """The factors whose elements meet, or whose places matter. Along any other they may come in any order."""
        return self.contiguous | self.combined | {name for name, role in self.roles.items() if role in PIPELINES}

    def factor_at(self, tensor: int, dim: int) -> str:
        """The name of the outermost factor of a dimension that can be split."""
        return next(name for name, place in self.places[tensor].items() if place.dim == dim)

    @functools.cached_property
    def places(self) -> list[dict[str, "Place"]]:
        """For each operand and then each result, where its named factors are."""
        return [_places(dims) for dims in (*self.operands, *self.results)]

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: place.size for places in reversed(self.places) for name, place in places.items()}


class Place(NamedTuple):
    dim: int
    outer: int
    size: int


def _places(dims: Dims) -> dict[str, Place]:
    return {
        name: Place(index, math.prod(before.size for before in dim[:position]), factor.size)
        for index, dim in enumerate(dims)
        for position, factor in enumerate(dim)
        for name in factor.names
        if factor.size > 1 and all(other.size for other in dim)
    }


def named(name: str | None, size: int) -> Factor:
    return Factor((name,) if name else (), size)


def labelled(value: Value, names: Sequence[str | None]) -> Dims:
    """One factor for each dimension. Those of size 1 are broadcast, and so never split."""
    return tuple((named(name, size),) for name, size in zip(names, value.shape, strict=True))


def from_labels(node: Node, operands: Iterable[Sequence[str | None]], result: Sequence[str | None]) -> Rule:
    """Labels for each operand, and those that all the results share."""
    return Rule(
        [labelled(operand, names) for operand, names in zip(node.operands, operands, strict=True)],
        [labelled(value, result) for value in node.results],
    )


def dim_names(ndim: int, whole: Iterable[int] = ()) -> list[str | None]:
    kept = {dim % ndim for dim in whole} if ndim else set()
    return [None if dim in kept else f"d{dim}" for dim in range(ndim)]


def trailing(names: Sequence[str | None], value: Value) -> list[str | None]:
    """The names that a broadcast operand has."""
    return list(names[len(names) - value.ndim :])


def elementwise(node: Node, whole: Iterable[int] = ()) -> Rule:
    """Dimensions line up from the right, and all but the `whole` ones pass through."""
    names = dim_names(node.result.ndim, whole)
    return from_labels(node, [trailing(names, operand) for operand in node.operands], names)


def all_whole(node: Node) -> Rule:
    """Every rank runs all of it."""
    operands, results = ([labelled(v, [None] * v.ndim) for v in values] for values in (node.operands, node.results))
    return Rule(operands, results)

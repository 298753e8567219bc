"""Which cuts each node could use, and what they mean: the batch, the sequence, a pin.

A reshape shows that a dimension has factors, such as heads. Spreading splits through the rules tells every other node.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from shardwright.graph.ir import Node, Value, signature, touching
from shardwright.graph.model import fork, parameter
from shardwright.layout.layout import Layout, Split
from shardwright.layout.mesh import Mesh
from shardwright.rules.registry import rules_for
from shardwright.rules.rule import OWN_ROUTES, Rule
from shardwright.rules.strategy import Cut, Strategy, cut_for
from shardwright.search.forks import Prepared
from shardwright.search.request import Decision, Precedent

Tag = Literal["useful", "batch", "sequence", "experts"] | int  # or the mesh axis of a pin that has spread here
Reach = dict[Value, set[Split]]
MAX_CUTS = 3  # of one factor, besides the plain one and those with a meaning


class Option(NamedTuple):
    rule: Rule
    cut: Cut
    tags: frozenset[Tag]


class Kind(NamedTuple):
    """All that decides a node's strategies. The nodes of repeated blocks have equal kinds."""

    shape: int  # numbers the distinct signatures
    role: Literal["operator", "fork", "parameter", "whole", "beside loss"]
    reach: tuple[frozenset[tuple[Split, Tag]], ...]  # for each operand and result
    weights: tuple[bool, ...]  # for each operand and result: whether it is made of parameters alone
    following: bool
    is_plain: bool  # a parameter that only plain Python reads
    pin: Layout | None
    storage: Layout | None
    decision: Decision | None


class Propagation:
    def __init__(self, prepared: Prepared, precedent: Precedent | None, mesh: Mesh) -> None:
        """The mesh matters only if there are pins."""
        self.prepared, self.graph = prepared, prepared.graph
        self.weights = self.graph.weights()
        self._shapes: dict[Node, int] = {}
        self.examples: list[Node] = []
        numbers: dict[Hashable, int] = {}
        for node in self.graph.nodes:
            self._shapes[node] = numbers.setdefault(signature(node), len(numbers))
            self.examples += [node] * (len(numbers) - len(self.examples))
        self.rules = [rules_for(node) for node in self.examples]
        self._touching = touching(self.graph.nodes)
        self._across: dict[tuple[int, int, Split], list[tuple[int, Split]]] = {}

        self.labels = self.graph.labels()
        self.heavy = [node for node in prepared.planned if self.rules_of(node)[0].heavy]
        self.pins = {value: pin.layout(value, mesh) for value, pin in prepared.pins.items()}
        reach: dict[Tag, Reach] = {"useful": self._spread(self._factors_of_products())}
        reach |= {"batch": self._spread(self._batches()), "sequence": self._spread(self._queries())}
        reach["experts"] = self._spread(self._experts())
        self.has_experts = bool(reach["experts"])
        for axis in range(len(mesh.shape)):
            reach[axis] = self._spread(self._pinned_splits(axis, reach["useful"]))
        tagged: dict[Value, set[tuple[Split, Tag]]] = {}
        for tag, found in reach.items():
            for value, splits in found.items():
                tagged.setdefault(value, set()).update((split, tag) for split in splits)
        self._tagged = {value: frozenset(pairs) for value, pairs in tagged.items()}
        kinds: dict[Kind, int] = {}
        self.kind_of = {node: kinds.setdefault(self._kind(node, precedent), len(kinds)) for node in prepared.planned}
        self.kinds = list(kinds)
        self._row_cut = functools.cache(self._find_row_cut)

    def shape_of(self, node: Node) -> int:
        return self._shapes[node]

    def rules_of(self, node: Node) -> Sequence[Rule]:
        return self.rules[self._shapes[node]]

    def options(self, kind: Kind) -> Iterator[Option]:
        for rule in (rule for rule in self.rules[kind.shape] if OWN_ROUTES not in rule.roles.values()):
            tags: dict[Cut, set[Tag]] = {Cut(name): set() for name in rule.sizes}
            for index, pairs in enumerate(kind.reach):
                for split, tag in pairs:
                    if cut := cut_for(rule, index, split):
                        tags.setdefault(cut, set()).add(tag)
            counts = Counter[str]()
            for cut in sorted(tags, key=lambda cut: (cut.name, cut.outer, -(cut.size or 1 << 62))):
                counts[cut.name] += 1
                if counts[cut.name] <= MAX_CUTS + 1 or tags[cut] != {"useful"}:
                    yield Option(rule, cut, frozenset(tags[cut]))

    def row_cuts(self, strategies: Mapping[Node, Strategy]) -> dict[Node, Cut]:
        """For the nodes that treat the batch's rows one by one, the cut that parts them."""
        found = ((node, self._row_cut(self.kind_of[node], strategy.rule)) for node, strategy in strategies.items())
        return {node: cut for node, cut in found if cut and node.op is not parameter}

    def replicas(self, kind: int, strategy: Strategy, mesh: Mesh) -> int:
        """The ranks over which a strategy splits the batch's rows."""
        rows = self._row_cut(kind, strategy.rule)
        cuts = ((ranks, c) for ranks, c in zip(mesh.shape, strategy.choices, strict=True) if isinstance(c, Cut))
        return math.prod(ranks for ranks, c in cuts if rows and (c.name, c.outer) == (rows.name, rows.outer))

    def _find_row_cut(self, kind: int, rule: Rule) -> Cut | None:
        options = (o for o in self.options(self.kinds[kind]) if o.rule.name == rule.name and "batch" in o.tags)
        cuts = [option.cut for option in options if option.cut.name not in rule.entangled]
        return min(cuts, key=lambda cut: next(p[cut.name].dim for p in rule.places if cut.name in p), default=None)

    def _kind(self, node: Node, precedent: Precedent | None) -> Kind:
        prepared, values = self.prepared, (*node.operands, *node.results)
        role: Literal["operator", "fork", "parameter", "whole", "beside loss"] = "operator"
        if node in prepared.whole or node in prepared.beside_loss:
            role = "whole" if node in prepared.whole else "beside loss"
        elif node.op in (parameter, fork):
            role = "parameter" if node.op is parameter else "fork"
        return Kind(
            self._shapes[node],
            role,
            tuple(self._tagged.get(value, frozenset()) for value in values),
            tuple(value in self.weights for value in values),
            node in prepared.following,
            role == "parameter" and bool(self.graph.plain) and len(self._touching[node.result]) == 1,
            self.pins.get(node.result),
            precedent.storage[node.result.name] if precedent and role == "parameter" else None,
            precedent.decisions.get(self.labels[node]) if precedent else None,
        )

    def _spread(self, seeds: Iterable[tuple[Value, Split]]) -> Reach:
        reach: Reach = {}
        frontier = list(seeds)
        while frontier:
            value, split = frontier.pop()
            if split not in reach.setdefault(value, set()):
                reach[value].add(split)
                for node, index in self._touching.get(value, ()):
                    values = (*node.operands, *node.results)
                    frontier += [
                        (values[other], found) for other, found in self._through(self._shapes[node], index, split)
                    ]
        return reach

    def _through(self, shape: int, index: int, split: Split) -> list[tuple[int, Split]]:
        key = shape, index, split
        if key not in self._across:
            cuts = [(rule, cut_for(rule, index, split)) for rule in self.rules[shape] if not rule.sends_panels]
            found = (
                (other, cut.at(places[cut.name]))
                for rule, cut in cuts
                for other, places in enumerate(rule.places)
                if cut and cut.name in places and other != index
            )
            self._across[key] = list(dict.fromkeys(found))
        return self._across[key]

    def _factors_of_products(self) -> Iterator[tuple[Value, Split]]:
        """A cut is worth offering to every node only if it is a whole factor of some product."""
        for node in self.heavy:
            for rule in self.rules_of(node):
                for value, places in zip((*node.operands, *node.results), rule.places, strict=True):
                    yield from (
                        (value, Split(*place)) for name, place in places.items() if rule.roles.get(name) != "patches"
                    )

    def _batches(self) -> Iterator[tuple[Value, Split]]:
        rows = self.graph.rows()
        yield from ((x, Split(0, 1, rows)) for x in self.graph.inputs.values() if x.ndim and x.shape[0] == rows > 1)

    def _queries(self) -> Iterator[tuple[Value, Split]]:
        """The sequence is the rows of a product between activations, which is how attention looks however written."""
        for node in self.heavy:
            if node.operands[1:] and self.weights.isdisjoint(node.operands[:2]) and node.result.ndim > 2:
                first, second, *_, result = self.rules_of(node)[0].places
                names = [name for name in first if name in result and name not in second]
                yield from ((node.operands[0], Split(*first[name])) for name in names[-1:])

    def _experts(self) -> Iterator[tuple[Value, Split]]:
        for node in self.heavy:
            places = ((rule, *pair) for rule in self.rules_of(node) for pair in rule.places[0].items())
            yield from (
                (node.operands[0], Split(*place)) for rule, name, place in places if rule.roles.get(name) == "experts"
            )

    def _pinned_splits(self, axis: int, useful: Reach) -> Iterator[tuple[Value, Split]]:
        for value, layout in self.pins.items():
            if isinstance(split := layout[axis], Split):
                yield from ((value, split), (value, Split(split.dim, 1, value.shape[split.dim])))
                yield from ((value, other) for other in useful.get(value, ()) if other.dim == split.dim)

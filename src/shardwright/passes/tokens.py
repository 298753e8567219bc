"""The part of a graph that treats tokens alike, and so can run on any list of them. The rules say which that is."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardwright.graph.ir import Node, Value, op_name, touching
from shardwright.graph.model import Graph, parameter
from shardwright.layout.layout import Shape, Split
from shardwright.passes.domains import is_total
from shardwright.passes.flags import Flags
from shardwright.passes.needs import Needs, unknown_in_advance
from shardwright.rules.attention import attention
from shardwright.rules.registry import is_random, rules_for
from shardwright.rules.strategy import cut_for
from shardwright.symbols import as_key, example, simplified

MOST_COMPARED = 8  # numbers for each token in one value, which the host reads to find equal prefixes
MOST = 0.7  # of the arithmetic. More than a shallow model's last layer, whose padding even a cache doesn't need


class Dims(NamedTuple):
    """Where a tensor has the rows and the positions. They may be one dimension, and a table has no rows."""

    rows: int | None
    positions: int


Tensors = dict[int, Dims]  # of some of a node's operands and results, which count on from the operands


def tokens_of(graph: Graph) -> Shape | None:
    """The rows and positions that its attention has."""
    return next((node["q"].shape[::2] for node in _self_attention(graph)), None)


def has_padding_mask(graph: Graph) -> bool:
    return any(node["keys"] for node in _self_attention(graph))


def may_gain(graph: Graph) -> bool:
    """Whether a call could have padding, or equal prefixes."""
    return any(node["keys"] or (node["causal"] and example(node["q"].shape[0]) > 1) for node in _self_attention(graph))


def _self_attention(graph: Graph) -> Iterator[Node]:
    layers = (node for node in graph.nodes if node.op is attention and node["bias"] is None)
    return (
        node
        for node in layers
        if as_key(node["q"].shape[::2]) == as_key(node["k"].shape[::2]) and example(node["q"].shape[2]) > 1
    )


class _UpToLastRead(Needs):
    """Attention without a mask shows every token. The map itself then drops those after the last that is read."""

    def keys_of(self, node: Node) -> Value | None:
        is_partly_needed = self.found.get(node.result, True)
        return super().keys_of(node) or (self._flags.filled(node["k"].shape[::2], True) if is_partly_needed else None)


class Region:
    """It leaves out padding if most of it can. Or else it is the part before any tokens mix, and shares prefixes."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.flags, self._unknown = graph, Flags(), unknown_in_advance(graph)
        self.tokens = next(_self_attention(graph))["q"].shape[::2]
        alike = self._spread()
        self.nodes, self._needs = self._partly_needed(alike, has_own_stand_ins=False)
        made = graph.dependents({result for node in self.nodes for result in node.results})
        if any(value in made for value, _ in self.entries()):  # which may bring stand-ins in
            self.nodes, self._needs = self._partly_needed(alike, has_own_stand_ins=True)
        self.obstacle = ""  # to leaving padding out
        if _flops(self.nodes) <= MOST * _flops(alike):
            self.nodes, self.obstacle = self._before_mixing(alike), self._reader_of_padding(alike)
        self.attention = [node for node in self.nodes if node.op is attention]
        self.is_causal = all(node["causal"] for node in self.attention)
        self.read, self.shown = None if self.obstacle else self._read(), self._shown()
        # Each copy of a prefix draws random numbers of its own.
        self.contents = self._contents() if self.is_causal and not any(map(is_random, self.nodes)) else None

    @property
    def share(self) -> float:
        """Of the graph's arithmetic that could gain."""
        has_gain = self.attention and (self.read or self.contents)
        return _flops(self.nodes) / _flops(self.graph.nodes) if has_gain else 0.0

    def __str__(self) -> str:
        gains = " and ".join(["padding"] * bool(self.read) + ["repeated prefixes"] * bool(self.contents))
        spared = 1 - self.graph.density
        facts = [f"calls like the example, which spares {spared:.0%} of its work" if spared else "full rows"]
        if self.share:
            facts.append(f"calls leave {gains} out of {self.share:.0%} of the arithmetic")
        if self.obstacle:
            facts.append(f"padding stays, as {self.obstacle}")
        return "; ".join(facts)

    def entries(self) -> list[tuple[Value, Dims]]:
        """The values with tokens that it reads from the rest of the graph."""
        reads = (
            (node.operands[i], dims)
            for node, own in self.nodes.items()
            for i, dims in own.items()
            if i < len(node.operands)
        )
        return list(dict.fromkeys(read for read in reads if self.dims_of(read[0]) != read[1]))

    def dims_of(self, value: Value) -> Dims | None:
        """If the region makes it."""
        node = value.node
        return self.nodes[node][len(node.operands) + node.results.index(value)] if node in self.nodes else None

    def _spread(self) -> dict[Node, Tensors]:
        """From attention, to every node that can be reached without mixing tokens."""
        around = touching(self.graph.nodes)
        weights, found = self.graph.weights(), dict[Node, Tensors]()
        layers = (node for node in _self_attention(self.graph) if as_key(node["q"].shape[::2]) == as_key(self.tokens))
        waiting = [(node, self._in_attention(node)) for node in layers]
        while waiting:
            node, own = waiting.pop()
            if own and node not in found and node.result in self._unknown and node.result not in weights:
                found[node], values = own, (*node.operands, *node.results)
                reached = ((other, at, dims) for i, dims in own.items() for other, at in around[values[i]])
                waiting += [(other, self._across(other, at, dims)) for other, at, dims in reached if other not in found]
        return {node: found[node] for node in self.graph.nodes if node in found}

    def _in_attention(self, node: Node) -> Tensors:
        """A term of the mask has a number for each query, or for each key."""
        return {
            index: Dims(None if as_key(x.shape[0]) == 1 else 0, 3 if as_key(x.shape[2]) == 1 else 2)
            for index, x in enumerate((*node.operands, node.result))
        }

    def _across(self, node: Node, tensor: int, given: Dims) -> Tensors:
        """From where the tokens lie in one of its tensors. Nothing if they meet, or if their places matter."""
        (rows, length), values = self.tokens, (*node.operands, *node.results)
        if node.op in (attention, parameter) or (given.rows is None and as_key(rows) != 1):
            return {}
        rule, is_flat = rules_for(node)[0], given.rows == given.positions
        splits = [
            Split(given.positions, rows if is_flat else 1, length),
            *([] if given.rows is None else [Split(given.rows, 1, rows)]),
        ]
        cuts = [cut for split in splits if (cut := cut_for(rule, tensor, split)) and cut.name not in rule.entangled]
        if len(cuts) < len(splits) or rule.opaque:
            return {}
        found = {}
        for index, (value, places) in enumerate(zip(values, rule.places, strict=True)):
            at = [cut.at(places[cut.name]) for cut in cuts if cut.name in places]
            is_result = index >= len(node.operands)
            if not at and not is_result:
                continue
            if cuts[0].name not in places or (is_result and len(at) < len(cuts)):
                return {}
            dims = found[index] = Dims(at[1].dim if at[1:] else None, at[0].dim)
            extents = [rows * length] if dims.rows == dims.positions else [length, rows][: len(at)]
            are_whole = all(as_key(simplified(value.shape[p.dim] - n)) == 0 for p, n in zip(at, extents, strict=False))
            if not are_whole or (at[1:] and as_key(at[1].outer) != 1):
                return {}
        return found

    def _partly_needed(self, alike: dict[Node, Tensors], has_own_stand_ins: bool) -> tuple[dict[Node, Tensors], Needs]:
        def takes_stand_ins(node: Node, index: int) -> bool:
            return (node in alike and not has_own_stand_ins) or is_total(node, index)

        needs = _UpToLastRead(
            [*self.graph.outputs, *self.graph.updates.values()], self._unknown, self.flags, takes_stand_ins
        )
        for node in reversed(self.graph.nodes):
            needs.follow(node)
        return {node: own for node, own in alike.items() if all(needs.found.get(x, True) for x in node.results)}, needs

    def _before_mixing(self, alike: dict[Node, Tensors]) -> dict[Node, Tensors]:
        before: dict[Node, Tensors] = {}
        for node, own in alike.items():
            read = (x for index, x in enumerate(node.operands) if index in own and own[index].rows is not None)
            if not is_random(node) and all(x.node in before or x not in self._unknown for x in read):
                before[node] = own
        return before

    def _reader_of_padding(self, alike: dict[Node, Tensors]) -> str:
        """The first that is downstream of attention."""
        after = self.graph.dependents({node.result for node in alike if node.op is attention})
        for node in self.graph.nodes:
            reads = (i for i, x in enumerate(node.operands) if x.node in alike and x in after)
            if node not in alike and any(not all(self._needs.by_reader(node, index)) for index in reads):
                return f"{op_name(node.op)} in {node.module or 'the model'} reads every token"
        return "the model returns a value for every token" + ", unless the caller drops it" * self.graph.is_local

    def _read(self) -> Value:
        """A flag for each token whose results are read outside."""
        some = set()
        for node in self.graph.nodes:
            for index, x in enumerate(node.operands):
                if (dims := self.dims_of(x)) and self.nodes.get(node, {}).get(index) != dims:
                    found = (flags for need in self._needs.by_reader(node, index) for flags in need or ())
                    some |= {self._by_token(flags, x, dims) for flags in found}
        return self.flags.any_of(some, self.tokens)

    def _by_token(self, flags: Value, x: Value, dims: Dims) -> Value:
        shape = tuple(size if dim in dims else 1 for dim, size in enumerate(x.shape))
        is_in_order = (dims.rows or 0) <= dims.positions
        if not is_in_order or any(as_key(size) != 1 for dim, size in enumerate(flags.shape) if dim not in dims):
            return self.flags.filled(self.tokens, True)
        return self.flags.reshaped(self.flags.expanded(flags, shape), self.tokens)

    def _shown(self) -> Value:
        everything = self.flags.filled(self.tokens, True)
        some = {self._needs.keys_of(node) or everything for node in self.attention}
        return self.flags.any_of(some or {everything}, self.tokens)

    def _contents(self) -> list[tuple[Value, Dims]] | None:
        """All in which the rows can differ, if the host can read that. A wide value is traced to what it comes from."""
        narrow, waiting = dict[tuple[Value, Dims], None](), self.entries()
        while waiting:
            value, dims = waiting.pop()
            node = value.node
            if dims.rows is None:
                continue
            if value in self._unknown:
                return None
            if math.prod(example(n) for dim, n in enumerate(value.shape) if dim not in dims) <= MOST_COMPARED:
                narrow[value, dims] = None
            elif node and (own := self._across(node, len(node.operands) + node.results.index(value), dims)):
                waiting += [(x, own[index]) for index, x in enumerate(node.operands) if index in own]
            else:
                return None
        return list(narrow) or None


def _flops(nodes: Iterable[Node]) -> float:
    return sum(example(rules_for(node)[0].flops) for node in nodes)

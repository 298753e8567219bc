"""Regions that treat tokens alike and hold wide values, and so can run a slice of tokens at a time in little memory."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from shardwright.graph.ir import Node, Value, users
from shardwright.graph.model import Graph, block_of, parameter
from shardwright.layout.layout import Layout, Split, largest_share
from shardwright.layout.mesh import Mesh
from shardwright.rules.elementwise import with_local_size
from shardwright.rules.registry import is_random
from shardwright.rules.strategy import Cut, Strategy, cut_for
from shardwright.symbols import as_key, example

WIDER = 1.5  # than all that enters and leaves a region, one of its values must be
Tokens = dict[int, Split]  # where they lie in some of a node's operands and results, which count on from the operands


class Region(NamedTuple):
    """Only its last node's result is read outside, and no value inside is resharded."""

    nodes: dict[Node, Tokens]
    drawn_apart: tuple[int, ...]  # the axes whose ranks need random numbers of their own

    @property
    def end(self) -> Node:
        return next(reversed(self.nodes))


def wide_regions(graph: Graph, strategies: Mapping[Node, Strategy], mesh: Mesh) -> list[Region]:
    """Each ends where its result first is narrowest. Ranks find the same ones, whatever their numbers of tokens."""
    readers, weights, found = users(strategies), graph.weights(), dict[Node, tuple[float, Region]]()
    places = {node: place for place, node in enumerate(strategies)}

    def local_bytes(value: Value, layout: Layout) -> float:
        return value.bytes * largest_share(layout, mesh)

    def joined(node: Node, inside: dict[Node, Tokens]) -> Tokens:
        """If all its readers are inside, and take its results as it leaves them."""
        strategy, tokens = strategies[node], Tokens()
        for index, value in enumerate(node.results, len(node.operands)):
            for reader in readers.get(value, ()):
                for at in (at for at, operand in enumerate(reader.operands) if operand is value):
                    split, layout = inside.get(reader, {}).get(at), strategy.results[index - len(node.operands)]
                    tokens = tokens or (_across(node, strategy, index, split) if split else {})
                    if not tokens or as_key((split, strategies[reader].operands[at])) != as_key(
                        (tokens[index], layout)
                    ):
                        return {}
        return tokens

    for end, strategy in strategies.items():
        result = end.result
        if end.packed or result.ndim < 2 or result in weights or end.op is parameter:
            continue
        dim = max(range(result.ndim - 1), key=lambda dim: (example(result.shape[dim]), dim))
        inside, waiting, seen = dict[Node, Tokens](), [(-places[end], end)], {end}
        while waiting:
            node = heapq.heappop(waiting)[1]
            whole = Split(dim, 1, result.shape[dim])
            if tokens := joined(node, inside) if inside else _across(end, strategy, len(end.operands), whole):
                inside[node] = tokens
                for source in (x.node for at, x in enumerate(node.operands) if at in tokens and x not in weights):
                    if (
                        source
                        and source in places
                        and source not in seen
                        and block_of(source.module) == block_of(end.module)
                    ):
                        seen.add(source)
                        heapq.heappush(waiting, (-places[source], source))
        entering = [
            (x, tokens[at], strategies[node].operands[at])
            for node, tokens in inside.items()
            for at, x in enumerate(node.operands)
            if at in tokens and x.node not in inside
        ]
        outer = [local_bytes(result, strategy.results[0]), *(local_bytes(x, layout) for x, _, layout in entering)]
        widest = max((local_bytes(node.result, strategies[node].results[0]) for node in inside), default=-math.inf)
        are_whole = all(as_key(split.size) == as_key(x.shape[split.dim]) for x, split, _ in entering)
        draws = {_split_axes(strategies[node]) for node in inside if is_random(node)}
        has_product = any(strategies[node].rule.flops for node in inside)
        is_narrower = all(outer[0] < found[node][0] for node in inside if node in found)
        if widest > WIDER * max(outer) and are_whole and has_product and len(draws) <= 1 and is_narrower:
            found = {node: earlier for node, earlier in found.items() if node not in inside}
            found[end] = outer[0], Region(dict(reversed(inside.items())), max(draws, default=()))
    return [region for _, region in found.values()]


def _across(node: Node, strategy: Strategy, tensor: int, split: Split) -> Tokens:
    """From where the tokens lie in one of its tensors. Nothing if they meet, or if it needs their places or number."""
    rule = strategy.rule
    forward, backward, *_ = rule.implementation
    if backward != "traced" or forward is with_local_size or rule.looks_up or node.op is parameter:
        return {}
    if not (cut := cut_for(rule, tensor, split)) or cut.name in rule.entangled:
        return {}
    tokens = {index: cut.at(places[cut.name]) for index, places in enumerate(rule.places) if cut.name in places}
    return tokens if all(index in tokens for index in range(len(node.operands), len(rule.places))) else {}


def _split_axes(strategy: Strategy) -> tuple[int, ...]:
    return tuple(axis for axis, choice in enumerate(strategy.choices) if isinstance(choice, Cut))

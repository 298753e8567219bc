"""The search's variables and terms. The periods of a run share their variables, and a term counts once for each."""

import functools
from collections import Counter
from typing import NamedTuple

from shardwright.graph.blocks import folded, runs
from shardwright.graph.ir import Node
from shardwright.graph.model import Graph, block_of
from shardwright.search.propagation import Propagation
from shardwright.search.saved import Kept, Saved

MIN_NODES = 400  # a smaller graph is quick to search whole


class Own(NamedTuple):
    """What a node's own table depends on."""

    kind: int
    kept: Kept


class Edge(NamedTuple):
    source: int  # kinds
    result: int
    target: int
    operand: int
    in_block: bool


class Folding:
    def __init__(self, propagation: Propagation, saved: Saved) -> None:
        self.propagation, self.saved, kinds = propagation, saved, propagation.kind_of

        def describe(node: Node) -> tuple[int, int | None]:
            return propagation.shape_of(node), kinds.get(node)

        self.runs = runs(propagation.graph, describe) if len(kinds) >= MIN_NODES else []
        firsts = {
            node: first
            for run in self.runs
            for period in run.periods
            for node, first in zip(period.nodes, run.periods[0].nodes, strict=True)
        }
        numbers: dict[Node, int] = {}
        self.variables = {node: numbers.setdefault(firsts.get(node, node), len(numbers)) for node in kinds}
        self.kinds = [kinds[node] for node in numbers]  # of each variable
        # An edge from one period to the next leads from the shared output back to the shared input.
        self.terms = Counter[tuple[tuple[int, ...], Own | Edge]]()
        first_alike = functools.cache(self._first_alike)
        for node, kind in kinds.items():
            variable, in_block = self.variables[node], bool(block_of(node.module))
            self.terms[(variable,), Own(kind, saved.of(node))] += 1
            for operand, index in zip(node.operands, first_alike(propagation.shape_of(node)), strict=True):
                if (source := operand.node) and source in kinds:
                    edge = Edge(kinds[source], source.results.index(operand), kind, index, in_block)
                    self.terms[(self.variables[source], variable), edge] += 1

    @functools.cached_property
    def graph(self) -> tuple[Graph, dict[Node, Node]]:
        return folded(self.propagation.graph, self.runs)

    def _first_alike(self, shape: int) -> list[int]:
        """For each operand, the first that every strategy treats the same, so that a long stack has one table."""
        firsts: dict[object, int] = {}
        node, rules = self.propagation.examples[shape], self.propagation.rules[shape]
        return [
            firsts.setdefault((v.shape, v.dtype, v.requires_grad, *(rule.operands[index] for rule in rules)), index)
            for index, v in enumerate(node.operands)
        ]

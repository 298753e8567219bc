"""Reorder a padded batch's rows so that ranks get as many real tokens each, since products leave the others out.

Operators that treat the rows one by one take them in the new order, and any other has the caller's order restored.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph
from shardwright.layout.layout import REPLICATED, Layout, Placement, Split
from shardwright.layout.mesh import Mesh
from shardwright.lowering.solution import Solution
from shardwright.rules.attention import attention
from shardwright.rules.balancing import even_order, reordered, restored
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Choice, Strategy, cut_for, make_strategy
from shardwright.symbols import as_key, example

MOST_RESTORED = 4  # times the bytes of a layer's queries: a hidden state is worth moving, but no cache or logits
Rows = dict[int, Split]  # where they lie in some of a node's operands and results, which count on from the operands


def balanced(solution: Solution) -> Solution:
    """With the same sources and layouts of outputs. It is the solution itself where balancing wouldn't pay."""
    planned, mesh = solution.strategies, solution.mesh
    padded = [node for node in planned if node.op is attention and node["keys"] and node["keys"].node not in planned]
    has_micro_batches = solution.staging or solution.positions  # as a whole, or in a piece
    if not padded or has_micro_batches:
        return solution
    keys, queries = padded[0]["keys"], padded[0]["q"]
    ranks = math.prod(mesh.shape[axis] for axis in planned[padded[0]].axes("batch"))
    if not 1 < ranks < example(keys.shape[0]) or keys.shape[0] % ranks:
        return solution
    balancer = _Balancer(solution, keys, ranks)
    moved = sum(node.result.bytes for node in balancer.strategies if node.op is restored)
    if moved > MOST_RESTORED * queries.bytes or not all(node.result in balancer.rows for node in padded):
        return solution
    return replace(solution, graph=balancer.graph(), strategies=balancer.strategies)


class _Balancer:
    """Copies the nodes that change, as the search and the reports go on reading the graph."""

    def __init__(self, solution: Solution, keys: Value, ranks: int) -> None:
        graph, self._solution, self._leading = solution.graph, solution, Split(0, 1, keys.shape[0])
        self.strategies: dict[Node, Strategy] = {}
        self.rows: dict[Value, Split] = {}  # of the values whose copies are reordered
        self._copies: dict[Value, Value] = {}
        self._ends = {*graph.outputs, *graph.updates.values()}  # each is a fork's only result
        self._nodes = [Node(even_order, (keys, ranks), {}, [Value(keys.shape[:1], torch.int64)])]
        self._order, self._made = self._nodes[0].result, dict[Hashable, Value]()
        for node, strategy in solution.strategies.items():
            self.strategies[self._planned(node, strategy)] = strategy

    def graph(self) -> Graph:
        graph, copies = self._solution.graph, self._copies
        unplanned = [node for node in graph.nodes if node not in self._solution.strategies]
        return replace(
            graph,
            nodes=[*unplanned, *self._nodes, *self.strategies],
            outputs=[copies.get(output, output) for output in graph.outputs],
            updates={name: copies.get(update, update) for name, update in graph.updates.items()},
        )

    def _planned(self, node: Node, strategy: Strategy) -> Node:
        rows = self._rows_of(node, strategy)
        if not rows and self._copies.keys().isdisjoint(node.operands):
            return node
        operands = [
            self._operand(x, rows.get(index), layout, node.module)
            for index, (x, layout) in enumerate(zip(node.operands, strategy.operands, strict=True))
        ]
        copy = _copy(node, operands)
        self._copies.update(zip(node.results, copy.results, strict=True))
        self.rows |= {x: rows[index] for index, x in enumerate(node.results, len(operands)) if index in rows}
        return copy

    def _rows_of(self, node: Node, strategy: Strategy) -> Rows:
        """Nothing if it must have the caller's order. The new one begins where the batch first meets a parameter."""
        operands, planned = list(enumerate(node.operands)), self._solution.strategies
        already_reordered = {index: self.rows[x] for index, x in operands if x in self.rows}
        leads = already_reordered or {index: self._leading for index, x in operands if self._is_batch(x)}
        if not leads or strategy.rule.implementation.deferred or node.result in self._ends:
            return {}
        rows = _one_by_one(node, *next(iter(leads.items())))
        must_be_reordered = {index: rows[index] for index, x in operands if index in rows and x.node in planned}
        return rows if as_key(tuple(must_be_reordered.items())) == as_key(tuple(already_reordered.items())) else {}

    def _is_batch(self, value: Value) -> bool:
        return value.node not in self._solution.strategies and as_key(value.shape[:1]) == as_key((self._leading.size,))

    def _operand(self, value: Value, rows: Split | None, layout: Layout, module: str) -> Value:
        if value.node not in self._solution.strategies:
            return self._reordered(value, rows) if rows else value
        if rows or value not in self.rows:
            return self._copies.get(value, value)
        if (key := (value, as_key(layout))) not in self._made:
            args = self._copies[value], self._order, *self.rows[value]
            node = Node(restored, args, {}, [Value.like(value)], module)
            self.strategies[node], self._made[key] = _with_all_rows(node, layout, self._solution.mesh), node.result
        return self._made[key]

    def _reordered(self, value: Value, split: Split) -> Value:
        """A value that needs no parameter. Reordering its sources lets each rank make its own rows alone."""
        if (key := (value, as_key(split))) in self._made:
            return self._made[key]
        node = value.node
        if node and (rows := _one_by_one(node, len(node.operands) + (index := node.results.index(value)), split)):
            copy = _copy(node, [self._reordered(x, rows[i]) if i in rows else x for i, x in enumerate(node.operands)])
        else:
            copy, index = Node(reordered, (value, self._order, *split), {}, [Value.like(value)]), 0
        self._nodes.append(copy)
        return self._made.setdefault(key, copy.results[index])


def _one_by_one(node: Node, tensor: int, split: Split) -> Rows:
    """Given where the rows lie in one of its tensors. Nothing if they meet, or if their places matter."""
    rule = rules_for(node)[0]
    if not (cut := cut_for(rule, tensor, split)) or cut.name in rule.entangled:
        return {}
    return {index: cut.at(places[cut.name]) for index, places in enumerate(rule.places) if cut.name in places}


def _copy(node: Node, operands: list[Value]) -> Node:
    results = [Value.like(result, result.name) for result in node.results]
    return Node(node.op, *node.arguments_with(operands), results, node.module, node.packed)


def _with_all_rows(node: Node, wanted: Layout, mesh: Mesh) -> Strategy:
    """Axes that would split the rows split the features meanwhile, so that a rank holds and sends only its share."""
    (rule,), features = rules_for(node), node.result.ndim - 1

    def choice(placement: Placement, for_rows: Choice) -> Any:
        if not isinstance(placement, Split):
            return placement
        return for_rows if placement.dim == node["dim"] else cut_for(rule, 0, placement)

    options: list[Choice | None] = [cut_for(rule, 0, Split(features, 1, node.result.shape[features])), REPLICATED]
    found = (make_strategy(node, rule, tuple(choice(p, each) for p in wanted), mesh) for each in options if each)
    return next(filter(None, found))

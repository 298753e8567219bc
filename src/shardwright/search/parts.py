"""A model as a row of parts, between which a pipeline may be cut, and what each part costs."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.graph.ir import Node
from shardwright.graph.model import block_of, fork, parameter
from shardwright.layout.layout import largest_share
from shardwright.lowering.solution import held_for
from shardwright.lowering.staging import part_of, part_with
from shardwright.search.elimination import Table
from shardwright.search.problem import Cost, Problem
from shardwright.search.propagation import Propagation

SLOWEST = 8  # cuts minimise the sum of the chunks' costs to this power: nearly the largest, with ties to the evenest
WITH_THE_WORK = (Cost.EXPOSED, Cost.REPLAY, Cost.SELECTIVE_REPLAY)


class Priced(NamedTuple):
    """For the whole batch, and one choice of strategies."""

    costs: Table  # by part and kind
    operators: Table
    outputs: Table  # the bytes of those that outlive their micro-batch
    replicas: int  # the ranks that share a micro-batch's rows


class Parts:
    """The blocks and the other modules with parameters, in the order in which they run."""

    def __init__(self, propagation: Propagation) -> None:
        graph, numbers, latest = propagation.graph, dict[str, int](), 0
        holders, self._graph = dict.fromkeys(map(part_with, graph.parameters)), graph
        self._numbers: dict[Node, int] = {}  # of the part that each node counts towards
        for node in propagation.prepared.planned:
            name = part_of(node.module)
            if node.op not in (parameter, fork) and (name in holders or block_of(name)) and not graph.plain:
                latest = max(latest, numbers.setdefault(name, len(numbers)))
            self._numbers[node] = latest
        for name in holders:
            numbers.setdefault(name, len(numbers))
        self._numbers |= {
            value.node: numbers[part_with(value.name)] for value in graph.parameters.values() if value.node
        }
        self.names = list(numbers) or [""]
        self.are_blocks = np.array([bool(block_of(name)) for name in self.names])

    def priced(self, problem: Problem, chosen: Sequence[int], totals: Table) -> Priced:
        propagation, count = problem.propagation, len(self.names)
        costs, operators, outputs = np.zeros((count, len(Cost))), np.zeros(count), np.zeros(count)
        strategies, saved = problem.strategies(chosen), problem.folding.saved
        examples = {variable: node for node, variable in problem.folding.variables.items()}
        columns = {
            v: problem.node_table(node, saved.of(node), [strategies[node]])[:, 0] for v, node in examples.items()
        }
        for node, variable in problem.folding.variables.items():
            costs[self._numbers[node]] += columns[variable]
            operators[self._numbers[node]] += node.op not in (parameter, fork) and columns[variable][Cost.COMPUTE] > 0
        whole = propagation.prepared.whole if problem.calls > 1 else set()  # which pile up, call by call
        for node in (propagation.prepared.beside_loss | whole) & strategies.keys():
            value, layout = held_for(node.result, strategies) or (node.result, strategies[node].results[0])
            outputs[self._numbers[node]] += value.bytes * largest_share(layout, problem.mesh)
        for kind in Cost:  # what the edges add goes with the weights, or the work, or the blocks
            by = costs[:, Cost.COMPUTE if kind in WITH_THE_WORK else Cost.STATE_BYTES]
            by = costs[:, Cost.BLOCK_BYTES] if kind == Cost.SELECTIVE_BYTES else by
            costs[:, kind] += max(0.0, totals[kind] - costs[:, kind].sum()) * by / max(by.sum(), 1e-30)
        kinds = problem.folding.kinds
        replicas = (propagation.replicas(kinds[v], strategies[node], problem.mesh) for v, node in examples.items())
        return Priced(costs, operators, outputs, max(replicas, default=1))

    def cut(self, costs: list[Table]) -> tuple[tuple[str, ...], ...]:
        """Into even chunks. `costs` has what each part would cost in each chunk."""
        count = len(self.names)
        best, choices, is_empty = np.array([0.0, *[math.inf] * count]), list[Table](), np.tri(count + 1, dtype=bool)
        for chunk in costs:
            sums = np.concatenate([[0], np.cumsum(chunk / max(costs[0].sum() / len(costs), 1e-30))])
            totals = np.where(is_empty, math.inf, best[:, None] + (sums[None] - sums[:, None]) ** SLOWEST)
            best, choices = totals.min(0), [totals.argmin(0), *choices]
        ends = list(itertools.accumulate(choices, lambda end, starts: int(starts[end]), initial=count))
        return tuple(tuple(self.names[start:end]) for start, end in itertools.pairwise(ends[::-1]))

    def homes(self, stages: Sequence[int]) -> dict[str, int]:
        """Each parameter's stage, given each part's. A tied one is stored with the first of its modules."""
        named, position = self._graph.parameters, {name: index for index, name in enumerate(self.names)}
        last_first = sorted(named, key=lambda name: -position[part_with(name)])
        firsts = {named[name]: int(stages[position[part_with(name)]]) for name in last_first}
        return {name: firsts[value] for name, value in named.items() if value.ndim and value.bytes}

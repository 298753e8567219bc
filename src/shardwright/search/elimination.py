"""Minimise a sum of cost tables exactly, by eliminating one variable at a time.

A model's graph is nearly a chain, so no step joins more than a few variables. The order is worked out once, and steps
on the same tables, as in repeated blocks, are done once.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.search.integer_program import Term, solve_integer_program

Table = NDArray[np.float64]
Placed = tuple[int, tuple[int, ...]]  # a table, and the position in a step of each of its variables
MAX_ENTRIES = 3e8  # of one step's joint table; a wider problem goes to HiGHS
MAX_AT_ONCE = 1 << 18


class _Step(NamedTuple):
    variable: int  # at position 0
    others: tuple[int, ...]
    table: int  # the result


class Elimination:
    def __init__(self, sizes: Sequence[int], terms: Sequence[Term], table_count: int) -> None:
        self._sizes, self._given = sizes, table_count
        self._plan(terms, max_degree=len(sizes))
        if self.work > MAX_ENTRIES:
            self._plan(terms, max_degree=2)

    @property
    def is_narrow(self) -> bool:
        return not self._rest

    def _plan(self, terms: Sequence[Term], max_degree: int) -> None:
        sizes = self._sizes
        # A variable with one value is in no table's scope: `solve` drops its dimension.
        live = {i: (tuple(v for v in scope if sizes[v] > 1), table) for i, (scope, table) in enumerate(terms)}
        touching: list[list[int]] = [[] for _ in sizes]
        neighbours: list[set[int]] = [set() for _ in sizes]
        for index, (scope, _) in live.items():
            for variable in scope:
                touching[variable].append(index)
                neighbours[variable].update(other for other in scope if other != variable)

        def cost(variable: int) -> tuple[int, int, int]:
            around = neighbours[variable]
            return len(around), sizes[variable] * math.prod([sizes[v] for v in around]), variable

        self._steps: list[_Step] = []
        self._joins: dict[tuple[Placed, ...], int] = {}
        self.work = 0
        current = {variable: cost(variable) for variable, size in enumerate(sizes) if size > 1}
        queue = sorted(current.values())
        while queue and queue[0][0] <= max_degree:
            entry = heapq.heappop(queue)
            if current.get(variable := entry[2]) != entry:
                continue
            del current[variable]
            others = tuple(sorted(neighbours[variable]))
            positions = {v: position for position, v in enumerate((variable, *others))}
            joined = [live.pop(index) for index in touching[variable] if index in live]
            join = tuple(sorted((table, tuple([positions[v] for v in scope])) for scope, table in joined))
            table = self._joins.setdefault(join, self._given + len(self._joins))
            index = len(terms) + len(self._steps)
            live[index] = others, table
            self._steps.append(_Step(variable, others, table))
            self.work = max(self.work, entry[1])
            for other in others:
                touching[other].append(index)
                neighbours[other] = (neighbours[other] | neighbours[variable]) - {other, variable}
                current[other] = cost(other)
                heapq.heappush(queue, current[other])
        self._rest = [term for term in live.values() if term[0]]

    def solve(self, given: Sequence[Table]) -> list[int]:
        """The best value of each variable. Ties go to the lowest."""
        tables, joins = [table.squeeze() for table in given], list(self._joins)
        for join in joins:
            tables.append(_least_over_first([_aligned(tables[table], positions) for table, positions in join]))
        chosen = [0] * len(self._sizes)
        if self._rest:
            for variable, value in solve_integer_program(self._rest, tables).items():
                chosen[variable] = value
        best: dict[tuple[int, ...], int] = {}
        for variable, others, table in reversed(self._steps):
            key = table, *[chosen[other] for other in others]
            if key not in best:
                index: tuple[Any, ...] = (slice(None), *key[1:])
                costs = sum(
                    tables[t][tuple([index[p] for p in positions])] for t, positions in joins[table - self._given]
                )
                best[key] = int(np.argmax(costs <= np.min(costs) * (1 + 1e-12)))
            chosen[variable] = best[key]
        return chosen


def _aligned(table: Table, positions: tuple[int, ...]) -> Table:
    """The table with its variables in order, and a dimension of 1 for each that it lacks before its last."""
    shape = [1] * (max(positions) + 1)
    for position, size in zip(positions, table.shape, strict=True):
        shape[position] = size
    return table.transpose(np.argsort(positions)).reshape(shape)


def _least_over_first(tables: list[Table]) -> Table:
    ndim = max(table.ndim for table in tables)
    tables = sorted((t.reshape(t.shape + (1,) * (ndim - t.ndim)) for t in tables), key=lambda table: table.size)
    size, *rest = np.broadcast_shapes(*(table.shape for table in tables))
    least, rows = np.full(rest, np.inf), max(1, MAX_AT_ONCE // math.prod(rest))
    for start in range(0, size, rows):
        first, *others = (table[start : start + rows] for table in tables)
        np.minimum(least, sum(others, first).min(axis=0), out=least)
    return least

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

Table = NDArray[np.float64]
Term = tuple[tuple[int, ...], int]  # its variables, and the index of its table
Placed = tuple[int, tuple[int, ...]]  # a table, and the position in a step of each of its variables
MAX_DEGREE = 24  # no budget allows a step with more neighbours
MAX_AT_ONCE = 1 << 18


class _Removal(NamedTuple):
    variable: int  # at position 0
    others: tuple[int, ...]
    table: int  # the result


class Elimination:
    def __init__(self, sizes: Sequence[int], terms: Sequence[Term], table_count: int, budget: float) -> None:
        """If the steps would have more entries than the budget, only the simple ones are taken, and `rest` is left."""
        self._sizes, self._given = sizes, table_count
        self.rest: list[Term] = []
        self._plan(terms, MAX_DEGREE, budget)
        if self.rest:
            self._plan(terms, 2, budget)

    def _plan(self, terms: Sequence[Term], max_degree: int, budget: float) -> None:
        sizes = self._sizes
        # A variable with one value is in no table's scope: `solve` drops its dimension.
        live = {i: (tuple(v for v in scope if sizes[v] > 1), table) for i, (scope, table) in enumerate(terms)}
        touching: list[list[int]] = [[] for _ in sizes]
        neighbours: list[set[int]] = [set() for _ in sizes]
        for index, (scope, _) in live.items():
            for variable in scope:
                touching[variable].append(index)
                neighbours[variable].update(other for other in scope if other != variable)

        def cost(variable: int) -> tuple[int, float, int]:
            around = neighbours[variable]
            entries = math.prod([sizes[v] for v in around]) if len(around) <= MAX_DEGREE else math.inf
            return len(around), sizes[variable] * entries, variable

        self._steps: list[_Removal] = []
        self._joins: dict[tuple[Placed, ...], int] = {}
        current = {variable: cost(variable) for variable, size in enumerate(sizes) if size > 1}
        queue = sorted(current.values())
        while queue and queue[0][0] <= max_degree:
            entry = heapq.heappop(queue)
            if current.get(variable := entry[2]) != entry:
                continue
            del current[variable]
            others = tuple(sorted(neighbours[variable]))
            positions = {v: position for position, v in enumerate((variable, *others))}
            joined = {index: live[index] for index in touching[variable] if index in live}
            join = tuple(sorted((table, tuple([positions[v] for v in scope])) for scope, table in joined.values()))
            if join not in self._joins and (budget := budget - entry[1]) < 0:
                break
            for index in joined:
                del live[index]
            table = self._joins.setdefault(join, self._given + len(self._joins))
            index = len(terms) + len(self._steps)
            live[index] = others, table
            self._steps.append(_Removal(variable, others, table))
            for other in others:
                touching[other].append(index)
                neighbours[other] |= neighbours[variable]
                neighbours[other] -= {other, variable}
                current[other] = cost(other)
                heapq.heappush(queue, current[other])
        self.rest = [term for term in live.values() if term[0]]

    def solve(self, given: Sequence[Table]) -> list[int]:
        """The best value of each variable. Ties go to the lowest."""
        return self.completed(self.joined(given), [0] * len(self._sizes))

    def joined(self, given: Sequence[Table]) -> list[Table]:
        """The given tables, and then the steps' results."""
        tables = [table.squeeze() for table in given]
        for join in self._joins:
            tables.append(_least_over_first([_aligned(tables[table], positions) for table, positions in join]))
        return tables

    def completed(self, tables: Sequence[Table], chosen: list[int]) -> list[int]:
        """Fill in the best values of the eliminated variables, given those of the rest."""
        joins = list(self._joins)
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

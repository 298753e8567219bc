"""Minimise a sum of tables that is too wide to eliminate, in bounded time, and say how far off the result may be.

A few variables, such as the weights of an unrolled loop, tie all the others together. With those hubs fixed the rest is
solved exactly, and then each hub takes its best value, and so on. Letting each table choose its own hubs gives a bound.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.search.elimination import Elimination, Table, Term

SWEEPS = 4
Restriction = tuple[int, tuple[int | None, ...]]  # a table, and the hub in each of its dimensions that has one


class Solver:
    def __init__(self, sizes: Sequence[int], terms: Sequence[Term], table_count: int, budget: float) -> None:
        self._sizes, self._outer = sizes, Elimination(sizes, terms, table_count, budget)
        self.is_exact, self._terms = not self._outer.rest, self._outer.rest
        degrees = Counter(variable for scope, _ in self._terms for variable in scope)
        ranked, count = sorted(degrees, key=lambda variable: (-degrees[variable], variable)), 0
        while self._terms and (not count or self._inner.rest):
            count += 1 + count // 4
            self._condition_on(ranked[:count], ranked[count:], budget / SWEEPS)

    def _condition_on(self, hubs: list[int], others: list[int], budget: float) -> None:
        self._around: dict[int, list[Term]] = {hub: [] for hub in hubs}
        self._others, restrictions, terms = others, dict[Restriction, int](), []
        for scope, table in self._terms:
            restriction = table, tuple(variable if variable in self._around else None for variable in scope)
            terms.append(
                (
                    tuple(v for v in scope if v not in self._around),
                    restrictions.setdefault(restriction, len(restrictions)),
                )
            )
            for hub in self._around.keys() & scope:
                self._around[hub].append((scope, table))
        sizes = [1] * len(self._sizes)
        for variable in others:
            sizes[variable] = self._sizes[variable]
        self._restrictions = list(restrictions)
        self._inner: Elimination = Elimination(sizes, terms, len(restrictions), budget)
        self._inner_terms = terms

    def solve(self, given: Sequence[Table]) -> tuple[list[int], float]:
        """A value for each variable, and the most by which their sum can exceed the least."""
        tables, excess = self._outer.joined(given), 0.0
        chosen = [0] * len(self._sizes)
        if self._terms:
            relaxed = self._relaxed(tables)
            chosen = self._inner.solve(relaxed)
            bound = _total(self._inner_terms, relaxed, chosen)
            for sweep in range(SWEEPS):
                if not self._move_hubs(tables, chosen) and sweep:
                    break
                fixed = [tables[t][_index(hubs, chosen)] for t, hubs in self._restrictions]
                found = self._inner.solve([np.asarray(table) for table in fixed])
                for variable in self._others:
                    chosen[variable] = found[variable]
            excess = max(0.0, _total(self._terms, tables, chosen) - bound)
        return self._outer.completed(tables, chosen), excess

    def _relaxed(self, tables: list[Table]) -> list[Table]:
        """A hub's own cost is shared out among the tables that join it to others."""
        shares = {}
        for hub, terms in self._around.items():
            own = [tables[table] for scope, table in terms if len(scope) == 1]
            shares[hub] = sum(own, np.zeros(self._sizes[hub])) / (len(terms) - len(own) or len(own))
        joined = {hub for hub, terms in self._around.items() if any(len(scope) > 1 for scope, _ in terms)}
        relaxed = []
        for index, hubs in self._restrictions:
            table = tables[index]
            if len(hubs) == 1 and hubs[0] is not None:
                table = shares[hubs[0]] * (hubs[0] not in joined)
            else:
                for dim, at in enumerate(hubs):
                    if at is not None:
                        table = table + shares[at].reshape(-1, *[1] * (len(hubs) - dim - 1))
            relaxed.append(np.asarray(table.min(tuple(dim for dim, at in enumerate(hubs) if at is not None))))
        return relaxed

    def _move_hubs(self, tables: list[Table], chosen: list[int]) -> bool:
        moved = False
        for hub, terms in self._around.items():
            costs = sum(tables[t][_index([None if v == hub else v for v in scope], chosen)] for scope, t in terms)
            best = int(np.argmin(costs))
            moved, chosen[hub] = moved or best != chosen[hub], best
        return moved


def _index(variables: Sequence[int | None], chosen: list[int]) -> tuple[Any, ...]:
    return tuple([slice(None) if variable is None else chosen[variable] for variable in variables])


def _total(terms: Sequence[Term], tables: Sequence[Table], chosen: list[int]) -> float:
    return float(sum(tables[table][_index(scope, chosen)] for scope, table in terms))

"""The search on one mesh as a sum of tables: one for each node's strategy, and one for each edge's reshard."""

import enum
import functools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from shardwright.cost.time import BUCKET_LATENCIES, Prices
from shardwright.cost.update import with_state
from shardwright.graph.ir import Node, Value
from shardwright.graph.model import as_stored, parameter
from shardwright.layout.layout import PARTIAL, Layout, is_chunked, largest_share
from shardwright.layout.mesh import Mesh, coordinates
from shardwright.layout.reshard import backward_path, forward_path
from shardwright.rules.strategy import Share, Strategy, unconnected_groups
from shardwright.search.candidates import Candidates
from shardwright.search.conditioning import Solver
from shardwright.search.elimination import Table, Term
from shardwright.search.folding import Edge, Folding, Own
from shardwright.search.propagation import Kind
from shardwright.search.request import Request
from shardwright.search.saved import Kept

FORBIDDEN = 1e6  # seconds
ENTRIES, ENTRIES_PER_AXIS = 6e5, 8  # that one solve may add up, as strategies multiply with each axis


class Cost(enum.IntEnum):
    """The rows of every table. The search weighs them differently as it looks for a plan that fits."""

    COMPUTE = 0
    EXPOSED = 1  # communication that nothing hides
    HIDEABLE = 2  # weights and their gradients travel under computation, if there is enough of it
    REGATHER_EXPOSED = 3
    REGATHER_HIDEABLE = 4
    REPLAY = 5  # running the blocks' forward again
    STATE_BYTES = 6  # parameters, gradients and the optimizer's state
    GATHERED_BYTES = 7  # weights kept from forward for backward
    BLOCK_BYTES = 8  # activations that recomputation drops
    BOUNDARY_BYTES = 9  # those that it keeps in their place
    OTHER_BYTES = 10
    SELECTIVE_REPLAY = 11  # running again only what lies between the blocks' products
    SELECTIVE_BYTES = 12  # what is kept then
    CROWDING = 13  # compute, times the square of the ranks that it has for each of the batch's rows


class Problem:
    def __init__(self, folding: Folding, request: Request, mesh: Mesh) -> None:
        self.folding, self.propagation, self.request, self.mesh = folding, folding.propagation, request, mesh
        self.graph, self.calls = self.propagation.graph, request.calls(self.propagation.graph, mesh)
        self.prices = Prices(request.cluster, mesh, self.graph.density)
        self.candidates = Candidates(self.propagation, request, mesh)
        self._groups = unconnected_groups(mesh, coordinates(mesh, 0))
        self._rows = self.graph.rows()
        self._reshard = functools.cache(self._price_reshard)
        self._options = [self.candidates.strategies(kind) for kind in self.propagation.kinds]
        self.tables: list[Table] = []
        self.terms: list[Term] = []
        numbers: dict[Hashable, int] = {}
        table_of = functools.cache(self._table)
        for (scope, key), count in folding.terms.items():
            is_loop = len(set(scope)) < len(scope)
            if (key, count, is_loop) not in numbers:
                numbers[key, count, is_loop] = len(self.tables)
                self.tables.append(count * (table_of(key).diagonal(0, 1, 2) if is_loop else table_of(key)))
            self.terms.append((scope[:1] if is_loop else scope, numbers[key, count, is_loop]))
        self.sizes = [len(self._options[kind]) for kind in folding.kinds]
        budget = ENTRIES * ENTRIES_PER_AXIS ** sum(size > 1 for size in mesh.shape)
        self.solver = Solver(self.sizes, self.terms, len(self.tables), budget)

    def weighed(self, weights: Table) -> list[Table]:
        return [(weights @ table.reshape(len(Cost), -1)).reshape(table.shape[1:]) for table in self.tables]

    def solve(self, weights: Table) -> tuple[list[int], float]:
        return self.solver.solve(self.weighed(weights))

    def totals(self, chosen: list[int]) -> Table:
        counts = Counter((table, *[chosen[variable] for variable in scope]) for scope, table in self.terms)
        return sum(
            (n * self.tables[table].T[tuple(at[::-1])] for (table, *at), n in counts.items()), np.zeros(len(Cost))
        )

    def strategies(self, chosen: Sequence[int]) -> dict[Node, Strategy]:
        """For every planned node of the whole graph."""
        picked = [self._options[kind][choice] for kind, choice in zip(self.folding.kinds, chosen, strict=True)]
        return {node: picked[variable] for node, variable in self.folding.variables.items()}

    def _table(self, key: Own | Edge) -> Table:
        if isinstance(key, Edge):
            return self._edge_table(key)
        node = self.propagation.examples[self.propagation.kinds[key.kind].shape]
        table = self.node_table(node, key.kept, strategies := self._options[key.kind])
        replicas = np.array([self.propagation.replicas(key.kind, strategy, self.mesh) for strategy in strategies])
        table[Cost.CROWDING] = table[Cost.COMPUTE] * (replicas / max(self._rows, 1)) ** 2
        return table

    def node_table(self, node: Node, saved: Kept, strategies: list[Strategy]) -> Table:
        table, mesh = np.zeros((len(Cost), len(strategies))), self.mesh
        for column, strategy in zip(table.T, strategies, strict=True):
            work = self.prices.work(Share(node, strategy, mesh, coordinates(mesh, 0), self._groups))
            shares = [largest_share(layout, mesh) for layout in (*strategy.operands, *strategy.results)]
            column[Cost.COMPUTE], column[Cost.EXPOSED] = work.forward + work.backward, work.exchanging
            column[Cost.BLOCK_BYTES if saved.in_block else Cost.OTHER_BYTES] = np.dot(saved.bytes, shares)
            if saved.in_block:
                column[Cost.REPLAY] = work.forward + work.exchanging / 2
                column[Cost.BOUNDARY_BYTES] = saved.leaving_bytes * shares[-1]
                if strategy.rule.is_cheap:
                    column[Cost.SELECTIVE_REPLAY] = column[Cost.REPLAY]
                elif strategy.rule.eager:
                    column[Cost.SELECTIVE_BYTES] = column[Cost.BLOCK_BYTES]
            if node.op is parameter:
                value = node.result
                column[Cost.STATE_BYTES] = state_bytes(value) * shares[0]
                # Among equals, a parameter keeps its own shape.
                column[Cost.COMPUTE] += 1e-9 * (not is_chunked(value.shape, strategy.results[0], mesh))
        return table

    def _edge_table(self, edge: Edge) -> Table:
        source, target = self.propagation.kinds[edge.source], self.propagation.kinds[edge.target]
        value = self.propagation.examples[target.shape].operands[edge.operand]
        befores, rows = _distinct([strategy.results[edge.result] for strategy in self._options[edge.source]])
        afters, columns = _distinct([strategy.operands[edge.operand] for strategy in self._options[edge.target]])
        return self.reshard_table(source, value, befores, afters, edge.in_block)[:, rows][:, :, columns]

    def reshard_table(
        self, source: Kind, value: Value, befores: list[Layout], afters: list[Layout], in_block: bool
    ) -> Table:
        prices = np.array([[self._reshard(before, after) for after in afters] for before in befores])
        latency, packing, sending, copying, overlap, (gathered, barred) = prices.transpose(2, 3, 0, 1)
        stored = as_stored(self.propagation.examples[source.shape].result) if source.role == "parameter" else value
        both_ways = np.array([value.bytes, stored.bytes]).reshape(2, 1, 1)
        sending, copying = sending * both_ways, copying * both_ways
        if source.role == "parameter":  # small ones share a bucket's latency, and must be packed
            latency_share = 2 * sending / BUCKET_LATENCIES
            is_small = latency_share < latency
            latency, copying = np.where(is_small, latency_share, latency), copying + packing * is_small
        hideable = (latency + sending) * overlap * source.weights[-1] * (1.0 if source.role == "parameter" else 0.9)
        exposed, directions = latency + sending + copying - hideable, 1 + value.requires_grad
        table = np.zeros((len(Cost), *prices.shape[:2]))
        table[Cost.EXPOSED], table[Cost.HIDEABLE] = exposed[:directions].sum(0), hideable[:directions].sum(0)
        if source.weights[-1]:
            table[Cost.REGATHER_EXPOSED], table[Cost.REGATHER_HIDEABLE] = exposed[0], hideable[0]
            table[Cost.GATHERED_BYTES] = gathered * value.bytes
        elif in_block:
            table[Cost.REPLAY] = exposed[0]
            rule = self.propagation.rules[source.shape][0]
            if rule.is_cheap:
                table[Cost.SELECTIVE_REPLAY] = exposed[0]
            elif not rule.eager:  # a product's result is kept as it is made, or once it is summed
                shares = [[largest_share(b if PARTIAL in a else a, self.mesh) for b in afters] for a in befores]
                table[Cost.SELECTIVE_BYTES] = value.bytes * np.array(shares)
        if source.role == "parameter" and not source.pin:
            table[Cost.EXPOSED] += FORBIDDEN * barred
        return table

    def _price_reshard(self, before: Layout, after: Layout) -> tuple[tuple[float, float], ...]:
        """Each part of the price in both directions, the share that is gathered, and whether a weight may go so."""
        forward = forward_path(before, after)
        there, back = self.prices.path(forward), self.prices.path(backward_path(before, after))
        moved = {axis for step in forward if step.communicates for axis in step.axes}
        barred = any(not self.candidates.uses[axis].gathers_weights for axis in moved)
        return *zip(there, back, strict=True), (bool(moved) * largest_share(after, self.mesh), barred)


def _distinct(layouts: list[Layout]) -> tuple[list[Layout], list[int]]:
    numbers: dict[Layout, int] = {}
    positions = [numbers.setdefault(layout, len(numbers)) for layout in layouts]
    return list(numbers), positions


def state_bytes(weight: Value) -> int:
    return with_state(as_stored(weight).bytes, weight.requires_grad)

"""What forward and backward both need to know about one rank."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.cost.time import Work
from shardwright.graph.ir import Node, Value, signature
from shardwright.graph.model import as_stored, parameter
from shardwright.layout.layout import Layout, data_layout, local_shape
from shardwright.layout.mesh import MICRO_BATCHES, coordinates
from shardwright.layout.reshard import forward_path
from shardwright.lowering.buckets import Buckets
from shardwright.lowering.instructions import at_example
from shardwright.lowering.local import LocalCode, empty_code, local_code
from shardwright.lowering.solution import Solution
from shardwright.lowering.tables import looked_up_tables
from shardwright.lowering.transfers import Transfers
from shardwright.rules.implementation import Exchanges
from shardwright.rules.strategy import Groups, Share, Strategy, unconnected_groups
from shardwright.symbols import as_key

Use = tuple[Value, Layout]
TINY = 2**-8  # of a layer's weights


class Job(NamedTuple):
    """A node under a strategy. Tasks take their shape from the first rank's code, so that all ranks agree on it."""

    exchanges: Exchanges
    code: LocalCode
    usual: LocalCode
    work: Work


Jobs = dict[Hashable, Job]


class Rank:
    def __init__(self, solution: Solution, rank: int, groups: Groups | None = None, jobs: Jobs | None = None) -> None:
        """The same rank's `jobs` from other solutions on this mesh are used, and added to."""
        self.solution, self.graph, self.mesh = solution, solution.graph, solution.mesh
        self.here, self._first = coordinates(self.mesh, rank), coordinates(self.mesh, 0)
        self._first_groups = unconnected_groups(self.mesh, self._first)
        self._groups = groups or (unconnected_groups(self.mesh, self.here) if rank else self._first_groups)
        self._jobs = Jobs() if jobs is None else jobs
        self._keys: dict[Hashable, Hashable] = {}
        self.transfers = Transfers(solution.prices, self.here, self._groups)
        self.weights = self.graph.weights()
        self.has_micro_batches = self.mesh.names[0] == MICRO_BATCHES
        self.callers = self.mesh.size // self.mesh.shape[0] ** self.has_micro_batches if self.graph.is_local else 1
        self.positions = solution.positions or {node: position for position, node in enumerate(self.graph.nodes)}
        self.seed = Value((0,), torch.uint8, name="seed")
        self.given = {
            value: Value(
                local_shape(value.shape, solution.layout(value), self.mesh, self.here),
                as_stored(value).dtype,
                name=value.name,
            )
            for value in self.graph.sources()
        }
        self.is_mixed = any(part.dtype != value.dtype for value, part in self.given.items())
        self.tables = looked_up_tables(solution)

    def job(self, node: Node, strategy: Strategy) -> Job:
        # A later condition may simplify the node's sizes, so it keeps the key that it first had.
        use = node, strategy.rule.name, strategy.choices
        if (key := self._keys.get(use)) is None:
            key = self._keys[use] = as_key((signature(node), *use[1:]))
        if key not in self._jobs:
            prices = self.solution.prices
            first = Share(node, strategy, self.mesh, self._first, self._first_groups, prices.flops_per_byte)
            share, usual = replace(first, here=self.here, groups=self._groups), local_code(first)
            exchanges = at_example(share).exchanges
            if share.is_empty and not any(exchanges):
                code = empty_code(share, usual)
            else:
                code = usual if share == first else local_code(share)
            self._jobs[key] = Job(exchanges, code, usual, prices.work(at_example(first)))
        return self._jobs[key]

    def regathers(self, value: Value) -> bool:
        """A norm's weight takes less to keep than a collective is worth."""
        is_tiny = value.ndim < 2 and value.bytes <= TINY * self.solution.layer_bytes
        return self.solution.policy.regather and value in self.weights and not is_tiny

    def parameter_buckets(self, again: bool) -> dict[Use, list[Use]]:
        """Those that backward gathers `again` must not drag along a weight that it keeps or doesn't read."""
        buckets, filled = Buckets[Use](self.solution), []
        for node, strategy in self.solution.strategies.items():
            for value, layout in zip(node.operands, strategy.operands, strict=True):
                if value in self.weights and value.node and value.node.op is parameter and value not in self.tables:
                    steps = forward_path(self.solution.layout(value), layout)
                    is_gathered_once = strategy.rule.eager or strategy.rule.looks_up
                    is_gathered_once |= self.solution.policy.regather and not self.regathers(value)
                    filled.append(buckets.add((value, data_layout(layout)), value, steps, again and is_gathered_once))
        return {use: bucket for bucket in (*filled, *buckets.rest()) for use in bucket}

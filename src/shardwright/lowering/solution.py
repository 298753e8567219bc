"""What the search decides and the lowering carries out."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardwright.cost.time import Prices
from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph, block_of, fork, parameter
from shardwright.layout.layout import PARTIAL, Layout, replicated
from shardwright.layout.mesh import Mesh
from shardwright.lowering.policy import Policy
from shardwright.lowering.staging import Staging
from shardwright.rules.strategy import Cut, Strategy


def held_for(value: Value, strategies: Mapping[Node, Strategy]) -> tuple[Value, Layout] | None:
    """If an output is deferred, the activation that it would be made from."""
    while value.node and value.node.op is fork:
        value = value.node.operands[0]
    if not (node := value.node) or node not in strategies:
        return None
    is_deferred = node.results.index(value) in strategies[node].rule.implementation.deferred
    return (node.operands[0], strategies[node].operands[0]) if is_deferred else None


@dataclass(frozen=True, eq=False)
class Solution:
    graph: Graph
    prices: Prices
    # Nodes without a strategy depend on no parameter. Each rank makes them in whatever layout a user wants.
    strategies: dict[Node, Strategy]
    policy: Policy = Policy()  # noqa: RUF009
    # The strategies of a staged solution are the whole batch's. `rows` has the cuts that micro-batches add to them.
    staging: Staging | None = None
    rows: dict[Node, Cut] = field(default_factory=dict)
    positions: dict[Node, int] | None = None  # for a piece of one, each node's place in the whole graph
    calls: int = 1  # of the ranks of a model-parallel group, which one step serves
    accumulates: bool = False  # its memory is forecast for a call that starts with an earlier one's gradients

    @property
    def mesh(self) -> Mesh:
        return self.prices.mesh

    @property
    def schedule(self) -> Staging:
        """Its staging, with the micro-batches of all the calls."""
        assert self.staging
        return replace(self.staging, micro_batches=self.staging.micro_batches * self.calls)

    def layout(self, value: Value) -> Layout:
        if value.node not in self.strategies:
            return replicated(self.mesh)
        return self.strategies[value.node].results[value.node.results.index(value)]

    def cause(self, value: Value, user: str) -> str:
        """The module that a value's reshard is put down to: the one that left a sum open, or else its user."""
        return value.node.module if value.node and PARTIAL in self.layout(value) else user

    def recomputes(self, node: Node) -> bool:
        if not self.replays(node):
            return False
        return block_of(node.module) in self.policy.recomputed or self.strategies[node].rule.is_cheap

    def replays(self, node: Node) -> bool:
        """Whether its operands are fetched again for backward."""
        if not self.policy.recomputes or node.op is parameter or node not in self.strategies:
            return False
        return (block := block_of(node.module)) in self.policy.recomputed or (self.policy.selective and bool(block))

    @functools.cached_property
    def layer_bytes(self) -> int:
        """The weights of the largest block, before any gathering is undone: the unit of weights in flight."""
        totals: dict[str, int] = {}
        for value in set(self.graph.parameters.values()):
            block = block_of(value.name)
            totals[block] = totals.get(block, 0) + value.bytes
        outside = totals.pop("", 0)
        return max(totals.values(), default=outside // 4)

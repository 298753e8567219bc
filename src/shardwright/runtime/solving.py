"""One rank searches, and all get the same solution."""

from typing import NamedTuple

from shardwright.cost.time import Prices
from shardwright.graph.ir import op_name
from shardwright.graph.model import Graph
from shardwright.layout.layout import Layout
from shardwright.lowering.solution import Solution
from shardwright.planning.cache import solve_or_recall
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Choice, Strategy
from shardwright.runtime.agreement import digest, require_equal
from shardwright.runtime.world import World
from shardwright.search.forks import Prepared, prepare
from shardwright.search.request import Request
from shardwright.search.summary import Summary

Sent = tuple[str, tuple[Choice, ...], tuple[Layout, ...], tuple[Layout, ...]]  # a strategy, with its rule's name


class Solved(NamedTuple):
    summary: Summary
    solution: Solution
    prepared: Prepared


def solve_together(world: World, graph: Graph, request: Request) -> Solved:
    """Each rank has captured its own graph."""
    operators = [(op_name(node.op), node.module, node.result.shape) for node in graph.nodes]
    facts = {"the operators that the model runs": f"{len(operators)} with the digest {digest(operators):x}"}
    require_equal(world, facts, "Build the same model on every rank, and call it in the same way")
    prepared = world.together(lambda: prepare(graph, request))

    def search() -> tuple[Summary, list[Sent]]:
        summary, outcome = solve_or_recall(prepared, request)
        strategies = outcome.program.solution.strategies.values()
        return summary, [(s.rule.name, s.choices, s.operands, s.results) for s in strategies]

    summary, sent = world.from_first(search)
    strategies = {
        node: Strategy(next(rule for rule in rules_for(node) if rule.name == name), choices, operands, results)
        for node, (name, choices, operands, results) in zip(prepared.planned, sent, strict=True)
    }
    prices = Prices(request.cluster, summary.mesh)
    solution = Solution(graph, prices, strategies, summary.regather, frozenset(summary.recomputed))
    return Solved(summary, solution, prepared)

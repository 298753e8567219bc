"""One rank searches, and all get the same solution."""

from typing import NamedTuple

from shardwright.cost.time import Prices
from shardwright.graph.ir import op_name
from shardwright.graph.model import Graph
from shardwright.layout.layout import Layout
from shardwright.layout.mesh import Mesh
from shardwright.lowering.policy import Policy
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import Staging
from shardwright.planning.cache import solve_or_recall
from shardwright.ranks.agreement import digest, require_equal
from shardwright.ranks.world import World
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Choice, Cut, Strategy
from shardwright.search.forks import Prepared, prepare
from shardwright.search.request import Request
from shardwright.search.search import Forecast, follow
from shardwright.search.summary import Summary


class Sent(NamedTuple):
    """A solution as plain data, with each rule by its name."""

    mesh: Mesh
    strategies: list[tuple[str, tuple[Choice, ...], tuple[Layout, ...], tuple[Layout, ...]]]
    policy: Policy
    staging: Staging | None
    rows: list[Cut | None]


class Solved(NamedTuple):
    summary: Summary
    solution: Solution
    prepared: Prepared


def solve_together(world: World, graph: Graph, request: Request) -> Solved:
    """Each rank has captured its own graph."""
    prepared = _prepare_together(world, graph, request)

    def search() -> tuple[Summary, Sent]:
        summary, outcome = solve_or_recall(prepared, request)
        return summary, _sent(outcome.solution)

    summary, sent = world.from_first(search)
    return Solved(summary, _received(sent, prepared, request), prepared)


def follow_together(world: World, graph: Graph, summary: Summary) -> tuple[Solution, Forecast]:
    """For another call, mode or entry point under a plan that is settled."""
    request = summary.as_precedent()
    prepared = _prepare_together(world, graph, request)

    def decide() -> tuple[Sent, Forecast]:
        solution, forecast = follow(prepared, request, summary.figures)
        return _sent(solution), forecast

    sent, forecast = world.from_first(decide)
    return _received(sent, prepared, request), forecast


def _prepare_together(world: World, graph: Graph, request: Request) -> Prepared:
    operators = [(op_name(node.op), node.module, node.result.shape) for node in graph.nodes]
    facts = {"the operators that the model runs": f"{len(operators)} with the digest {digest(operators):x}"}
    require_equal(world, facts, "Build the same model on every rank, and call it in the same way")
    return world.together(lambda: prepare(graph, request))


def _sent(solution: Solution) -> Sent:
    strategies = [(s.rule.name, s.choices, s.operands, s.results) for s in solution.strategies.values()]
    rows = list(map(solution.rows.get, solution.strategies))
    return Sent(solution.mesh, strategies, solution.policy, solution.staging, rows)


def _received(sent: Sent, prepared: Prepared, request: Request) -> Solution:
    strategies = {
        node: Strategy(next(rule for rule in rules_for(node) if rule.name == name), choices, operands, results)
        for node, (name, choices, operands, results) in zip(prepared.planned, sent.strategies, strict=True)
    }
    rows = {node: cut for node, cut in zip(prepared.planned, sent.rows, strict=True) if cut}
    prices, calls = Prices(request.cluster, sent.mesh), request.calls(prepared.graph, sent.mesh)
    return Solution(prepared.graph, prices, strategies, sent.policy, sent.staging, rows, calls=calls)

"""Plans that earlier runs found. One only spares the search: the program is still made from this run's graph."""

import contextlib
import hashlib
import importlib.metadata
import logging

from shardwright.cost.measure import cache_folder
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import op_name
from shardwright.planning.plan_file import read_plan, write_plan
from shardwright.planning.planner import solve
from shardwright.rules.registry import has_rule
from shardwright.search.forks import Prepared
from shardwright.search.request import Request
from shardwright.search.search import Outcome
from shardwright.search.summary import Summary

log = logging.getLogger("shardwright")


def solve_or_recall(prepared: Prepared, request: Request) -> tuple[Summary, Outcome]:
    if request.precedent:
        return solve(prepared, request)
    path = cache_folder() / "plans" / f"{_key(prepared, request)}.json"
    with contextlib.suppress(ShardwrightError):
        earlier = read_plan(path)
        summary, outcome = solve(prepared, earlier.as_precedent())
        if summary.figures == earlier.figures:  # or the planner has changed since
            log.info("Took the plan from %s", path)
            return summary, outcome
    summary, outcome = solve(prepared, request)
    with contextlib.suppress(OSError, ShardwrightError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_plan(summary, path)
    return summary, outcome


def _key(prepared: Prepared, request: Request) -> str:
    graph = prepared.graph
    nodes = [(op_name(node.op), has_rule(node.op), node.module, node.operands, node.results) for node in graph.nodes]
    versions = [package.version for package in importlib.metadata.distributions(name="shardwright")]
    described = versions, request, graph.parameters, graph.plain, graph.is_local, graph.density, nodes
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

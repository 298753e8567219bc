"""The peak of a step with plain Python, which no program shows. Every rank repeats such code on whole tensors."""

from collections import Counter

import numpy as np

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import as_stored, block_of, fork, parameter, pattern
from shardwright.layout.layout import largest_share
from shardwright.lowering.policy import ACTIVATIONS
from shardwright.lowering.solution import Solution
from shardwright.prediction.state import GATHERED_WEIGHTS
from shardwright.search.problem import Problem
from shardwright.search.saved import origin

BESIDE_SAVED = 4  # times the largest saved tensor: an operator's backward has two gradients and two temporaries
BESIDE_WEIGHT = 2  # times the largest weight: its gradient, and a copy in transit
GATHERED = 2  # times the largest of them, that the weights which plain code has let go of may take


def plain_memory(problem: Problem, solution: Solution) -> dict[str, int] | None:
    """Beside the parameters, their gradients and the optimizer's state. Nothing if all is captured."""
    if not solution.graph.plain:
        return None
    entries = _entries(solution)
    return {ACTIVATIONS: _activations(problem, solution, entries), GATHERED_WEIGHTS: _gathered(solution, entries)}


def _entries(solution: Solution) -> dict[Node, str]:
    """For each node that a program runs, the outermost module that is captured, or its member if that is a list."""
    graph = solution.graph
    if graph.is_local:  # ranks whose calls part ways run all of them plainly
        return {}
    # Capture copies a block that it has seen twice, and names only those two.
    repeated = {name for name, count in Counter(map(pattern, graph.plain)).items() if count > 1}
    modules = {prefix for node in solution.strategies for prefix in _prefixes(node.module)}
    causes = [*graph.plain, *(module for module in modules if pattern(module) in repeated)]
    plain = {prefix for module in causes for prefix in _prefixes(module)}
    holders = {prefix for name in graph.parameters for prefix in _prefixes(name)} - plain
    return {
        node: block if (block := block_of(node.module)).rpartition(".")[0] == entry else entry
        for node in solution.strategies
        if (entry := next((prefix for prefix in _prefixes(node.module) if prefix in holders), None))
    }


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _activations(problem: Problem, solution: Solution, entries: dict[Node, str]) -> int:
    checkpoints = problem.request.recompute == "frugal"  # which a trainer asks for where the model itself does
    saved, held, largest = problem.folding.saved, 0, 0
    replayed, wholes = Counter[str](), set[Value]()
    for node, strategy in solution.strategies.items():
        kept, (values, inner), block = saved.of(node), saved.whole(node), block_of(node.module)
        shares = [largest_share(layout, solution.mesh) for layout in (*strategy.operands, *strategy.results)]
        if node not in entries:  # which makes the logits that a program wouldn't
            values += [node.results[index] for index in strategy.rule.implementation.deferred]
        count = round(np.dot(kept.bytes, shares) if node in entries else sum(kept.bytes))
        if (block in solution.policy.recomputed) if node in entries else (block and checkpoints):
            replayed[block] += count
            held += round(kept.leaving_bytes * (shares[-1] if node in entries else 1))
        elif node in entries:  # a program's part of an input holds all of it
            wholes.update(value for value in values if value.node and entries.get(value.node) != entries[node])
            held += count
        else:
            wholes.update(value for value in values if value.node)
            held += inner
        share = max(shares) if node in entries else 1
        largest = max([largest, *(round(share * value.bytes) for value in values)])
    return held + sum(value.bytes for value in wholes) + max([BESIDE_SAVED * largest, *replayed.values()])


def _gathered(solution: Solution, entries: dict[Node, str]) -> int:
    """A weight that the graph doesn't use is taken to be read by plain code."""
    stored = set(solution.graph.parameters.values())
    reads = [
        (origin(v), node) for node in solution.strategies if node.op not in (fork, parameter) for v in node.operands
    ]
    plainly = (stored - {value for value, _ in reads}) | (
        stored & {value for value, node in reads if node not in entries}
    )
    sizes = [as_stored(value).bytes for value in plainly]
    largest, by_block = max(sizes, default=0), Counter[str]()
    for value in stored - plainly:
        by_block[block_of(value.name) or value.name] += as_stored(value).bytes
    return min(sum(sizes), GATHERED * largest) + BESIDE_WEIGHT * max([largest, *by_block.values()])

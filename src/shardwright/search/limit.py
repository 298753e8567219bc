"""From estimates to a scheduled program whose true peak is within the memory limit."""

import logging
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.formatting import size
from shardwright.lowering.prediction import Figures, figures
from shardwright.lowering.program import Program
from shardwright.lowering.solution import Solution
from shardwright.search.problem import Problem
from shardwright.search.request import Request
from shardwright.search.tradeoffs import Estimate, Tradeoffs

log = logging.getLogger("shardwright")
ATTEMPTS = 4
HOPEFUL = 1.5  # an estimate counts every gradient and activation at once, so it may be this much too high
CLOSE = 0.95  # a peak above this share of the limit leaves little to gain


class Outcome(NamedTuple):
    problem: Problem
    program: Program  # the busiest rank's
    figures: Figures

    @property
    def peak(self) -> int:
        return sum(self.figures.memory.values())

    @property
    def seconds(self) -> float:
        return sum(self.figures.seconds.values())


def lower(estimate: Estimate) -> Outcome:
    problem = estimate.problem
    log.debug("Scheduling a plan on %s", problem.mesh)
    strategies = {node: problem.strategy(index, estimate.chosen[index]) for index, node in enumerate(problem.nodes)}
    recomputed = frozenset(estimate.recomputed)
    program = Program(Solution(problem.survey.graph, problem.prices, strategies, estimate.regather, recomputed), 0)
    return Outcome(problem, program, figures(program))


def best_of(outcomes: list[Outcome], limit: int) -> Outcome:
    """The fastest that fits, or else the smallest."""
    return min(outcomes, key=lambda outcome: (max(outcome.peak, limit), outcome.seconds))


def within_limit(spaces: list[Tradeoffs], limit: int) -> Outcome:
    """Estimates are sums, and a peak is not. So schedule the best, find its peak by liveness, and correct the aim."""
    fastest = min((space.fastest() for space in spaces), key=lambda estimate: estimate.seconds)
    estimates, outcomes, aim = list[Estimate](), list[Outcome](), float(limit)
    if fastest.bytes <= HOPEFUL * limit:
        aim = max(aim, fastest.bytes)
    for attempt in range(ATTEMPTS):
        estimate = fastest if fastest.bytes <= aim else _best_estimate(spaces, aim)
        if estimate in estimates:
            break
        estimates.append(estimate)
        outcomes.append(lower(estimate))
        peak = outcomes[-1].peak
        if peak <= limit and (estimate is fastest or peak > CLOSE * limit):
            break
        aim = estimate.bytes + (limit - peak) * (2**attempt if peak > limit else 1)
    none_estimated_to_fit = estimates[-1] is not fastest and all(estimate.bytes > limit for estimate in estimates)
    if none_estimated_to_fit or all(outcome.peak > limit for outcome in outcomes):
        # Near the floor, the smallest estimate need not have the smallest peak.
        least = _best_estimate(spaces, 0.0)
        for last in (least, *(_best_estimate(spaces, least.bytes * room) for room in (1.05, 1.1, 1.25)), fastest):
            if last not in estimates:
                estimates.append(last)
                outcomes.append(lower(last))
    return best_of(outcomes, limit)


def _best_estimate(spaces: list[Tradeoffs], aim: float) -> Estimate:
    found: list[Estimate] = []
    for space in sorted(spaces, key=lambda space: space.fastest().seconds):
        if all(other.bytes > aim or space.fastest().seconds < other.seconds for other in found):
            space.explore(aim)
            found.append(space.best(aim))
    return min(found, key=lambda estimate: (max(estimate.bytes, aim), estimate.seconds))


def too_large(smallest: Outcome, request: Request) -> ShardwrightError:
    memory = smallest.figures.memory
    largest = max(memory, key=memory.__getitem__)
    fixes = {
        "use more devices": True,
        "use a smaller batch": largest == "activations",
        "freeze some parameters": largest != "activations",
        "pass precision='bf16'": not request.precision,
        "allow recompute": request.recompute == "none",
        "drop the recipe or the pins": request.recipe or request.pins,
        "turn the search on": not request.search,
    }
    return ShardwrightError(
        f"No plan fits in {request.limit:,} bytes a device. The smallest found, on {smallest.problem.mesh}, needs "
        f"{smallest.peak:,} bytes ({size(smallest.peak)}), {memory[largest] / smallest.peak:.0%} of it for "
        f"{largest}. Allow that much memory, or {', or '.join(fix for fix, applies in fixes.items() if applies)}."
    )

"""From estimates to a scheduled program whose true peak is within the memory limit."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.formatting import size
from shardwright.lowering.solution import Solution
from shardwright.prediction.simulator import Figures, Simulation
from shardwright.prediction.steps import simulate
from shardwright.prediction.unfolding import simulate_folded
from shardwright.search.plain import plain_memory
from shardwright.search.problem import Problem
from shardwright.search.progress import stage
from shardwright.search.request import Request
from shardwright.search.tradeoffs import Estimate, Tradeoffs

ATTEMPTS = 4
HOPEFUL = 1.5  # an estimate counts every gradient and activation at once, so it may be this much too high
CLOSE = 0.95  # a peak above this share of the limit leaves little to gain


class NoPlanFits(ShardwrightError):
    least = 0  # the bytes that would do


class Outcome(NamedTuple):
    problem: Problem
    simulation: Simulation
    gap: float

    @property
    def solution(self) -> Solution:
        return self.simulation.solution

    @property
    def figures(self) -> Figures:
        return self.simulation.figures

    @property
    def peak(self) -> int:
        return self.figures.peak


class Trial(NamedTuple):
    """An estimate, scheduled. Its figures are exact if it has an outcome, and else from the folded graph."""

    estimate: Estimate
    seconds: float
    peak: int
    outcome: Outcome | None


def solution_of(estimate: Estimate) -> Solution:
    problem = estimate.problem
    strategies = problem.strategies(estimate.chosen)
    # The user's limit must hold for any loop. Plain Python's forecast has all gradients in any case.
    accumulates = bool(problem.request.memory) and not problem.graph.plain
    rows = problem.propagation.row_cuts(strategies) if estimate.staging else {}
    decided = strategies, estimate.policy, estimate.staging, rows
    return Solution(problem.graph, problem.prices, *decided, calls=problem.calls, accumulates=accumulates)


def lower(estimate: Estimate) -> Outcome:
    stage(f"Scheduling a plan on {estimate.problem.mesh}")
    problem, solution = estimate.problem, solution_of(estimate)
    return Outcome(problem, simulate(solution, plain_memory(problem, solution)), estimate.gap)


def exactly(estimate: Estimate) -> Trial:
    outcome = lower(estimate)
    return Trial(estimate, outcome.figures.step, outcome.peak, outcome)


def tried(estimate: Estimate) -> Trial:
    problem = estimate.problem
    if estimate.staging or not problem.folding.runs:
        return exactly(estimate)
    stage(f"Scheduling a plan's blocks on {problem.mesh}")
    whole, folding = solution_of(estimate), problem.folding
    figures = simulate_folded(whole, folding.runs, *folding.graph, plain_memory(problem, whole)).figures
    return Trial(estimate, figures.step, figures.peak, None)


def ranked(trials: Iterable[Trial], limit: int) -> list[Trial]:
    """Those that fit by their speed, and then the others by their size."""
    return sorted(trials, key=lambda trial: (max(trial.peak, limit), trial.seconds))


def within_limit(spaces: list[Tradeoffs], limit: int) -> Trial:
    """Estimates are sums, and a peak is not. So schedule the best, find its peak by liveness, and correct the aim."""
    fastest = min((space.fastest() for space in spaces), key=lambda estimate: estimate.seconds)
    estimates, trials, aim = list[Estimate](), list[Trial](), float(limit)
    if fastest.bytes <= HOPEFUL * limit:
        aim = max(aim, fastest.bytes)
    for attempt in range(ATTEMPTS):
        estimate = fastest if fastest.bytes <= aim else _best_estimate(spaces, aim)
        if estimate in estimates:
            break
        estimates.append(estimate)
        trials.append(tried(estimate))
        peak = trials[-1].peak
        if peak <= limit and (estimate is fastest or peak > CLOSE * limit):
            break
        aim = estimate.bytes + (limit - peak) * (2**attempt if peak > limit else 1)
    none_estimated_to_fit = estimates[-1] is not fastest and all(estimate.bytes > limit for estimate in estimates)
    if none_estimated_to_fit or all(trial.peak > limit for trial in trials):
        # Near the floor, the smallest estimate need not have the smallest peak.
        least = _best_estimate(spaces, 0.0)
        for last in (least, *(_best_estimate(spaces, least.bytes * room) for room in (1.05, 1.1, 1.25)), fastest):
            if last not in estimates:
                estimates.append(last)
                trials.append(tried(last))
    return ranked(trials, limit)[0]


def _best_estimate(spaces: list[Tradeoffs], aim: float) -> Estimate:
    found: list[Estimate] = []
    for space in sorted(spaces, key=lambda space: space.fastest().seconds):
        if all(other.bytes > aim or space.fastest().seconds < other.seconds for other in found):
            space.explore(aim)
            found.append(space.best(aim))
    return min(found, key=lambda estimate: (max(estimate.bytes, aim), estimate.seconds))


def too_large(smallest: Outcome, request: Request, shortage: str = "") -> NoPlanFits:
    memory, plain = smallest.figures.memory, smallest.problem.graph.plain
    largest = max(memory, key=memory.__getitem__)
    fixes = {
        "use more devices": not plain or largest not in ("activations", "gathered weights"),
        "use a smaller batch": largest == "activations",
        "freeze some parameters": largest != "activations",
        "pass precision='bf16'": not request.precision,
        "allow recompute": request.recompute == "none",
        "pass a folder as offload=": not (request.folder or request.cluster.host or request.is_staged),
        "allow offload": request.offload == "none" and request.cluster.host,
        "drop the recipe or the pins": request.recipe or request.pins,
        "turn the search on": not request.search,
    }
    for module, reason in itertools.islice(plain.items(), 1):
        fixes[f"let {module or 'the model'} be captured: it runs as plain Python, because {reason}"] = True
    error = NoPlanFits(
        f"No plan fits in {request.limit:,} bytes a device. The smallest found, on {smallest.problem.mesh}, needs "
        f"{smallest.peak:,} bytes ({size(smallest.peak)}), {memory[largest] / smallest.peak:.0%} of it for "
        f"{largest}. Allow that much memory, or {', or '.join(fix for fix, applies in fixes.items() if applies)}."
        + f" {shortage}"
        * bool(shortage)
    )
    error.least = smallest.peak
    return error

"""The whole search: which meshes and recipes to try, and which result to keep."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from shardwright.cost.update import MOMENTS
from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.model import as_stored, block_of, fork, parameter
from shardwright.layout.layout import largest_share
from shardwright.layout.mesh import Mesh
from shardwright.lowering.policy import PARAMETERS, STATE
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import Staging, possible_count
from shardwright.prediction.simulator import Figures
from shardwright.prediction.state import on_device, state_sizes
from shardwright.rules.experts import mixture
from shardwright.rules.strategy import Cut, Strategy
from shardwright.search.candidates import check_decisions
from shardwright.search.folding import Folding
from shardwright.search.forks import Prepared
from shardwright.search.limit import Outcome, Trial, exactly, lower, ranked, solution_of, too_large, tried, within_limit
from shardwright.search.meshes import (
    candidate_meshes,
    for_own_calls,
    model_groups,
    pipelines,
    three_axes,
    usual_recipes,
)
from shardwright.search.offloading import beyond_the_device
from shardwright.search.problem import Cost, Problem
from shardwright.search.progress import progress, stage
from shardwright.search.propagation import Propagation
from shardwright.search.request import Request
from shardwright.search.saved import Saved
from shardwright.search.stages import Staged
from shardwright.search.tradeoffs import SLACK, Estimate, Tradeoffs

__all__ = ["Forecast", "Outcome", "build_problems", "follow", "search"]

log = logging.getLogger("shardwright")
MAX_OPERATORS = 200_000  # a model of 405 billion parameters in 126 layers has about 9,000
RECIPE_VARIABLES = 100_000  # over all the recipes that are tried, which bounds the work on a graph that doesn't fold
FINALISTS = 3
RETRIES = 2
FAR_BELOW = 8  # an estimate so many times below the limit needs no schedule to show that it fits
GROWTH = (
    2  # times its saved activations, by which a peak is taken to grow with the batch, as it has their gradients too
)
WORTH_STAGING = 0.95  # of the best plan without, as a pipeline is the more sensitive to uneven and small batches
WORTH_GROUPS = 0.9  # of the best plan on which ranks stay apart, and so can do all that they can under DDP
TIE = 0.002  # of a step's time
Contender = tuple[Trial, list[Tradeoffs]]  # with the spaces that it is the best of
TOO_LARGE = "This batch is predicted to need {:,} bytes a device, and the limit is {:,}. {}, or allow that much memory."
OVER_LIMIT = "This batch is predicted to need %s bytes a device, over the limit of %s. Plan for the largest batch."


class Forecast(NamedTuple):
    """Of a call under a plan that is settled."""

    room: float = math.inf  # how many times larger a batch may be without a new one. Below 1, this one can't run so
    working: int = 0  # the bytes at its peak, beyond the weights, their gradients and the optimizer's state
    refusal: str = ""  # if recomputing more wouldn't help


@no_garbage_collection()
@progress()
def search(prepared: Prepared, request: Request) -> Outcome:
    problems, blocks = build_problems(prepared, request), _blocks(prepared, request)
    spaces = [_space(problem, blocks) for problem in problems]
    if request.precedent:
        outcome = lower(spaces[0].fastest())
        shapes = {name: value.shape for name, value in prepared.graph.inputs.items()}
        if request.memory and outcome.peak > request.memory and request.precedent.inputs not in (None, shapes):
            raise ShardwrightError(TOO_LARGE.format(outcome.peak, request.memory, "Make the plan again for this batch"))
        _warn_if_over(outcome.peak, request.limit)
        return outcome._replace(gap=max(outcome.gap, request.precedent.gap))

    def narrowed(recipe: dict[str, tuple[str, ...]], mesh: Mesh) -> Tradeoffs:
        stage(f"Pricing {mesh} with {recipe}")
        return _space(Problem(problems[0].folding, replace(request, recipe=recipe), mesh), blocks)

    is_free = request.search and not request.recipe and not request.pins and bool(prepared.graph.outputs)
    is_open, has_experts = is_free and not prepared.graph.is_local, problems[0].propagation.has_experts
    if is_open and not request.mesh:
        wider = (narrowed(*pair) for pair in three_axes(request, prepared.graph.rows()))
        spaces += [space for space in wider if space.problem.solver.is_exact]
    contenders, recipes = [(within_limit(spaces, request.limit), spaces)], []
    # Tables only estimate what the schedule will hide, so a recipe that might do better is scheduled too.
    pairs = usual_recipes([problem.mesh for problem in problems], has_experts) if is_open else ()
    for pair in itertools.islice(pairs, RECIPE_VARIABLES // max(len(problems[0].sizes), 1)):
        recipe, best = narrowed(*pair), ranked((trial for trial, _ in contenders), request.limit)[0]
        recipes += [recipe] * (best.peak > request.limit)
        if best.peak > request.limit or recipe.might_beat(best.seconds, request.limit):
            contenders.append((within_limit([recipe], request.limit), [recipe]))
            contenders = _leading(contenders, request.limit)
    best = ranked((trial for trial, _ in contenders), request.limit)[0]
    if not prepared.graph.plain and _staging_might_pay(best, request):
        if not request.is_staged and _is_short_of_memory(best, request):
            micro_batched = (Staged(trial.estimate.problem, blocks) for trial, _ in contenders)
            contenders = _challenged(
                contenders, [space for space in micro_batched if space.has_rows_to_cut()], request.limit
            )
        if is_open and not request.mesh:
            pairs = pipelines(request, prepared.graph.rows(), len(blocks), has_experts)
            contenders = _challenged(contenders, [narrowed(*pair) for pair in pairs], request.limit, WORTH_STAGING)
    best = ranked((trial for trial, _ in contenders), request.limit)[0]
    if is_free and not is_open and not prepared.graph.plain and _is_short_of_memory(best, request):
        contenders = _challenged(contenders, list(_groups(problems[0], blocks)), request.limit, WORTH_GROUPS)
    winner = _settled(contenders, request.limit)
    # Plain Python may checkpoint itself or take another branch, so its forecast refuses only under the user's limit.
    is_doubtful, shortage = bool(prepared.graph.plain and not request.memory), ""

    def is_refused(outcome: Outcome) -> bool:
        return outcome.peak - is_doubtful * outcome.figures.memory["activations"] > request.limit

    if is_refused(winner) and not request.is_staged:
        beyond, shortage = beyond_the_device([*spaces, *recipes], request)
        winner = beyond if beyond and beyond.peak < winner.peak else winner
    if is_refused(winner):
        raise too_large(winner, request, shortage)
    _warn_if_over(winner.peak, request.limit)
    if winner.solution.calls > 1:  # whose groups its own request names
        return winner
    # Whatever found it, the plan is explained against all that the user's own request allows.
    return winner._replace(problem=next((p for p in problems if p.mesh == winner.problem.mesh), winner.problem))


@no_garbage_collection()
def follow(prepared: Prepared, request: Request, planned: Figures) -> tuple[Solution, Forecast]:
    """What `search` would decide under a precedent, without the exact figures, which take most of its time."""
    blocks = _blocks(prepared, request)
    if request.precedent and request.recompute == "full":
        policy = request.precedent.policy._replace(recomputed=frozenset(blocks))
        request = replace(request, precedent=replace(request.precedent, policy=policy))
    (problem,) = build_problems(prepared, request)
    space = _space(problem, blocks)
    estimate = space.fastest()
    solution, growing = solution_of(estimate), GROWTH * space.activation_bytes(estimate)
    may_save = request.recompute in ("auto", "frugal") and not set(blocks) <= estimate.policy.recomputed and growing > 0
    aim = min(request.limit, space.allowance) if may_save else request.limit
    is_roomy = not request.memory and estimate.bytes * FAR_BELOW <= aim
    peak = round(estimate.bytes) if is_roomy else tried(estimate).peak
    room = 1 + (aim * SLACK - peak) / growing if may_save else math.inf
    if not request.memory:
        _warn_if_over(0 if may_save else peak, request.limit)
        return solution, Forecast(room)

    forecast = _strictly(estimate, solution, peak, growing, planned)
    if forecast.refusal and may_save:  # which is for good, so a batch that is refused all the same must not cause it
        forecast = forecast._replace(refusal=follow(prepared, replace(request, recompute="full"), planned)[1].refusal)
    elif forecast.refusal and request.precedent and (staging := _thriftier(solution, request)):
        return follow(prepared, replace(request, precedent=replace(request.precedent, staging=staging)), planned)
    return solution, forecast._replace(room=min(room, forecast.room))


def _thriftier(solution: Solution, request: Request) -> Staging | None:
    """A delayed gradient holds what recomputing would drop. Failing that, micro-batches can be smaller."""
    if not (staging := solution.staging):
        return None
    if staging.zero_bubble:
        return replace(staging, zero_bubble=False)
    count = possible_count(solution.graph.rows(), 2 * staging.micro_batches)
    may_cut = not request.micro_batches and not staging.unsplit and count > staging.micro_batches
    return replace(staging, micro_batches=count) if may_cut else None


def _strictly(estimate: Estimate, solution: Solution, peak: int, growing: float, planned: Figures) -> Forecast:
    """Under the user's own limit, or what a plan that they gave needs."""
    request, graph, mesh = estimate.problem.request, solution.graph, solution.mesh
    limit = max(request.limit, sum(planned.memory.values()))
    shards = {v: round(as_stored(v).bytes * largest_share(solution.layout(v), mesh)) for v in graph.parameters.values()}
    stages = solution.staging.stages if solution.staging else 1
    trained = sum(count for value, count in shards.items() if value.requires_grad) // stages
    trained *= any(output.requires_grad for output in graph.outputs)
    state, offload = planned.memory[STATE] + planned.offloaded.get(STATE, 0), solution.policy.offload
    own, resting = (
        sum(on_device(state_sizes(weights, gradients), offload).values())
        for weights, gradients in (
            (sum(shards.values()) // stages, trained),
            (planned.memory[PARAMETERS], state // MOMENTS),
        )
    )
    # An evaluation has no optimizer's state in its figures, and a submodule has only its own.
    is_whole_step = trained and request.precedent and len(graph.parameters) == len(request.precedent.storage)
    elsewhere = 0 if is_whole_step else max(0, round(resting - own))
    if limit / SLACK < peak + elsewhere < limit * SLACK:  # within the error of folding
        peak = exactly(estimate).peak
    working, peak = max(0, round(peak - own)), peak + elsewhere
    if peak > limit:
        return Forecast(0.0, working, TOO_LARGE.format(peak, limit, "Use a smaller one, plan for the largest"))
    # What grows may grow with the square of a length.
    return Forecast(math.sqrt(1 + (limit - peak) / max(min(growing or math.inf, peak - resting), 1)), working)


def _groups(apart: Problem, blocks: list[str]) -> Iterator[Tradeoffs]:
    """Ranks that divide each other's calls, as micro-batches, hold only a share of the activations."""
    request, rows, has_experts = apart.request, apart.graph.rows(), apart.propagation.has_experts
    if request.micro_batches == 1 or any(value.requires_grad for value in apart.graph.inputs.values()):
        return
    meshes, everyones = candidate_meshes(request, request.cluster.size), rows * request.cluster.size
    staged = () if request.mesh else pipelines(request, everyones, len(blocks), has_experts)
    for recipe, mesh in (*model_groups(meshes), *staged):
        stage(f"Pricing {mesh} with {recipe}")
        problem = Problem(apart.folding, replace(request, recipe=recipe), mesh)
        if not _unused_axes(problem):
            yield Staged(problem, blocks)


def _space(problem: Problem, blocks: list[str]) -> Tradeoffs:
    return (Staged if problem.request.is_staged else Tradeoffs)(problem, blocks)


def _is_short_of_memory(best: Trial, request: Request) -> bool:
    return best.peak > request.limit or (best.estimate.policy.recomputes and request.recompute == "auto")


def _staging_might_pay(best: Trial, request: Request) -> bool:
    """Stages and micro-batches do no less arithmetic. They can only spare waiting, recomputing and memory."""
    problem = best.estimate.problem
    if (
        not request.search
        or request.micro_batches == 1
        or request.stages_axis()
        or problem.graph.rows() * problem.calls < 2
    ):
        return False
    arithmetic = problem.totals(best.estimate.chosen)[Cost.COMPUTE]
    is_repeated = any(not any(isinstance(c, Cut) for c in s.choices) for s in _products(best)) and problem.mesh.size > 1
    return _is_short_of_memory(best, request) or is_repeated or arithmetic < best.seconds * WORTH_STAGING**2


def _products(trial: Trial) -> list[Strategy]:
    strategies = trial.estimate.problem.strategies(trial.estimate.chosen)
    return [strategies[node] for node in trial.estimate.problem.propagation.heavy if strategies[node].rule.flops]


def _warn_if_over(peak: int, limit: int) -> None:
    if peak > limit:
        log.warning(OVER_LIMIT, f"{peak:,}", f"{limit:,}")


def _challenged(
    contenders: list[Contender], spaces: list[Tradeoffs], limit: int, share: float = 1.0
) -> list[Contender]:
    """With the best of the spaces, if it takes less than that share of the leader's time."""
    best = ranked((trial for trial, _ in contenders), limit)[0]
    aim = best.seconds * share if best.peak <= limit else math.inf
    hopeful = [space for space in spaces if aim == math.inf or space.might_beat(aim, limit)]
    if hopeful and (trial := within_limit(hopeful, limit)).seconds < aim:
        return _leading([*contenders, (trial, hopeful)], limit)
    return contenders


def _leading(contenders: list[Contender], limit: int) -> list[Contender]:
    """An exact trial holds a whole program, and needs no second look."""
    first, *others = sorted(contenders, key=lambda pair: (max(pair[0].peak, limit), pair[0].seconds))
    return [first, *(pair for pair in others if not pair[0].outcome)][:FINALISTS]


def _settled(contenders: list[Contender], limit: int) -> Outcome:
    """Lower the whole graph for the best trial, and for a runner-up only if the error of folding might hide a win."""
    exact: list[Trial] = []
    for trial, spaces in contenders:
        if exact and exact[0].peak <= limit and (trial.peak > limit or trial.seconds > exact[0].seconds * (1 - TIE)):
            break
        found, aim = trial if trial.outcome else exactly(trial.estimate), limit
        exact.append(found)
        for attempt in range(RETRIES + 1):
            if found.peak <= limit or trial.outcome or trial.peak > aim:
                break
            # It seemed to fit and doesn't. Aim lower by the error, and at last for the smallest.
            aim = trial.peak - (found.peak - limit) * 2**attempt if attempt < RETRIES else 0
            trial = within_limit(spaces, aim)
            exact.append(found := exactly(trial.estimate))
        exact = ranked(exact, limit)[:1]
    assert exact[0].outcome
    return exact[0].outcome


def build_problems(prepared: Prepared, request: Request) -> list[Problem]:
    if len(prepared.planned) > MAX_OPERATORS:
        raise ShardwrightError(
            f"The model runs {len(prepared.planned):,} operators, and the limit is {MAX_OPERATORS:,}. A Python loop "
            "over tokens or time steps is the usual cause: write it with tensor operators, or as one custom operator."
        )
    meshes, problems = candidate_meshes(request, prepared.graph.rows()), list[Problem]()
    if prepared.graph.is_local and not request.named_axes():
        meshes = for_own_calls(meshes, request, any(node.op is mixture for node in prepared.planned))
    if (axis := request.stages_axis()) and any(axis in axes for pin in request.pins.values() for axes in pin):
        raise ShardwrightError(f"A pin names {axis!r}, which is the pipeline's and splits no tensor. Use another axis.")
    propagation = Propagation(prepared, request.precedent, meshes[0])
    check_decisions(propagation, request.precedent)
    folding = Folding(propagation, Saved(propagation))
    for mesh in meshes:
        stage(f"Pricing {mesh}")
        if prepared.pins and mesh != meshes[0]:
            folding = Folding(Propagation(prepared, request.precedent, mesh), folding.saved)
        problems.append(Problem(folding, request, mesh))
    if not request.precedent and not prepared.graph.plain:
        _check_recipe(problems[0])
    return problems


def _check_recipe(problem: Problem) -> None:
    for axis in _unused_axes(problem):
        use = problem.candidates.uses[axis]
        raise ShardwrightError(
            f"The recipe's {use.name!r} finds nothing to split on {problem.mesh.names[axis]!r}: it needs "
            f"{use.needs}. Change the example inputs or the style, or leave the axis to the search."
        )


def _unused_axes(problem: Problem) -> list[int]:
    named = (axis for axis, use in enumerate(problem.candidates.uses) if use.name and problem.mesh.shape[axis] > 1)
    return [axis for axis in named if axis not in problem.candidates.honoured]


def _blocks(prepared: Prepared, request: Request) -> list[str]:
    # Where there is plain Python, a block may show only by its parameters.
    skipped = (fork,) if prepared.graph.plain else (parameter, fork)
    modules = (node.module for node in prepared.planned if node.op not in skipped)
    blocks = list(dict.fromkeys(filter(None, map(block_of, modules))))
    if request.recompute == "full" and not blocks and not request.precedent:
        raise ShardwrightError(
            "recompute='full' needs blocks, the members of a ModuleList or a Sequential, and this model has none. "
            "Put its layers in one, or drop the option."
        )
    return blocks

"""The whole search: which meshes and recipes to try, and which result to keep."""

import logging
from dataclasses import replace

from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.model import block_of, fork, parameter
from shardwright.layout.mesh import Mesh
from shardwright.search.forks import Prepared
from shardwright.search.limit import Outcome, best_of, lower, too_large, within_limit
from shardwright.search.menus import check_decisions
from shardwright.search.meshes import candidate_meshes, three_axes, usual_recipes
from shardwright.search.problem import Problem
from shardwright.search.request import Request
from shardwright.search.saved import Saved
from shardwright.search.survey import Survey
from shardwright.search.tradeoffs import Tradeoffs

__all__ = ["Outcome", "build_problems", "search"]

log = logging.getLogger("shardwright")
MAX_OPERATORS = 200_000  # a model of 405 billion parameters in 126 layers has about 9,000
OVER_LIMIT = "This batch is predicted to need %s bytes a device, over the limit of %s. Plan for the largest batch."


@no_garbage_collection()
def search(prepared: Prepared, request: Request) -> Outcome:
    problems, blocks = build_problems(prepared, request), _blocks(prepared, request)
    spaces = [Tradeoffs(problem, blocks) for problem in problems]
    if request.precedent:
        outcome = lower(spaces[0].fastest())
        if outcome.peak > request.limit:
            log.warning(OVER_LIMIT, f"{outcome.peak:,}", f"{request.limit:,}")
        return outcome

    def narrowed(recipe: dict[str, tuple[str, ...]], mesh: Mesh) -> Tradeoffs:
        log.debug("Pricing %s with %s", mesh, recipe)
        return Tradeoffs(Problem(problems[0].survey, problems[0].saved, replace(request, recipe=recipe), mesh), blocks)

    is_open = request.search and not request.recipe and not request.pins and bool(prepared.graph.outputs)
    if is_open and not request.mesh:
        wider = (narrowed(*pair) for pair in three_axes(request, prepared.graph.rows()))
        spaces += [space for space in wider if space.problem.elimination.is_narrow]
    best = within_limit(spaces, request.limit)
    # Tables only estimate what the schedule will hide, so a recipe that might do better is scheduled too.
    for pair in usual_recipes([problem.mesh for problem in problems]) if is_open else ():
        recipe = narrowed(*pair)
        if best.peak > request.limit or recipe.might_beat(best.seconds, request.limit):
            best = best_of([best, within_limit([recipe], request.limit)], request.limit)
    if best.peak > request.limit:
        raise too_large(best, request)
    # Whatever found it, the plan is explained against all that the user's own request allows.
    return best._replace(problem=next((p for p in problems if p.mesh == best.problem.mesh), best.problem))


def build_problems(prepared: Prepared, request: Request) -> list[Problem]:
    if len(prepared.planned) > MAX_OPERATORS:
        raise ShardwrightError(
            f"The model runs {len(prepared.planned):,} operators, and the limit is {MAX_OPERATORS:,}. A Python loop "
            "over tokens or time steps is the usual cause: write it with tensor operators, or as one custom operator."
        )
    meshes, problems = candidate_meshes(request, prepared.graph.rows()), list[Problem]()
    survey = Survey(prepared, request.precedent, meshes[0])
    check_decisions(survey, request.precedent)
    saved = Saved(survey)
    for mesh in meshes:
        log.debug("Pricing %s", mesh)
        if prepared.pins and mesh != meshes[0]:
            survey = Survey(prepared, request.precedent, mesh)
        problems.append(Problem(survey, saved, request, mesh))
    if not request.precedent and not prepared.graph.plain:
        _check_recipe(problems[0])
    return [problem for problem in problems if problem.elimination.is_narrow] or problems[:1]


def _check_recipe(problem: Problem) -> None:
    for axis, use in enumerate(problem.menus.uses):
        if use.name and problem.mesh.shape[axis] > 1 and axis not in problem.menus.honoured:
            raise ShardwrightError(
                f"The recipe's {use.name!r} finds nothing to split on {problem.mesh.names[axis]!r}: it needs "
                f"{use.needs}. Change the example inputs or the style, or leave the axis to the search."
            )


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

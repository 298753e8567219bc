"""The solver is exact: against brute force on small problems, and against HiGHS on models."""

import itertools
import math

import numpy as np
import pytest

import shardwright as sw
from shardwright.capture import Call, capture
from shardwright.planning.planner import make_request
from shardwright.search.conditioning import Solver
from shardwright.search.elimination import Elimination
from shardwright.search.forks import prepare
from shardwright.search.problem import Cost
from shardwright.search.search import build_problems
from tests.search.integer_program import solve_integer_program
from tests.search.networks import MLP, Decoder, built, planned
from tests.support.compare import compute_bound
from tests.support.models import CASES


def total(terms, tables, chosen):
    return sum(tables[table][tuple(chosen[variable] for variable in scope)] for scope, table in terms)


def random_problem(seed):
    """Terms of one shape often share a table, as repeated blocks do, and whole numbers make ties."""
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 4, random.integers(2, 8)).tolist()
    scopes = [(variable,) for variable in range(len(sizes))]
    scopes += [tuple(random.choice(len(sizes), 2, replace=False).tolist()) for _ in range(random.integers(1, 20))]
    numbers, terms = {}, []
    for scope in scopes:
        key = tuple(sizes[variable] for variable in scope), random.integers(2)
        terms.append((scope, numbers.setdefault(key, len(numbers))))
    return sizes, terms, [random.integers(0, 10, shape).astype(float) for shape, _ in numbers]


def brute_force(sizes, terms, tables):
    return min(total(terms, tables, chosen) for chosen in itertools.product(*map(range, sizes)))


def test_elimination_matches_brute_force():
    for seed in range(100):
        sizes, terms, tables = random_problem(seed)
        chosen = Elimination(sizes, terms, len(tables), math.inf).solve(tables)
        assert total(terms, tables, chosen) == brute_force(sizes, terms, tables), seed


@pytest.mark.slow
def test_highs_matches_brute_force():
    for seed in range(60):
        sizes, terms, tables = random_problem(seed)
        assert total(terms, tables, solve_integer_program(terms, tables)) == brute_force(sizes, terms, tables), seed


@pytest.mark.parametrize("budget", [0, 40])
def test_over_its_budget_the_solver_bounds_its_own_error(budget):
    wide = optimal = 0
    for seed in range(100):
        sizes, terms, tables = random_problem(seed)
        solver, best = Solver(sizes, terms, len(tables), budget), brute_force(sizes, terms, tables)
        chosen, excess = solver.solve(tables)
        found = total(terms, tables, chosen)
        assert found - excess - 1e-9 <= best <= found, seed
        wide, optimal = wide + (not solver.is_exact), optimal + (not solver.is_exact and found == best)
    assert wide >= 10 and optimal > wide / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh"), [("llama", sw.Mesh(x=4)), ("gpt2", sw.Mesh(x=3)), ("mlp", sw.Mesh(x=2, y=2))], ids=str
)
def test_elimination_matches_highs_on_models(name, mesh):
    model = CASES[name].build()
    request = make_request(model, {"mesh": mesh, "cluster": compute_bound(mesh.size)})
    (problem,) = build_problems(prepare(capture(model, Call(model.forward, (), CASES[name].batch())), request), request)
    assert problem.solver.is_exact
    for price_of_a_byte in (0, 1e-7):
        weights = np.zeros(len(Cost))
        weights[[Cost.COMPUTE, Cost.EXPOSED, Cost.HIDEABLE]] = 1
        weights[[Cost.STATE_BYTES, Cost.BLOCK_BYTES]] = price_of_a_byte
        terms, tables = problem.terms, problem.weighed(weights)
        ours, theirs = problem.solve(weights)[0], solve_integer_program(terms, tables)
        assert total(terms, tables, ours) == pytest.approx(total(terms, tables, theirs), rel=1e-6)


@pytest.mark.slow
def test_with_no_mesh_one_is_chosen():
    model, batch = built(MLP)
    plan = sw.plan(model, kwargs=batch, cluster=compute_bound(4))
    rivals = [planned(model, batch, mesh).step_seconds for mesh in (sw.Mesh(x=4), sw.Mesh(x=2, y=2))]
    assert plan.mesh.size == 4
    assert plan.step_seconds <= 1.02 * min(rivals)


@pytest.mark.slow
def test_a_recipes_axes_get_their_sizes():
    model, batch = built(Decoder)
    plan = sw.plan(model, kwargs=batch, cluster=compute_bound(6), recipe={"tensor": "tp", "data": "dp"})
    assert (plan.mesh.names, plan.mesh.size) == (("dp", "tp"), 6)

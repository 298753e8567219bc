"""For every rule and strategy, the sharded results, gradients and buffers equal the whole ones."""

import functools

import pytest
import torch

import shardwright as sw
from shardwright.rules import custom
from shardwright.rules.registry import RULES
from tests.rules.cases import CASES, RANDOM
from tests.rules.harness import Calling, prepared_for, solutions, watch_saving, without_rule
from tests.support.compare import assert_solution_matches, run_simulated, run_whole

pytestmark = pytest.mark.slow
ONES = torch.ones(12, 12, 4, dtype=torch.float64, requires_grad=True)


@functools.cache
def captured(name):
    function, *args = CASES.get(name) or (RANDOM[name], ONES)
    model = Calling(function)
    return model, args, prepared_for(model, args)


@pytest.mark.parametrize("name", CASES)
def test_sharded_equals_whole(name, monkeypatch):
    undeclared = watch_saving(monkeypatch)
    model, args, prepared = captured(name)
    assert not without_rule(prepared.graph)
    whole = run_whole(model, args, {})
    for solution in (*solutions(model, prepared, sw.Mesh(x=3)), *solutions(model, prepared, sw.Mesh(x=2, y=2), 1)):
        assert_solution_matches(solution, model, args, whole=whole)
    assert not undeclared


@pytest.mark.parametrize("name", RANDOM)
def test_replicas_draw_alike_and_shards_apart(name):
    model, args, prepared = captured(name)
    assert not without_rule(prepared.graph)
    for solution in solutions(model, prepared, sw.Mesh(x=2, y=2), 6):
        ranks = run_simulated(solution, model, args, {}, [ONES.detach()])
        ((result,), gradients, _), *others = ranks
        for (other,), other_gradients, _ in others:
            assert torch.equal(other, result)
            torch.testing.assert_close([*other_gradients.values()], [*gradients.values()])
        assert not any(torch.equal(*result.chunk(2, dim)) for dim in (0, 1))
        if "alpha" not in name:  # the others are linear in x, so backward must see forward's draw
            torch.testing.assert_close([*gradients.values()], [result])


def test_every_rule_has_a_case():
    met = {RULES.get(node.op) for name in (*CASES, *RANDOM) for node in captured(name)[2].graph.nodes}
    assert not {maker for maker in RULES.values() if maker.__module__ != custom.__name__} - met

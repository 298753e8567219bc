"""sw.register_rule."""

import re

import pytest
import torch
from torch import Tensor

import shardwright as sw
from shardwright.rules.registry import RULES, rules_for
from tests.rules.harness import Calling, prepared_for, solutions, without_rule
from tests.support.compare import assert_solution_matches


@torch.library.custom_op("shardwright_tests::project", mutates_args=())
def project(x: Tensor, weight: Tensor) -> Tensor:
    assert x.is_contiguous(), "as a kernel written by hand may need"
    return x @ weight.T


def _keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, grad):
    x, weight = ctx.saved_tensors
    return grad @ weight, torch.einsum("...n,...k->nk", grad, x)


project.register_fake(lambda x, weight: x.new_empty(*x.shape[:-1], len(weight)))
project.register_autograd(_backward, setup_context=_keep)
OVERLOAD = torch.ops.shardwright_tests.project.default
MODEL = Calling(lambda x, weight: project(x.transpose(0, 1).contiguous(), weight))
ARGS = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 5, 4), (7, 4)])


@pytest.fixture(autouse=True)
def forget_the_rule():
    yield
    RULES.pop(OVERLOAD, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factors", "ways"), [(None, 1), ("b s k, n k -> b s n", 5), ("... k, n k -> ... n", 5), ("b _ _, _ _ -> b _ _", 2)]
)
def test_every_strategy_is_right(factors, ways):
    if factors:
        sw.register_rule(project, factors)
    prepared, seen = prepared_for(MODEL, ARGS), set()
    (node,) = [node for node in prepared.planned if getattr(node.op, "op", None) is OVERLOAD]
    assert without_rule(prepared.graph) == ([] if factors else [node])
    for solution in solutions(MODEL, prepared, sw.Mesh(x=3)):
        assert_solution_matches(solution, MODEL, ARGS)
        seen.add(solution.strategies[node].choices)
    assert len(seen) == ways


@pytest.mark.parametrize(
    ("op", "factors", "message"),
    [
        (torch.matmul, "m k, k n -> m n", "custom_op"),
        (project, "b s k, n k", "malformed"),
        (project, None, "malformed"),
        (project, "b b k, n k -> b n", "twice"),
        (project, "b s k, n k -> b s m", "in no argument"),
    ],
)
def test_bad_rules_are_refused_at_once(op, factors, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.register_rule(op, factors)
    assert OVERLOAD not in RULES


@pytest.mark.parametrize(
    ("factors", "message"),
    [("b s k -> b s _", "1 terms for 2"), ("b k, n k -> b n", "shape [5, 2, 4]"), ("b s k, k n -> b s n", "both")],
)
def test_a_rule_must_fit_the_call(factors, message):
    sw.register_rule(project, factors)
    with pytest.raises(sw.ShardwrightError, match=re.escape(message)):
        [rules_for(node) for node in prepared_for(MODEL, ARGS).planned]

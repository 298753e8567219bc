"""What a call does besides its results: it moves the generators, and checks values."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from tests.runtime.small import FSDP, TENSOR, assert_same, parallel
from tests.runtime.test_entry_points import Stack, assert_alike, rows

PLANS = [FSDP, FSDP | {"batch": "local"}, TENSOR | {"batch": "local"}, {"recipe": {"pipeline": "pp"}}]


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x + scale * torch.rand_like(x) if scale else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def sharded(body, options, **settings):
    return parallel(Stack(body, **settings), {"x": rows()}, **options)


def seeding(options):
    for settings in ({"body": lambda m, x: x, "dropout": 0.5}, {"body": lambda m, x: Noisy.apply(x, 1.0)}):
        first, second = (sharded(options=options, **settings) for _ in range(2))
        torch.manual_seed(5)
        one, two = first(rows()), second(rows())
        state = torch.get_rng_state()
        with torch.random.fork_rng():
            three = first(rows())
        assert torch.equal(state, torch.get_rng_state()) and torch.equal(first(rows()), three)
        assert not torch.equal(one, two) and not torch.equal(one, three)
        torch.manual_seed(5)
        assert torch.equal(second(rows()), one)
        dist.all_gather_object(states := [None] * 2, torch.get_rng_state())
        assert torch.equal(*states), "generators that were equal stay so"


@pytest.mark.parametrize("options", PLANS)
def test_torchs_generator_decides_the_masks(ranks, options):
    ranks(2).run(seeding, options)


def never_dropped(m, x):
    skips = torch.rand([]) < 0.0, random.random() < 0, np.random.uniform(0, 1) >= 1
    return x if any(skips) else Noisy.apply(x @ torch.linalg.matrix_exp(m.weight), 0.0)


def next_draws(options):
    found = []
    for wrap in (lambda model: model, lambda model: parallel(model, {"x": rows()}, **options)):
        model = Stack(never_dropped)
        random.seed(0), np.random.seed(0)
        model = wrap(model)
        for count in (6, 6, 4):
            model(rows(count)).sum().backward()
        found.append((torch.rand(()).item(), random.random(), np.random.rand()))
    assert found[0] == found[1] and "plain Python" not in model.plan.explain()


@pytest.mark.parametrize("options", PLANS[:3])
def test_without_random_operators_the_generators_move_as_in_the_plain_script(ranks, options):
    ranks(2).run(next_draws, options)


CHECKS = [
    (RuntimeError, "too large", lambda x: torch._assert_async(x.abs().max() < 2, "too large")),
    (RuntimeError, "A check fails", lambda x: torch._check_tensor_all(x < 2)),
    (ValueError, "too many", lambda x: torch._check_value((x > 2).sum().item() == 0, lambda: "too many")),
    (RuntimeError, "A check fails", lambda x: torch._check(x[x > 2].numel() == 0)),
    (ValueError, "negative variance", lambda x: F.gaussian_nll_loss(x, x, 2 - x)),
]


class Checked(nn.Module):
    def __init__(self, check):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.check = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)).double(), check

    def forward(self, x):
        self.check(y := self.layers(x))
        return y.square().mean()


def checking(options):
    for kind, text, check in CHECKS:
        model = parallel(Checked(check), {"x": rows()}, **options)
        for count in (6, 4):
            bad = rows(count)
            bad[-1] *= 1e3
            with pytest.raises(kind):
                Checked(check)(bad)
            with pytest.raises(kind, match=text):
                model(bad)
            assert_same(model(rows(count) / 9), Checked(check)(rows(count) / 9))
        assert "plain Python" not in model.plan.explain()


@pytest.mark.parametrize("options", [*PLANS[1:], TENSOR, FSDP | {"micro_batches": 2}])
def test_checks_of_values_are_captured_and_raise(ranks, options):
    ranks(2).run(checking, options)


class Renormed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.reentrant = nn.Linear(4, 4).double(), reentrant
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).double()

    def forward(self, x):
        return checkpoint(self.block, self.first(x), use_reentrant=self.reentrant)


def updating_twice(reentrant):
    plain = Renormed(reentrant)
    model = parallel(copy.deepcopy(plain), {"x": rows()}, **FSDP)
    for _ in range(2):
        assert_alike(plain, model, lambda m: m(rows()))
    assert sw.full_state_dict(model)["block.1.num_batches_tracked"] == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_updates_as_often_as_in_pytorch(ranks, reentrant):
    ranks(2).run(updating_twice, reentrant)

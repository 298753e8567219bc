"""With batch="local", only the code that can't be captured runs as plain Python. The modules that it calls don't."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwright.runtime.requests import OnRequest
from tests.runtime.small import FSDP, assert_same, gradients, parallel
from tests.runtime.test_local import DATA, assert_steps_alike, own_rows, twins


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return self.left(x).tanh(), self.right(x).tanh()


class Branching(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(3))
        self.pair, self.head, self.body = Pair(), nn.Linear(6, 6), body
        self.head.weight = self.pair.left.weight

    def forward(self, x):
        return self.head(self.body(self, x, bool((x.sum() * 0 + dist.get_rank()) > 0)))


def unused_nan(m, x, is_odd):
    """As a script does that skips a bad batch."""
    h = m.blocks[0](x)
    spoilt = m.blocks[2](m.blocks[1](h * torch.nan if is_odd else h))
    return h if is_odd else spoilt


BODIES = {
    "the same way": lambda m, x, is_odd: sum(m.pair(m.blocks[1](m.blocks[0](x)))),
    "another block": lambda m, x, is_odd: m.blocks[2](m.blocks[is_odd](x)),
    "more blocks": lambda m, x, is_odd: m.blocks[1](m.blocks[0](x)) if is_odd else m.blocks[0](x),
    "more weights first": lambda m, x, is_odd: m.blocks[0](m.head(m.head(x)) if is_odd else x),
    "another output": lambda m, x, is_odd: m.pair(m.blocks[0](x))[is_odd],
    "a result that one drops": unused_nan,
    "checkpoints": lambda m, x, is_odd: m.blocks[1](checkpoint(m.blocks[0], m.head(x), use_reentrant=False)),
}


def loss_of(model, x):
    return model(x.detach()).square().mean()


def branching(options):
    for name, body in BODIES.items():
        ddp, model = twins(options, Branching(body).double())
        with mock.patch.object(OnRequest, "land", autospec=True, side_effect=OnRequest.land) as land:
            assert_steps_alike(ddp, model, loss_of, steps=4)
        if name == "the same way":
            assert {call.args[1] for call in land.call_args_list} == {"head.weight", "head.bias"}


@pytest.mark.parametrize(("size", "options"), [(2, DATA), (3, FSDP)])
def test_blocks_stay_captured_whichever_way_each_rank_takes(ranks, size, options):
    ranks(size).run(branching, options)


def slope(m, x, is_odd):
    return torch.autograd.grad(m.blocks[0](x := x.clone().requires_grad_()).sum(), x, create_graph=True)[0]


class Differentiating(Branching):
    def forward(self, x):
        return slope(self, x, False)


def differentiating():
    plain, x = Differentiating(None).double(), own_rows(0)[:2] * 0 + 1
    model = parallel(copy.deepcopy(plain), {"x": x}, batch="local", **DATA)
    for each in (plain, model):
        each(x).square().sum().backward()
    assert_same(gradients(model), gradients(plain))


def test_a_root_that_takes_gradients_calls_no_program(ranks):
    ranks(2).run(differentiating)

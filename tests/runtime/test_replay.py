"""Gradients of gradients."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import shardwright as sw
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_local import DATA, Net, own_rows, twins
from tests.runtime.test_nested import BODIES, Branching


def penalty(model, x):
    score = model(x := x.requires_grad_())[0].square().sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + slope.square().sum()


def penalty_alone(model, x):
    return torch.autograd.grad(model(x := x.requires_grad_())[0].sum(), x, create_graph=True)[0].norm()


def of_weights(model, x):
    """The model is called twice, and a hook must see each gradient once."""
    weights = list(model.parameters())[:3]
    hook = weights[0].register_hook(lambda grad: 2 * grad)
    loss = model(model(x)[1])[0].square().sum()
    slopes = torch.autograd.grad(loss, weights, create_graph=True)
    hook.remove()
    return loss + sum(slope.sin().sum() for slope in slopes)


def assert_alike(expected, model, rows, losses=(penalty, of_weights)):
    for loss_of in losses:
        found = []
        for each in (expected, model):
            each.zero_grad()
            torch.manual_seed(0)
            figures = []
            for step in range(2):
                with contextlib.nullcontext() if step or not hasattr(each, "no_sync") else each.no_sync():
                    figures.append(loss := loss_of(each, rows(step)))
                    loss.backward()
            inner = getattr(each, "module", each)
            grads = {name: x for name, x in gradients(inner).items() if x is not None and x.any()}
            found.append({loss_of.__name__: (figures, grads, dict(inner.named_buffers()))})
        assert_same(*found)


def locally(options):
    assert_alike(*twins(options), own_rows)


@pytest.mark.parametrize(("size", "options"), [(2, DATA), (3, FSDP), (2, TENSOR)])
def test_penalties_on_gradients_are_ddps(ranks, size, options):
    ranks(size).run(locally, options)


def with_state():
    for norm in (nn.BatchNorm1d, lambda width: spectral_norm(nn.Linear(width, width)), lambda width: nn.Dropout()):
        assert_alike(*twins(FSDP, Net(norm).double()), own_rows, [penalty])
    ddp, model = twins(FSDP, Branching(BODIES["another block"]).double())

    def through_plain_python(model, x):
        loss, weight = model(x).square().sum(), model.module.blocks[2][0].weight
        return loss + torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()

    assert_alike(ddp, model, own_rows, [through_plain_python])


def test_a_model_may_change_its_buffers_draw_or_branch(ranks):
    ranks(2).run(with_state)


def globally():
    def rows(step):
        return torch.randn(4, 6, generator=torch.Generator().manual_seed(step)).double()

    plain = Net().double()
    model = parallel(copy.deepcopy(plain), {"x": rows(0)}, **FSDP)
    assert_alike(plain, model, rows, (penalty, penalty_alone, of_weights))
    score = model(x := rows(0).requires_grad_())[0].sum()
    model.norm.eps = 1.0
    with pytest.raises(sw.ShardwrightError, match="has changed since"):
        torch.autograd.grad(score, x, create_graph=True)
    with pytest.raises(sw.ShardwrightError, match="it draws random numbers"):
        penalty(parallel(Net(lambda width: nn.Dropout()).double(), {"x": rows(0)}, **FSDP), rows(0))


def test_with_one_batch_they_are_one_devices_or_are_refused(ranks):
    ranks(2).run(globally)

"""Ordinary things that a training script does, which must be right or refused."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from tests.support.compare import compute_bound, whole


class Net(nn.Module):
    temperature = 1.0

    def __init__(self, finish=lambda y: y, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.layers(x) / self.temperature)


def parallel(model, **options):
    x = torch.linspace(-1, 1, 16).view(4, 4).requires_grad_()
    return sw.parallelize(model, (x,), cluster=compute_bound(dist.get_world_size()), **options), x


def refused(match):
    return pytest.raises(sw.ShardwrightError, match=match)


def held_parameters():
    found = []
    for shards in (False, True):
        model, x = Net(), torch.linspace(-1, 1, 16).view(4, 4).requires_grad_()
        held = list(model.layers[0].parameters())
        model = parallel(model, recipe={"fsdp": "dp"})[0] if shards else model
        (model(x).sum() + held[0].square().sum()).backward()
        norm = nn.utils.clip_grad_norm_(held, 0.01).item()
        held[1].grad = None
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        found.append((norm, held[0].shape, [torch.tensor(p.tolist()) for p in (*held, *model.parameters())]))
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


def test_parameters_held_from_before_stand_for_the_sharded_ones(ranks):
    ranks(2).run(held_parameters)


class Adapted(nn.Linear):
    def forward(self, x):
        parametrize.register_parametrization(self, "weight", nn.Tanh())
        y = super().forward(x)
        parametrize.remove_parametrizations(self, "weight", leave_parametrized=False)
        return y


def parametrized_in_forward():
    torch.manual_seed(0)
    plain = nn.Sequential(Adapted(4, 4))
    model, x = parallel(copy.deepcopy(plain), recipe={"fsdp": "dp"})
    for each in (plain, model, plain, model):
        each(x).square().sum().backward()
    assert not list(model.buffers())
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)


def test_a_weight_that_forward_takes_off_and_returns_stays_sharded(ranks):
    ranks(2).run(parametrized_in_forward)


def logits_changed_in_place():
    model, x = parallel(Net(lambda y: (nn.functional.cross_entropy(y, torch.arange(4)), y)))
    loss, logits = model(x)
    logits /= 2
    with refused("changed in place"):
        loss.backward()


def copies_stay_copies():
    model, x = parallel(Net(lambda y: (loss := y.sum(), loss.detach().clone())))
    loss, logged = model(x)
    loss /= 4
    torch.testing.assert_close(logged, 4 * loss.detach())


def losses_that_differ_by_rank():
    model, x = parallel(Net())
    with refused("different losses"):
        model(x).chunk(2)[dist.get_rank()].sum().backward()


def later_changes():
    plain = Net()
    model, x = parallel(copy.deepcopy(plain))
    for change in (
        lambda m: setattr(m, "temperature", 0.1),
        lambda m: setattr(m, "finish", torch.sigmoid),
        lambda m: m.layers.__setitem__(1, nn.ReLU()),
        lambda m: m.layers[0].register_forward_hook(lambda module, inputs, output: output + 1),
    ):
        change(plain)
        change(model)
        torch.testing.assert_close(model(x), plain(x))


def checkpointed_from_outside():
    model, x = parallel(Net(dropout=0.5))
    found = []
    for run in (model, functools.partial(checkpoint, model, use_reentrant=True)):
        torch.manual_seed(3)
        model.zero_grad()
        run(x).sum().backward()
        found.append([whole(p.grad) for p in model.parameters()])
    torch.testing.assert_close(*found)


def ties_through_memory():
    model = Net()
    model.layers[3].weight = nn.Parameter(model.layers[0].weight.t())
    with refused("same memory"):
        parallel(model)


def attribute_that_needs_a_gradient():
    plain, model = Net(), Net()
    for each in (plain, model):
        each.temperature = torch.full((4,), 2.0, requires_grad=True)
    model, x = parallel(model)
    for each in (plain, model):
        each(x).sum().backward()
    torch.testing.assert_close(model.temperature.grad, plain.temperature.grad)


def buffer_that_changes_type():
    def averaging():
        model = Net()
        model.register_buffer("average", torch.tensor(0))
        model.finish = lambda y: setattr(model, "average", 0.9 * model.average + y.detach().mean()) or y
        return model

    plain, (model, x) = averaging(), parallel(averaging())
    for each in (plain, model) * 3:
        each(x)
    torch.testing.assert_close(model.average, plain.average)


@pytest.mark.parametrize(
    "habit",
    [
        *(logits_changed_in_place, copies_stay_copies, losses_that_differ_by_rank, later_changes),
        *(checkpointed_from_outside, ties_through_memory, attribute_that_needs_a_gradient, buffer_that_changes_type),
    ],
)
def test_habit(ranks, habit):
    ranks(2).run(habit)


def after_a_group_of_some_ranks():
    dist.new_group([0, 1])
    model, x = parallel(Net(), mesh=sw.Mesh(p=2, q=1, r=2), recipe={"data": "p", "tensor": "r"})
    torch.testing.assert_close(model(x), Net()(x))


def test_the_users_own_groups_are_no_obstacle(ranks):
    ranks(4).run(after_a_group_of_some_ranks)

"""no_sync() saves the all-reduces of gradients, and whatever follows it still sees their true sum."""

import contextlib

import pytest
import torch

import shardwright as sw
from shardwright.comm.pending import recording
from tests.runtime.small import FSDP, assert_same, batch, gradients, pair, parallel
from tests.runtime.test_local import own_rows, roomy_twins, usual
from tests.support.compare import whole

DATA = {"recipe": {"data": "dp"}}
HYBRID = {"mesh": sw.Mesh(dp=2, shards=2), "recipe": {"data": "dp", "fsdp": "shards"}}


def backward(plain, model, step, sync):
    """The bytes that this rank sent in backward."""
    inputs = batch(step, length=5 + step)
    plain(**inputs)["loss"].backward()
    with contextlib.nullcontext() if sync else model.no_sync():
        loss = model(**inputs)["loss"]
        with recording() as sent:
            loss.backward()
    assert_same(gradients(model), gradients(plain))
    return sum(traffic.bytes for traffic in sent)


def saved_bytes(options):
    plain, model = pair(**options)
    sent = [backward(plain, model, step, sync) for step, sync in enumerate((False, False, True, True, False, True))]
    assert all(p.grad is None or p.grad.placements == p.placements for p in model.parameters())
    return sent[2] - sent[1], sum(p.to_local().nbytes for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize(("size", "options"), [(2, DATA), (4, HYBRID)])
def test_it_skips_the_all_reduce_of_every_gradient(ranks, size, options):
    for saved, gradient_bytes in ranks(size).run(saved_bytes, options):
        assert saved == gradient_bytes


def test_sharded_gradients_are_still_reduced(ranks):
    assert [saved for saved, _ in ranks(2).run(saved_bytes, FSDP)] == [0, 0]


def unusual_endings():
    plain, model = pair(**DATA)
    for m in (plain, model):
        m.up.weight.register_hook(lambda grad: 2 * grad)
    backward(plain, model, 0, sync=False)
    found = [torch.autograd.grad(m(**batch(1))["loss"], m.down.weight)[0] for m in (model, plain)]
    assert_same(whole(found[0]), found[1])
    backward(plain, model, 2, sync=True)
    for m in (plain, model):
        m.zero_grad()
    backward(plain, model, 3, sync=False)
    for m in (plain, model):  # with no backward outside no_sync
        if torch.__version__ >= "2.13":  # before, DTensor scales a copy of a partial gradient
            torch.nn.utils.clip_grad_norm_(m.parameters(), 0.5)
        torch.optim.AdamW(m.parameters(), 0.01, fused=True).step()
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 1e-7)


def test_hooks_autograd_grad_and_an_early_step_see_the_true_gradients(ranks):
    ranks(2).run(unusual_endings)


def traffic_of_a_step(options, between=lambda model: None):
    """Each call's kinds of collective, in a step of three."""
    ddp, model = roomy_twins(FSDP | options)
    kinds = []
    for step in range(3):
        for each in (ddp, model):
            with recording() as sent, contextlib.nullcontext() if step == 2 else each.no_sync():
                usual(each, own_rows(step)).backward()
            between(each.module)
        kinds.append({traffic.kind for traffic in sent})
    assert_same(gradients(model), gradients(ddp.module))
    assert all(p.grad is None or p.grad.placements == p.placements for p in model.parameters())
    return kinds


def halving(model):
    model.head.weight.data.mul_(0.5)


def test_with_room_a_step_gathers_once_and_reduces_once(ranks):
    assert ranks(2).run(traffic_of_a_step, {})[0] == [{"all_gather"}, set(), {"reduce_scatter"}]


def test_a_weight_that_changes_within_a_step_is_gathered_again(ranks):
    assert all("all_gather" in kinds for kinds in ranks(2).run(traffic_of_a_step, {}, halving)[0])


def test_without_room_each_call_gathers_and_reduces(ranks):
    assert ranks(2).run(traffic_of_a_step, {"recompute": "frugal"})[0] == [{"all_gather", "reduce_scatter"}] * 3


class Twins(torch.nn.Module):
    """Two weights get the very same gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.ones(4, 6).double()) for _ in range(2))

    def forward(self, x):
        return (x @ (self.a + self.b).T).sin().sum()


def adding_in_place(options):
    plain, x = Twins(), torch.arange(24.0).view(4, 6).double()
    model = parallel(Twins(), {"x": x}, **options)
    for step in range(5):
        held = model.a.grad
        plain(x + step).backward()
        with model.no_sync() if step in (2, 3) else contextlib.nullcontext():
            model(x + step).backward()
        assert held is None or model.a.grad is held
        for each in (plain, model):
            each.b.grad.mul_(0.5)
        assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("options", [DATA, FSDP, FSDP | {"micro_batches": 2}, DATA | {"compile": True}])
def test_later_gradients_are_added_into_the_first(ranks, options):
    ranks(2).run(adding_in_place, options)

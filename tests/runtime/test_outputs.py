"""An output that another is made from acts as it does in the plain model, on a list of tokens too."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.runtime.replay import COPIED
from tests.integrations.tiny import llama
from tests.runtime.small import FSDP, assert_same, gradients, parallel


def with_shared_prefix():
    ids = torch.randint(1, 32, (4, 24), generator=torch.Generator().manual_seed(dist.get_rank()))
    ids[1:, :16] = ids[0, :16]
    net, batch = llama(), {"input_ids": ids, "labels": ids, "output_hidden_states": True}
    return DistributedDataParallel(copy.deepcopy(net)), parallel(net, batch, batch="local", **FSDP), batch


def hooking():
    *models, batch = with_shared_prefix()
    found = []
    for model in models:
        output = model(**batch)
        output.hidden_states[1].register_hook(torch.neg)
        output.logits.retain_grad()
        (output.loss + output.hidden_states[1].square().mean()).backward()
        found.append((output.logits.grad, gradients(model.module)))
    assert_same(*found, 1e-5)


def test_hooks_on_outputs_run_where_rows_share_a_prefix(ranks):
    ranks(2).run(hooking)


class Heads(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.a, self.b, self.between = nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(3, 2), between

    def forward(self, x):
        hidden = self.body(x)
        return hidden, self.a(self.between(hidden)), self.b(hidden) * x.mean().sqrt()  # NaN, if x is negative


def hook_on_a_dropped_output(outputs):
    outputs[0].register_hook(lambda grad: grad / 10)
    loss = outputs[1].square().sum() + outputs[0].sum()
    outputs.clear()
    loss.backward()


def multi_hook(outputs):
    torch.autograd.graph.register_multi_grad_hook(outputs[:1], (seen := []).append)
    outputs[1].square().sum().backward()
    return seen


def retaining_after_a_change(outputs):
    (changed := outputs[0].div_(2)).retain_grad()
    (outputs[1].square().sum() + changed.sum()).backward()
    return changed.grad


def a_head_for_each_rank(outputs):
    outputs[1 + dist.get_rank()].square().sum().backward()


def using(use):
    differ = use is a_head_for_each_rank
    x, theirs, ours = torch.full((2, 3), 9.0 * dist.get_rank() - 3 if differ else 2.0), Heads(), Heads()
    # With that option, DDP puts copies between the outputs and their hooks.
    models = DistributedDataParallel(theirs, find_unused_parameters=differ), parallel(ours, {"x": x}, batch="local")
    assert_same(*[(use(list(model(x))), gradients(model.module.body)) for model in models], 1e-5)


@pytest.mark.parametrize("use", [hook_on_a_dropped_output, multi_hook, a_head_for_each_rank])
def test_outputs_get_the_gradients_that_they_do_under_ddp(ranks, use):
    ranks(2).run(using, use)


def retaining():
    class Doubled(nn.Linear):
        def forward(self, x):
            return (hidden := super().forward(x)), 2 * hidden

    net, x = Doubled(3, 3), torch.ones(2, 3)
    models = DistributedDataParallel(copy.deepcopy(net)), parallel(net, {"x": x}, batch="local")
    assert_same(*(retaining_after_a_change(model(x)) for model in models), 1e-5)


def test_an_output_that_is_changed_in_place_retains_its_new_values_gradient(ranks):
    ranks(2).run(retaining)


def two_calls(options):
    x, found = torch.full((2, 3), 1.0 + dist.get_rank()), []
    for model in DistributedDataParallel(Heads()), parallel(Heads(), {"x": x}, batch="local", **options):
        seen = []
        for step in range(3):
            (model(x)[1 + dist.get_rank()].square().sum() + sum(y.sum() for y in model(x + step))).backward()
            seen.append(copy.deepcopy(gradients(model.module)))
            model.zero_grad(set_to_none=not step)
        found.append(seen)
    assert_same(*found, 1e-5)


@pytest.mark.parametrize("options", [{}, FSDP])
def test_a_programs_mean_is_kept_apart_from_a_term_of_one_ranks(ranks, options):
    ranks(2).run(two_calls, options)


class Shifted(Heads):
    def __init__(self):
        super().__init__(lambda hidden: (hidden + self.shift + self.table[:3] + self.frozen).tanh())
        self.shift, self.table = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(COPIED))
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)


def changing_state():
    model = parallel(Shifted(), {"x": (x := torch.ones(2, 3))}, batch="local")
    for name, change in (
        ("shift", lambda net: net.shift.data.add_(1)),
        ("shift", lambda net: setattr(net, "shift", net.shift + 1)),
        ("table", lambda net: net.table.add_(1)),
        ("frozen", lambda net: net.frozen.data.add_(1)),
    ):
        outputs = model(x)
        change(model.module)
        with pytest.raises(sw.ShardwrightError, match=f"{name} has changed since"):
            multi_hook(outputs)
        assert multi_hook(model(x))


def test_a_call_is_not_made_again_on_other_buffers_or_weights(ranks):
    ranks(2).run(changing_state)


@torch.library.custom_op("outputs::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + random.random()


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda ctx, grad: grad)


def drawing_again():
    model = parallel(Heads(noisy), {"x": (x := torch.ones(2, 3))}, batch="local")
    with pytest.raises(sw.ShardwrightError, match="a custom operator draws"):
        multi_hook(model(x))


def test_a_call_that_draws_in_python_is_not_made_again(ranks):
    ranks(2).run(drawing_again)


def asking():
    ddp, model, batch = with_shared_prefix()
    theirs, ours = ddp(**batch), model(**batch)
    for inner in (ours.hidden_states[1], ours.logits):
        with pytest.raises(sw.ShardwrightError, match="retain_grad"):
            torch.autograd.grad(ours.loss + inner.sum(), inner)
        with pytest.raises(sw.ShardwrightError, match="retain_grad"):
            torch.autograd.grad(ours.loss, [torch.autograd.graph.get_gradient_edge(inner)])
        with pytest.raises(sw.ShardwrightError, match="retain_grad"):
            ours.loss.backward(inputs=[inner])
    assert_same(*(torch.autograd.grad(x.logits.square().sum(), x.logits) for x in (theirs, ours)), 1e-5)


def test_an_outputs_gradient_through_another_output_is_refused(ranks):
    ranks(2).run(asking)


def replacing_data():
    *models, batch = with_shared_prefix()
    found = [model(**batch).logits for model in models]
    for logits in found:
        logits.data = logits.data.clamp(-0.01, 0.01)[:2].double()
    assert type(found[1]) is not torch.Tensor and found[1].shape == found[0].shape
    assert_same(*(x.detach() + 0 for x in found), 1e-5)


def test_the_data_of_unmade_logits_can_be_replaced(ranks):
    ranks(2).run(replacing_data)

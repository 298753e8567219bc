"""An output that another is made from acts as it does in the plain model, on a list of tokens too."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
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


def asking():
    ddp, model, batch = with_shared_prefix()
    theirs, ours = ddp(**batch), model(**batch)
    for inner in (ours.hidden_states[1], ours.logits):
        with pytest.raises(sw.ShardwrightError, match="retain_grad"):
            torch.autograd.grad(ours.loss + inner.sum(), inner)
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

"""A script that keeps its own torch.compile gets the plain model's numbers, and is told what isn't compiled."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.runtime import entry
from shardwright.torch_private import is_compiled
from tests.runtime.small import FSDP, Net, assert_same, batch, parallel
from tests.support.compare import compute_bound, whole


class Branching(Net):
    """It runs as plain Python."""

    def forward(self, ids, labels):
        out = super().forward(ids, labels)
        return out | {"loss": out["loss"] * (2 if out["loss"] > 0 else 1)}


def compiled(thing):
    return torch.compile(thing, backend="eager")


def in_place(model):
    model.compile(backend="eager")
    return model


def with_a_compiled_layer(model):
    in_place(model.up)
    return model


def trained(model, around_step=lambda step: step):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(inputs):
        out = model(**inputs)
        (out["loss"] + out["logits"].square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return out["loss"]

    step = around_step(step)
    return [step(batch(index)).item() for index in range(3)], [whole(p) for p in model.parameters()]


SCRIPTS = {
    "the model, before": lambda model, shard: trained(shard(compiled(model))),
    "the model, after": lambda model, shard: trained(compiled(shard(model))),
    "in place": lambda model, shard: trained(in_place(shard(model))),
    "a layer": lambda model, shard: trained(shard(with_a_compiled_layer(model))),
    "the step": lambda model, shard: trained(shard(model), compiled),
}


def check(script, kind, mode):
    torch.compiler.reset()
    torch.manual_seed(0)
    plain = kind().double()
    with mock.patch.object(entry.log, "warning") as warning:
        found = SCRIPTS[script](copy.deepcopy(plain), lambda model: parallel(model, batch=mode, **FSDP))
    assert_same(found, trained(plain))
    assert warning.call_args_list.count(mock.call(entry.NOT_COMPILED)) == (dist.get_rank() == 0)


@pytest.mark.parametrize(("kind", "mode"), [(Net, "global"), (Branching, "local")])
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_trains_as_the_plain_model_and_warns_once(ranks, script, kind, mode):
    ranks(2).run(check, script, kind, mode)


def step_many_parameters():
    """More of them than Dynamo would compile one function for."""
    torch.compiler.reset()
    torch.manual_seed(0)
    plain, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(5))).double(), torch.randn(4, 4).double()
    ours = sw.parallelize(copy.deepcopy(plain), (x,), cluster=compute_bound(2), **FSDP)
    for model, around_step in ((plain, lambda step: step), (ours, compiled)):
        step = around_step(torch.optim.AdamW(model.parameters(), 0.1, foreach=True).step)
        model(x).square().sum().backward()
        step()
    assert_same(list(map(whole, ours.parameters())), list(plain.parameters()))


def test_a_compiled_optimizer_steps_as_it_would_uncompiled(ranks):
    ranks(2).run(step_many_parameters)


def test_a_forward_that_is_kept_from_compiling_is_not_taken_for_compiled():
    layer = torch.nn.Linear(4, 4)
    layer.forward = torch.compiler.disable(layer.forward)
    assert not is_compiled(layer)
    layer.forward = compiled(layer.forward)
    assert is_compiled(layer)

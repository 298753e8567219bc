"""The folders are what `write` and `write_wrapped` saved on two ranks under the first release. Keep them so."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwright as sw
from tests.support.compare import compute_bound

FOLDER = Path(__file__).parent / "first_release"
X = torch.arange(24.0, dtype=torch.float64).view(6, 4).cos()


def job(recipe):
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()
    for index, p in enumerate(model.parameters()):
        p.data = (torch.arange(p.numel(), dtype=p.dtype) + index).sin().view_as(p)
    if recipe:
        model = sw.parallelize(model, (X,), cluster=compute_bound(dist.get_world_size()), recipe=recipe)
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def train(model, optimizer, steps):
    for step in steps:
        model(X + step).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def write(folder):
    model, optimizer = job({"fsdp": "dp"})
    optimizer.param_groups[0]["lr"] = 0.02
    train(model, optimizer, range(2))
    sw.save(folder, model, optimizer, extra={"step": 2, "seen": torch.arange(3)})


def resume():
    plain, sharded = job(None), job({"tensor": "tp"})
    plain[1].param_groups[0]["lr"] = 0.02
    train(*plain, range(4))
    extra = sw.load(FOLDER, *sharded)
    torch.testing.assert_close(extra, {"step": 2, "seen": torch.arange(3)})
    train(*sharded, range(2, 4))
    torch.testing.assert_close(sw.full_state_dict(sharded[0]), dict(plain[0].state_dict()), atol=1e-9, rtol=1e-9)


def test_a_checkpoint_of_the_first_release_resumes_under_another_plan(ranks):
    ranks(3).run(resume)


def tied(wrap, start):
    model = nn.Sequential(wrap(nn.Linear(4, 4, bias=False)), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    model[1].weight.data.copy_(X[start : start + 4])
    return sw.parallelize(model, (X.float(),), cluster=compute_bound(dist.get_world_size()), recipe={"fsdp": "dp"})


def write_wrapped(folder):
    sw.save(folder / "first_release_tied", tied(lambda layer: layer, 0))
    sw.save(folder / "first_release_wrapped", tied(checkpoint_wrapper, 0))


def load_wrapped():
    model = tied(checkpoint_wrapper, 1)
    with pytest.raises(sw.ShardwrightError, match=r"model.0.weight lacks the elements \[2:4, 0:4\], and has 8 of 16"):
        sw.load(FOLDER.with_name("first_release_wrapped"), model)
    assert sw.full_state_dict(model)["1.weight"].equal(X[1:5].float())
    sw.load(FOLDER.with_name("first_release_tied"), model)
    assert sw.full_state_dict(model)["1.weight"].equal(X[:4].float())


def test_ties_of_the_first_release_open_and_the_elements_that_it_lost_are_named(ranks):
    ranks(2).run(load_wrapped)

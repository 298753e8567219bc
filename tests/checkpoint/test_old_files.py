"""`first_release/` is what `write` saved on two ranks under the first release. It must never be written again."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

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

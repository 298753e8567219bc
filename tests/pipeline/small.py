"""A small model with all that is hard for a pipeline, in float64."""

import copy
import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.planning.plan import summary_of
from tests.support.compare import compute_bound

PIPELINE = {"recipe": {"pipeline": "pp"}}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 14), nn.Linear(14, 8, bias=False)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, first, mask):
        return x + self.down(self.drop(self.up(self.norm(x) + first).tanh())) * mask


class Deep(nn.Module):
    """Tied ends, a value and a mask that every block reads, and frozen, unused and scalar parameters."""

    def __init__(self, blocks=4, dropout=0.0, finish=None):
        super().__init__()
        self.embed, self.places = nn.Embedding(13, 8), nn.Embedding(32, 8)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.head, self.unused = nn.Linear(8, 13, bias=False), nn.Linear(3, 3)
        self.head.weight, self.scale, self.finish = self.embed.weight, nn.Parameter(torch.tensor(0.7)), finish
        self.blocks[1].up.bias.requires_grad_(False)

    def forward(self, ids, labels=None, shift=None):
        x = first = self.embed(ids) * self.scale + self.places(torch.arange(ids.shape[1], device=ids.device))
        x = x if shift is None else x + shift
        for block in self.blocks:
            x = block(x, first, (ids > 0).unsqueeze(-1))
        logits = self.head(x) * self.scale
        if labels is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": self.finish(self, loss, first, x) if self.finish else loss, "logits": logits}


def deep(**settings):
    torch.manual_seed(0)
    return Deep(**settings).double()


def batch(step=0, rows=8, length=5):
    """Rows have different numbers of labels, and the first two have none."""
    generator = torch.Generator().manual_seed(step)
    ids, labels = torch.randint(13, (2, rows, length), generator=generator)
    labels[:2], labels[-1, 2:], labels[-1, 0] = -100, -100, 3
    return {"ids": ids, "labels": labels}


def staged(plain, inputs=None, schedule=None, **options):
    """A sharded copy. `schedule` changes the plan's staging, and `each` in it deals out that many chunks a stage."""
    inputs, schedule = inputs or batch(), dict(schedule or {})
    options = {"cluster": compute_bound(dist.get_world_size())} | options
    if not schedule:
        return sw.parallelize(copy.deepcopy(plain), kwargs=inputs, **options)
    rest = {name: options.pop(name) for name in ("batch", "compile") if name in options}
    summary = summary_of(sw.plan(plain, kwargs=inputs, **options))
    if each := schedule.pop("each", None):
        parts, count = [name for chunk in summary.staging.chunks for name in chunk], each * summary.staging.stages
        ends = [len(parts) * n // count for n in range(count + 1)]
        schedule["chunks"] = tuple(tuple(parts[ends[n] : ends[n + 1]]) for n in range(count))
    policy = summary.policy._replace(selective=schedule.pop("selective", summary.policy.selective))
    staging = dataclasses.replace(summary.staging, **schedule)
    plan = sw.Plan(dataclasses.replace(summary, policy=policy, staging=staging))
    return sw.parallelize(copy.deepcopy(plain), kwargs=inputs, plan=plan, **rest)

"""A small model with every kind of parameter, in sizes that nothing divides, and a training loop."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from tests.support.compare import compute_bound, whole

FSDP = {"recipe": {"fsdp": "dp"}}
TENSOR = {"recipe": {"tensor": "tp"}}
GRID = {"mesh": sw.Mesh(dp=2, tp=2), "recipe": {"fsdp": "dp", "tensor": "tp"}}


class Net(nn.Module):
    def __init__(self, dropout=0.0, hidden=22):
        super().__init__()
        self.embed, self.norm = nn.Embedding(13, 10), nn.BatchNorm1d(10)
        self.up, self.drop, self.down = nn.Linear(10, hidden), nn.Dropout(dropout), nn.Linear(hidden, 10)
        self.head, self.unused = nn.Linear(10, 13, bias=False), nn.Linear(3, 3)
        self.head.weight = self.embed.weight
        self.up.bias.requires_grad_(False)

    def forward(self, ids, labels):
        x = self.norm(self.embed(ids).transpose(1, 2)).transpose(1, 2)
        logits = self.head(x + self.down(self.drop(self.up(x).tanh())))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def net(seed=0, **sizes):
    torch.manual_seed(seed)
    return Net(**sizes).double()


def batch(step=0, rows=5, length=7):
    ids, labels = torch.randint(13, (2, rows, length), generator=torch.Generator().manual_seed(step))
    labels[0, 2:] = -100
    return {"ids": ids, "labels": labels}


def parallel(model, kwargs=None, **options):
    return sw.parallelize(model, kwargs=kwargs or batch(), cluster=compute_bound(dist.get_world_size()), **options)


def pair(**options):
    """A plain model and a sharded copy."""
    plain = net()
    return plain, parallel(copy.deepcopy(plain), **options)


def train(model, optimizer, batches):
    """Each step's loss and gradient norm."""
    history = []
    for inputs in batches:
        loss = model(**inputs)["loss"]
        loss.backward()
        history.append((loss.item(), whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def gradients(model):
    return {name: None if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

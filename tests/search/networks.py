"""Small models written by hand, and ways to plan and run them."""

import math
from typing import NamedTuple

import torch
from torch import nn

import shardwright as sw
from shardwright.comm.pending import recording
from tests.support.compare import compute_bound, tensors_in


class Sizes(NamedTuple):
    hidden: int
    heads: int
    width: int
    vocabulary: int
    rows: int
    length: int
    dropout: float


FULL = Sizes(hidden=1024, heads=16, width=4096, vocabulary=32768, rows=4, length=512, dropout=0.1)
SMALL = Sizes(hidden=16, heads=8, width=24, vocabulary=20, rows=4, length=6, dropout=0.0)


class MLP(nn.Module):
    def __init__(self, sizes=SMALL, norm=True):
        super().__init__()
        self.norm = nn.LayerNorm(sizes.hidden) if norm else nn.Identity()
        self.up, self.down = nn.Linear(sizes.hidden, sizes.width), nn.Linear(sizes.width, sizes.hidden)
        self.dropout = nn.Dropout(sizes.dropout)

    def forward(self, x):
        return self.dropout(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Attention(nn.Module):
    def __init__(self, sizes=SMALL):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(sizes.hidden, sizes.hidden) for _ in range(4))
        self.heads, self.dropout = sizes.heads, nn.Dropout(sizes.dropout)

    def forward(self, x):
        q, k, v = (f(x).reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for f in (self.q, self.k, self.v))
        scores = torch.matmul(q, k.transpose(-1, -2)) / math.sqrt(q.shape[-1])
        mixed = torch.matmul(self.dropout(scores.softmax(-1)), v)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Decoder(nn.Module):
    def __init__(self, sizes=SMALL):
        super().__init__()
        self.words = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.positions = nn.Embedding(sizes.length, sizes.hidden)
        self.norm, self.dropout = nn.LayerNorm(sizes.hidden), nn.Dropout(sizes.dropout)
        self.attention, self.mlp = Attention(sizes), MLP(sizes, norm=False)

    def forward(self, ids, places):
        x = self.dropout(self.words(ids) + self.positions(places))
        x = x + self.dropout(self.attention(self.norm(x)))
        return x + self.mlp(self.norm(x))


class Stack(nn.Module):
    """Residual MLPs and a loss."""

    def __init__(self, depth, sizes=SMALL):
        super().__init__()
        self.layers = nn.ModuleList(MLP(sizes) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def built(kind, sizes=SMALL, **arguments):
    """A model in float64 with no zero bias, and its keyword arguments. Both are the same on every call."""
    torch.manual_seed(0)
    model = kind(sizes=sizes, **arguments).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    shape = sizes.rows, sizes.length
    if kind is Decoder:
        return model, {"ids": torch.randint(sizes.vocabulary, shape), "places": torch.randint(sizes.length, shape)}
    return model, {"x": torch.randn(*shape, sizes.hidden, dtype=torch.float64)}


def planned(model, batch, mesh, **options):
    return sw.plan(model, kwargs=batch, **{"mesh": mesh, "cluster": compute_bound(mesh.size)} | options)


def traffic(plan, phase):
    return [(c.kind, c.axes) for c in plan.collectives if c.phase == phase]


def predicted(plan):
    return [(c.phase, c.kind, c.axes, c.bytes) for c in plan.collectives]


def issued(model, batch):
    """The collectives of one real step, in the form of `predicted`."""
    with recording() as forward:
        loss = tensors_in(model(**batch))[0].sum()
    with recording() as backward:
        loss.backward()
    phases = {"forward": forward, "backward": backward}
    return [(phase, t.kind, t.group.axes, t.bytes) for phase, sent in phases.items() for t in sent]

"""A mixture of experts as its authors write one: sort by expert, two grouped products, unsort and sum."""

import torch
import torch.nn.functional as F
from torch import nn

from shardwright.ops.grouped import grouped_product


def gated(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def interleaved(hidden):
    return (hidden[:, 1::2].clamp(-1, 1) + 1) * (1.7 * hidden[:, ::2]).sigmoid()


def routed(x, chosen, gates, up, down, *biases, activation=gated, gates_first=False, multiply=grouped_product):
    count, top = len(up), chosen.shape[1]
    experts, order = chosen.flatten().sort()
    ends = torch.histc(experts.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
    hidden = multiply(x[order // top], up, ends)
    rows = multiply(activation(hidden + biases[0][experts] if biases else hidden), down, ends)
    rows = rows + biases[1][experts] if biases else rows
    if gates_first:
        return (rows * gates.flatten()[order, None])[order.argsort()].view(*chosen.shape, -1).sum(1)
    rows = torch.zeros_like(rows).index_copy(0, order, rows)
    return (rows.view(*chosen.shape, -1) * gates[..., None]).sum(1)


class Mixture(nn.Module):
    """With a shared expert. `lean` is added to the router's scores."""

    def __init__(self, count=5, width=8, **style):
        super().__init__()
        self.router, self.shared, self.style = nn.Linear(width, count), nn.Linear(width, width), style
        self.up = nn.Parameter(torch.randn(count, width, 2 * width) / width)
        self.down = nn.Parameter(torch.randn(count, width, width) / width)

    def forward(self, x, lean):
        tokens = x.flatten(0, 1)
        scores = self.router(tokens)
        chosen = (scores + lean).topk(2).indices
        mixed = routed(tokens, chosen, scores.softmax(-1).gather(1, chosen), self.up, self.down, **self.style)
        return mixed.view_as(x) + self.shared(x)

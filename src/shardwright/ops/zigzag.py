"""An order of tokens that gives every rank the same causal work at every step of a ring.

Each rank keeps the first half of its shard and swaps the second with its mirror image, rank P - 1 - r. It then holds
an early and a late piece of the sequence, as in the usual zigzag, but only half of the tokens have moved.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.comm.buckets import route_bucket
from shardwright.comm.group import Group
from shardwright.comm.routes import Boxes, Route
from shardwright.ops.tiles import halves


class Swap(NamedTuple):
    """Numbers of tokens, for one rank."""

    kept: int
    sent: int
    received: int

    @classmethod
    def of(cls, sizes: Sequence[int], index: int) -> "Swap":
        own, mirror = sizes[index], sizes[-1 - index]
        if 2 * index + 1 == len(sizes):
            return cls(own, 0, 0)
        return cls(own // 2, own - own // 2, mirror - mirror // 2)

    def undone(self) -> "Swap":
        return Swap(self.kept, self.received, self.sent)


def token_spans(sizes: Sequence[int], zigzag: bool) -> list[list[range]]:
    """The global positions that each rank holds."""
    shards = [range(end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
    if not zigzag:
        return [[shard] for shard in shards]
    return [[halves(shard)[0], halves(mirror)[1]] for shard, mirror in zip(shards, shards[::-1], strict=True)]


def swap_with_mirror(group: Group, swaps: Sequence[Swap], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Exchange the last tokens of tensors [B, H, S, D], in one message. Differentiable."""
    return _SwapWithMirror.apply(group, swaps, *tensors)


class _SwapWithMirror(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, swaps: Sequence[Swap], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.swaps = group, swaps
        return _swap(group, swaps, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_swap(ctx.group, [swap.undone() for swap in ctx.swaps], grads)


def _swap(group: Group, swaps: Sequence[Swap], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    routes = []
    for x, (kept, sent, received) in zip(tensors, swaps, strict=True):
        receives = _boxes(group, x, kept, received)
        routes.append(Route(_boxes(group, x, kept, sent), receives, receives.shape))
    return tuple(route_bucket("all_to_all", group, tensors, routes).wait())


def _boxes(group: Group, x: Tensor, kept: int, moved: int) -> Boxes:
    batch, heads, _, features = x.shape
    tokens = {group.size - 1 - group.index: range(kept, kept + moved), group.index: range(kept)}
    boxes = [(range(batch), range(heads), tokens.get(peer, range(0)), range(features)) for peer in range(group.size)]
    return Boxes((batch, heads, kept + moved, features), tuple(boxes))

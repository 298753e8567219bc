"""Collectives on one tensor. Each starts now, leaves its input as it was, and is not differentiable."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.comm.buckets import reduce_bucket, route_bucket
from shardwright.comm.group import Group, Reduction
from shardwright.comm.pending import CollectiveKind, Pending, Traffic, rooted_traffic
from shardwright.comm.routes import Boxes, Route


class Arriving:
    """One tensor on its way."""

    def __init__(self, pending: Pending[list[Tensor]]) -> None:
        self._pending = pending

    def wait(self) -> Tensor:
        return self._pending.wait()[0]


def all_reduce(group: Group, x: Tensor, reduction: Reduction = "sum") -> Arriving:
    return Arriving(reduce_bucket(group, [x], reduction))


def all_gather(group: Group, x: Tensor, dim: int, sizes: Sequence[int]) -> Arriving:
    """Concatenate the ranks' tensors, whose lengths along `dim` are `sizes`."""
    return _routed("all_gather", group, x, Boxes.whole(x.shape, group.size), Boxes.along(x.shape, dim, sizes))


def reduce_scatter(group: Group, x: Tensor, dim: int, sizes: Sequence[int]) -> Arriving:
    """Sum over the ranks, and leave `sizes[i]` of `dim` on rank i."""
    mine = Boxes.whole(_resized(x, dim, sizes[group.index]), group.size)
    return _routed("reduce_scatter", group, x, Boxes.along(x.shape, dim, sizes), mine)


def all_to_all(
    group: Group,
    x: Tensor,
    scatter_dim: int,
    scatter_sizes: Sequence[int],
    gather_dim: int,
    gather_sizes: Sequence[int],
) -> Arriving:
    """Send `scatter_sizes[i]` of one dimension to rank i, and concatenate what comes along another, or the same."""
    receives = Boxes.along(_resized(x, scatter_dim, scatter_sizes[group.index]), gather_dim, gather_sizes)
    return _routed("all_to_all", group, x, Boxes.along(x.shape, scatter_dim, scatter_sizes), receives)


def broadcast(group: Group, x: Tensor, shape: Sequence[int], root: int) -> Arriving:
    """The root's `x`, which has `shape`. On the others `x` gives only the dtype and the device."""
    buffer = x.contiguous() if group.index == root else x.new_empty(shape)
    traffic = rooted_traffic("broadcast", group, buffer.nbytes)
    return Arriving(Pending(traffic, lambda: group.broadcast(buffer, root), lambda: [buffer]))


def reduce(group: Group, x: Tensor, root: int, *, owned: bool = False) -> Arriving:
    """The sum on the root, and scratch on the others. It may overwrite `x` only if it is `owned`."""
    buffer = x.contiguous() if owned else x.clone(memory_format=torch.contiguous_format)
    traffic = rooted_traffic("reduce", group, buffer.nbytes)
    return Arriving(Pending(traffic, lambda: group.reduce(buffer, root), lambda: [buffer]))


def shift(group: Group, x: Tensor, shape: Sequence[int]) -> Arriving:
    """Send `x` to the next rank of the ring, and receive a tensor of `shape` from the one before."""
    outgoing = x.contiguous()
    incoming = x.new_empty(shape) if group.size > 1 else outgoing
    after, before = (group.index + 1) % group.size, (group.index - 1) % group.size
    traffic = Traffic("permute", group, outgoing.nbytes)
    return Arriving(Pending(traffic, lambda: group.exchange({after: outgoing}, {before: incoming}), lambda: [incoming]))


def send(group: Group, x: Tensor, peer: int) -> Arriving:
    outgoing = x.contiguous()
    traffic = Traffic("send", group, outgoing.nbytes)
    return Arriving(Pending(traffic, lambda: group.exchange({peer: outgoing}, {}), lambda: [outgoing]))


def receive(group: Group, buffer: Tensor, peer: int) -> Arriving:
    return Arriving(Pending(Traffic("send", group, 0), lambda: group.exchange({}, {peer: buffer}), lambda: [buffer]))


def _resized(x: Tensor, dim: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def _routed(kind: CollectiveKind, group: Group, x: Tensor, sends: Boxes, receives: Boxes) -> Arriving:
    return Arriving(route_bucket(kind, group, [x], [Route(sends, receives, receives.shape)]))

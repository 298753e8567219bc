"""Collectives with gradients. Each can be started now and waited for later, and then overlaps in backward too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.comm import collectives
from shardwright.comm.collectives import Arriving
from shardwright.comm.group import Group

GatherGrad = Literal["sum", "slice"]
ReduceGrad = Literal["sum", "same"]
Sizes = Sequence[int]
Launch = Callable[[Tensor], Arriving | Tensor]  # a tensor where there is nothing to send


class Handle:
    """A collective that has started.

    The start and the wait are two nodes for autograd, which runs them in reverse: the gradient sets out where the
    result was waited for, and is waited for where the collective started. What ran in between hides both.
    """

    def __init__(self, x: Tensor, group: Group, forward: Launch, backward: Launch) -> None:
        self._channel = _Channel(forward, backward)
        self._result = x if group.size == 1 else None
        self._token = _Start.apply(x, self._channel) if group.size > 1 else None

    def wait(self) -> Tensor:
        if self._result is None:
            self._result = _Wait.apply(self._token, self._channel)
        return self._result


def start_all_reduce(x: Tensor, group: Group, grad: ReduceGrad) -> Handle:
    """`grad` is "sum" if the ranks go on to do different work with the result, and "same" if they do the same."""

    def reduce(tensor: Tensor) -> Arriving:
        return collectives.all_reduce(group, tensor)

    backward: dict[str, Launch] = {"sum": reduce, "same": _unchanged}
    return Handle(x, group, reduce, backward[grad])


def start_all_gather(x: Tensor, dim: int, sizes: Sizes, group: Group, grad: GatherGrad) -> Handle:
    """`grad` is "sum" if the ranks go on to do different work with the result, and "slice" if they do the same."""
    dim %= x.dim()
    backward: dict[str, Launch] = {
        "sum": lambda g: collectives.reduce_scatter(group, g, dim, sizes),
        "slice": lambda g: g.split(list(sizes), dim)[group.index],
    }
    return Handle(x, group, lambda x: collectives.all_gather(group, x, dim, sizes), backward[grad])


def start_reduce_scatter(x: Tensor, dim: int, sizes: Sizes, group: Group) -> Handle:
    dim %= x.dim()
    return Handle(
        x,
        group,
        lambda x: collectives.reduce_scatter(group, x, dim, sizes),
        lambda g: collectives.all_gather(group, g, dim, sizes),
    )


def start_all_to_all(
    x: Tensor, scatter_dim: int, scatter_sizes: Sizes, gather_dim: int, gather_sizes: Sizes, group: Group
) -> Handle:
    scatter, gather = (scatter_dim % x.dim(), scatter_sizes), (gather_dim % x.dim(), gather_sizes)
    return Handle(
        x,
        group,
        lambda x: collectives.all_to_all(group, x, *scatter, *gather),
        lambda g: collectives.all_to_all(group, g, *gather, *scatter),
    )


def all_reduce(x: Tensor, group: Group, grad: ReduceGrad) -> Tensor:
    return start_all_reduce(x, group, grad).wait()


def all_gather(x: Tensor, dim: int, sizes: Sizes, group: Group, grad: GatherGrad) -> Tensor:
    return start_all_gather(x, dim, sizes, group, grad).wait()


def reduce_scatter(x: Tensor, dim: int, sizes: Sizes, group: Group) -> Tensor:
    return start_reduce_scatter(x, dim, sizes, group).wait()


def all_to_all(
    x: Tensor, scatter_dim: int, scatter_sizes: Sizes, gather_dim: int, gather_sizes: Sizes, group: Group
) -> Tensor:
    return start_all_to_all(x, scatter_dim, scatter_sizes, gather_dim, gather_sizes, group).wait()


def sum_gradient(x: Tensor, group: Group) -> Tensor:
    """`x` itself, which is the same on all ranks and is about to be used for different work on each."""
    return Handle(x, group, _unchanged, lambda g: collectives.all_reduce(group, g)).wait()


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass
class _Channel:
    """Carries the collective in flight between the two nodes; autograd sees only an empty token."""

    forward: Launch
    backward: Launch
    in_flight: Arriving | Tensor | None = None

    def take(self) -> Tensor:
        in_flight, self.in_flight = self.in_flight, None
        assert in_flight is not None
        # Autograd forbids changing a custom function's result in place while it is a view, here of a flat buffer.
        return (in_flight.wait() if isinstance(in_flight, Arriving) else in_flight).detach()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, channel: _Channel) -> Tensor:
        ctx.channel = channel
        channel.in_flight = channel.forward(x)
        return x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        return ctx.channel.take(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, channel: _Channel) -> Tensor:
        ctx.channel = channel
        return channel.take()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.channel.in_flight = ctx.channel.backward(grad)
        return grad.new_empty(0), None

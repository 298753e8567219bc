"""A product joined to the gather before it or the reduce-scatter after it, one rank's rows at a time.

A panel is one rank's stretch of a dimension of the rows. Panels pass around a ring, each under the product of another.
Weights are [K, N], and all sizes are local.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.comm.collectives import Arriving, shift
from shardwright.comm.group import Group
from shardwright.comm.pending import Traffic
from shardwright.ops.sums import add_product


class Panels(NamedTuple):
    """Rank i of the group owns `sizes[i]` of the dimension `dim`."""

    group: Group
    dim: int
    sizes: Sequence[int]

    def of(self, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(list(self.sizes), self.dim)

    def gather(self, panel: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each owner and its panel, with the next on its way."""
        *owners, last = self._owners(0)
        for owner in owners:
            arriving = self._pass_on(panel, owner)
            yield owner, panel
            panel = arriving.wait()
        yield last, panel

    def scatter(self, term: Callable[[int], Tensor]) -> Tensor:
        """The sum of every rank's `term` for this rank. A sum moves on while the next one's term is computed."""
        owners = self._owners(1)
        total = term(owners[0])
        for owner, following in itertools.pairwise(owners):
            arriving = self._pass_on(total, owner)
            total = term(following).add_(arriving.wait())
        return total

    def traffic(self, shape: Sequence[int], item_bytes: int) -> tuple[list[Traffic], list[Traffic]]:
        """Of `gather` and of `scatter`, for panels that have this shape in their other dimensions."""
        unit = item_bytes * math.prod(size for dim, size in enumerate(shape) if dim != self.dim)
        sends = [Traffic("permute", self.group, unit * self.sizes[owner]) for owner in self._owners(0)]
        return sends[:-1], sends[1:]

    def _owners(self, first: int) -> list[int]:
        return [(self.group.index - first - step) % self.group.size for step in range(self.group.size)]

    def _pass_on(self, panel: Tensor, owner: int) -> Arriving:
        shape = list(panel.shape)
        shape[self.dim] = self.sizes[owner - 1]
        return shift(self.group, panel, shape)


def gather_then_multiply(x: Tensor, weight: Tensor, panels: Panels) -> Tensor:
    """`all_gather(x) @ weight`. Backward gathers `x` again, so that no rank ever holds all of it."""
    with torch.autocast(x.device.type, enabled=False):  # every rank must know the dtype of what it receives
        return _GatherThenMultiply.apply(x, weight, panels)


def multiply_then_scatter(x: Tensor, weight: Tensor, panels: Panels) -> Tensor:
    """`reduce_scatter(x @ weight)`."""
    with torch.autocast(x.device.type, enabled=False):
        return _MultiplyThenScatter.apply(x, weight, panels)


class _GatherThenMultiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, panels: Panels) -> Tensor:
        _save(ctx, x, weight, panels)
        return _joined({owner: panel @ weight for owner, panel in panels.gather(x)}, panels.dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), panels = ctx.saved_tensors, ctx.panels
        grads, grad_x, grad_weight = panels.of(grad), None, None
        if weight is not None:
            grad_x = panels.scatter(lambda owner: grads[owner] @ weight.T)
        if x is not None:
            for owner, panel in panels.gather(x):
                grad_weight = _add_product(grad_weight, panel, grads[owner], panels)
        return grad_x, grad_weight, None


class _MultiplyThenScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, panels: Panels) -> Tensor:
        _save(ctx, x, weight, panels)
        return panels.scatter(lambda owner: panels.of(x)[owner] @ weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), panels = ctx.saved_tensors, ctx.panels
        grads, grad_weight = {}, None
        for owner, panel in panels.gather(grad):
            if weight is not None:
                grads[owner] = panel @ weight.T
            if x is not None:
                grad_weight = _add_product(grad_weight, panels.of(x)[owner], panel, panels)
        return _joined(grads, panels.dim) if grads else None, grad_weight, None


def _save(ctx: Any, x: Tensor, weight: Tensor, panels: Panels) -> None:
    """Each operand is needed only for the other's gradient."""
    ctx.panels = panels
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)


def _joined(by_owner: dict[int, Tensor], dim: int) -> Tensor:
    return torch.cat([by_owner[owner] for owner in sorted(by_owner)], dim)


def _add_product(total: Tensor | None, x: Tensor, grad: Tensor, panels: Panels) -> Tensor:
    """`total + x.T @ grad`, made as its transpose, which is how a linear layer holds its weight. Autograd rounds it."""
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    return add_product(None if total is None else total.T, grad.T, x, panels.group.size).T

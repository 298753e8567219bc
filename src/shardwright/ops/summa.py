"""SUMMA: products of matrices that are split over a grid of ranks, one panel of K at a time.

An activation is [own rows, its features split over `col`]. A weight [K, N] has K split over `row` and N over `col`.
So K is split in two ways, and a panel is a stretch of K that has one owner in each.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.comm import collectives
from shardwright.comm.collectives import Arriving
from shardwright.comm.group import Group
from shardwright.comm.pending import CollectiveKind, Traffic, rooted_traffic
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops.sums import add_product

Form = Literal["AB", "ABT", "ATB"]

# The product that gives each operand's gradient, from the operands a and b and the result's gradient g.
_GRADIENTS: dict[Form, tuple[tuple[Form, str], tuple[Form, str]]] = {
    "AB": (("ABT", "gb"), ("ATB", "ag")),
    "ABT": (("AB", "gb"), ("ATB", "ga")),
    "ATB": (("ABT", "bg"), ("AB", "ag")),
}


def summa(a: Tensor, b: Tensor, form: Form, row: Group, col: Group, sizes: tuple[int, int]) -> Tensor:
    """This rank's block of a @ b, a @ b.T or a.T @ b, where the whole weight's shape is `sizes`."""
    if form == "ATB":
        return _Summa.apply(_as_matrix(a), _as_matrix(b), form, row, col, sizes[0])
    result = _Summa.apply(_as_matrix(a), b, form, row, col, sizes[0])
    return result if a.dim() == 2 else result.view(*a.shape[:-1], result.shape[1])


def summa_traffic(
    rows: int,
    form: Form,
    item_bytes: int,
    row: Group,
    col: Group,
    sizes: tuple[int, int],
    needs_grad: tuple[bool, bool],
) -> tuple[list[Traffic], list[Traffic]]:
    """This rank's collectives in forward and in backward, in the order in which they start."""
    widths = [panel.width for panel in _panels(sizes[0], row, col)[0]]
    columns = chunk_sizes(sizes[1], col.size)[col.index]

    def product(form: Form) -> list[Traffic]:
        def each_panel(kind: CollectiveKind, group: Group, length: int) -> list[Traffic]:
            return [rooted_traffic(kind, group, width * length * item_bytes) for width in widths]

        activations = each_panel("reduce" if form == "ABT" else "broadcast", col, rows)
        weights = each_panel("reduce" if form == "ATB" else "broadcast", row, columns)
        if form == "AB":
            order = list(itertools.chain(*zip(activations, weights, strict=True)))
        else:
            sent, summed = (weights, activations) if form == "ABT" else (activations, weights)
            order = [*sent[:1], *itertools.chain(*zip(sent[1:], summed, strict=False)), *summed[-1:]]
        return [traffic for traffic in order if traffic.group.size > 1]

    backward = [product(form) for (form, _), needed in zip(_GRADIENTS[form], needs_grad, strict=True) if needed]
    return product(form), list(itertools.chain(*backward))


class _Summa(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, form: Form, row: Group, col: Group, length: int) -> Tensor:
        ctx.form, ctx.grid = form, (row, col, length)
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        return _product(form, a, b, row, col, length)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = dict(zip("abg", (*ctx.saved_tensors, grad), strict=True))
        grad_a, grad_b = (
            _product(form, operands[names[0]], operands[names[1]], *ctx.grid) if needed else None
            for (form, names), needed in zip(_GRADIENTS[ctx.form], ctx.needs_input_grad[:2], strict=True)
        )
        return grad_a, grad_b, None, None, None, None


class _Panel(NamedTuple):
    """A stretch of K: the index of the rank that has it, and where it lies there."""

    owner: int
    start: int
    width: int


def _panels(length: int, row: Group, col: Group) -> tuple[list[_Panel], list[_Panel]]:
    """The same stretches of K, as a weight holds them over `row` and as an activation holds them over `col`."""
    steps = [max(1, chunk_sizes(length, group.size)[0]) for group in (row, col)]
    cuts = sorted({length, *range(0, length, steps[0]), *range(0, length, steps[1])})
    of_weight, of_activation = (
        [_Panel(start // step, start % step, stop - start) for start, stop in itertools.pairwise(cuts)]
        for step in steps
    )
    return of_weight, of_activation


def _product(form: Form, a: Tensor, b: Tensor, row: Group, col: Group, length: int) -> Tensor:
    of_weight, of_activation = _panels(length, row, col)
    with torch.autocast(a.device.type, enabled=False):  # every rank must know the dtype of what it receives
        if form == "AB":
            return _sum_of_products(_Panels(a, 1, col, of_activation), _Panels(b, 0, row, of_weight))
        if form == "ABT":
            return _reduced_products(a, _Panels(b, 0, row, of_weight), 1, col, of_activation)
        return _reduced_products(b, _Panels(a, 1, col, of_activation), 0, row, of_weight)


class _Panels(NamedTuple):
    """A matrix whose `dim` is K, split over a group."""

    block: Tensor
    dim: int
    group: Group
    panels: Sequence[_Panel]

    def broadcast(self, panel: _Panel) -> Arriving:
        mine = panel.owner == self.group.index
        source = self.block.narrow(self.dim, panel.start, panel.width) if mine else self.block
        shape = (panel.width, self.block.shape[1]) if self.dim == 0 else (self.block.shape[0], panel.width)
        return collectives.broadcast(self.group, source, shape, panel.owner)


def _stream(*matrices: _Panels) -> Iterator[list[Tensor]]:
    """Each panel of the matrices, with the next on its way. One list is reused, so that no third panel stays alive."""
    arrived: list[Tensor] = []
    count = len(matrices[0].panels)
    arriving = [matrix.broadcast(matrix.panels[0]) for matrix in matrices if count]
    for step in range(1, count + 1):
        arrived[:] = [panel.wait() for panel in arriving]
        arriving = [matrix.broadcast(matrix.panels[step]) for matrix in matrices if step < count]
        yield arrived


def _sum_of_products(a: _Panels, b: _Panels) -> Tensor:
    total = None
    for pair in _stream(a, b):
        total = add_product(total, pair[0], pair[1], len(a.panels))
    return a.block.new_zeros(a.block.shape[0], b.block.shape[1]) if total is None else total.to(a.block.dtype)


def _reduced_products(fixed: Tensor, moving: _Panels, dim: int, group: Group, targets: Sequence[_Panel]) -> Tensor:
    """The result has K as its `dim`. Each of its panels is summed onto its owner while the next is multiplied."""
    owned: list[Tensor] = []
    sums: list[tuple[Arriving, int]] = []

    def finish_sum() -> None:
        summing, owner = sums.pop()
        if owner == group.index:
            owned.append(summing.wait())
        else:
            summing.wait()

    for panel, target in zip(_stream(moving), targets, strict=True):
        partial = torch.mm(panel[0].T, fixed) if dim == 0 else torch.mm(fixed, panel[0].T)
        if sums:
            finish_sum()
        sums.append((collectives.reduce(group, partial, target.owner, owned=True), target.owner))
    if sums:
        finish_sum()
    if not owned:
        return fixed.new_empty((0, fixed.shape[1]) if dim == 0 else (fixed.shape[0], 0))
    return owned[0] if len(owned) == 1 else torch.cat(owned, dim)


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

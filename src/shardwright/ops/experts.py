"""One rank's experts on the tokens at hand. Backward keeps only the first product, and activates it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.ops import grouped


@dataclass(frozen=True)
class Slot:
    """Stands for a section, or counting on from those, for an earlier step's result."""

    index: int


@dataclass(frozen=True)
class Activation:
    """The elementwise steps between an expert's two products, on the equal sections of the first one's result."""

    sections: int
    interleaved: bool
    steps: tuple[tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]

    def __call__(self, hidden: Tensor) -> Tensor:
        width = hidden.shape[1] // self.sections
        shape, dim = ((width, self.sections), 2) if self.interleaved else ((self.sections, width), 1)
        known = list(hidden.unflatten(1, shape).unbind(dim))
        for op, args, options in self.steps:
            known.append(op(*(known[arg.index] if isinstance(arg, Slot) else arg for arg in args), **dict(options)))
        return known[-1]


class Pairs(NamedTuple):
    """Each choice of one of this rank's experts by a token, sorted by expert."""

    choices: Tensor  # among the [tokens, top k], flattened
    tokens: Tensor
    experts: Tensor
    runs: grouped.Runs


def pair_up(chosen: Tensor, counts: Sequence[int], first: int) -> Pairs:
    """`counts` has the number of choices for each expert from the `first` on."""
    flat = chosen.flatten() - first
    ordered, choices = flat.masked_fill(flat < 0, len(counts)).sort(stable=True)
    experts, choices = ordered[: sum(counts)], choices[: sum(counts)]
    ends = torch.searchsorted(experts, torch.arange(len(counts), device=chosen.device), right=True, out_int32=True)
    return Pairs(choices, choices // chosen.shape[1], experts, grouped.Runs(counts, ends))


def _gates_of(pairs: Pairs, gates: Tensor) -> Tensor:
    return gates.flatten().index_select(0, pairs.choices).unsqueeze(1)


def _affine(pairs: Pairs, rows: Tensor, matrices: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    result = grouped.product(rows, matrices.mT if transposed else matrices, pairs.runs)
    return result if bias is None else result.add_(bias.index_select(0, pairs.experts))


def widen(pairs: Pairs, x: Tensor, up: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return _affine(pairs, x.index_select(0, pairs.tokens), up, bias, transposed)


def narrow(
    pairs: Pairs,
    hidden: Tensor,
    gates: Tensor,
    down: Tensor,
    bias: Tensor | None,
    adds_bias: bool,
    transposed: bool,
    activation: Activation,
    dtype: torch.dtype,
) -> Tensor:
    """For each token, the sum of its experts' results by their gates."""
    rows = _affine(pairs, activation(hidden), down, bias if adds_bias else None, transposed)
    return grouped.sum_rows(rows * _gates_of(pairs, gates), pairs.tokens, len(gates)).to(dtype)


def cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.to(dtype)


def narrow_backward(
    pairs: Pairs,
    grad: Tensor,
    hidden: Tensor,
    gates: Tensor,
    down: Tensor,
    bias: Tensor | None,
    adds_bias: bool,
    transposed: bool,
    activation: Activation,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `hidden` and of the gates; and the second product's operand, with its result's gradient."""
    by_pair, scales = grad.index_select(0, pairs.tokens), _gates_of(pairs, gates)
    unscaled = _affine(pairs, by_pair, down, None, not transposed)
    with torch.enable_grad():
        active = activation(hidden := hidden.detach().requires_grad_())
    (of_hidden,) = torch.autograd.grad(active, hidden, (unscaled * scales).to(active.dtype))
    precise = torch.promote_types(gates.dtype, torch.float32)
    of_scales = (unscaled * active.detach()).sum(1, dtype=precise)
    if bias is not None and adds_bias:
        of_scales += (by_pair * bias.index_select(0, pairs.experts)).sum(1, dtype=precise)
    of_gates = gates.new_zeros(gates.numel()).index_copy_(0, pairs.choices, of_scales.to(gates.dtype))
    return of_hidden, of_gates.view(gates.shape), active.detach(), by_pair.mul_(scales)


def widen_backward(pairs: Pairs, grad: Tensor, x: Tensor, up: Tensor, transposed: bool) -> Tensor:
    return grouped.sum_rows(_affine(pairs, grad, up, None, not transposed), pairs.tokens, len(x)).to(x.dtype)


def matrix_gradient(pairs: Pairs, rows: Tensor, grad: Tensor, transposed: bool, by_token: bool) -> Tensor:
    rows = rows.index_select(0, pairs.tokens) if by_token else rows
    return grouped.outer(grad, rows, pairs.runs) if transposed else grouped.outer(rows, grad, pairs.runs)


def bias_gradient(pairs: Pairs, grad: Tensor, was_added: bool) -> Tensor:
    if not was_added:
        return grad.new_zeros(len(pairs.runs.counts), grad.shape[1])
    return grouped.sum_rows(grad, pairs.experts, len(pairs.runs.counts)).to(grad.dtype)

"""One rank's experts on the tokens at hand. Backward keeps only the first product, and activates it again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.ops import grouped
from shardwright.ops.replication import Replicas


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
    replicas: Replicas | None

    def table(self, name: str, own: Tensor) -> Tensor:
        return self.replicas.joined(name, own) if self.replicas else own

    def apart(self) -> tuple[int, grouped.Runs, grouped.Runs]:
        """The rows and runs of this rank's own experts, and the runs of the replicated ones."""
        assert self.replicas
        return self.runs.cut(len(self.runs.counts) - sum(self.replicas.sizes))

    def gates(self, gates: Tensor) -> Tensor:
        return gates.flatten().index_select(0, self.choices).unsqueeze(1)


def pair_up(chosen: Tensor, counts: Sequence[int], replicas: Replicas | None) -> Pairs:
    """`chosen` counts from this rank's first expert, and `counts` has the number of choices of each."""
    flat = chosen.flatten()
    ordered, choices = flat.masked_fill(flat < 0, len(counts)).sort(stable=True)
    experts, choices = ordered[: sum(counts)], choices[: sum(counts)]
    ends = torch.searchsorted(experts, torch.arange(len(counts), device=chosen.device), right=True, out_int32=True)
    return Pairs(choices, choices // chosen.shape[1], experts, grouped.Runs(counts, ends), replicas)


@dataclass(frozen=True)
class Experts:
    """The steps of both passes."""

    activation: Activation
    transposed: Mapping[str, bool]  # for "up" and "down": whether each matrix is [outputs, inputs]
    adds_last_bias: bool  # ranks that divide the width add up their results, so only the first of them does

    def widen(self, pairs: Pairs, x: Tensor, up: Tensor, bias: Tensor | None) -> Tensor:
        hidden = self._product(pairs, x.index_select(0, pairs.tokens), "up", up)
        return hidden if bias is None else hidden.add_(_biases(pairs, "up_bias", bias))

    def narrow(
        self, pairs: Pairs, hidden: Tensor, gates: Tensor, down: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """For each token, the sum of its experts' results by their gates."""
        rows = self._product(pairs, self.activation(hidden), "down", down)
        if bias is not None and self.adds_last_bias:
            rows += _biases(pairs, "down_bias", bias)
        return grouped.sum_rows(rows * pairs.gates(gates), pairs.tokens, len(gates)).to(dtype)

    def narrow_backward(
        self, pairs: Pairs, grad: Tensor, hidden: Tensor, gates: Tensor, down: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of `hidden` and of the gates; and the second product's operand, with its result's gradient."""
        by_pair, scales = grad.index_select(0, pairs.tokens), pairs.gates(gates)
        unscaled = self._product(pairs, by_pair, "down", down, backward=True)
        with torch.enable_grad():
            active = self.activation(hidden := hidden.detach().requires_grad_())
        (of_hidden,) = torch.autograd.grad(active, hidden, (unscaled * scales).to(active.dtype))
        precise = torch.promote_types(gates.dtype, torch.float32)
        of_scales = (unscaled * active.detach()).sum(1, dtype=precise)
        if bias is not None and self.adds_last_bias:
            of_scales += (by_pair * _biases(pairs, "down_bias", bias)).sum(1, dtype=precise)
        of_gates = gates.new_zeros(gates.numel()).index_copy_(0, pairs.choices, of_scales.to(gates.dtype))
        return of_hidden, of_gates.view(gates.shape), active.detach(), by_pair.mul_(scales)

    def widen_backward(self, pairs: Pairs, grad: Tensor, x: Tensor, up: Tensor) -> Tensor:
        rows = self._product(pairs, grad, "up", up, backward=True)
        return grouped.sum_rows(rows, pairs.tokens, len(x)).to(x.dtype)

    def matrix_gradient(
        self, pairs: Pairs, operand: Tensor, grad: Tensor, name: str, into: Tensor | None = None
    ) -> Tensor:
        rows = operand.index_select(0, pairs.tokens) if name == "up" else operand
        left, right = (grad, rows) if self.transposed[name] else (rows, grad)
        if not pairs.replicas:
            return grouped.outer(left, right, pairs.runs, into)
        count, own, others = pairs.apart()
        owed = grouped.outer(left[count:], right[count:], others)
        return pairs.replicas.add_owed(owed, lambda: grouped.outer(left[:count], right[:count], own, into))

    def bias_gradient(self, pairs: Pairs, grad: Tensor, name: str) -> Tensor:
        count = len(grad) if name == "up" or self.adds_last_bias else 0
        total = grouped.sum_rows(grad[:count], pairs.experts[:count], len(pairs.runs.counts)).to(grad.dtype)
        if not pairs.replicas:
            return total
        own, owed = total.tensor_split([len(pairs.apart()[1].counts)])
        return pairs.replicas.add_owed(owed, own.clone)

    def _product(self, pairs: Pairs, rows: Tensor, name: str, own: Tensor, backward: bool = False) -> Tensor:
        def times(part: Tensor, matrices: Tensor, runs: grouped.Runs) -> Tensor:
            return grouped.product(part, matrices.mT if self.transposed[name] != backward else matrices, runs)

        if not pairs.replicas:
            return times(rows, own, pairs.runs)
        count, kept, others = pairs.apart()  # joining their tables would copy every expert
        return torch.cat([times(rows[:count], own, kept), times(rows[count:], pairs.replicas.tables[name], others)])


def _biases(pairs: Pairs, name: str, own: Tensor) -> Tensor:
    return pairs.table(name, own).index_select(0, pairs.experts)


def cast(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.to(dtype)

"""Others' code inside a program: an autograd.Function or a custom operator, which expects what eager PyTorch gave it.

A program drops copies, shares equal values, reorders backward and keeps no strides. Such code may count on each.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Op

Casting = tuple[str, torch.dtype, bool]  # autocast's arguments


class Operand(NamedTuple):
    is_shared: bool  # the model's own memory, the caller's or scratch, in which a backward may leave figures
    order: tuple[int, ...] | None  # of its dimensions in memory. Nothing leaves a source's slice as it is


@dataclass(frozen=True)
class Isolated:
    """Backward has its own copy of each tensor that the program computes, and may write over it."""

    op: Op
    label: str
    operands: tuple[Operand, ...]
    casting: Casting
    has_kernels: bool = False  # which may write without telling a lazy copy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operands = iter(self.operands)
        args, kwargs = torch_private.tree_map_only(Tensor, lambda x: self._given(x, next(operands)), (args, kwargs))
        with torch.autocast(*self.casting, cache_enabled=False) if self.casting[2] else contextlib.nullcontext():
            return torch_private.tree_map_only(Tensor, self._returned, self.op(*args, **kwargs))

    @property
    def __name__(self) -> str:
        return self.label

    def __str__(self) -> str:
        return str(self.op)

    @property
    def _copy(self) -> Callable[[Tensor], Tensor]:
        return Tensor.clone if self.has_kernels else torch_private.lazy_copy

    def _given(self, x: Tensor, operand: Operand) -> Tensor:
        laid_out = x if operand.order is None else _in_order(x, operand.order)
        return self._copy(x) if laid_out is x and not operand.is_shared and torch.is_grad_enabled() else laid_out

    def _returned(self, result: Tensor) -> Tensor:
        if not result.requires_grad:
            return result
        copy = self._copy
        result.register_hook(lambda grad: None if grad is None else copy(grad))
        return copy(result)


def _in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    if (permuted := x.permute(order)).is_contiguous():
        return x
    return permuted.contiguous().permute([order.index(dim) for dim in range(x.ndim)])

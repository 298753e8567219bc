"""Cross-entropy over classes that may be split between ranks. It keeps nothing of the logits' size but the logits."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.ops.statistics import largest, precise

# Elements in one piece: what a core's cache holds, or enough to keep an accelerator busy.
CPU_PIECE, ACCELERATOR_PIECE = 1 << 17, 1 << 26


def split_cross_entropy(
    logits: Tensor, target: Tensor, ignored: int, mine: range, classes: int, group: Group
) -> Tensor:
    """Each row's loss in at least float32, on every rank of the group. `logits` holds the classes in `mine`, last."""
    flat = logits.reshape(target.numel(), len(mine))
    return _CrossEntropy.apply(flat, target.reshape(-1, 1), ignored, mine, classes, group).view(target.shape)


def pieces(logits: Tensor) -> Iterator[slice]:
    rows = max(1, (CPU_PIECE if logits.is_cpu else ACCELERATOR_PIECE) // max(1, logits.shape[1]))
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def exp_(x: Tensor) -> Tensor:
    """On the CPU exp is MKL's, which on AMD's processors takes three times as long as exp2."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def place_of(target: Tensor, mine: range, classes: int) -> tuple[Tensor, Tensor]:
    """Whether this rank has it, and where. One that no rank has stays out of range, to fail as in PyTorch's loss."""
    here = ~(((target >= 0) & (target < mine.start)) | ((target >= mine.stop) & (target < classes)))
    return here, (target - mine.start) * here


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, ignored: int, mine: range, classes: int, group: Group
    ) -> Tensor:
        dtype, counted = precise(logits.dtype), target != ignored
        top = collectives.all_reduce(group, largest(logits, 1).to(dtype), "max").wait()
        sums = top.new_zeros(2, *top.shape)  # of the exponentials, and of the target's logit
        for rows in pieces(logits):
            torch.sum(exp_(logits[rows] - top[rows]), 1, keepdim=True, out=sums[0, rows])
        here, index = place_of(target, mine, classes)
        here, index = here & counted, index * counted
        if mine:
            sums[1] = torch.where(here, logits.gather(1, index) - top, 0)
        exponentials, picked = collectives.all_reduce(group, sums).wait()
        ctx.save_for_backward(logits, top, exponentials, index, here, counted)
        return torch.where(counted, exponentials.log() - picked, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, top, exponentials, index, here, counted = ctx.saved_tensors
        grad = torch.where(counted, grad, 0)
        scale, correction, result = grad / exponentials, -grad * here, logits.new_empty(logits.shape)
        for rows in pieces(logits) if logits.numel() else ():
            piece = torch.sub(logits[rows], top[rows], out=result[rows] if result.dtype == top.dtype else None)
            exp_(piece).mul_(scale[rows]).scatter_add_(1, index[rows], correction[rows])
            if result.dtype != top.dtype:
                result[rows] = piece
        return result, None, None, None, None, None

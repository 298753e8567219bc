"""Sums of products over panels."""

import torch
from torch import Tensor

from shardwright.ops.statistics import precise

NARROW_TERMS = 4  # each rounds the sum, and so many stay within twice the error of one whole product


def add_product(total: Tensor | None, left: Tensor, right: Tensor, terms: int) -> Tensor:
    """One of so many terms. Many are added up in at least float32, for the caller to round."""
    if total is None:
        return torch.mm(left, right).to(precise(left.dtype) if terms > NARROW_TERMS else left.dtype)
    return (
        torch.addmm(total, left, right, out=total) if total.dtype == left.dtype else total.add_(torch.mm(left, right))
    )

"""Normalisation over dimensions that are split between the ranks of a group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.ops.differentiable import all_reduce


def precise(dtype: torch.dtype) -> torch.dtype:
    """The type in which to add up many numbers of this one."""
    return torch.promote_types(dtype, torch.float32)


def standardise(
    x: Tensor, dims: Sequence[int], count: int, group: Group, eps: float, centred: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the biased variance, over `count` elements in all."""

    def average(terms: Tensor) -> Tensor:
        return all_reduce(terms.sum(list(dims), keepdim=True), group, grad="sum") / count

    x = x.to(precise(x.dtype))
    mean = average(x) if centred else x.new_zeros(())
    deviation = x - mean if centred else x
    variance = average(deviation.square())  # a second pass, as the mean of squares would cancel
    return deviation * (variance + eps).rsqrt(), mean, variance


def largest(x: Tensor, dim: int) -> Tensor:
    """The maximum along a dimension that may be empty on this rank."""
    return x.amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True) - torch.inf


def log_softmax(x: Tensor, dim: int, group: Group) -> Tensor:
    x = x.to(precise(x.dtype))
    shifted = x - collectives.all_reduce(group, largest(x.detach(), dim), "max").wait()
    return shifted - all_reduce(shifted.exp().sum(dim, keepdim=True), group, grad="sum").log()

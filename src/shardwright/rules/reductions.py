"""Reductions, and operators that need one dimension whole: scans, sorts and softmax."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node
from shardwright.rules.registry import rule
from shardwright.rules.rule import Rule, dim_names, elementwise, from_labels
from shardwright.rules.strategy import Share

aten = torch.ops.aten


def reduced_dims(node: Node) -> list[int]:
    dims, ndim = node.get("dim"), node.operands[0].ndim
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim)) if ndim]


@rule(aten.sum.default, aten.sum.dim_IntList, aten.nansum.default)
def sum_(node: Node) -> Rule:
    names, dims = dim_names(node.operands[0].ndim), reduced_dims(node)
    kept = [None if dim in dims else name for dim, name in enumerate(names)]
    return from_labels(node, [names], kept if node.result.ndim == len(kept) else [name for name in kept if name])


@rule(aten.mean.default, aten.mean.dim)
def mean(node: Node) -> Rule:
    dims = reduced_dims(node)
    count = math.prod(node.operands[0].shape[dim] for dim in dims)

    def local(share: Share, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Each shard's mean is weighted by its size, so that ragged shards add up to the whole mean."""
        mine, result = math.prod(x.shape[dim] for dim in dims), node.op(x, *args, **kwargs)
        return result if mine == count else result * (mine / count)

    return sum_(node).implemented(local)


@rule(aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.all, aten.any, aten.prod, aten.logsumexp)
@rule(aten.max.default, aten.max.dim, aten.min.default, aten.min.dim, aten.median, aten.nanmedian, aten.mode)
@rule(aten.var, aten.std, aten.var_mean, aten.std_mean, aten.linalg_vector_norm, aten.norm, aten.kthvalue)
@rule(aten.count_nonzero)
def other_reduction(node: Node) -> Rule:
    return sum_(node).keep_whole(*(f"d{dim}" for dim in reduced_dims(node)))


@rule(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp, aten.sort, aten.argsort, aten.topk)
@rule(aten.softmax.int, aten._softmax, aten._safe_softmax, aten.glu, aten.slice_scatter)
def along_one_dim(node: Node) -> Rule:
    return elementwise(node, whole=[node["dim"]])


@rule(aten._fft_r2c, aten._fft_c2r, aten._fft_c2c)
def fourier(node: Node) -> Rule:
    return elementwise(node, whole=node["dim"]).implemented(backward="autograd")

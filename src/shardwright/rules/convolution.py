"""Convolutions, and the pooling, padding and resampling that work on each channel's image."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, op_name
from shardwright.rules.implementation import Saves
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Dim, Rule, dim_names, elementwise, from_labels, named
from shardwright.rules.strategy import Share

aten = torch.ops.aten


@rewrite(aten.convolution)
def convolution_then_bias(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    if bias is None:
        return NotImplemented
    return aten.convolution.default(x, weight, None, *args) + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule(aten.convolution.default)
def convolution(node: Node) -> Rule:
    (x, weight), out, groups = node.operands, node.result, node["groups"]
    group, batch = named("groups", groups), (named("batch", x.shape[0]),)
    k, n = named("k", x.shape[1] // groups), named("n", out.shape[1] // groups)
    kernel = [(named(None, size),) for size in weight.shape[2:]]
    before, after = zip(*(_positions(node, dim) for dim in range(2, x.ndim)), strict=True)
    channels = ((group, k), (n,)) if node["transposed"] else ((group, n), (k,))

    def local(share: Share, x: Tensor, weight: Tensor, *args: Any) -> Tensor:
        local_groups = share.result_shapes[0][1] // weight.shape[1] if args[4] else x.shape[1] // weight.shape[1]
        return aten.convolution.default(x, weight, *args[:-1], local_groups)

    return Rule(
        [(batch, (group, k), *before), (*channels, *kernel)],
        [(batch, (group, n), *after)],
        flops=2 * math.prod((x if node["transposed"] else out).shape) * math.prod(weight.shape[1:]),
        roles={f"patches{dim}": "patches" for dim in range(2, x.ndim)},
    ).implemented(local)


def _positions(node: Node, dim: int) -> tuple[Dim, Dim]:
    """A spatial dimension can be split where patches neither overlap nor leave gaps."""
    before, kernel, after = (value.shape[dim] for value in (*node.operands, node.result))
    stride, padding, dilation = (node[name][(dim - 2) % len(node[name])] for name in ("stride", "padding", "dilation"))
    if (stride, padding, dilation) != (kernel, 0, 1) or node["transposed"] or before != after * kernel:
        return (named(None, before),), (named(None, after),)
    patches = named(f"patches{dim}", after)
    return (patches, named(None, kernel)), (patches,)


def _per_channel(node: Node, count: int) -> Rule:
    """Eager, because PyTorch chooses the kernel by device and memory format. A maximum saves where it was found."""
    index_bytes = torch.int64.itemsize * ("max_pool" in op_name(node.op) and len(node.results) == 1)
    saves = Saves(None, range(1, len(node.results)), lambda share: index_bytes * math.prod(share.result_shapes[0]))
    return elementwise(node, whole=range(-count, 0)).implemented(backward="autograd", saves=saves)


def _register_image_operators() -> None:
    patterns = (
        *("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d", "adaptive_max_pool{}d", "max_unpool{}d"),
        *("adaptive_avg_pool{}d", "reflection_pad{}d", "replication_pad{}d"),
        *("upsample_nearest{}d", "_upsample_nearest_exact{}d", "upsample_linear{}d", "upsample_bilinear{}d"),
        *("upsample_bicubic{}d", "upsample_trilinear{}d", "_upsample_bilinear{}d_aa", "_upsample_bicubic{}d_aa"),
    )
    for count in (1, 2, 3):
        ops = [getattr(aten, name) for name in (p.format(count) for p in patterns) if hasattr(aten, name)]
        rule(*ops)(functools.partial(_per_channel, count=count))


_register_image_operators()


@rule(aten.constant_pad_nd)
def pad(node: Node) -> Rule:
    return elementwise(node, whole=[-1 - index // 2 for index, amount in enumerate(node["pad"]) if amount])


@rewrite(aten._pad_circular)
def circular_pad(x: Tensor, amounts: Sequence[int]) -> Tensor:
    """PyTorch's own definition writes into slices, which a graph can't say."""
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), start=1):
        x = x.narrow(-back, max(-before, 0), x.shape[-back] + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
        x = torch.cat([x.narrow(-back, x.shape[-back] - before, before), x, x.narrow(-back, 0, after)], -back)
    return x


@rule(aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle)
def shuffle(node: Node) -> Rule:
    return elementwise(node, whole=[1] if node.op is aten.channel_shuffle.default else [-3, -2, -1])


@rule(aten.grid_sampler, aten.im2col, aten.col2im)
def per_example(node: Node) -> Rule | list[Rule]:
    values = [*node.operands, node.result]
    if max(value.ndim for value in values) < 4:
        return []
    *operands, result = (dim_names(value.ndim, whole=range(1, value.ndim)) for value in values)
    return from_labels(node, operands, result).implemented(backward="autograd")

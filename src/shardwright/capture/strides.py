"""Operators that read a tensor's memory directly. A graph drops copies and keeps no strides, so they are restored."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from shardwright.graph.ir import Op

aten = torch.ops.aten
READ_MEMORY = (aten.as_strided.default, aten.as_strided_copy.default)


def with_example_strides(node: fx.Node) -> Op | None:
    """A function of the tensor alone, or None if the window may show memory that is not the tensor's."""
    source: Any = node.all_input_nodes[0].meta["val"]
    arguments: Any = (*node.args[1:], None)
    size, stride, offset = arguments[:3]
    start = 0 if offset is None else offset - source.storage_offset()
    order = sorted(range(source.ndim), key=source.stride, reverse=True)
    shape, strides = [source.shape[dim] for dim in order], [source.stride(dim) for dim in order]
    dense = all(extent == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, extent in enumerate(shape))
    last = start + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    if not dense or start < 0 or last >= source.numel():
        return None

    def as_strided(x: Tensor) -> Tensor:
        return x.permute(order).clone(memory_format=torch.contiguous_format).as_strided(size, stride, start).clone()

    return as_strided

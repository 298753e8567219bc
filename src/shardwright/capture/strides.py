"""A graph drops copies and keeps no strides, so they are restored for the operators to which they matter."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Op

aten = torch.ops.aten
READ_MEMORY = (aten.as_strided.default, aten.as_strided_copy.default)


def with_example_strides(source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Op:
    """The window as a function of the tensor alone."""
    size, stride = list(map(int, size)), list(map(int, stride))
    start = 0 if offset is None else int(offset - source.storage_offset())
    order = sorted(range(source.ndim), key=list(map(int, source.stride())).__getitem__, reverse=True)
    shape, strides = [source.shape[dim] for dim in order], [source.stride(dim) for dim in order]
    dense = all(extent == 1 or strides[dim] == math.prod(shape[dim + 1 :]) for dim, extent in enumerate(shape))
    last = start + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    if not dense or start < 0 or last >= source.numel():
        raise Unsupported("it calls as_strided on a part of a tensor")

    def as_strided(x: Tensor) -> Tensor:
        return x.permute(order).clone(memory_format=torch.contiguous_format).as_strided(size, stride, start).clone()

    return as_strided

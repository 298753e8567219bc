"""A graph drops copies and keeps no strides, so they are restored for the operators to which they matter."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Op
from shardwright.ops.isolation import Operand
from shardwright.symbols import example

aten = torch.ops.aten
READ_MEMORY = (aten.as_strided.default, aten.as_strided_copy.default)
STRIDED = "it gives {} a strided tensor, and integers that may be its strides"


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


def operand_like(x: Tensor, is_source: bool, is_scratch: bool) -> Operand:
    """A slice that the program computes becomes contiguous."""
    order = _order_in_memory(x)
    return Operand(is_source or is_scratch, order if order is not None or is_source else tuple(range(x.ndim)))


def may_be_strides(arguments: Sequence[Any], is_restored: bool, any_integer: bool = False) -> bool:
    """Whether integers among them may describe a layout that a program won't give. It can restore a dense one."""
    integers = {example(x) for x in arguments if type(x) in (int, torch.SymInt)}
    for x in (x for x in arguments if isinstance(x, Tensor) and integers):
        order, strides = _order_in_memory(x), set(map(example, x.stride()))
        is_kept = order is not None and (is_restored or order == tuple(range(x.ndim)))
        if not is_kept and (any_integer or strides <= integers or (strides - {0, 1}) & integers):
            return True
    return False


def _order_in_memory(x: Tensor) -> tuple[int, ...] | None:
    """Or nothing, if it has gaps or repeats. Sizes from data are taken to be contiguous."""
    if any(map(torch_private.is_from_data, (*x.shape, *x.stride()))):
        return tuple(range(x.ndim))
    shape, strides = list(map(example, x.shape)), list(map(example, x.stride()))
    for order in (range(x.ndim), sorted(range(x.ndim), key=strides.__getitem__, reverse=True)):
        after = [math.prod(shape[later] for later in order[place + 1 :]) for place in range(x.ndim)]
        if all(shape[dim] <= 1 or strides[dim] == step for dim, step in zip(order, after, strict=True)):
            return tuple(order)
    return None

"""A second kernel for float32 products on the CPU: oneDNN's, which on some processors has twice the stock speed."""

import functools
import statistics
import timeit
from typing import Literal

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Node, Op

# How the left operand is stored. oneDNN first copies one stored by columns, as in a weight's gradient.
Order = Literal["rows", "columns"]
LEAST_WORK = 1 << 22  # multiplications; below this, preparing the kernel takes longer than it saves
LEAST_GAIN: dict[Order, float] = {"rows": 1.02, "columns": 1.2}  # the copy costs memory too, and more when it is wide


def onednn_mm(a: Tensor, b: Tensor, orders: tuple[Order, ...] = ("rows", "columns")) -> Tensor:
    gains = a.numel() * b.shape[1] >= LEAST_WORK and ("rows" if a.stride(1) == 1 else "columns") in orders
    return torch_private.onednn_linear(a, b.t()) if gains else a @ b


def with_onednn(node: Node, orders: tuple[Order, ...]) -> Node:
    applies = orders and node.op is torch.ops.aten.mm.default and node.result.dtype == torch.float32
    return node.calling(onednn_mm, (*node.args, orders), node.kwargs) if applies else node


@functools.cache
def where_onednn_is_faster(device: torch.device) -> tuple[Order, ...]:
    """By measurement. The kernels round differently, so ranks must share one answer, or replicas would drift."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return ()
    x, weight, y = (torch.ones(shape, dtype=torch.float32) for shape in ((512, 512), (1536, 512), (512, 1536)))
    products = {"rows": [(x, weight.T), (y, weight)], "columns": [(y.T, x)]}

    def seconds(mm: Op, order: Order) -> float:
        return timeit.timeit(lambda: [mm(a, b) for a, b in products[order]], number=1)

    def gain(order: Order) -> float:
        return statistics.median(seconds(torch.mm, order) / seconds(onednn_mm, order) for _ in range(9))

    return tuple(order for order, least in LEAST_GAIN.items() if gain(order) > least)

"""A second kernel for float32 products on the CPU: oneDNN's, which on some processors has twice the stock speed."""

import functools
import timeit

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Node, Op

LEAST_WORK = 1 << 22  # multiplications; below this, preparing the kernel takes longer than it saves
LEAST_GAIN = 1.2


def onednn_mm(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.numel() * b.shape[1] < LEAST_WORK else torch_private.onednn_linear(a, b.t())


def with_onednn(node: Node) -> Node:
    applies = node.op is torch.ops.aten.mm.default and node.result.dtype == torch.float32
    return node.calling(onednn_mm, node.args, node.kwargs) if applies else node


@functools.cache
def onednn_is_faster(device: torch.device) -> bool:
    """By measurement. The kernels round differently, so ranks must share one answer, or replicas would drift."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return False
    x, weight = torch.ones(256, 512, dtype=torch.float32), torch.ones(512, 512, dtype=torch.float32)

    def seconds(mm: Op) -> float:
        return timeit.timeit(lambda: (y := mm(x, weight.T), mm(y, weight), mm(y.T, x)), number=1)

    stock, other = map(min, zip(*((seconds(torch.mm), seconds(onednn_mm)) for _ in range(8)), strict=True))
    return stock > LEAST_GAIN * other

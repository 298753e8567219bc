"""A second kernel for float32 products on the CPU: oneDNN's, which on some processors has twice the stock speed."""

import functools
import statistics
import timeit

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Node, Op

LEAST_WORK = 1 << 22  # multiplications; below this, preparing the kernel takes longer than it saves
LEAST_SPEED = 0.95  # of the stock kernel's. oneDNN gets a tie, because it loses less when the host is busy


def onednn_mm(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN needs `a` stored by rows. For a `b` with gaps it takes a kernel that is a thousand times slower."""
    if a.numel() * b.shape[1] < LEAST_WORK:
        return a @ b
    if a.T.is_contiguous() and a.numel() > b.numel() + len(a) * b.shape[1]:  # fewer elements to transpose
        return _by_rows(onednn_mm(b.T, a.T).T)
    return torch_private.onednn_linear(_by_rows(a), b.T if b.T.is_contiguous() else b.contiguous().T)


def _by_rows(x: Tensor) -> Tensor:
    """Shuffling one pixel's channels is a transposition, and PyTorch's only vectorised one."""
    if x.is_contiguous() or not x.T.is_contiguous():
        return x.contiguous()
    pixel = x.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.nn.functional.channel_shuffle(pixel, x.shape[1]).view(x.shape)


def with_onednn(node: Node) -> Node:
    applies = node.op is torch.ops.aten.mm.default and node.result.dtype == torch.float32
    return node.calling(onednn_mm, node.args, node.kwargs) if applies else node


@functools.cache
def prefers_onednn(device: torch.device) -> bool:
    """By measurement. The kernels round differently, so ranks must share one answer, or replicas would drift."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not torch.backends.mkldnn.enabled:
        return False
    x, weight, y = (torch.ones(shape, dtype=torch.float32) for shape in ((512, 512), (768, 512), (512, 768)))

    def seconds(mm: Op) -> float:
        return timeit.timeit(lambda: (mm(x, weight.T), mm(y, weight), mm(y.T, x)), number=1)

    return statistics.median(seconds(torch.mm) / seconds(onednn_mm) for _ in range(9)) > LEAST_SPEED

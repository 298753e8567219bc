"""Causal attention under each kind of mask, forward and backward, against PyTorch's with the mask made dense."""

import torch
import torch.nn.functional as F

from benchmarks.gpu.common import Row, best_seconds, device, largest_error
from shardwright.ops.attention import attention
from shardwright.ops.masks import Mask

TOLERANCE = 2e-2  # both sides round


def masks(length):
    col = torch.arange(length, device=device()).view(1, 1, 1, -1)
    row, document = col.mT, min(700, length // 3)
    return {
        "padded": (torch.cat([col < length * 3 // 4, col < length]), [], [], []),
        "packed": (None, [row // document], [col // document], ["eq"]),
        "window": (None, [row - length // 8], [col], ["lt"]),
    }


def compare(name, length, heads, repeats):
    dtype = torch.bfloat16 if device().type == "cuda" else torch.float32
    *inputs, grad = (
        torch.randn(2, length, count, 128, dtype=dtype, device=device()).transpose(1, 2).requires_grad_()
        for count in (heads, heads // 4, heads // 4, heads)
    )
    terms = masks(length)[name]
    dense = Mask.of(*terms, causal=True).visible(range(length), range(length), device())

    def with_gradients(out):
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    def ours():
        named = dict(zip(("keys", "rows", "cols", "relations"), terms, strict=True))
        return with_gradients(attention(*inputs, **named, causal=True))

    def stock():
        k, v = (x.repeat_interleave(4, 1) for x in inputs[1:])
        return with_gradients(F.scaled_dot_product_attention(inputs[0], k, v, dense))

    error = largest_error(*([x.float() for x in run()] for run in (ours, stock)))
    times = {"ms": best_seconds(ours, repeats), "dense ms": best_seconds(stock, repeats)}
    cells = {"tokens": f"2 × {length:,}", "mask": name} | {key: f"{x * 1e3:.2f}" for key, x in times.items()}
    return Row(cells | {"difference": f"{error:.1e}"}, "" if error <= TOLERANCE else "parity")


def kernels(lengths, heads, repeats):
    return [compare(name, length, heads, repeats) for length in lengths for name in masks(length)]

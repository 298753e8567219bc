"""Attention for which PyTorch has no fused kernel, and would keep every score. This keeps only dropout's bits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend

from shardwright import torch_private
from shardwright.ops.fused import can_fuse
from shardwright.ops.kernels import sum_dtype

LEAST_SCORES = 1 << 14  # in a piece, so that its arithmetic outweighs its calls
GATHER_BITS = 0x0102040810204080  # times eight bytes of 0 or 1, it has them as the bits of its top byte


def is_unfused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, dropout: float) -> bool:
    if can_fuse(q, v, dropout):
        return q.is_cpu and bias is not None and bias.requires_grad
    return q.is_cpu or (
        q.is_cuda and torch_private.attention_backend(q, k, v, bias, dropout, causal) == SDPBackend.MATH
    )


def unfused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None, dropout: float
) -> Tensor:
    """`bias` has four dimensions."""
    return _InPieces.apply(q, k, v, bias, _Math(causal, q.shape[-1] ** -0.5 if scale is None else scale, dropout))


class _Math(NamedTuple):
    causal: bool
    scale: float
    dropout: float

    def pieces(self, q: Tensor, k: Tensor, bias: Tensor | None) -> Iterator[list[tuple[slice, ...]]]:
        """Places in q, k, v and the bias. Each piece has about half as many scores as q has elements."""
        step = max(1, max(LEAST_SCORES, q.numel() // 2) // (q.shape[0] * q.shape[1] * k.shape[2]))
        for start in range(0, q.shape[2], step):
            rows, keys, each = slice(start, start + step), slice(start + step if self.causal else None), slice(None)
            in_bias = rows if bias is not None and bias.shape[2] > 1 else each
            yield [(each, each, rows), (each, each, keys), (each, each, keys), (each, each, in_bias, keys)]

    def __call__(self, start: int, bits: Tensor | None, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        shape, stacked = (*q.shape[:3], k.shape[2]), (*k.shape[:2], -1)  # grouped heads need no repeating
        with torch.autocast(q.device.type, enabled=False):
            scores = ((q * self.scale).reshape(*stacked, q.shape[3]) @ k.mT).view(shape)
            if self.causal:
                scores = scores + q.new_full(shape[2:], -torch.inf).triu_(start + 1)
            if bias is None:
                weights = scores.softmax(-1)
            else:
                scores = torch.where(bias, scores, -torch.inf) if bias.dtype == torch.bool else scores + bias
                is_blind = scores.detach().amax(-1, keepdim=True).isneginf()
                weights = scores.masked_fill_(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
            del scores
            weights = weights if bits is None else weights * _unpacked(bits, weights)
            out = (weights.reshape(*stacked, shape[3]) @ v).view(*shape[:3], -1)
        return out / (1 - self.dropout) if 0 < self.dropout < 1 else out

    def draw(self, q: Tensor, k: Tensor) -> Tensor | None:
        if not self.dropout:
            return None
        count = -(-q.shape[:3].numel() * k.shape[2] // 8)
        kept = torch.rand(8 * count, dtype=torch.float32, device=q.device) >= self.dropout
        return (kept.view(torch.int64) * GATHER_BITS >> 56).to(torch.uint8)


def _unpacked(bits: Tensor, like: Tensor) -> Tensor:
    table = torch.arange(256, device=bits.device)[:, None] >> torch.arange(8, device=bits.device) & 1
    return table.to(like.dtype).index_select(0, bits.int()).flatten()[: like.numel()].view(like.shape)


def _parts(tensors: Any, places: list[tuple[slice, ...]]) -> list[Any]:
    parts = (None if x is None else x.detach()[place] for x, place in zip(tensors, places, strict=True))
    return [x if x is None or x.dtype == torch.bool else x.to(sum_dtype(x)) for x in parts]


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, math: _Math) -> Tensor:
        out, masks = q.new_empty(*q.shape[:3], v.shape[3]), []
        for places in math.pieces(q, k, bias):
            parts = _parts((q, k, v, bias), places)
            masks.append(math.draw(*parts[:2]))
            out[places[0]] = math(places[0][2].start, masks[-1], *parts)
        ctx.math = math
        ctx.save_for_backward(q, k, v, bias, *masks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, *masks = saved = ctx.saved_tensors
        totals = {
            i: torch.zeros_like(x, dtype=sum_dtype(x)) for i, x in enumerate(saved[:4]) if ctx.needs_input_grad[i]
        }
        for places, bits in zip(ctx.math.pieces(q, k, bias), masks, strict=True):
            parts = _parts((q, k, v, bias), places)
            with torch.enable_grad():
                wanted = [parts[index].requires_grad_() for index in totals]
                out = ctx.math(places[0][2].start, bits, *parts)
            for index, term in zip(
                totals, torch.autograd.grad(out, wanted, grad[places[0]].to(out.dtype)), strict=True
            ):
                totals[index][places[index]] += term
        return *map(totals.get, range(4)), None

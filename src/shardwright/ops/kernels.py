"""Attention on one tile, by a fused kernel or by plain mathematics."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.ops.fused import Call, Options, choose_call
from shardwright.ops.tiles import Tile


def sum_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


class FusedKernel:
    def __init__(self, scale: float, dropout: float) -> None:
        self._scale, self._dropout = scale, dropout
        self._calls: dict[tuple[range, range], Call] = {}  # backward needs each tile's kernel and random state

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp. For a query that sees no key, they are zero and -inf."""
        visible = None if tile.band else tile.mask.visible_by_terms(tile.queries, tile.keys)
        bias, options = _additive(visible, q.dtype), Options(tile.mask.causal, self._scale, self._dropout)
        call = self._calls[tile.queries, tile.keys] = choose_call(q, k, v, bias, tile.band, options)
        out, lse = call.forward(q, k, v, bias)
        if visible is None:
            return out, lse
        sees_a_key, first_key = visible.max(-1)
        if tile.mask.causal:
            sees_a_key = sees_a_key & (first_key <= torch.arange(len(tile.queries), device=q.device))
        return out, lse.masked_fill(~sees_a_key, -torch.inf)

    def backward(
        self, tile: Tile, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        bias = None if tile.band else _additive(tile.mask.visible_by_terms(tile.queries, tile.keys), q.dtype)
        return self._calls[tile.queries, tile.keys].backward(grad, q, k, v, out, lse, bias)


@dataclass(frozen=True)
class PlainKernel:
    """For any device and shape. Dropout's mask is a function of the seed and the tile."""

    scale: float
    dropout: float
    seed: int

    def forward(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (x.to(sum_dtype(x)) for x in (q, k, v))
        scores = self._scores(tile, q, k)
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse.nan_to_num(neginf=0.0).unsqueeze(-1)).exp_()
        return _by_query(weights.mul_(self._kept(tile, weights)), v), lse

    def backward(
        self, tile: Tile, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, q, k, v, out = (x.to(sum_dtype(x)) for x in (grad, q, k, v, out))
        weights = self._scores(tile, q, k).sub_(lse.unsqueeze(-1)).exp_()
        kept = self._kept(tile, weights)
        grad_weights = _by_query(grad, v.mT).mul_(kept)
        grad_scores = grad_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(self.scale)
        grad_k = _stacked(grad_scores, k).mT @ _stacked(q, k)
        grad_v = _stacked(weights.mul_(kept), v).mT @ _stacked(grad, v)
        return _by_query(grad_scores, k), grad_k, grad_v

    def _scores(self, tile: Tile, q: Tensor, k: Tensor) -> Tensor:
        scores = _by_query(q * self.scale, k.mT)
        visible = tile.mask.visible(tile.queries, tile.keys, q.device)
        return scores if visible is None else scores.masked_fill_(~visible, -torch.inf)

    def _kept(self, tile: Tile, weights: Tensor) -> Tensor | float:
        if self.dropout in (0.0, 1.0):
            return 1.0 - self.dropout
        generator = torch.Generator(weights.device).manual_seed(hash((self.seed, tile.queries.start, tile.keys.start)))
        return torch.empty_like(weights).bernoulli_(1 - self.dropout, generator=generator).div_(1 - self.dropout)


def draw_seed(device: torch.device) -> int:
    """From the device's default generator, which it advances. Drawing a number on a GPU would wait for it."""
    if device.type != "cuda":
        return int(torch.randint(2**62, (), device=device))
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(generator.get_offset() + 4)  # it moves in fours
    return hash((generator.initial_seed(), generator.get_offset()))


def _additive(visible: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Contiguous whatever `visible` is: the CUDA kernel needs a mask's keys to be adjacent."""
    return None if visible is None else visible.new_zeros(visible.shape, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _stacked(x: Tensor, shared: Tensor) -> Tensor:
    """[B, H, Sq, n] as [B, Hkv, H / Hkv * Sq, n], so that the `shared` heads need no repeating."""
    return x.reshape(*shared.shape[:2], -1, x.shape[-1])


def _by_query(x: Tensor, shared: Tensor) -> Tensor:
    return (_stacked(x, shared) @ shared).view(*x.shape[:3], -1)

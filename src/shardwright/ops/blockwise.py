"""Attention of fixed queries over blocks of keys that come one at a time, merged by log-sum-exp."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwright.ops.fused import can_fuse, takes_bands
from shardwright.ops.kernels import FusedKernel, PlainKernel, draw_seed, sum_dtype
from shardwright.ops.masks import Mask
from shardwright.ops.tiles import Tile, cut_into_tiles, dense_side

Spans = Sequence[range]  # the global positions of a tensor's tokens, in their local order


class Tiling:
    """What forward and backward must agree on: the tiles and the kernel."""

    def __init__(self, q: Tensor, v: Tensor, queries: Spans, mask: Mask, scale: float | None, dropout: float) -> None:
        self._queries = queries if q.shape[0] and q.shape[1] else []
        self._mask = mask
        self._side = dense_side(q.device)
        self._fused = can_fuse(q, v, dropout)
        self._banded_rows = len(q) if self._fused and mask.terms and takes_bands(q, v, dropout) else 0
        scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
        seed = draw_seed(q.device) if dropout and not self._fused else 0
        self.kernel = FusedKernel(scale, dropout) if self._fused else PlainKernel(scale, dropout, seed)

    def tiles(self, keys: Spans) -> Iterator[tuple[Tile, slice, slice]]:
        """Each tile, and where its queries and its keys lie in the local tensors."""
        for (query_span, query_shift), (key_span, key_shift) in itertools.product(_local(self._queries), _local(keys)):
            for tile in cut_into_tiles(self._mask, query_span, key_span, self._side, self._fused, self._banded_rows):
                rows = slice(tile.queries.start + query_shift, tile.queries.stop + query_shift)
                yield tile, rows, slice(tile.keys.start + key_shift, tile.keys.stop + key_shift)


class RunningOutput:
    """The attention over the keys added so far."""

    def __init__(self, tiling: Tiling, q: Tensor, value_features: int) -> None:
        self._tiling, self._q = tiling, q
        self._out = zeros_by_token(q, (*q.shape[:3], value_features))
        self._lse = self._out.new_full(q.shape[:3], -torch.inf)

    def add(self, k: Tensor, v: Tensor, keys: Spans) -> None:
        for tile, rows, cols in self._tiling.tiles(keys):
            with torch.autocast(k.device.type, enabled=False):
                out, lse = self._tiling.kernel.forward(tile, self._q[:, :, rows], k[:, :, cols], v[:, :, cols])
            total = torch.logaddexp(self._lse[:, :, rows], lse)
            share = (lse - total.nan_to_num(neginf=0.0)).exp_()
            self._out[:, :, rows].lerp_(out.to(share.dtype), share.unsqueeze(-1))
            self._lse[:, :, rows] = total

    def finish(self) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp, made finite so that hidden keys get a weight of 0 in backward, not NaN."""
        return self._out.to(self._q.dtype), self._lse.nan_to_num(neginf=0.0)


class RunningGradients:
    """The queries' gradient over the keys added so far."""

    def __init__(self, tiling: Tiling, grad: Tensor, q: Tensor, out: Tensor, lse: Tensor) -> None:
        self._tiling = tiling
        self._per_query = (grad, q, out, lse)
        self.grad_q = zeros_by_token(q, q.shape)

    def add(self, k: Tensor, v: Tensor, keys: Spans, grad_k: Tensor, grad_v: Tensor) -> None:
        """Also add these queries' share into `grad_k` and `grad_v`."""
        for tile, rows, cols in self._tiling.tiles(keys):
            grad, q, out, lse = (x[:, :, rows] for x in self._per_query)
            with torch.autocast(k.device.type, enabled=False):
                shares = self._tiling.kernel.backward(tile, grad, q, k[:, :, cols], v[:, :, cols], out, lse)
            totals = (self.grad_q[:, :, rows], grad_k[:, :, cols], grad_v[:, :, cols])
            for total, share in zip(totals, shares, strict=True):
                total.add_(share)


def zeros_by_token(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An accumulator [B, H, S, D] stored as [B, S, H, D], so that joining its heads costs no copy."""
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=sum_dtype(like), device=like.device).zero_()


def _local(spans: Spans) -> Iterator[tuple[range, int]]:
    """Each span, and what turns its global positions into local ones."""
    offset = 0
    for span in spans:
        yield span, offset - span.start
        offset += len(span)

"""Ring attention: the queries stay, and each block of keys and values travels while the one before is computed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.comm.pending import Traffic
from shardwright.ops.attention import attention
from shardwright.ops.blockwise import RunningGradients, RunningOutput, Spans, Tiling
from shardwright.ops.kernels import sum_dtype
from shardwright.ops.masks import Mask
from shardwright.ops.zigzag import Swap, swap_with_mirror, token_spans


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group,
    query_sizes: Sequence[int],
    key_sizes: Sequence[int],
    *,
    keys: Tensor | None = None,
    rows: Sequence[Tensor] = (),
    cols: Sequence[Tensor] = (),
    relations: Sequence[str] = (),
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`attention` on consecutive shards of q, k and v. The masks are whole along the sequence."""
    if group.size == 1:
        return attention(
            q, k, v, keys=keys, rows=rows, cols=cols, relations=relations, causal=causal, scale=scale, dropout=dropout
        )
    mask = Mask.of(keys, rows, cols, relations, causal)
    tiling = Tiling(q, v, token_spans(query_sizes, causal)[group.index], mask, scale, dropout)
    kv = torch.cat([k, v], dim=3)
    if not causal:
        return _Ring.apply(q, kv, group, tiling, token_spans(key_sizes, zigzag=False))
    query_swap, key_swap = Swap.of(query_sizes, group.index), Swap.of(key_sizes, group.index)
    q, kv = swap_with_mirror(group, [query_swap, key_swap], q, kv)
    out = _Ring.apply(q, kv, group, tiling, token_spans(key_sizes, zigzag=True))
    return swap_with_mirror(group, [query_swap.undone()], out)[0]


def ring_traffic(
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    item_bytes: int,
    group: Group,
    query_sizes: Sequence[int],
    key_sizes: Sequence[int],
    causal: bool,
) -> tuple[list[Traffic], list[Traffic]]:
    """This rank's collectives in forward and in backward, in the order in which they start."""
    if group.size == 1:
        return [], []
    kv_items = math.prod(k_shape[:2]) * (k_shape[3] + v_shape[3])  # per token
    lengths = [sum(map(len, spans)) for spans in token_spans(key_sizes, causal)]
    blocks = [kv_items * lengths[group.index - step] for step in range(group.size)]
    forward = [Traffic("permute", group, block * item_bytes) for block in blocks[:-1]]
    backward = forward[:1]
    for step in range(1, group.size):
        backward += [*forward[step : step + 1], Traffic("permute", group, blocks[step] * max(item_bytes, 4))]
    if not causal:
        return forward, backward

    def swap(queries: int, query_features: int, keys: int = 0) -> Traffic:
        items = math.prod(q_shape[:2]) * queries * query_features + keys * kv_items
        return Traffic("all_to_all", group, items * item_bytes)

    queries, keys = Swap.of(query_sizes, group.index), Swap.of(key_sizes, group.index)
    return (
        [swap(queries.sent, q_shape[3], keys.sent), *forward, swap(queries.received, v_shape[3])],
        [swap(queries.sent, v_shape[3]), *backward, swap(queries.received, q_shape[3], keys.received)],
    )


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, group: Group, tiling: Tiling, spans: Sequence[Spans]) -> Tensor:
        features = [q.shape[3], kv.shape[3] - q.shape[3]]
        running = RunningOutput(tiling, q, features[1])
        for block, owner in _circulate(kv, group, spans):
            k, v = block.split(features, dim=3)
            running.add(k, v, spans[owner])
        out, lse = running.finish()
        ctx.group, ctx.tiling, ctx.spans, ctx.features = group, tiling, spans, features
        ctx.save_for_backward(q, kv, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A block's gradient follows it one step behind, in float32 at least, and ends at the block's owner."""
        q, kv, out, lse = ctx.saved_tensors
        group, spans = ctx.group, ctx.spans
        running = RunningGradients(ctx.tiling, grad, q, out, lse)

        def gradient(block: Tensor, owner: int) -> Tensor:
            total = block.new_zeros(block.shape, dtype=sum_dtype(block))
            (k, v), (grad_k, grad_v) = block.split(ctx.features, dim=3), total.split(ctx.features, dim=3)
            running.add(k, v, spans[owner], grad_k, grad_v)
            return total

        blocks = _circulate(kv, group, spans)
        grad_kv = gradient(*next(blocks))
        earlier = None
        for block, owner in blocks:
            total = gradient(block, owner)
            if earlier is not None:
                total += earlier.wait()
            earlier = collectives.shift(group, total, _block_shape(kv, spans[owner - 1]))
        assert earlier is not None
        grad_kv += earlier.wait()
        return running.grad_q.to(q.dtype), grad_kv.to(kv.dtype), None, None, None


def _circulate(block: Tensor, group: Group, spans: Sequence[Spans]) -> Iterator[tuple[Tensor, int]]:
    """Every rank's block and that rank's index, this rank's first. The next is on its way while one is in use."""
    owner = group.index
    for _ in range(group.size - 1):
        following = collectives.shift(group, block, _block_shape(block, spans[owner - 1]))
        yield block, owner
        block, owner = following.wait(), (owner - 1) % group.size
    yield block, owner


def _block_shape(kv: Tensor, spans: Spans) -> tuple[int, ...]:
    return (*kv.shape[:2], sum(map(len, spans)), kv.shape[3])

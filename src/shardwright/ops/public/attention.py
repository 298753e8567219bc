"""Attention over a sequence whose tokens are split over a group."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.comm.group import Group
from shardwright.errors import ShardwrightError
from shardwright.ops import differentiable, ring
from shardwright.ops.attention import attention
from shardwright.ops.heads import HEADS, TOKENS, HeadSplit
from shardwright.ops.public.agreement import AnyGroup, agree, as_group, describe
from shardwright.ops.public.autocast import autocast_operand


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: AnyGroup,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention on q [B, H, own queries, D] and k, v [B, Hkv, own keys, D], by exchanging tokens for heads and back.

    The masks cover the whole sequence. `key_mask` [B, S] is False or 0 at padding. With `window`, a query sees keys
    fewer than that many positions away. With `documents` [B, S], it sees keys that have its own id. `bias` is boolean
    or additive and broadcasts to [B, H, S, S].
    """
    group, options = as_group(group), _Options(causal, key_mask, window, documents, bias, scale, dropout)
    q, k, v = map(autocast_operand, (q, k, v))
    query_sizes, key_sizes = _check("ulysses_attention", q, k, v, group, options)
    split = HeadSplit(group, q.shape[HEADS], k.shape[HEADS])
    handles = split.start_queries(q, query_sizes), split.start_keys(k, key_sizes), split.start_keys(v, key_sizes)
    if bias is not None and bias.dim() >= 3 and bias.shape[-3] > 1:
        bias = bias.split(split.sizes, dim=-3)[group.index]
    q, k, v = (handle.wait() for handle in handles)
    keywords = _keywords(options, sum(query_sizes), sum(key_sizes), q.device)
    out = attention(q, split.regroup(k), split.regroup(v), bias=bias, **keywords)
    return differentiable.all_to_all(out, TOKENS, query_sizes, HEADS, split.sizes, group)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: AnyGroup,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """As `ulysses_attention`, but by passing the keys and values around a ring. It refuses a `bias`."""
    group, options = as_group(group), _Options(causal, key_mask, window, documents, bias, scale, dropout)
    q, k, v = map(autocast_operand, (q, k, v))
    query_sizes, key_sizes = _check("ring_attention", q, k, v, group, options)
    if bias is not None:
        raise ShardwrightError(
            "ring_attention can't honour a dense `bias`. "
            "Describe the mask with causal, key_mask, window and documents, or use ulysses_attention."
        )
    keywords = _keywords(options, sum(query_sizes), sum(key_sizes), q.device)
    return ring.ring_attention(q, k, v, group, query_sizes, key_sizes, **keywords)


class _Options(NamedTuple):
    causal: bool
    key_mask: Tensor | None
    window: int | None
    documents: Tensor | None
    bias: Tensor | None
    scale: float | None
    dropout: float


def _keywords(options: _Options, queries: int, keys: int, device: torch.device) -> dict[str, Any]:
    terms: list[tuple[Tensor, str, Tensor]] = []
    if options.window is not None:
        query, key = (torch.arange(length, device=device)[None] for length in (queries, keys))
        terms += [(query - options.window, "lt", key), (query + options.window, "gt", key)]
    if options.documents is not None:
        terms += [(options.documents, "eq", options.documents)]
    return {
        "keys": None if options.key_mask is None else options.key_mask.bool()[:, None, None, :],
        "rows": [rows[:, None, :, None] for rows, _, _ in terms],
        "relations": [relation for _, relation, _ in terms],
        "cols": [cols[:, None, None, :] for _, _, cols in terms],
        "causal": options.causal,
        "scale": options.scale,
        "dropout": options.dropout,
    }


def _check(call: str, q: Tensor, k: Tensor, v: Tensor, group: Group, options: _Options) -> tuple[list[int], list[int]]:
    """Refuse bad input on every rank, or give each rank's number of queries and of keys."""
    same = {name: describe(x) if isinstance(x, Tensor) else x for name, x in options._asdict().items()}
    same |= {"q": describe(q, TOKENS), "k": describe(k, TOKENS), "v": describe(v, TOKENS)}
    shapes = agree(call, group, q.device, [q.shape, k.shape, v.shape], **same)
    for rank, (q_shape, k_shape, v_shape) in enumerate(shapes):
        if not _fit(q_shape, k_shape, v_shape):
            raise ShardwrightError(
                f"{call}: on rank {rank} of the group, q, k and v have shapes {q_shape}, {k_shape} and {v_shape}. "
                "They must be [B, H, queries, D], [B, Hkv, keys, D] and [B, Hkv, keys, Dv], with H a multiple of Hkv."
            )
    if not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ShardwrightError(f"{call}: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Use one floating dtype.")
    query_sizes, key_sizes = ([rank[operand][TOKENS] for rank in shapes] for operand in (0, 1))
    _check_options(call, options, (*q.shape[:2], sum(query_sizes), sum(key_sizes)))
    return query_sizes, key_sizes


def _fit(q: list[int], k: list[int], v: list[int]) -> bool:
    if not len(q) == len(k) == len(v) == 4:
        return False
    return k[:3] == v[:3] and (q[0], q[3]) == (k[0], k[3]) and k[HEADS] > 0 and q[HEADS] % k[HEADS] == 0


def _check_options(call: str, options: _Options, scores: tuple[int, ...]) -> None:
    batch, _, queries, keys = scores
    for name, mask in (("key_mask", options.key_mask), ("documents", options.documents)):
        if mask is not None and (mask.shape not in ((batch, keys), (1, keys)) or mask.is_floating_point()):
            raise ShardwrightError(
                f"{call}: {name} is {describe(mask)}. It must hold booleans or integers for the whole sequence, "
                f"not for this rank's part: [{batch}, {keys}]."
            )
    if options.documents is not None and queries != keys:
        raise ShardwrightError(f"{call}: documents needs as many queries as keys, but there are {queries} and {keys}.")
    if (bias := options.bias) is not None:
        fits = all(size in (1, whole) for size, whole in zip(bias.shape[::-1], scores[::-1], strict=False))
        if bias.dim() > 4 or not fits or not (bias.is_floating_point() or bias.dtype == torch.bool):
            raise ShardwrightError(
                f"{call}: bias is {describe(bias)}. It must be boolean or floating, and broadcast to the scores of "
                f"all heads and the whole sequence: {list(scores)}."
            )
    if options.window is not None and options.window < 1:
        raise ShardwrightError(f"{call}: window is {options.window}. Use at least 1, or None for no window.")
    if not 0 <= options.dropout <= 1:
        raise ShardwrightError(f"{call}: dropout is {options.dropout}. Use a probability from 0 to 1.")

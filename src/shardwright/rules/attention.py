"""Attention: on the ranks' own heads or queries, or around a ring."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Value
from shardwright.graph.tracer import leaf
from shardwright.ops import attention as kernels
from shardwright.ops import ring
from shardwright.ops.statistics import precise
from shardwright.ops.tiles import dense_side
from shardwright.ops.zigzag import token_spans
from shardwright.rules.implementation import Exchanges, Saves
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Dims, Role, Rule, labelled, named
from shardwright.rules.strategy import Share

aten = torch.ops.aten
RATE = 0.6  # an estimate of a fused kernel's rate, as a share of a large product's
SMALL_MASK_SIDE = dense_side(torch.device("cpu"))  # up to which a mask is built whole on any device
LAST_RANK_WORK = 1.75  # the last of P stretches of causal queries takes 2 - 1/P of the mean work; this is for four


@leaf(like=lambda q, k, v, **options: q.new_empty(*q.shape[:-1], v.shape[-1]))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    keys: Tensor | None = None,
    rows: Sequence[Tensor] = (),
    cols: Sequence[Tensor] = (),
    relations: Sequence[str] = (),
    ends: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The node for `ops.attention`, whose mask is either a dense bias or terms of linear size."""
    raise AssertionError("each implementation has its own local function")


@rewrite(aten.scaled_dot_product_attention)
def in_four_dimensions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    ndim = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (max(ndim, 4) - x.ndim)] for x in (q, k, v))
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    heads, kv_heads = max(x.shape[-3] for x in (q, k, v)), max(k.shape[-3], v.shape[-3])

    def flat(x: Tensor, heads: int) -> Tensor:
        return x.expand(*batch, heads, -1, -1).flatten(0, -4)

    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (q.ndim - attn_mask.ndim)]
        attn_mask = flat(attn_mask, -1) if q.ndim > 4 else attn_mask
    options = {"bias": attn_mask, "causal": is_causal, "scale": scale, "dropout": dropout_p}
    result = attention(flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), **options)
    return result.reshape((*batch, *result.shape[1:])[-ndim:])


@rule(attention)
def implementations(node: Node) -> list[Rule]:
    grouped = node["q"].shape[1] != node["k"].shape[1]
    by_head = [False, True] if grouped else [False]
    if node["ends"]:
        return [_implementation(node, single_heads, False).keep_whole("queries") for single_heads in by_head]
    by_ring = [False, True] if node["bias"] is None and min(node["q"].shape[2], node["k"].shape[2]) > 1 else [False]
    rules = [_implementation(node, single_heads, around) for around in by_ring for single_heads in by_head]
    return [priced for rule in rules for priced in (_by_balance(rule) if node["causal"] else [rule])]


def _by_balance(rule: Rule) -> list[Rule]:
    """The ring balances causal work. Queries that are split over gathered K and V don't, and cost more."""
    admits = rule.admits
    if rule.implementation.exchanges or not admits or "queries" not in rule.sizes:
        return [rule]
    return [
        rule.but(admits=lambda axes: admits(axes) and not axes["queries"]),
        rule.but(
            name=", ".join(filter(None, ["unbalanced", rule.name])),
            flops=rule.flops * LAST_RANK_WORK,
            admits=lambda axes: admits(axes) and bool(axes["queries"]),
        ),
    ]


def _implementation(node: Node, single_heads: bool, around_ring: bool) -> Rule:
    """Heads are split with their keys, or if `single_heads`, one by one over any number of ranks with K and V whole."""
    q, k, v = node["q"], node["k"], node["v"]
    (batch, heads, queries, width), (_, kv_heads, length, _) = q.shape, k.shape
    repeat = heads // kv_heads

    def by_query(value: Value) -> Dims:
        b, h, *rest = labelled(value, ["batch", "heads", "queries", None])
        return b, h if single_heads or value.shape[1] == 1 else (named("heads", kv_heads), named(None, repeat)), *rest

    by_key = ["batch", None if single_heads else "heads", "queries" if around_ring else None, None]
    operands = [by_query(q), labelled(k, by_key), labelled(v, by_key)]
    terms = node.operands[3:]
    operands += [by_query(t) if t is node["bias"] else labelled(t, ["batch", None, None, None]) for t in terms]

    def key_heads(share: Share) -> list[int]:
        """The K and V heads that this rank's query heads read: each once if they share them evenly."""
        wanted = [head // repeat for head in share.indices("heads", heads)]
        distinct = sorted(set(wanted))
        return distinct if len({wanted.count(head) for head in distinct}) == 1 else wanted

    def chooses(share: Share, *operands: Tensor, **options: Any) -> Callable[..., Tensor]:
        start = share.indices("queries", queries).start if operands[0].shape[2] < queries else 0
        return kernels.choose_attention(*operands, query_start=start, **options)

    def local(share: Share, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if single_heads:
            k, v = (torch.cat([x[:, head : head + 1] for head in key_heads(share)] or [x[:, :0]], 1) for x in (k, v))
        if not around_ring:
            return chooses(share, q, k, v, **options)(q, k, v)
        options.pop("bias", None)
        sizes = share.sizes("queries", queries), share.sizes("queries", length)
        return ring.ring_attention(q, k, v, share.group("queries"), *sizes, **options)

    def exchanges(share: Share) -> Exchanges:
        q_shape, *kv = share.operand_shapes[:3]
        k_shape, v_shape = ((b, len(key_heads(share)) if single_heads else h, s, d) for b, h, s, d in kv)
        sizes = share.sizes("queries", queries), share.sizes("queries", length)
        group = share.group("queries")
        return ring.ring_traffic(q_shape, k_shape, v_shape, q.dtype.itemsize, group, *sizes, node["causal"])

    copies_keys, reorders_queries = single_heads or around_ring, around_ring and node["causal"]

    def saved_bytes(share: Share) -> int:
        """What a fused kernel saves: each query's log-sum-exp, the copies that it is given, and any dense mask."""
        (examples, own_heads, rows, _), (_, own_kv_heads, columns, _), *_ = share.operand_shapes
        if reorders_queries:
            spans = (token_spans(share.sizes("queries", extent), zigzag=True) for extent in (queries, length))
            rows, columns = (sum(map(len, by_rank[share.group("queries").index])) for by_rank in spans)
        copies = (len(key_heads(share)) if single_heads else own_kv_heads) * columns * copies_keys
        items = examples * (copies + own_heads * rows * reorders_queries) * (width + v.shape[3])
        if node["bias"] is not None:
            if node["bias"].dtype == torch.bool:
                items += math.prod(share.operand_shapes[node.operands.index(node["bias"])])
        elif not around_ring and (terms or (node["causal"] and rows < queries)) and length <= SMALL_MASK_SIDE:
            items += examples * rows * columns
        has_bits = node["dropout"] and not around_ring and (node["bias"] is not None or length <= SMALL_MASK_SIDE)
        by_row = precise(q.dtype).itemsize + (columns // 8 if has_bits else 0)  # without a kernel, dropout's mask
        return items * q.dtype.itemsize + examples * own_heads * rows * by_row

    saved = [*[0] * (not reorders_queries), *[1, 2] * (not copies_keys), *range(3, len(node.operands))]
    roles: dict[str, Role] = {"heads": "heads", "queries": "ring"} if around_ring else {"heads": "heads"}
    required = ["heads"] * single_heads + ["queries"] * around_ring
    return Rule(
        operands,
        [by_query(node.result)],
        name=", ".join(["ring"] * around_ring + ["single heads"] * single_heads),
        flops=batch * heads * queries * length * (width + v.shape[3]) * (1 if node["causal"] else 2),
        rate=RATE,
        roles=roles,
        contiguous=frozenset({"queries", *required}),
        admits=lambda axes: all(axes.get(name) for name in required),
    ).implemented(
        local,
        "autograd",
        saves=Saves(saved, [0] * (not reorders_queries), saved_bytes),
        exchanges=exchanges if around_ring else None,
        pipelined=True,
        chooses=None if single_heads or around_ring else chooses,
        read_on_host=[3 + index for index, term in enumerate(terms) if term is not node["bias"]],
    )

"""The projections around Ulysses attention, with their exchanges under their matrix products.

As for every module that sees only a rank's tokens, the parameters' gradients are that rank's share. The caller sums
them over the group.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops.heads import HeadSplit
from shardwright.ops.public.agreement import AnyGroup, agree, as_group, describe
from shardwright.ops.public.autocast import autocast_operand

Norm = Callable[[Tensor], Tensor]


def ulysses_qkv(
    x: Tensor,
    q_proj: nn.Linear,
    k_proj: nn.Linear,
    v_proj: nn.Linear,
    group: AnyGroup,
    *,
    head_dim: int,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    norm_across_heads: bool = False,
    context: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From x [B, own tokens, features] to q, k and v [B, own heads, all tokens, head_dim].

    Keys and values come from `context`, whose tokens are split too, if there is one. They keep their grouped heads.
    """
    call, group = "ulysses_qkv", as_group(group)
    context = x if context is None else context
    projections = {"q_proj": q_proj, "k_proj": k_proj, "v_proj": v_proj}
    same = {name: _describe_projection(projection) for name, projection in projections.items()}
    same |= {"x": describe(x, 1), "context": describe(context, 1)}
    shapes = agree(call, group, x.device, [x.shape, context.shape], head_dim=head_dim, **same)
    split = HeadSplit(group, *_count_heads(x, context, q_proj, k_proj, v_proj, head_dim))
    query_sizes, key_sizes = ([rank[operand][1] for rank in shapes] for operand in (0, 1))

    def by_head(features: Tensor, heads: int, norm: Norm | None) -> Tensor:
        if norm is not None and norm_across_heads:
            features = norm(features)
        features = features.unflatten(2, (heads, features.shape[2] // heads))
        if norm is not None and not norm_across_heads:
            features = norm(features)
        return features.transpose(1, 2)

    # Each exchange runs under the next projection. Autograd reverses this order, so backward overlaps as well.
    queries = split.start_queries(by_head(q_proj(x), split.heads, q_norm), query_sizes)
    keys = split.start_keys(by_head(k_proj(context), split.kv_heads, k_norm), key_sizes)
    values = split.start_keys(by_head(v_proj(context), split.kv_heads, None), key_sizes)
    q, k, v = queries.wait(), keys.wait(), values.wait()
    return q, split.regroup(k), split.regroup(v)


def ulysses_output(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: AnyGroup, *, tokens: int | None = None
) -> Tensor:
    """From x [B, own heads, all tokens, head_dim] through a linear layer to [B, own tokens, features].

    `tokens` is this rank's number of tokens; by default they are split by torch.chunk's rule.
    """
    call, group = "ulysses_output", as_group(group)
    x, weight, bias = autocast_operand(x), autocast_operand(weight), None if bias is None else autocast_operand(bias)
    same = {"x": describe(x, 1), "weight": describe(weight), "bias": describe(bias)}
    ranks = agree(call, group, x.device, [x.shape, tokens], **same)
    if x.dim() != 4:
        raise ShardwrightError(f"{call}: x is {describe(x, 1)}. It must be [B, own heads, all tokens, head_dim].")
    head_sizes = [shape[1] for shape, _ in ranks]
    if weight.shape[1:] != (sum(head_sizes) * x.shape[3],):
        raise ShardwrightError(
            f"{call}: weight is {describe(weight)}, but the ranks have {sum(head_sizes)} heads of {x.shape[3]} "
            "features. Pass the whole weight of the output projection."
        )
    chunks = chunk_sizes(x.shape[2], group.size)
    token_sizes = [chunk if given is None else given for (_, given), chunk in zip(ranks, chunks, strict=True)]
    if sum(token_sizes) != x.shape[2] or min(token_sizes) < 0:
        raise ShardwrightError(f"{call}: the ranks ask for {token_sizes} tokens, but x has {x.shape[2]} in all.")
    return _OutputProjection.apply(x.transpose(1, 2), weight, bias, group, token_sizes, head_sizes)


class _OutputProjection(torch.autograd.Function):
    """One node, because a stock linear layer can't start an exchange between its two gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tokens: list[int], heads: list[int]
    ) -> Tensor:
        features = collectives.all_to_all(group, x, 1, tokens, 2, heads).wait()  # [B, own tokens, all heads, D]
        ctx.exchange, ctx.shape = (group, tokens, heads), features.shape
        ctx.save_for_backward(features if ctx.needs_input_grad[1] else None, weight)
        return F.linear(features.flatten(2), weight, bias).detach()  # not a view, so it may be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        group, tokens, heads = ctx.exchange
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = grad.flatten(0, 1)
        grad_x = (
            collectives.all_to_all(group, (grad @ weight).view(ctx.shape), 2, heads, 1, tokens) if needs_x else None
        )
        grad_weight = grad.T @ features.flatten(2).flatten(0, 1) if needs_weight else None
        grad_bias = grad.sum(0) if needs_bias else None
        return None if grad_x is None else grad_x.wait(), grad_weight, grad_bias, None, None, None


def _describe_projection(projection: nn.Linear) -> str:
    if not hasattr(projection, "in_features") or not hasattr(projection, "out_features"):
        return f"a {type(projection).__name__}"
    trainable = any(parameter.requires_grad for parameter in projection.parameters()) and torch.is_grad_enabled()
    return f"{'trainable' if trainable else 'frozen'}, {projection.in_features} to {projection.out_features} features"


def _count_heads(
    x: Tensor, context: Tensor, q_proj: nn.Linear, k_proj: nn.Linear, v_proj: nn.Linear, head_dim: int
) -> tuple[int, int]:
    for name, projection, source in (("q_proj", q_proj, x), ("k_proj", k_proj, context), ("v_proj", v_proj, context)):
        if source.dim() != 3 or (len(source), source.shape[2]) != (len(x), getattr(projection, "in_features", None)):
            raise ShardwrightError(
                f"ulysses_qkv: {name} is {_describe_projection(projection)}, and its input is {describe(source, 1)}. "
                "It must be a linear layer, and its input [B, own tokens, in_features]."
            )
    q, k, v = q_proj.out_features, k_proj.out_features, v_proj.out_features
    if head_dim < 1 or k % head_dim or q % k or v % (k // head_dim):
        raise ShardwrightError(
            f"ulysses_qkv: the projections give {q}, {k} and {v} features. With head_dim={head_dim} these must be "
            "whole heads, as many for values as for keys, and a multiple of that for queries."
        )
    return q // head_dim, k // head_dim

"""Operators that change the order of a batch's rows, which lie in dimension `dim` as [outer, rows, the rest]."""

import torch
from torch import Tensor

from shardwright.graph.ir import Node
from shardwright.rules.registry import rule
from shardwright.rules.rule import Rule, dim_names, from_labels, labelled, named


def even_order(real: Tensor, ranks: int) -> Tensor:
    """The longest rows go first, to the ranks in turn and then in reverse. The host doesn't wait for it."""
    rounds = real.flatten(1).sum(1).argsort(stable=True, descending=True).view(-1, ranks)
    is_reversed = torch.arange(rounds.shape[0], device=real.device) % 2 == 1
    return torch.where(is_reversed[:, None], rounds.flip(1), rounds).t().flatten()


def reordered(x: Tensor, order: Tensor, dim: int, outer: int, rows: int) -> Tensor:
    return x.unflatten(dim, (outer, rows, -1)).index_select(dim + 1, order).flatten(dim, dim + 2)


def restored(x: Tensor, order: Tensor, dim: int, outer: int, rows: int) -> Tensor:
    return reordered(x, order.argsort(), dim, outer, rows)


@rule(even_order)
def even_order_rule(node: Node) -> Rule:
    return from_labels(node, [[None] * node["real"].ndim], [None])


@rule(reordered, restored)
def reordering(node: Node) -> Rule:
    """A rank can take its own rows alone."""
    x, dim, picks = node["x"], node["dim"], "picks" if node.op is reordered else None
    whole = labelled(x, dim_names(x.ndim, whole=[dim]))
    rest = x.shape[dim] // (node["outer"] * node["rows"])
    picked = named(None, node["outer"]), named(picks, node["rows"]), named(None, rest)
    return Rule([whole, labelled(node["order"], [picks])], [(*whole[:dim], picked, *whole[dim + 1 :])])

"""Operators that even out the work: by the order of a batch's rows, or by taking tokens to other ranks."""

import torch
from torch import Tensor

from shardwright.comm.pending import Traffic
from shardwright.graph.ir import Node
from shardwright.ops.travel import travel
from shardwright.rules.implementation import Exchanges, Saves
from shardwright.rules.registry import rule
from shardwright.rules.rule import Rule, all_whole, dim_names, from_labels, labelled, named
from shardwright.rules.strategy import Share


def even_order(real: Tensor, ranks: int) -> Tensor:
    """The longest rows go first, to the ranks in turn and then in reverse. The host doesn't wait for it."""
    rounds = real.flatten(1).sum(1).argsort(stable=True, descending=True).view(-1, ranks)
    is_reversed = torch.arange(rounds.shape[0], device=real.device) % 2 == 1
    return torch.where(is_reversed[:, None], rounds.flip(1), rounds).t().flatten()


def reordered(x: Tensor, order: Tensor, dim: int, outer: int, rows: int) -> Tensor:
    """The rows lie in `dim` as [outer, rows, the rest]."""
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


@rule(travel)
def travelling(node: Node) -> Rule:
    def exchanges(share: Share) -> Exchanges:
        """Their sizes and their ranks are each call's own. Programs are compared by their order."""
        trip = [Traffic("all_to_all", share.groups(tuple(range(len(share.mesh.shape)))), 0)]
        return trip, trip * node.result.requires_grad

    return all_whole(node).implemented(backward="autograd", saves=Saves((), ()), exchanges=exchanges)

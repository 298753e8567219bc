"""Collectives over several tensors at once, packed into one message per peer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.comm.group import Group, Reduction, Waitable
from shardwright.comm.pending import CollectiveKind, Pending, Traffic, all_reduce_traffic
from shardwright.comm.routes import Route, select


def reduce_bucket(
    group: Group,
    tensors: Sequence[Tensor],
    reduction: Reduction = "sum",
    *,
    owned: bool = False,
    lasting: bool = False,
    module: str = "",
) -> Pending[list[Tensor]]:
    """Start an all-reduce. It may overwrite the tensors if they are `owned`, and hold a buffer unless `lasting`."""
    shapes = [tensor.shape for tensor in tensors]
    flat = tensors[0].contiguous().view(-1) if owned and len(tensors) == 1 else _pack(tensors)
    traffic = all_reduce_traffic(group, flat.nbytes)
    if group.size != 2 or lasting or not group.prefers_sends(flat):
        return Pending(traffic, lambda: group.all_reduce(flat, reduction), lambda: _unpack(flat, shapes), module)
    # Two ranks swap their terms: a ring's bytes in one hop, and the same result on both.
    peer, theirs, combine = 1 - group.index, torch.empty_like(flat), torch.add if reduction == "sum" else torch.maximum
    return Pending(
        traffic,
        lambda: group.exchange({peer: flat}, {peer: theirs}),
        lambda: _unpack(combine(flat, theirs, out=flat), shapes),
        module,
    )


def route_bucket(
    kind: CollectiveKind, group: Group, tensors: Sequence[Tensor], routes: Sequence[Route], module: str = ""
) -> Pending[list[Tensor]]:
    """Start an all-gather, a reduce-scatter or an all-to-all. Shards may be ragged or empty."""
    me, everyone = group.index, range(group.size)
    send_counts = [sum(route.sends.counts[peer] for route in routes) for peer in everyone]
    receive_counts = [sum(route.receives.counts[peer] for route in routes) for peer in everyone]
    outgoing = _outgoing(tensors, routes, [me] if kind == "all_gather" else everyone)
    pieces = [outgoing] * group.size if kind == "all_gather" else list(outgoing.split(send_counts))
    # The backend's own gather and reduce-scatter need equal shards. Every rank sees the same sizes here.
    shards = receive_counts if kind == "all_gather" else send_counts
    native = kind != "all_to_all" and group.size > 1 and len(set(shards)) == 1 and not group.prefers_sends(outgoing)

    def by_sends(slots: Sequence[Tensor]) -> Sequence[Waitable]:
        others = [peer for peer in everyone if peer != me]
        return group.exchange({peer: pieces[peer] for peer in others}, {peer: slots[peer] for peer in others})

    traffic = Traffic(kind, group, (sum(send_counts) - send_counts[me]) * outgoing.element_size())
    if kind == "reduce_scatter":
        shapes = [route.shape for route in routes]
        if native:
            total = torch.empty_like(pieces[me])
            return Pending(
                traffic, lambda: group.reduce_scatter(total, outgoing), lambda: _unpack(total, shapes), module
            )
        terms = [pieces[me] if peer == me else torch.empty_like(pieces[me]) for peer in everyone]
        return Pending(traffic, lambda: by_sends(terms), lambda: _unpack(_sum(terms, me), shapes), module)

    incoming = outgoing.new_empty(sum(receive_counts))
    slots = incoming.split(receive_counts)
    pending = Pending(
        traffic,
        lambda: group.all_gather(incoming, outgoing) if native else by_sends(slots),
        lambda: _assemble(incoming, routes),
        module,
    )
    if not native:
        slots[me].copy_(pieces[me])
    return pending


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    flat = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    for slot, tensor in zip(_unpack(flat, [tensor.shape for tensor in tensors]), tensors, strict=True):
        slot.copy_(tensor)
    return flat


def _unpack(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _outgoing(tensors: Sequence[Tensor], routes: Sequence[Route], peers: Sequence[int]) -> Tensor:
    if len(tensors) == 1 and (len(peers) == 1 or routes[0].sends.consecutive):
        return tensors[0].contiguous().view(-1)
    views = [(tensor.reshape(route.sends.shape), route.sends) for tensor, route in zip(tensors, routes, strict=True)]
    return _pack([select(view, sends.boxes[peer]) for peer in peers for view, sends in views])


def _assemble(incoming: Tensor, routes: Sequence[Route]) -> list[Tensor]:
    if len(routes) == 1 and routes[0].receives.consecutive:
        return [incoming.view(routes[0].shape)]
    results = [incoming.new_empty(route.receives.shape) for route in routes]
    slots = [
        select(result, route.receives.boxes[peer])
        for peer in range(len(routes[0].receives.boxes))
        for result, route in zip(results, routes, strict=True)
    ]
    for slot, piece in zip(slots, _unpack(incoming, [slot.shape for slot in slots]), strict=True):
        slot.copy_(piece)
    return [result.view(route.shape) for result, route in zip(results, routes, strict=True)]


def _sum(terms: list[Tensor], borrowed: int) -> Tensor:
    """Add into one of the received buffers; the `borrowed` term belongs to the caller."""
    total = terms.pop(borrowed - 1) if len(terms) > 1 else terms.pop().clone()
    for term in terms:
        total += term
    return total

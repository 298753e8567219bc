"""Collectives over several tensors at once, packed into one message per peer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.comm.group import WIDER, Group, Reduction, Waitable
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
        wide, dtype = _reducible(flat), flat.dtype
        return Pending(
            traffic, lambda: group.all_reduce(wide, reduction), lambda: _unpack(wide.to(dtype), shapes), module
        )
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
    traffic = Traffic(kind, group, (sum(send_counts) - send_counts[me]) * tensors[0].element_size())
    shapes, dtype = [route.shape for route in routes], tensors[0].dtype
    if kind != "all_to_all" and group.size > 1 and not group.prefers_sends(tensors[0]):
        # The backend's own collectives need equal shards. Padding costs less than sends, which cross between hosts
        # once for each pair of ranks. Every rank sees the same sizes here.
        if kind == "all_gather":
            width = max(receive_counts)
            piece, whole = _outgoing(tensors, routes, [me], width), tensors[0].new_empty(width * group.size)
            return Pending(
                traffic, lambda: group.all_gather(whole, piece), lambda: _assemble(whole, routes, width), module
            )
        whole = _reducible(_outgoing(tensors, routes, everyone, max(send_counts)))
        total = whole.new_empty(max(send_counts))
        return Pending(
            traffic,
            lambda: group.reduce_scatter(total, whole),
            lambda: _unpack(total[: send_counts[me]].to(dtype), shapes),
            module,
        )

    outgoing = _outgoing(tensors, routes, [me] if kind == "all_gather" else everyone)
    pieces = [outgoing] * group.size if kind == "all_gather" else list(outgoing.split(send_counts))

    def by_sends(slots: Sequence[Tensor]) -> Sequence[Waitable]:
        others = [peer for peer in everyone if peer != me]
        return group.exchange({peer: pieces[peer] for peer in others}, {peer: slots[peer] for peer in others})

    if kind == "reduce_scatter":
        terms = [pieces[me] if peer == me else torch.empty_like(pieces[me]) for peer in everyone]
        return Pending(traffic, lambda: by_sends(terms), lambda: _unpack(_sum(terms, me), shapes), module)

    incoming = outgoing.new_empty(sum(receive_counts))
    slots = incoming.split(receive_counts)
    pending = Pending(traffic, lambda: by_sends(slots), lambda: _assemble(incoming, routes), module)
    slots[me].copy_(pieces[me])
    return pending


def _reducible(flat: Tensor) -> Tensor:
    return flat.to(WIDER[flat.dtype]) if flat.dtype in WIDER else flat


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    flat = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))
    for slot, tensor in zip(_unpack(flat, [tensor.shape for tensor in tensors]), tensors, strict=True):
        slot.copy_(tensor)
    return flat


def _unpack(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _outgoing(tensors: Sequence[Tensor], routes: Sequence[Route], peers: Sequence[int], width: int = 0) -> Tensor:
    """The peers' messages one after another, each padded with zeros to `width` if it is shorter."""
    gaps = [max(0, width - sum(route.sends.counts[peer] for route in routes)) for peer in peers]
    if len(tensors) == 1 and (len(peers) == 1 or routes[0].sends.consecutive) and not any(gaps):
        return tensors[0].contiguous().view(-1)
    views = [(tensor.reshape(route.sends.shape), route.sends) for tensor, route in zip(tensors, routes, strict=True)]
    pieces = []
    for peer, gap in zip(peers, gaps, strict=True):
        pieces += [select(view, sends.boxes[peer]) for view, sends in views]
        pieces += [tensors[0].new_zeros(()).expand(gap)] if gap else []
    return _pack(pieces)


def _assemble(incoming: Tensor, routes: Sequence[Route], width: int = 0) -> list[Tensor]:
    """From messages that are laid out as `_outgoing` does it."""
    counts = [sum(peer) for peer in zip(*(route.receives.counts for route in routes), strict=True)]
    total = sum(counts)
    is_unbroken = not width or all(count == min(width, max(0, total - i * width)) for i, count in enumerate(counts))
    if len(routes) == 1 and routes[0].receives.consecutive and is_unbroken:
        return [incoming[:total].view(routes[0].shape)]
    results = [incoming.new_empty(route.receives.shape) for route in routes]
    for peer, message in enumerate(incoming.split([max(width, count) for count in counts])):
        slots = [select(result, route.receives.boxes[peer]) for result, route in zip(results, routes, strict=True)]
        for slot, piece in zip(slots, _unpack(message[: counts[peer]], [slot.shape for slot in slots]), strict=True):
            slot.copy_(piece)
    return [result.view(route.shape) for result, route in zip(results, routes, strict=True)]


def _sum(terms: list[Tensor], borrowed: int) -> Tensor:
    """Add into one of the received buffers; the `borrowed` term belongs to the caller."""
    total = terms.pop(borrowed - 1) if len(terms) > 1 else terms.pop().clone()
    for term in terms:
        total += term
    return total

"""Between tensors and the flat messages that carry them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.routes import Boxes, Route, Shape, select


def peer_counts(sides: Iterable[Boxes]) -> list[int]:
    """The elements for each peer, or from each."""
    return [sum(peer) for peer in zip(*(side.counts for side in sides), strict=True)]


def pack(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) == 1:  # flattening a strided one would copy it a second time
        return tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
    return _in_rows(tensors, 1).view(-1)


def _in_rows(tensors: Sequence[Tensor], count: int) -> Tensor:
    """Each tensor's memory is cut into so many equal parts, and row `i` has the `i`-th of each."""
    kinds = {(x.shape, x.dtype) for x in tensors}
    is_usual = all(shape and all(shape) and not shape[0] % count for shape, _ in kinds)
    if is_usual and len({dtype for _, dtype in kinds}) == 1 and all(map(Tensor.is_contiguous, tensors)):
        return torch_private.chunk_cat(tensors, 0, count)
    return torch.cat([x.reshape(count, x.numel() // count) for x in tensors], 1)


def unpack(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split_with_sizes(list(map(math.prod, shapes)))
    return [x if len(shape) == 1 else torch.reshape(x, shape) for x, shape in zip(parts, shapes, strict=True)]


def common_message(tensors: Sequence[Tensor], width: int = 0) -> Tensor:
    """The same for all peers. It is padded with zeros to `width` if it is shorter."""
    if (gap := width - sum(map(Tensor.numel, tensors))) > 0:
        return pack([*tensors, tensors[0].new_zeros(gap)])
    return tensors[0].contiguous().view(-1) if len(tensors) == 1 else pack(tensors)


def own_messages(tensors: Sequence[Tensor], routes: Sequence[Route], width: int = 0) -> Tensor:
    """The peers' messages one after another, each padded with zeros to `width` if it is shorter."""
    counts = peer_counts(sides := [route.sends for route in routes])
    has_gaps = min(counts) < width
    if len(tensors) == 1 and sides[0].consecutive and not has_gaps:
        return tensors[0].contiguous().view(-1)
    if _are_rows(sides):
        return _in_rows(tensors, len(counts)).view(-1)
    if all(side.consecutive for side in sides):
        gaps = [max(0, width - count) for count in counts]
        pieces = [x.reshape(-1).split_with_sizes(side.counts) for x, side in zip(tensors, sides, strict=True)]
        pieces += [tensors[0].new_zeros(sum(gaps)).split_with_sizes(gaps)] if has_gaps else []
        return torch.cat([piece for message in zip(*pieces, strict=True) for piece in message])
    outgoing = tensors[0].new_zeros(width * len(counts)) if has_gaps else tensors[0].new_empty(sum(counts))
    for box, slot in _boxes_and_slots(tensors, sides, counts, outgoing, width):
        slot.copy_(box)
    return outgoing


def assemble(incoming: Tensor, routes: Sequence[Route], width: int = 0) -> list[Tensor]:
    """From messages that are laid out as `own_messages` does it."""
    counts = peer_counts(sides := [route.receives for route in routes])
    total = sum(counts)
    is_unbroken = not width or all(count == min(width, max(0, total - i * width)) for i, count in enumerate(counts))
    if len(routes) == 1 and sides[0].consecutive and is_unbroken:
        return [incoming[:total].view(routes[0].shape)]
    if not _are_rows(sides) and all(side.consecutive for side in sides):
        gaps = [max(0, width - count) for count in counts]
        lengths = itertools.chain.from_iterable(zip(*(side.counts for side in sides), gaps, strict=True))
        pieces = incoming.split_with_sizes(list(lengths))
        return [torch.cat(pieces[index :: len(routes) + 1]).view(route.shape) for index, route in enumerate(routes)]
    if _are_rows(sides):
        results, rows = _allocated(incoming, [route.shape for route in routes], len(counts))
        widths = [side.counts[0] for side in sides]
        torch.split_with_sizes_copy(incoming.view(len(counts), counts[0]), widths, 1, out=rows)
        return results
    results = [incoming.new_empty(route.shape) for route in routes]
    for box, slot in _boxes_and_slots(results, sides, counts, incoming, width):
        box.copy_(slot)
    return results


def _are_rows(sides: Sequence[Boxes]) -> bool:
    """Whether each tensor is a matrix with a row for each peer. Then none is padded, and one kernel copies all."""
    return all(side.consecutive and min(side.counts) == max(side.counts) > 0 for side in sides)


def _allocated(like: Tensor, shapes: Sequence[Shape], count: int) -> tuple[list[Tensor], list[Tensor]]:
    """Empty tensors, and each as a matrix of so many rows. Many of one shape are made by the same few calls."""
    made: dict[Shape, Iterator[tuple[Tensor, Tensor]]] = {}
    for shape, many in Counter(shapes).items():
        if many > 2:
            block = like.new_empty(many, *shape)
            made[shape] = zip(block.unbind(), block.view(many, count, -1).unbind(), strict=True)
        else:
            made[shape] = ((x, x.view(count, -1)) for x in map(like.new_empty, [shape] * many))
    results, rows = zip(*(next(made[shape]) for shape in shapes), strict=True)
    return list(results), list(rows)


def _boxes_and_slots(
    tensors: Sequence[Tensor], sides: Sequence[Boxes], counts: list[int], messages: Tensor, width: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """The boxes of a contiguous tensor are views of it.

    Even shards need no padding, and go as one for each tensor, so that more ranks don't mean more copies.
    """
    views = [(torch.reshape(x, side.shape), side) for x, side in zip(tensors, sides, strict=True)]
    if all(side.even_dim is not None for side in sides):
        slots = messages.view(len(counts), counts[0]).split_with_sizes([side.counts[0] for side in sides], 1)
        for (view, side), slot in zip(views, slots, strict=True):
            yield (stacked := side.stacked(view)), slot.view_as(stacked)
        return
    for peer, message in enumerate(messages.split([max(width, count) for count in counts])):
        boxes = [select(view, side.boxes[peer]) for view, side in views]
        yield from zip(boxes, unpack(message[: counts[peer]], [box.shape for box in boxes]), strict=True)

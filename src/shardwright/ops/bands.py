"""Masks that a kernel applies by itself: documents one after another, and a window inside each."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MOST_DOCUMENTS = 65_535  # a CUDA grid has no more rows


class Comparison:
    """The host's copy of one term of a mask: a key is visible only where `rows <relation> cols`."""

    def __init__(self, relation: str, rows: np.ndarray, cols: np.ndarray) -> None:
        self.relation, self.rows, self.cols = relation, rows, cols


class Band(NamedTuple):
    """A query sees the keys of its own document, from `before` places before it to `after` places after it."""

    edges: Tensor  # of the documents, with the batch's rows laid end to end
    longest: int
    before: int | None  # None if only the document limits it
    after: int | None


@functools.lru_cache(16)  # every layer asks
def find_band(
    terms: tuple[Comparison, ...], causal: bool, span: range, batch: int, device: torch.device
) -> Band | None:
    """The band that equals the mask on the square `span` x `span`, if there is one."""
    length = len(span)
    place: np.ndarray = np.arange(batch * length).reshape(batch, length)
    row_start = place[:, :1]
    first, stop = np.zeros_like(place) + row_start, place + 1 if causal else np.full_like(place, length) + row_start
    for term in terms:
        rows, cols = (np.broadcast_to(cut(side, span), place.shape) for side in (term.rows, term.cols))
        if term.relation == "ne" or np.isnan(rows).any() or not (cols[:, 1:] >= cols[:, :-1]).all():
            return None
        # The keys' numbers ascend, so those that a query sees are consecutive.
        below, through = (
            row_start + np.stack([col.searchsorted(row, side) for row, col in zip(rows, cols, strict=True)])
            for side in ("left", "right")
        )
        first = np.maximum(first, {"le": below, "lt": through, "eq": below}.get(term.relation, first))
        stop = np.minimum(stop, {"ge": through, "gt": below, "eq": through}.get(term.relation, stop))

    first, stop, place = first.ravel(), stop.ravel(), place.ravel()
    if not ((first <= place) & (place < stop)).all():
        return None
    edges = np.append(np.flatnonzero(first == place), len(place))
    sizes, before, after = np.diff(edges), int((place - first).max()), int((stop - place).max()) - 1
    starts_alike = first == np.maximum(edges[:-1].repeat(sizes), place - before)
    stops_alike = stop == np.minimum(edges[1:].repeat(sizes), place + after + 1)
    if not (starts_alike & stops_alike).all() or len(sizes) > MOST_DOCUMENTS:
        return None
    longest = int(sizes.max())
    limits = (reach if reach < longest - 1 else None for reach in (before, after))
    return Band(torch.from_numpy(edges).to(device, torch.int32, non_blocking=True), longest, *limits)


def cut(values: Any, span: range) -> Any:
    """Of an array or a tensor [B or 1, tokens or 1]."""
    return values if values.shape[1] == 1 else values[:, span.start : span.stop]

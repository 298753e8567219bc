"""Attention masks in O(S) memory: comparisons between a value per query and a value per key."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_OPPOSITE = {"le": "gt", "lt": "ge", "ge": "lt", "gt": "le", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True, eq=False)
class Term:
    """A key is visible only where `rows <relation> cols`. The host's copies settle whole tiles without a sync."""

    relation: str
    rows: Tensor  # [B or 1, queries or 1]
    cols: Tensor  # [B or 1, keys or 1]
    host_rows: np.ndarray
    host_cols: np.ndarray

    @property
    def dense(self) -> bool:
        """Whether a tile's mask takes memory for every pair."""
        return self.rows.shape[1] > 1

    def visible(self, queries: range, keys: range) -> Tensor:
        compare = getattr(operator, self.relation)
        return compare(_cut(self.rows, queries)[:, None, :, None], _cut(self.cols, keys)[:, None, None, :])

    def always(self, relation: str, queries: range, keys: range) -> np.ndarray:
        """For each row of the batch, whether the extremes prove `relation` for every pair."""
        rows, cols = _cut(self.host_rows, queries), _cut(self.host_cols, keys)
        if relation == "ne":
            return (rows.max(1) < cols.min(1)) | (rows.min(1) > cols.max(1))
        compare = getattr(operator, relation)
        return compare(rows.max(1), cols.min(1)) & compare(rows.min(1), cols.max(1))


@dataclass(frozen=True)
class Mask:
    """The conjunction of some terms and, optionally, of causality. Positions are global."""

    terms: tuple[Term, ...]
    causal: bool

    @classmethod
    def of(
        cls, keys: Tensor | None, rows: Sequence[Tensor], cols: Sequence[Tensor], relations: Sequence[str], causal: bool
    ) -> "Mask":
        if keys is not None:
            rows, cols, relations = [*rows, keys.new_ones(1, 1, 1, 1)], [*cols, keys], [*relations, "eq"]
        sides = [side.flatten(1) for pair in zip(rows, cols, strict=True) for side in pair]
        copies = _to_host(sides)
        terms = zip(relations, sides[::2], sides[1::2], copies[::2], copies[1::2], strict=True)
        return cls(tuple(Term(*term) for term in terms), causal)

    def within(self, queries: range, keys: range) -> "Mask":
        """The same mask for a tile that isn't empty, without what hides nothing there."""
        terms = tuple(term for term in self.terms if not term.always(term.relation, queries, keys).all())
        return Mask(terms, self.causal and keys[-1] > queries[0])

    def hides_all(self, queries: range, keys: range) -> bool:
        hidden = np.array(self.causal and keys[0] > queries[-1])
        for term in self.terms:
            hidden = hidden | term.always(_OPPOSITE[term.relation], queries, keys)
        return bool(hidden.all())

    def visible_by_terms(self, queries: range, keys: range) -> Tensor | None:
        """Booleans that broadcast to [B, 1, queries, keys], or None without terms."""
        visible = None
        for term in self.terms:
            visible = both(visible, term.visible(queries, keys))
        return visible

    def visible(self, queries: range, keys: range, device: torch.device) -> Tensor | None:
        """The terms and causality together."""
        visible = self.visible_by_terms(queries, keys)
        if not self.causal:
            return visible
        square = torch.ones(1, 1, len(queries), len(keys), dtype=torch.bool, device=device)
        return both(visible, square.tril_(queries.start - keys.start))


def both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def _cut(values: Any, span: range) -> Any:
    return values if values.shape[1] == 1 else values[:, span.start : span.stop]


def _to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Copy in one piece, since each copy waits for the device."""
    if not tensors:
        return []
    dtype = torch.float64 if any(tensor.is_floating_point() for tensor in tensors) else torch.int64
    flat = torch.cat([tensor.detach().flatten().to(dtype) for tensor in tensors]).cpu()
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape).numpy() for piece, tensor in zip(pieces, tensors, strict=True)]

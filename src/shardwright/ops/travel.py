"""Take tokens to the ranks that compute them, their ancestors' keys after them, and their results home."""

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.ops.shares import Piece

LegName = Literal["out", "context", "home"]
UNCONFIRMED = 8  # sends by which a rank may be ahead of those that it feeds


class Stretch(NamedTuple):
    """Tokens that go from `start` in one rank's list to `place` in another's, or in the same."""

    source: int
    start: int
    target: int
    place: int
    length: int


class Leg(NamedTuple):
    stretches: list[Stretch]  # of all ranks
    before: int  # this rank's tokens
    after: int

    def reversed(self) -> "Leg":
        back = [Stretch(s.target, s.place, s.source, s.start, s.length) for s in self.stretches]
        return Leg(back, self.after, self.before)


class Journey:
    """One call's, as one rank sees it."""

    def __init__(self, group: Group, lists: Sequence[np.ndarray], pieces: Sequence[Piece]) -> None:
        """Each list has the `ends` of a rank's TokenMap."""
        self._group, self._sending, me = group, deque[collectives.Arriving](), group.index
        out, context, ends, work, keys = list[Stretch](), list[Stretch](), [], Counter[int](), Counter[int]()
        for owner, start, stop, worker in pieces:
            out.append(Stretch(owner, start, worker, work[worker], stop - start))
            work[worker] += stop - start
        for owner, start, stop, worker in pieces:
            ancestors = np.flatnonzero(lists[owner][:start] > start)
            tokens = np.append(ancestors, np.arange(start, stop))
            context += _fetched(tokens, [each for each in out if each.source == owner], worker, keys[worker])
            keys[worker] += len(tokens)
            if worker == me:
                ends.append(keys[me] - stop + np.minimum(lists[owner][tokens], stop))
                ends[-1][: len(ancestors)] *= -1
        self.ends = np.concatenate(ends)  # of this rank's keys, as attention takes them
        self.sizes = work[me], keys[me]
        away = Leg(out, len(lists[me]), work[me])
        self.legs = {"out": away, "context": Leg(context, work[me], keys[me]), "home": away.reversed()}

    def lent(self) -> np.ndarray:
        """A flag for each token that this rank computes: whether another piece's attention sees it."""
        readers = np.zeros(self.sizes[0], int)
        for stretch in (s for s in self.legs["context"].stretches if s.source == self._group.index):
            readers[stretch.start : stretch.start + stretch.length] += 1
        return readers > 1

    def ticket(self, device: torch.device) -> Tensor:
        """Stands for it among a program's inputs, which are tensors."""
        ticket = torch.empty(1, dtype=torch.uint8, device=device)
        _journeys[ticket.untyped_storage()] = self
        return ticket

    def confirm(self, at_most: int = 0) -> None:
        while len(self._sending) > at_most:
            self._sending.popleft().wait()

    def carry(self, x: Tensor, leg: Leg) -> Tensor:
        """Along the first dimension. Tokens that land in one place add up."""
        me, ranks = self._group.index, range(self._group.size)
        parts = {s: x[s.start : s.start + s.length] for s in leg.stretches if s.source == me}
        far = [s for s in leg.stretches if s.source != s.target]
        sent = [[s for s in far if (s.source, s.target) == (me, rank)] for rank in ranks]
        received = [[s for s in far if (s.source, s.target) == (rank, me)] for rank in ranks]
        sends, receives = ([sum(s.length for s in some) for some in each] for each in (sent, received))
        outgoing = torch.cat([parts.pop(s) for some in sent for s in some] or [x[:0]])
        self._sending.append(collectives.all_to_all(self._group, outgoing, 0, sends, 0, receives))
        if coming := [s for some in received for s in some]:
            parts |= zip(coming, self._sending.pop().wait().split([s.length for s in coming]), strict=True)
        self.confirm(UNCONFIRMED)
        in_order = sorted(parts, key=lambda stretch: stretch.place)
        if [s.place for s in in_order] + [leg.after] == [0, *itertools.accumulate(s.length for s in in_order)]:
            return torch.cat([parts[s] for s in in_order] or [x[:0]])
        result = x.new_zeros(leg.after, *x.shape[1:])
        for stretch, part in parts.items():
            result[stretch.place : stretch.place + stretch.length].add_(part)
        return result


_journeys: "weakref.WeakKeyDictionary[torch.UntypedStorage, Journey]" = weakref.WeakKeyDictionary()


def journey_of(ticket: Tensor) -> Journey:
    return _journeys[ticket.untyped_storage()]


def _fetched(tokens: np.ndarray, holders: list[Stretch], target: int, place: int) -> Iterator[Stretch]:
    """Some of one list's tokens, in ascending order, from the ranks that compute them."""
    for held in holders:
        first, last = np.searchsorted(tokens, [held.start, held.start + held.length])
        for run in np.split(np.arange(first, last), np.flatnonzero(np.diff(tokens[first:last]) > 1) + 1):
            if len(run):
                start = held.place + int(tokens[run[0]]) - held.start
                yield Stretch(held.target, start, target, place + int(run[0]), len(run))


def travel(x: Tensor, ticket: Tensor, leg: LegName, dim: int) -> Tensor:
    """With all the journey's ranks, unless no token changes its rank on this leg."""
    journey = journey_of(ticket)
    way = journey.legs[leg]
    return _Carried.apply(x, journey, way, dim) if any(s.source != s.target for s in way.stretches) else x


class _Carried(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, journey: Journey, leg: Leg, dim: int) -> Tensor:
        ctx.way = journey, leg, dim
        return journey.carry(x.movedim(dim, 0), leg).movedim(0, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        journey, leg, dim = ctx.way
        return journey.carry(grad.movedim(dim, 0), leg.reversed()).movedim(0, dim), None, None, None

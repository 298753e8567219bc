"""The calls of one optimizer step. Where memory allows, they gather the weights once and reduce the gradients once."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

from torch import Tensor

from shardwright import torch_private
from shardwright.cost.update import MOMENTS
from shardwright.layout.layout import PARTIAL, REPLICATED, Layout
from shardwright.search.summary import Summary
from shardwright.tensors.sharded import ShardedTensor

SPARE_SHARE = 0.5  # of the memory that the plan leaves. The rest is for larger batches


class Accumulation:
    def __init__(self, parameters: Mapping[str, ShardedTensor], summary: Summary, is_local: bool) -> None:
        self._parameters, self._summary, self._is_local = parameters, summary, is_local
        self.is_on = False
        self.puts_off = False  # whether the coming backward does
        self._spare = summary.request.limit - sum(summary.figures.memory.values())
        self._has_room: bool | None = None
        self._weights: dict[Hashable, Tensor] = {}
        self._stamp: list[int] = []

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A step in here puts off the reduction of the gradients, as far as memory allows. The next one does it."""
        before, self.is_on = self.is_on, True
        self._follow()
        try:
            yield
        finally:
            self.is_on = before
            self._follow()

    def note_call(self) -> None:
        """Under DDP it is the latest forward that decides."""
        self.puts_off = self.is_on

    def _follow(self) -> None:
        self.puts_off = self.puts_off if self._is_local else self.is_on

    @property
    def has_room(self) -> bool:
        """For whole weights and whole gradients beside the plan's peak. It is the same on all ranks."""
        if self._has_room is None:
            summary, request = self._summary, self._summary.request
            whole = sum(p.nbytes * (1 + p.requires_grad) for p in set(self._parameters.values()))
            self._has_room = (
                whole <= SPARE_SHARE * self._spare and not summary.regather and request.recompute != "frugal"
            )
        return self._has_room

    def give_up_room(self) -> None:
        self._has_room, self._weights = False, {}

    def stop(self, way: Sequence[Layout]) -> int:
        """How far along its layouts a gradient goes under no_sync."""
        if len(way) == 1 or self.has_room:
            return 0
        # An all-reduce that was put off has its results beside the sums.
        if self._summary.figures.memory["optimizer state"] / MOMENTS > self._spare:
            return len(way) - 1
        is_all_reduce = all(a == b or (a, b) == (PARTIAL, REPLICATED) for a, b in zip(*way[-2:], strict=True))
        return len(way) - 1 - is_all_reduce

    def has_weights(self, keys: Sequence[Hashable]) -> bool:
        """Whether an earlier call has left them gathered, and none has changed since."""
        if self._weights and self._stamp != self._writes():
            self.drop_weights()
        return bool(self._weights) and all(key in self._weights for key in keys)

    @contextlib.contextmanager
    def weights(self, keys: Sequence[Hashable], all_have: bool) -> Iterator[list[Tensor] | None]:
        """Around a forward: the gathered weights for it to use, an empty list for it to fill, or nothing."""
        keeps = self.is_on and self.has_room and bool(keys)
        weights = [self._weights[key] for key in keys] if all_have else [] if keeps else None
        self.drop_weights()
        yield weights
        if keeps and weights:
            self._weights, self._stamp = dict(zip(keys, weights, strict=True)), self._writes()

    def drop_weights(self) -> None:
        self._weights = {}

    def _writes(self) -> list[int]:
        return [p.writes[0] + torch_private.version(torch_private.local_tensor(p)) for p in self._parameters.values()]

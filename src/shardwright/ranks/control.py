"""Meetings, at which ranks say what each is about to do, and compare what they know."""

import contextlib
import enum
import functools
import hashlib
import logging
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.ranks.channel import Channel, describe

log = logging.getLogger("shardwright")
Item = TypeVar("Item")
Method = TypeVar("Method", bound=Callable[..., Any])
NUMBERS, MARKS = 8, 16  # that one meeting compares
PATIENCE_SECONDS = 30.0
SHARED_BY = "shared_by"  # on an error from a meeting, its ranks
GO_ON = "go on with what all began"
WRITTEN = "what they wrote into a sharded tensor, of which each holds only a part"
SAME_WRITES = (
    "Change weights, gradients and their copies on every rank, with the same numbers and operands: a learning rate or "
    "a scale that follows a rank's own loss needs an all_reduce first"
)


def digest(description: object) -> int:
    """Short enough for a float to hold."""
    return int.from_bytes(hashlib.blake2b(repr(description).encode(), digest_size=6).digest())


class Mark:
    """Sums up a tensor's contents as a range. Ranks whose ranges don't overlap hold different tensors."""

    def __init__(self, name: str, fix: str, bounds: Tensor) -> None:
        self.name, self.fix, self._copied = name, fix, None
        self._bounds = bounds.to("cpu", non_blocking=True)
        if bounds.device.type != "cpu":
            self._copied = torch.accelerator.current_stream(bounds.device).record_event()

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def bounds(self) -> list[float]:
        if self._copied is not None and not self.is_ready():
            self._copied.synchronize()
        return self._bounds.tolist()


class Span(NamedTuple):
    """Of a number, over the ranks."""

    least: float
    most: float


class Attendance(enum.IntEnum):
    BOUND = 0  # it needs the others, and waits for those that have something to do first
    STORING = 1  # it is about to change shards that a rank which is alone may need
    AWAY = 2
    FREE = 3  # it can do alone what it has come for


def _marking_errors(meet: Method) -> Method:
    @functools.wraps(meet)
    def marking(control: Channel, *args: Any, **kwargs: Any) -> Any:
        try:
            return meet(control, *args, **kwargs)
        except Exception as error:
            vars(error)[SHARED_BY] = control.ranks
            raise

    return cast(Method, marking)


class Control(Channel):
    """One for each set of ranks, whatever models they run."""

    def __init__(self, ranks: list[int], store: dist.Store | None, seconds: float) -> None:
        super().__init__(ranks, store, seconds)
        self.exchanges = 0  # like `meetings`, it is equal on all ranks
        self.has_absentees = False  # under join, ranks that have run out come only to a step's own meetings
        self.roll_call: Any = None  # once there are threads that attend for a rank that is away
        self.dropped: dict[int, Any] = {}  # shards that a rank which is behind may want, until all have met
        self.for_backward: list[Mark] = []  # that the next backward is to compare
        self.writes = 0  # a hash of the writes into shards since the last meeting
        self.written: dict[torch.device, Tensor] = {}  # and bounds that sum up their whole operands
        self._marks: list[Mark] = []
        self._turn = threading.Lock()

    @_marking_errors
    def meet(
        self,
        what: str,
        facts: Mapping[str, Any] | None = None,
        fix: str = "",
        *,
        marks: Sequence[Mark] = (),
        number: int = 0,
        failure: Exception | None = None,
    ) -> Span:
        """Raise on every rank unless all are about to do `what`, with equal facts, and none brings a failure.

        `what` completes "is about to". A mark that is still on its way from a device is compared at a later meeting.
        """
        self._check_can_go_on(failure)
        if self.has_absentees:
            raise ShardwrightError(
                f"Under join, some ranks have run out of batches, so the others can't {what}. Do that after the block."
            ) from failure
        self.meetings += 1
        facts = {**(facts or {}), "the tensors to compare": [mark.name for mark in marks]}
        self._note_written()
        queue, writes, self.writes = [*self._marks, *marks], self.writes % 2**48, 0
        ready = next((index for index, mark in enumerate(queue) if not mark.is_ready()), len(queue))
        numbers = [Attendance.BOUND, digest(what), 0, failure is not None, digest(facts), number, ready, writes]
        while (found := self._exchange(what, numbers, queue[:ready]))[0][0].most != Attendance.BOUND:
            pass
        self.dropped.clear()
        (_, doing, _, failed, known, span, all_ready, wrote), clashes = found
        if wrote.least != wrote.most:
            ending = f"The ranks differ in {WRITTEN}. {SAME_WRITES}, and start the job again from its last checkpoint."
            if doing.least != doing.most and not failed.most:  # the likelier cause, as when only some have stepped
                try:
                    self._refuse_activities(what)
                except ShardwrightError as error:
                    ending = f"{error} {ending}"
            self.ending = ending
            raise ShardwrightError(self.ending) from failure
        if failed.most:
            self._share_failure(failure)
        if doing.least != doing.most:
            self._refuse_activities(what)
        if known.least != known.most:
            self.require_equal(facts, fix)
        earlier, count = len(self._marks), int(all_ready.least)
        self._marks = queue[count:]
        self._compare(what, queue[:count], earlier, clashes)
        return span

    def attend(self, kind: Attendance, subject: int) -> tuple[Span, Span, float]:
        """A meeting that binds nobody. Gives the spans of the ranks' kinds and subjects, and the first's subject."""
        self._check_can_go_on()
        kinds, subjects, firsts, *_ = self._exchange(GO_ON, [kind, subject, subject * (self.rank == 0)], [])[0]
        return kinds, subjects, firsts.most

    def stand_in(self, exchange: int) -> bool:
        """From another thread, unless the script's own has come to that exchange."""
        if not self._turn.acquire(blocking=False):
            return False
        try:
            if is_due := exchange == self.exchanges + 1 and not self.ending:
                self._spans(GO_ON, [(Attendance.AWAY, Attendance.AWAY)])
            return is_due
        finally:
            self._turn.release()

    @property
    def is_meeting(self) -> bool:
        return self._turn.locked()

    def begin(self, what: str) -> None:
        """Meet for something other than a step. It waits for the device, so that no mark is left to compare."""
        self._note_written()
        for mark in self._marks:
            mark.bounds()
        # The others may be in a barrier of the script's own, which nothing tells from being slow.
        message = "Rank %d has waited %g s for the others to %s. Every rank must do so, not only rank 0."
        reminder = threading.Timer(PATIENCE_SECONDS, log.warning, (message, dist.get_rank(), PATIENCE_SECONDS, what))
        reminder.start()
        try:
            self.meet(what)
        finally:
            reminder.cancel()

    def gather(self, item: Item, what: str = GO_ON) -> list[Item]:
        if self._link is None:
            return [item] * len(self.ranks)
        with self.preparing(what):
            message = pickle.dumps(item)
        return self._gather(what, message, int(self.meet(what, number=len(message)).most))

    def broadcast(self, item: Item) -> Item:
        """The first rank's, which may take long to make: a plan can take longer than any step."""
        if self._link is None:
            return item
        with self.preparing(GO_ON):
            message = b"" if self.rank else pickle.dumps(item)
        usual = self.seconds
        try:
            self.seconds = max(usual, dist.default_pg_timeout.total_seconds()) if self.rank else usual
            buffer = bytearray(message.ljust(int(self.meet(GO_ON, number=len(message)).most)))
        finally:
            self.seconds = usual
        with self._talking(GO_ON):
            self._link.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0).wait(self._timeout)
        return pickle.loads(buffer) if self.rank else item

    def require_equal(self, facts: Mapping[str, Any], fix: str) -> None:
        first, *others = self.gather(dict(facts))
        for rank, theirs in zip(self.ranks[1:], others, strict=True):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise ShardwrightError(
                        f"The ranks differ in {name}: rank {self.ranks[0]} has {first.get(name)}, and rank {rank} has "
                        f"{theirs.get(name)}. {fix}."
                    )

    @contextlib.contextmanager
    def preparing(self, what: str) -> Iterator[None]:
        """Around work that needs no other rank, just before a meeting. A rank that fails in it tells the meeting."""
        try:
            yield
        except Exception as error:
            if vars(error).get(SHARED_BY) == self.ranks:  # they may be elsewhere, and have all raised it already
                raise
            self.meet(what, failure=error)

    def _note_written(self) -> None:
        self._marks += [Mark(WRITTEN, SAME_WRITES, bounds) for bounds in self.written.values()]
        self.written = {}

    def _exchange(self, what: str, numbers: Sequence[float], marks: Sequence[Mark]) -> tuple[list[Span], list[bool]]:
        """Each number's span, and whether the ranks clash in each of the first marks."""
        bounds = [mark.bounds() for mark in marks[:MARKS]]
        with self._turn:
            spans = self._spans(what, [*((number, number) for number in numbers), *bounds])
        return spans[: len(numbers)], [span.most > span.least for span in spans[len(numbers) :][:MARKS]]

    def _spans(self, what: str, pairs: Sequence[Sequence[float]]) -> list[Span]:
        """For each range, its least upper and its highest lower end. Messages have one size, whatever is asked."""
        pairs = [*pairs, *[(0, 0)] * (NUMBERS + MARKS - len(pairs))]
        with self._talking(what):
            card = np.array([(low, -high) for low, high in pairs], np.float64)
            card = self._swap(self._link, card) if self._link else card
            self.exchanges += 1
            return [Span(-negated_least, most) for most, negated_least in card.tolist()]

    def _gather(self, what: str, message: bytes, length: int) -> list[Any]:
        buffers = [bytearray(length) for _ in self.ranks]
        with self._talking(what):
            own = bytearray(message.ljust(length))
            mine, *all_ranks = (torch.frombuffer(x, dtype=torch.uint8) for x in (own, *buffers))
            self._link.allgather([all_ranks], [mine]).wait(self._timeout)
        return [pickle.loads(buffer) for buffer in buffers]

    def _compare(self, what: str, marks: list[Mark], earlier: int, clashes: list[bool]) -> None:
        """The `earlier` marks are from other meetings, so what they stand for has already been used."""
        for start in range(MARKS, len(marks), MARKS):
            clashes += self._exchange(what, [], marks[start:])[1]
        for index, mark in enumerate(marks):
            if clashes[index]:
                self._marks = []
                lows, highs = zip(*self.gather(mark.bounds()), strict=True)
                one, other = sorted(self.ranks[i] for i in (lows.index(max(lows)), highs.index(min(highs))))
                message = f"Ranks {one} and {other} differ in {mark.name}. {mark.fix}."
                if index < earlier:
                    message += " This was in an earlier step: start the job again from its last checkpoint."
                    self.ending = message
                raise ShardwrightError(message)

    def _share_failure(self, failure: Exception | None) -> NoReturn:
        reports = self.gather(failure and describe(failure))
        if isinstance(failure, ShardwrightError):
            raise failure
        rank, report = next(pair for pair in zip(self.ranks, reports, strict=True) if pair[1] is not None)
        raise ShardwrightError(f"On rank {rank}: {report}") from failure

    def _refuse_activities(self, what: str) -> NoReturn:
        doers: dict[str, list[int]] = {}
        for rank, activity in zip(self.ranks, self.gather(what), strict=True):
            doers.setdefault(activity, []).append(rank)
        told = "; ".join(f"{_subject(ranks)} about to {activity}" for activity, ranks in doers.items())
        raise ShardwrightError(
            f"The ranks are out of step: {told}. Every rank must make the same calls, backward passes, saves, "
            "loads and reads of sharded tensors, in the same order. Take them out of `if rank == 0`, call train() "
            "again on a rank that has called eval(), and let all ranks decide together whether to skip a batch or "
            "leave a loop, as with an all_reduce of the flag."
        )


def _subject(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} is"
    shown = [*map(str, ranks[:7]), f"{len(ranks) - 7} others"] if len(ranks) > 8 else list(map(str, ranks))
    return f"ranks {', '.join(shown[:-1])} and {shown[-1]} are"

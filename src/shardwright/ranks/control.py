"""Where ranks talk about the job: what each is about to do, and who has failed.

The channel is a gloo group of its own on the host. It never pairs with a step's collectives, or waits for a device.
"""

import contextlib
import datetime
import enum
import hashlib
import logging
import math
import os
import pickle
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import torch_private
from shardwright.comm import pending
from shardwright.errors import ShardwrightError

log = logging.getLogger("shardwright")
Item = TypeVar("Item")
NUMBERS, MARKS = 8, 16  # that one meeting compares
GRACE_SECONDS = 2.0  # in which the others may fail as this rank did
PATIENCE_SECONDS = 30.0
UNUSED_TAG = 0x5357
LAZY = "TORCH_GLOO_LAZY_INIT"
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


class Control:
    """One for each set of ranks, whatever models they run."""

    def __init__(self, ranks: list[int], store: dist.Store | None, seconds: float) -> None:
        """Without a store there is nobody to talk to."""
        self.ranks, self.rank, self.seconds = ranks, ranks.index(dist.get_rank()), seconds
        self.meetings = 0  # at which all ranks had come to stay. Both counts are equal on all
        self.exchanges = 0
        self.roll_call: Any = None  # once there are threads that attend for a rank that is away
        self.dropped: dict[int, Any] = {}  # shards that a rank which is behind may want, until all have met
        # Those in which a rank may be left waiting for another.
        self.groups: weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device] = weakref.WeakKeyDictionary()
        self.ending: str | None = None  # why the job can't go on
        self.for_backward: list[Mark] = []  # that the next backward is to compare
        self.writes = 0  # a hash of the writes into shards since the last meeting
        self.written: dict[torch.device, Tensor] = {}  # and bounds that sum up their whole operands
        self._marks: list[Mark] = []
        self._turn = threading.Lock()
        self.store: Any = store
        self._link: Any = None
        # A maximum may count a rank twice, so log2(size) rounds do for any size. Gloo's ring takes 2 * size.
        size = len(ranks)
        distances = (1 << i for i in range(math.ceil(math.log2(size))))
        self._neighbours = [((self.rank - distance) % size, (self.rank + distance) % size) for distance in distances]
        if store is not None:
            with self._talking("connect"), _connecting_lazily():
                link = dist.ProcessGroupGloo(store, self.rank, len(ranks), self._timeout)
                self._swap(link, torch.zeros(1, device="cpu"))  # gathers and broadcasts need no other connections
                self._link = link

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
            self.meet(what, failure=error)

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Around work with collectives, after a meeting. A rank that fails in it doesn't leave the others waiting."""
        if self._link is None:
            yield
            return
        with pending.watching(self._lost) as watch:
            try:
                yield
            except BaseException as error:
                if self.ending:
                    raise
                if isinstance(error, RuntimeError) and "gloo/transport" in str(error):  # in one of DTensor's own
                    raise self._lost(f"attempt to {what}", error) from error
                if not self._all_failed_alike(watch.started):
                    self.end(f"Rank {self.ranks[self.rank]} failed as it tried to {what}: {_describe(error)}")
                    pending.absent_ranks(self.store, self.ranks, at_most=0)  # the store may end with this process
                    raise
                watch.finish()
                raise

    def end(self, cause: str) -> None:
        """Stop the job because of this rank."""
        self.ending = f"{cause.rstrip('.')}. Fix that, and start the job again from its last checkpoint."
        if self._link is not None:
            with contextlib.suppress(RuntimeError):  # the store may have died with its rank
                self.store.compare_set("cause", "", self.ending)
            self._hang_up()

    @property
    def _timeout(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self.seconds)

    def _check_can_go_on(self, failure: Exception | None = None) -> None:
        if self.ending:
            raise ShardwrightError(f"The job can't go on. {self.ending}") from failure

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
            card = torch.tensor([(low, -high) for low, high in pairs], dtype=torch.float64, device="cpu")
            card = self._swap(self._link, card) if self._link else card
            self.exchanges += 1
            return [Span(-negated_least, most) for most, negated_least in card.tolist()]

    def _swap(self, link: Any, card: Tensor) -> Tensor:
        """The maximum over the ranks."""
        theirs = torch.empty_like(card)
        for source, target in self._neighbours:
            receive, send = link.recv([theirs], source, 0), link.send([card], target, 0)
            receive.wait(self._timeout)
            send.wait(self._timeout)
            card = torch.maximum(card, theirs)
        return card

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
        reports = self.gather(failure and _describe(failure))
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
            "loads and reads of sharded tensors, in the same order. Take them out of `if rank == 0`, and let all "
            "ranks decide together whether to skip a batch or leave a loop, as with an all_reduce of the flag."
        )

    def _all_failed_alike(self, started: int) -> bool:
        """Ranks that all stopped after the same collectives are still in step."""
        keys = [f"failed/{self.meetings}/{rank}" for rank in self.ranks]
        deadline = time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(RuntimeError):
            self.store.set(keys[self.rank], str(started))
            while time.monotonic() < deadline:
                if self.store.check(keys):
                    return len(set(self.store.multi_get(keys))) == 1
                time.sleep(0.01)
        return False

    @contextlib.contextmanager
    def _talking(self, what: str) -> Iterator[None]:
        try:
            with torch_private.outside_transforms():
                yield
        except RuntimeError as error:
            raise self._lost(f"wait for all ranks to {what}", error) from error

    def _lost(self, attempt: str, error: RuntimeError) -> ShardwrightError:
        """Another rank has failed, died or stalled."""
        self._hang_up()
        with contextlib.suppress(RuntimeError):
            if self.store.check(["cause"]):
                self.ending = self.store.get("cause").decode()
        absent = pending.absent_ranks(self.store, self.ranks, at_most=len(self.ranks) if self.ending else 1)
        self.ending = self.ending or pending.blame(attempt, absent, error)
        return ShardwrightError(self.ending)

    def _hang_up(self) -> None:
        """Make every wait for this rank fail now. Those who wait hang up in turn, so that it reaches all ranks."""
        on_host = [group for group, device in self.groups.items() if device.type == "cpu"]
        for group in [self._link] * bool(self._link) + on_host:
            peers = set().union(*self._neighbours) if group is self._link else set(range(group.size()))
            for peer in peers - {group.rank()}:
                # Gloo's abort does nothing, but a receive that times out closes the group's connections.
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, UNUSED_TAG).wait(datetime.timedelta(seconds=1e-3))
        torch_private.abort_together([pair for pair in self.groups.items() if pair[1].type != "cpu"])


@contextlib.contextmanager
def _connecting_lazily() -> Iterator[None]:
    """Or else gloo opens a socket to every other rank. The variable leaves the choice of an interface to PyTorch."""
    is_chosen = LAZY in os.environ
    os.environ.setdefault(LAZY, "1")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[LAZY]


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, ShardwrightError) else repr(error)


def _subject(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} is"
    shown = [*map(str, ranks[:7]), f"{len(ranks) - 7} others"] if len(ranks) > 8 else list(map(str, ranks))
    return f"ranks {', '.join(shown[:-1])} and {shown[-1]} are"

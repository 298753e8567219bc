"""Collectives in flight, and the record of those that a rank has started."""

import contextlib
import datetime
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardwright import torch_private
from shardwright.comm.group import Group, Waitable
from shardwright.errors import ShardwrightError

CollectiveKind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "permute", "send"
]
Result = TypeVar("Result")
ROLL_CALL_SECONDS = 3.0


class Traffic(NamedTuple):
    """One collective, with the bytes that this rank sends in it."""

    kind: CollectiveKind
    group: Group
    bytes: int


def all_reduce_traffic(group: Group, tensor_bytes: int) -> Traffic:
    """A ring sends all but one shard twice: once to sum it and once to share it."""
    return Traffic("all_reduce", group, 2 * tensor_bytes * (group.size - 1) // group.size)


def rooted_traffic(kind: CollectiveKind, group: Group, tensor_bytes: int) -> Traffic:
    """A broadcast or a reduce sends the tensor over size - 1 links; this is a rank's mean share."""
    return Traffic(kind, group, tensor_bytes * (group.size - 1) // group.size)


_records: list[list[Traffic]] = []


@contextlib.contextmanager
def recording() -> Iterator[list[Traffic]]:
    """Collect every collective that this process starts."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


_send_timeouts: "weakref.WeakKeyDictionary[dist.ProcessGroup, datetime.timedelta]" = weakref.WeakKeyDictionary()


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    timeout = datetime.timedelta(seconds=seconds)
    group.set_timeout(timeout)
    # Gloo's sends and receives keep the timeout that the group started with. On NCCL, a timed wait blocks the host.
    if "nccl" not in dist.get_backend_config(group):
        _send_timeouts[group] = timeout


class Watch:
    """Keeps the collectives of some stretch of work, for whoever must tidy up if it fails."""

    def __init__(self, explain: Callable[[str, RuntimeError], ShardwrightError]) -> None:
        self.explain, self.started = explain, 0
        self.in_flight: dict[Pending[Any], None] = {}

    def finish(self) -> None:
        for collective in list(self.in_flight):
            collective.wait()


_watches: list[Watch] = []


@contextlib.contextmanager
def watching(explain: Callable[[str, RuntimeError], ShardwrightError]) -> Iterator[Watch]:
    """`explain` makes the error for a collective that fails within, from its name and the backend's error."""
    _watches.append(Watch(explain))
    try:
        yield _watches[-1]
    finally:
        _watches.pop()


class Pending(Generic[Result]):
    """A collective that has been started. Its result can be had only by waiting."""

    def __init__(
        self, traffic: Traffic, launch: Callable[[], Sequence[Waitable]], finish: Callable[[], Result], module: str = ""
    ) -> None:
        self._traffic = traffic
        self._module = module
        self._finish = finish
        self._launch = launch  # keeps the buffers that are being sent alive
        self._works: Sequence[Waitable] = ()
        if traffic.group.size > 1:
            for record in _records:
                record.append(traffic)
            with explaining_failure(self._traffic.kind, self._traffic.group, self._module):
                self._works = launch()
            for watch in _watches:
                watch.started += 1
                watch.in_flight[self] = None

    def wait(self) -> Result:
        """Call this once."""
        for watch in _watches:
            watch.in_flight.pop(self, None)
        process_group = self._traffic.group.process_group
        timeout = [_send_timeouts[process_group]] if process_group and process_group in _send_timeouts else []
        with explaining_failure(self._traffic.kind, self._traffic.group, self._module):
            for work in self._works:
                work.wait(*timeout)
        result = self._finish()
        del self._works, self._launch, self._finish
        return result


@contextlib.contextmanager
def explaining_failure(kind: CollectiveKind, group: Group, module: str = "") -> Iterator[None]:
    """Also names the collective in a profiler's trace."""

    def name() -> str:
        return f"{kind} over {group}{f' for {module}' if module else ''}"

    try:
        with torch.profiler.record_function(name()) if torch_private.is_profiling() else contextlib.nullcontext():
            yield
    except RuntimeError as error:
        if _watches:
            raise _watches[-1].explain(name(), error) from error
        absent = []
        if members := group.process_group:
            absent = absent_ranks(members.get_group_store(), dist.get_process_group_ranks(members))
        raise ShardwrightError(blame(name(), absent, error)) from error


def blame(attempt: str, absent: list[int], error: RuntimeError) -> str:
    suspect = f"rank {' or '.join(map(str, absent))}" if absent else "another rank"
    return (
        f"The {attempt} failed, most likely because {suspect} died or stalled, or went on to something else. "
        f"Look for the first error in the ranks' logs. The backend said: {error}"
    )


def absent_ranks(store: dist.Store, ranks: list[int], at_most: int = 1) -> list[int]:
    """The ranks that see a failure sign in at the store. The one that caused it doesn't."""
    absent = [rank for rank in ranks if rank != dist.get_rank()]
    deadline = time.monotonic() + ROLL_CALL_SECONDS
    try:
        store.set(f"shardwright/failed/{dist.get_rank()}", "")
        while len(absent) > at_most and time.monotonic() < deadline:
            time.sleep(0.05)
            absent = [rank for rank in absent if not store.check([f"shardwright/failed/{rank}"])]
    except RuntimeError:  # unless the launcher keeps the store, it dies with rank 0
        return [0] if 0 in absent else absent
    return absent

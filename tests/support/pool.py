"""Real gloo ranks that outlive a test, because starting them costs more than most tests do."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Result = TypeVar("Result")

TIMEOUT_SECONDS = 300.0  # room for compiling with empty caches beside other tests
GRACE_SECONDS = 3.0  # once a rank has failed, the others may be waiting for it forever

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


def collect_rarely() -> None:
    """Scanning the libraries' million objects takes a second, and in a forked rank it copies every page."""
    gc.freeze()
    gc.set_threshold(1_000_000)


class RankError(Exception):
    """A rank hung, died, or raised something that can't be pickled."""


@dataclass
class _Failure:
    error: BaseException


class Pool:
    """`size` processes with the default process group started, as under torchrun."""

    def __init__(self, size: int, timeout: float = TIMEOUT_SECONDS) -> None:
        self.size = size
        self.timeout = timeout
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._pipes: list[Connection] = []

    def run(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> list[Result]:
        """Call a module-level function on every rank. Return the results by rank, or raise the first error."""
        # Plain pickle copies tensors; a pipe's own pickler would share their memory between the ranks.
        call = pickle.dumps((function, args, kwargs))
        reusable = False
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send_bytes(call)
            replies = self._collect(self.timeout)
            errors = [reply.error for reply in replies.values() if isinstance(reply, _Failure)]
            # Ranks that did not all end the same way may have left a collective half done.
            reusable = len(errors) in (0, self.size) and not any(isinstance(error, RankError) for error in errors)
        finally:
            if not reusable:
                self.close()
        if errors:
            # A death explains the broken connections that the other ranks report.
            raise next((error for error in errors if isinstance(error, RankError)), errors[0])
        return [replies[rank] for rank in range(self.size)]

    def close(self) -> None:
        """End the processes. The next `run` starts new ones."""
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="shardwright-ranks-")
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, self.size, store, dict(os.environ), theirs))
            process.daemon = True
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        for reply in self._collect(TIMEOUT_SECONDS).values():
            if isinstance(reply, _Failure):
                raise reply.error

    def _collect(self, timeout: float) -> dict[int, Any]:
        """The replies by rank, in the order they came. Some are missing only if another is a failure."""
        replies: dict[int, Any] = {}
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        deadline, failed = time.monotonic() + timeout, False
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for rank in [waiting.pop(pipe) for pipe in ready]:
                replies[rank] = self._receive(rank)
                if isinstance(replies[rank], _Failure):
                    deadline, failed = min(deadline, time.monotonic() + GRACE_SECONDS), True
        if waiting and not failed:
            raise RankError(f"Ranks {sorted(waiting.values())} of {self.size} hung for {timeout:g} s.")
        return replies

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            self._processes[rank].join(GRACE_SECONDS)
            return _Failure(RankError(f"Rank {rank} died with exit code {self._processes[rank].exitcode}."))


class Ranks:
    """One pool per size: `ranks(2).run(function)`."""

    def __init__(self) -> None:
        self._pools: dict[int, Pool] = {}

    def __call__(self, size: int, timeout: float = TIMEOUT_SECONDS) -> Pool:
        pool = self._pools.setdefault(size, Pool(size))
        pool.timeout = timeout
        return pool

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


def _serve(rank: int, size: int, store: str, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(
        environment,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        OMP_NUM_THREADS="1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    torch.set_num_threads(1)
    _share_one_gloo_device()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
    reply = pickle.dumps("ready")
    while True:
        pipe.send_bytes(reply)
        try:
            call = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(call)
            reply = pickle.dumps(function(*args, **kwargs))
        except BaseException as error:  # pytest's own failures are not Exceptions
            reply = _pickle_failure(error, rank)


def _share_one_gloo_device() -> None:
    """A device's thread wakes 100 times a second even when idle, and all pools together come to hundreds of groups."""
    gloo = dist.ProcessGroupGloo
    device, start = gloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"]), gloo.__init__

    def start_on_device(group: Any, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> None:
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        start(group, store, rank, size, options)

    gloo.__init__ = start_on_device


def _pickle_failure(error: BaseException, rank: int) -> bytes:
    report = f"On rank {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(report)
    try:
        pickled = pickle.dumps(_Failure(error))
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(_Failure(RankError(report)))
    return pickled

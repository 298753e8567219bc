"""Every rank of a mesh in one process, under stricter rules than any backend's.

Ranks are threads that pass a baton: only one runs at a time, and they switch only inside waits. Each has its own
random state and its own `recording()`. A buffer that is being received holds NaN until it is waited for, and one that
is being sent must not change before then.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardwright.comm import pending
from shardwright.comm.group import Group, Reduction, Waitable
from shardwright.layout.mesh import Mesh, coordinates, peers

Result = TypeVar("Result")
GroupOf = Callable[[tuple[str, ...]], Group]


class DeadlockError(AssertionError):
    pass


class _Cancelled(BaseException):
    """Unwinds a rank after another has failed."""


def simulate(mesh: Mesh, fn: Callable[[int, GroupOf], Result], *, native: bool = False) -> list[Result]:
    """Run `fn(rank, group_of)` on every rank. With `native`, groups prefer the backend's collectives, as on NCCL."""
    return _World(mesh, native).run(fn)


class _World:
    def __init__(self, mesh: Mesh, native: bool) -> None:
        self.mesh, self.native = mesh, native
        self.posts: dict[Hashable, dict[int, tuple[str, Tensor | None]]] = collections.defaultdict(dict)
        self.counts: collections.Counter[Hashable] = collections.Counter()
        self.unwaited: list[_Work] = []
        self._batons = [threading.Semaphore(0) for _ in range(mesh.size)]
        self._returned = threading.Semaphore(0)
        self._blocked: dict[int, _Work | None] = dict.fromkeys(range(mesh.size))
        self._error: BaseException | None = None

    def run(self, fn: Callable[[int, GroupOf], Result]) -> list[Result]:
        results: list[Any] = [None] * self.mesh.size
        own_state = (torch.get_rng_state(), pending._records[:])
        states = [own_state] * self.mesh.size
        for rank in range(self.mesh.size):
            threading.Thread(target=self._run_rank, args=(rank, fn, results), daemon=True).start()
        while self._blocked:
            ready = [rank for rank, work in self._blocked.items() if self._error or work is None or work.ready()]
            if not ready:
                waits = "; ".join(f"rank {rank} waits for {work}" for rank, work in self._blocked.items())
                self._error = DeadlockError(f"Deadlock: {waits}")
            for rank in ready:
                _restore(*states[rank])
                self._batons[rank].release()
                self._returned.acquire()
                states[rank] = (torch.get_rng_state(), pending._records[:])
        _restore(*own_state)
        if self._error:
            raise self._error
        assert not self.unwaited, f"Never waited for: {self.unwaited}"
        return results

    def block(self, work: "_Work") -> None:
        if not work.ready() and not self._error:
            self._blocked[work.rank] = work
            self._returned.release()
            self._batons[work.rank].acquire()
        if self._error:
            raise _Cancelled

    def _run_rank(self, rank: int, fn: Callable[[int, GroupOf], Any], results: list[Any]) -> None:
        self._batons[rank].acquire()
        try:
            if not self._error:
                results[rank] = fn(rank, functools.cache(lambda axes: SimulatedGroup(self, rank, axes)))
        except BaseException as error:
            if not self._error:
                error.add_note(f"Raised on simulated rank {rank}.")
                self._error = error
        del self._blocked[rank]
        self._returned.release()


def _restore(random_state: Tensor, records: list[list[pending.Traffic]]) -> None:
    torch.set_rng_state(random_state)
    pending._records[:] = records


class _Work:
    """One rank's part in a meeting: the nth collective of a group, or the nth message from one rank to another."""

    def __init__(
        self,
        group: "SimulatedGroup",
        line: Hashable,
        parties: int,
        signature: str,
        sent: Tensor | None,
        received: Tensor | None,
        combine: Callable[[list[Tensor]], Tensor],
    ) -> None:
        world = self._world = group.world
        self.rank, self._parties, self._combine = group.rank, parties, combine
        self._name = f"{signature} over {group}"
        # Backends write to memory behind autograd's back, so these don't count as changes in place.
        self._sent, self._received = (None if x is None else x.data for x in (sent, received))
        assert all(x is None or x.is_contiguous() for x in (sent, received)), f"A strided tensor in {self}"
        self._key = (group.members, line, world.counts[group.members, line, group.rank])
        world.counts[group.members, line, group.rank] += 1
        self._posts = world.posts[self._key]
        for rank, (other, _) in self._posts.items():
            assert other == signature, f"Rank {self.rank} started {self}, where rank {rank} started {other}"
        with _disable_current_modes():
            self._posts[self.rank] = (signature, None if self._sent is None else self._sent.clone())
            if self._received is not None:
                self._received.fill_(torch.nan if self._received.is_floating_point() else 113)
        if self.ready():
            del world.posts[self._key]
        self._in_place = sent is received
        world.unwaited.append(self)

    def __repr__(self) -> str:
        return self._name

    def ready(self) -> bool:
        return len(self._posts) == self._parties

    def wait(self) -> None:
        self._world.block(self)
        self._world.unwaited.remove(self)
        with _disable_current_modes():
            posted = self._posts[self.rank][1]
            if self._sent is not None and posted is not None and not self._in_place:
                assert torch.equal(_bytes(self._sent), _bytes(posted)), f"A tensor changed while in {self}"
            if self._received is not None:
                terms = [tensor for _, (_, tensor) in sorted(self._posts.items()) if tensor is not None]
                self._received.copy_(self._combine(terms).view(self._received.shape))
        self._sent = self._received = None


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def _sum(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, [term.flatten() for term in terms])


def _describe(kind: str, x: Tensor) -> str:
    return f"{kind} of {x.numel()} {x.dtype}"


class SimulatedGroup(Group):
    """Its ranks are in rank order, whatever the order of the axes."""

    def __init__(self, world: _World, rank: int, axes: tuple[str, ...]) -> None:
        mesh = world.mesh
        here = coordinates(mesh, rank)
        self.world, self.rank = world, rank
        self.members = tuple(peers(mesh, here, [mesh.names.index(axis) for axis in axes]))
        super().__init__(axes, len(self.members), self.members.index(here))

    def prefers_sends(self, tensor: Tensor) -> bool:
        return not self.world.native

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Sequence[Waitable]:
        assert self.index not in (*sends, *receives), "A rank sends to itself"
        messages = [((self.index, peer), x, x, None) for peer, x in sends.items()]
        messages += [((peer, self.index), x, None, x) for peer, x in receives.items()]
        return [
            _Work(self, line, 2, _describe(f"message {line[0]} to {line[1]}", x), sent, received, _sum)
            for line, x, sent, received in messages
            if x.numel()
        ]

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Sequence[Waitable]:
        combine = _sum if reduction == "sum" else lambda terms: torch.stack(terms).amax(0)
        return self._collective(_describe(f"all_reduce ({reduction})", tensor), tensor, tensor, combine)

    def all_gather(self, whole: Tensor, piece: Tensor) -> Sequence[Waitable]:
        assert whole.numel() == piece.numel() * self.size
        return self._collective(_describe("all_gather", piece), piece, whole, torch.stack)

    def reduce_scatter(self, piece: Tensor, whole: Tensor) -> Sequence[Waitable]:
        assert whole.numel() == piece.numel() * self.size
        signature = _describe("reduce_scatter", whole)
        return self._collective(signature, whole, piece, lambda terms: _sum(terms).tensor_split(self.size)[self.index])

    def all_to_all(self, into: Tensor, of: Tensor, received: list[int], sent: list[int]) -> Sequence[Waitable]:
        """NCCL makes it of sends too, but every rank must call it."""
        sends, receives = dict(enumerate(of.split(sent))), dict(enumerate(into.data.split(received)))
        with _disable_current_modes():
            receives.pop(self.index).copy_(sends.pop(self.index))
        everyone = self._collective(f"all_to_all of {of.dtype}", None, None, _sum)
        return [*everyone, *SimulatedGroup.exchange(self, sends, receives)]

    def broadcast(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        sent, received = (tensor, None) if self.index == root else (None, tensor)
        return self._collective(_describe(f"broadcast from {root}", tensor), sent, received, _sum)

    def reduce(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        combine = _sum if self.index == root else lambda _: tensor.data  # the others are left with NaN
        return self._collective(_describe(f"reduce to {root}", tensor), tensor, tensor, combine)

    def _collective(
        self, signature: str, sent: Tensor | None, received: Tensor | None, combine: Callable[[list[Tensor]], Tensor]
    ) -> Sequence[Waitable]:
        return [_Work(self, "collectives", self.size, signature, sent, received, combine)]

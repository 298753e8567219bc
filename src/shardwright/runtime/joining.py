"""DDP's `join`, for ranks with different numbers of batches.

Once a rank has run out, each of the others goes on alone, on whole copies of what it changes. The ranks that have
joined serve their shards and add zeros to the gradients. In the end all take their shards from the last to join.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.runtime.buffers import Buffers, broadcast
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.requests import OnRequest
from shardwright.tensors import alone, fetching
from shardwright.tensors.averaging import is_own, is_whole
from shardwright.tensors.state import optimizers_of, shard_at_next_step

JOIN = "take a step, or stand in for one under join"
State = dict[tuple[str, str], dict[Any, tuple[Any, bool]]]  # by optimizer and parameter, with whether it is on a device


class Joining(JoinHook):
    def __init__(self, sharded: ShardedModel, requests: OnRequest, buffers: Buffers) -> None:
        self._sharded, self._requests, self._buffers, self._world = sharded, requests, buffers, sharded.world
        self._averaging, self._divides_by_all = requests.averaging, True
        self._active = list(range(self._world.size))
        self._owes_average = False  # to the ranks that have joined, which wait for it

    def attributes(self) -> dict[str, Any]:
        """That make the model a `Joinable`."""
        group, device = self._world.everyone.process_group, self._world.device
        return {"join": self._join, "join_hook": self._hook, "join_device": device, "join_process_group": group}

    def _join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Join:
        model: Any = self._sharded.model
        options = {"divide_by_initial_world_size": divide_by_initial_world_size}
        return Join([model], enable, throw_on_early_termination, **options)

    def _hook(self, divide_by_initial_world_size: bool = True, **of_others: Any) -> JoinHook:
        self._divides_by_all = divide_by_initial_world_size
        return self

    @property
    def is_enabled(self) -> bool:
        """As under DDP, it stays so after the block."""
        return torch_private.join_settings(self._sharded.model)[0]

    def notify(self, syncs: bool) -> bool:
        """Before a call of the wrapper. Returns whether it has seen to the buffers."""
        is_enabled, throws = torch_private.join_settings(self._sharded.model)
        self._averaging.may_join = is_enabled
        if not is_enabled or not (throws or torch.is_grad_enabled()):
            return False
        if self._owes_average:  # the last call had no backward
            self._average(has_gradients=False)
        if work := Join.notify_join_context(self._sharded.model):  # type: ignore[arg-type]
            work.wait()
        if not throws:
            self._meet((syncs, self._buffers.are_due))
        return not throws

    def main_hook(self) -> None:
        with torch.enable_grad():
            self._meet(None)
        if self._owes_average:
            self._average(has_gradients=False)

    def _meet(self, own: tuple[bool, bool] | None) -> None:
        with self._together():
            wishes = {rank: wish for rank, wish in enumerate(self._world.gather(own, JOIN)) if wish}
            self._active = list(wishes)
            syncs, self._buffers.are_due = wishes[self._active[-1]]
            self._buffers.share(JOIN, self._active[-1])
            self._buffers.are_due = syncs
            if len(wishes) < self._world.size and not self._requests.is_alone:
                self._drop_partly_cleared()
                self._averaging.make_all_plain()
                self._part_ways(True)
        self._owes_average = syncs and self._requests.is_alone

    def _drop_partly_cleared(self) -> None:
        """A rank that has joined may hold its shards of gradients that the others have since cleared."""
        parameters = dict(self._sharded.model.named_parameters())
        shared = (name for name, p in parameters.items() if not (p.grad is None or is_whole(p.grad) or is_own(p.grad)))
        held = self._world.gather(set(shared), JOIN)
        lost = set.union(*held) - set.intersection(*held)
        if wanted := [name for rank in self._active for name in sorted(held[rank] & lost)]:
            raise ShardwrightError(
                f"Under join, a rank has cleared its shard of {wanted[0]}'s gradient, which a rank that goes on still "
                "needs. Clear gradients after the block, or on every rank at the same point of the loop."
            )
        for name in lost:
            parameters[name].grad = None

    def _part_ways(self, are_apart: bool) -> None:
        self._requests.is_alone = are_apart
        self._averaging.without_some = self._after_backward if are_apart else None
        alone.lines_of_writes.clear()
        (alone.joins.add if are_apart else alone.joins.discard)(self)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        self._world.control.has_absentees = False
        try:
            yield
        finally:
            self._world.control.has_absentees = bool(alone.joins)

    def _after_backward(self) -> None:
        if self._owes_average and self._averaging.arrivals:
            self._average(has_gradients=True)

    @torch.no_grad()
    def _average(self, has_gradients: bool) -> None:
        self._owes_average, parameters = False, dict(self._sharded.model.named_parameters())
        terms = {name: p.grad for name, p in parameters.items() if has_gradients and p.grad is not None}
        with self._together():
            names = sorted(set[str]().union(*self._world.gather(set(terms), JOIN)))
            count = self._world.size if self._divides_by_all else len(self._active)
            for name, mean in self._averaging.means(names, terms.get, count):
                if name in terms and not terms[name].is_sparse:
                    terms[name].copy_(mean)
                elif has_gradients:
                    parameters[name].grad = mean

    @torch.no_grad()
    def post_hook(self, is_last_joiner: bool) -> None:
        world, were_apart = self._world, self._requests.is_alone
        self._part_ways(False)
        with self._together():
            source = max(rank for rank, is_last in enumerate(world.gather(is_last_joiner, JOIN)) if is_last)
            broadcast(world, self._buffers.shared(), source)
            if were_apart:
                self._averaging.start_over()
                self._sharded.accumulation.is_due = False
                for p in self._sharded.model.parameters():
                    if p.requires_grad and not getattr(p, "is_split", False):
                        broadcast(world, [alone.read(p)], source)
                self._take_shards(source)
                self._take_state(source)

    def _take_shards(self, source: int) -> None:
        """Of all that it has written to: weights, the optimizers' state, and averages."""
        world = self._world
        written = {x.name[1]: x.whole for x in fetching.held.values() if x.name and x.original is not None}
        outlines = world.gather([(number, x.shape, x.dtype) for number, x in written.items() if x is not None], JOIN)
        for contents in list(fetching.held.values()):
            contents.drop()
        for number, shape, dtype in outlines[source]:
            own: Any = written.pop(number) if world.rank == source else torch.empty(0, dtype=dtype)
            whole = collectives.broadcast(world.everyone, own.to(world.device), shape, source).wait()
            if (found := fetching.named.get(number)) is not None:
                found.local.data.copy_(found.sharding.cut(whole, dtype, whole.device).view(found.local.shape))
                fetching.note_write([found], found.local.device)

    def _take_state(self, source: int) -> None:
        """The rest of what goes with a split state, such as its count of steps."""
        world, names = self._world, {id(p): name for name, p in self._sharded.model.named_parameters()}
        optimizers = optimizers_of(p for p in self._sharded.model.parameters() if getattr(p, "is_split", False))
        holders = {(type(x).__name__, names[id(p)]): (x, p) for x in optimizers for p in _held(x) if id(p) in names}
        states: State = {
            key: {name: _on_host(x) for name, x in optimizer.state[p].items() if not getattr(x, "is_split", False)}
            for key, (optimizer, p) in holders.items()
            if world.rank == source and p in optimizer.state
        }
        for key, state in world.gather(states, JOIN)[source].items():
            optimizer, p = holders[key]
            optimizer.state[p].update({name: x.to(p.device) if moves else x for name, (x, moves) in state.items()})
        for optimizer in optimizers:
            shard_at_next_step(optimizer)


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _on_host(x: Any) -> tuple[Any, bool]:
    return (alone.read(x).cpu(), not x.is_cpu) if isinstance(x, Tensor) else (x, False)

"""Let one rank read the others' shards, as `if rank == 0: torch.save(...)` needs, while they wait somewhere else.

A thread on each rank answers for the tensors that all ranks know by name: parameters and their optimizers' state.
Each has a stamp, which counts its writes. A shard is served only while its stamp is the asking rank's, so shards of
different moments are never mixed.
"""

import contextlib
import datetime
import functools
import itertools
import json
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwright import torch_private
from shardwright.comm.routes import select
from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import peers

PATIENCE_SECONDS = 60.0  # for a rank that is behind
IDLE_SECONDS, BUSY_SECONDS = 0.5, 0.001  # between looks for a request
LINGER_SECONDS = 3.0  # for which a rank stays attentive after a request, and alive after its script has ended
Stamp = list[int]

_fetchers: "weakref.WeakKeyDictionary[Any, Fetcher]" = weakref.WeakKeyDictionary()  # by default group
_optimizers: "weakref.WeakKeyDictionary[Optimizer, list[int]]" = weakref.WeakKeyDictionary()  # a number, and steps
_last_writes: dict[torch.device, Any] = {}


def note_write(device: torch.device) -> None:
    """Serving waits for this event. The rest of the device's queue may itself be waiting for the asking rank."""
    if device.type not in ("cpu", "meta"):
        _last_writes[device] = torch.accelerator.current_stream(device).record_event()


def offer(parameters: Mapping[str, Any]) -> None:
    """Name a model's parameters. All of its ranks must."""
    split = {name: p for name, p in parameters.items() if not p.is_whole}
    if split and dist.get_backend() != "fake":
        _count_steps()
        if dist.group.WORLD not in _fetchers:
            _fetchers[dist.group.WORLD] = Fetcher(dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        _fetchers[dist.group.WORLD].add(split)


def fetcher_of(x: Any) -> "Fetcher | None":
    """If the other ranks can tell which tensor this is."""
    fetcher = _fetchers.get(dist.group.WORLD) if dist.is_initialized() else None
    return fetcher if fetcher and fetcher.name_of(x) else None


@functools.cache
def _count_steps() -> None:
    numbers = itertools.count()

    def count(optimizer: Optimizer, *_: Any) -> None:
        if optimizer in _optimizers:
            _optimizers[optimizer][1] += 1
        elif any(hasattr(p, "writes") for group in optimizer.param_groups for p in group["params"]):
            _optimizers[optimizer] = [next(numbers), 1]

    register_optimizer_step_pre_hook(count)
    register_optimizer_step_post_hook(count)


class Fetcher:
    def __init__(self, store: dist.Store) -> None:
        self._rank = dist.get_rank()
        job = store.add(f"shardwright/fetching/jobs/{self._rank}", 1)  # the store may hold an earlier one's keys
        self._store = dist.PrefixStore(f"shardwright/fetching/{job}", store)
        self._parameters: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._models: dict[tuple[int, ...], int] = {}
        self._links: dict[str, Any] = {}
        self._link_names: dict[int, str] = {}
        self._asked_at, self._fetched_at = -LINGER_SECONDS, -LINGER_SECONDS
        self._purpose: object = None
        self._ended_at: float | None = None
        self._script_has_ended = threading.Event()
        # Unlike atexit's, this runs before threads are joined, and in a child of multiprocessing too.
        threading._register_atexit(self._script_has_ended.set)  # type: ignore[attr-defined]
        threading.Thread(target=self._serve, name="shardwright-fetcher", daemon=False).start()

    def add(self, parameters: Mapping[str, Any]) -> None:
        first = next(iter(parameters.values()))
        ranks = tuple(first.device_mesh.mesh.flatten().tolist())
        self._models[ranks] = self._models.get(ranks, 0) + 1
        model = f"model {self._models[ranks]} on {ranks}"
        self._parameters.update({f"{name} of {model}": p for name, p in parameters.items()})
        note_write(first.device)

    def name_of(self, x: Any) -> tuple[str, Stamp] | None:
        return next(((name, stamp) for name, named, stamp in self._named() if named.writes is x.writes), None)

    def is_fetching_for(self, purpose: object) -> bool:
        """Then this rank is alone in it, and needn't find that out again for each tensor."""
        return purpose == self._purpose and time.monotonic() < self._fetched_at + LINGER_SECONDS

    def fetch(self, x: Any, purpose: object) -> Tensor:
        """The whole tensor."""
        sharding, (name, stamp) = x.sharding, self.name_of(x)  # type: ignore[misc]
        whole = torch.empty(sharding.view, dtype=x.dtype, device="cpu")
        for peer in peers(sharding.mesh, sharding.here, sharding.split_axes):
            if (block := select(whole, sharding.box(peer))).numel():
                owner, part = int(x.device_mesh.mesh[peer]), torch_private.local_tensor(x)
                if owner != self._rank:
                    self._ask(owner, name, stamp, part := torch.empty(block.shape, dtype=x.dtype, device="cpu"))
                block.copy_(part.reshape(block.shape))
        self._purpose, self._fetched_at = purpose, time.monotonic()
        return whole.view(sharding.shape)

    def _ask(self, owner: int, name: str, stamp: Stamp, part: Tensor) -> None:
        link = self._link_names.pop(owner, None) or uuid.uuid4().hex  # one that fails is not used again
        try:
            key = f"{owner}/{self._store.add(f'{owner}/count', 1)}"
            self._store.set(key, json.dumps([link, name, stamp, part.nbytes]))
            deadline = time.monotonic() + PATIENCE_SECONDS + LINGER_SECONDS
            while not self._store.check([f"{key}/answer"]):  # a wait would lock this rank's own serving thread out
                if time.monotonic() > deadline or self._store.check([f"{owner}/gone"]):
                    raise TimeoutError
                time.sleep(BUSY_SECONDS)
            if not (refusal := self._store.get(f"{key}/answer").decode()):
                self._link(link, 0).recv([part.view(-1).view(torch.uint8)], 1, 0).wait()
        except (RuntimeError, TimeoutError):
            refusal = "has ended, or doesn't answer"
        if refusal:
            raise ShardwrightError(
                f"Rank {self._rank} alone can't read {name.partition(' of model')[0]}: rank {owner} {refusal}. Call "
                "dist.barrier() on every rank before and after, or save sw.full_state_dict(model), taken on every rank."
            )
        self._link_names[owner] = link

    def _link(self, name: str, side: int) -> Any:
        if name not in self._links:
            timeout = datetime.timedelta(seconds=PATIENCE_SECONDS)
            self._links[name] = dist.ProcessGroupGloo(dist.PrefixStore(name, self._store), side, 2, timeout)
        return self._links[name]

    def _named(self) -> Iterator[tuple[str, Any, Stamp]]:
        parameters = list(self._parameters.items())
        yield from ((name, p, [p.writes[0]]) for name, p in parameters)
        for optimizer, (number, steps) in list(_optimizers.items()):
            for name, p in parameters:
                for key, x in list(optimizer.state.get(p, {}).items()):
                    if hasattr(x, "writes") and x.sharding.matches(p.sharding) and not x.partial:
                        yield f"optimizer {number}'s {key} for {name}", x, [steps, x.writes[0]]

    def _serve(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store may have died with its rank
            for index in itertools.count(1):
                while not self._store.check([key := f"{self._rank}/{index}"]):
                    if not self._pause():
                        self._store.set(f"{self._rank}/gone", "")
                        return
                link, *request = json.loads(self._store.get(key))
                found = self._copy(*request)
                self._store.set(f"{key}/answer", found if isinstance(found, str) else "")
                if isinstance(found, Tensor):
                    with contextlib.suppress(RuntimeError):  # the asking rank reports it
                        self._link(link, 1).send([found], 0, 0).wait()
                self._asked_at = time.monotonic()

    def _copy(self, name: str, stamp: Stamp, size: int) -> Tensor | str:
        """The shard's bytes, or why not."""

        def look() -> tuple[Any, Stamp]:
            with contextlib.suppress(RuntimeError):  # the main thread has changed a dictionary
                return next(((x, mine) for each, x, mine in self._named() if each == name), (None, []))
            return look()

        deadline = time.monotonic() + PATIENCE_SECONDS
        while look()[1] < stamp:
            if self._script_has_ended.is_set() or time.monotonic() > deadline:
                return "has not made the same changes to it"
            time.sleep(BUSY_SECONDS)
        x, before = look()
        data = _on_host(torch_private.local_tensor(x)).view(-1).view(torch.uint8) if before == stamp else None
        if data is None or len(data) != size or look()[1] != stamp:
            return "has gone on and changed it"
        return data

    def _pause(self) -> bool:
        """False when it is time to end. A script's last lines often save on its first rank, so the others linger."""
        is_busy = time.monotonic() < self._asked_at + LINGER_SECONDS
        if not self._script_has_ended.wait(BUSY_SECONDS if is_busy else IDLE_SECONDS):
            return True
        now = time.monotonic()
        self._ended_at = self._ended_at or now
        firsts = [f"{ranks[0]}/gone" for ranks in self._models if ranks[0] != self._rank]
        has_failed = hasattr(sys, "last_value")
        if has_failed or not firsts or self._store.check(firsts):
            return False
        time.sleep(BUSY_SECONDS)
        return now < max(self._ended_at, self._asked_at) + LINGER_SECONDS


def _on_host(local: Tensor) -> Tensor:
    copy = torch.empty(local.shape, dtype=local.dtype, device="cpu")
    if local.device not in _last_writes:
        return copy.copy_(local)
    with torch.Stream(local.device) as stream:
        stream.wait_event(_last_writes[local.device])
        return copy.copy_(local)

"""Before a call under batch="local", the hosts compare their tokens, and agree on which rank computes which."""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from shardwright.capture import Call
from shardwright.cost.time import Prices
from shardwright.layout.mesh import Mesh
from shardwright.ops.shares import LEAST_GAIN, Costs, Shares, at_home, share_out
from shardwright.ops.travel import Journey
from shardwright.passes.travel import Load
from shardwright.ranks.world import World
from shardwright.runtime.captures import Known
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.packing import Packing
from shardwright.tensors.averaging import Averaging
from shardwright.tensors.replicas import Replicas

POOL = 8  # ranks that share their work, or a host's if those are more. It bounds the cost on thousands of ranks
PATIENCE = 8  # calls in a row with nothing to gain, after which only one in so many is looked at
MESSAGES = 16  # about the fewest that a journey takes
AGREE = "share out their tokens"


class Capturing(Protocol):
    activity: str

    def known_for(self, call: Call) -> Known | None: ...


class Offer(NamedTuple):
    ends: np.ndarray
    is_causal: bool
    load: Load
    likeness: int
    may_move: bool


class Arranged(NamedTuple):
    known: Known | None = None  # if it has been looked up
    journey: Journey | None = None  # on all ranks or on none


class Balancer:
    def __init__(self, sharded: ShardedModel, averaging: Averaging) -> None:
        self._averaging = averaging
        self._sharded, self._world, self._cluster = sharded, sharded.world, sharded.summary.request.cluster
        size, most = self._world.size, max(POOL, self._cluster.devices_per_host)
        pool = max(count for count in range(1, most + 1) if size % count == 0)
        self._mesh = Mesh(pools=size // pool, pool=pool)
        self._link = Prices(self._cluster, self._mesh).link((1,), True)
        self._is_possible = (
            pool > 1 and sharded.packs_tokens and sharded.model_group.size == 1 and not sharded.summary.staging
        )
        self._replicas, self._in_vain = Replicas(sharded.parameters), 0

    def arrange(self, entry: Capturing, call: Call, facts: dict[str, int], fix: str) -> Arranged:
        """With all ranks."""
        self._in_vain += 1
        looks = self._is_possible and (self._in_vain <= PATIENCE or self._in_vain % PATIENCE == 0)
        if not looks and not self._sharded.routes_tokens:
            return Arranged()
        control, journey = self._world.control, None
        with control.preparing(entry.activity):
            known = entry.known_for(call)
            listed = known.listed(call) if known else None
            tokens = len(listed.map.places) if listed else known.tokens(call) if known else 0
        least, most = control.meet(entry.activity, facts, fix, number=tokens * (looks and self._is_willing(call)))
        if known and least and self._might_gain(least, most):
            with control.preparing(AGREE):
                listed = listed or known.travelling.listed(call)
                offer = listed and self._offer(listed.map.ends, known.travelling, call)
            control.meet(AGREE)
            is_worth, journey = self._agree(offer, call.grad_enabled)
            if is_worth:  # even if the tokens stay for now, so that one program serves all calls
                known.packing, self._in_vain = known.travelling if offer else known.packing, 0
        with control.preparing(entry.activity):
            known = known and known.for_tokens(call, listed, journey, self._world.device)
        # Where memory is short, no gradient stays a rank's own under no_sync, so a trial would show nothing.
        stays = self._sharded.routes_tokens and not self._may_mix(call, self._sharded.accumulation.has_room)
        return Arranged(known.at_home if known and stays else known, journey)

    def _may_mix(self, call: Call, is_on_trial: bool = True) -> bool:
        return not call.grad_enabled or (self._is_willing(call) and self._averaging.may_mix(is_on_trial))

    def _is_willing(self, call: Call) -> bool:
        """A rank's own gradient is no longer to be had once it has computed another's tokens."""
        sharded = self._sharded
        is_promised = sharded.accumulation.puts_off and sharded.summary.request.recipe.keys() == {"data"}
        return not call.grad_enabled or not (is_promised or self._averaging.has_shown_own)

    def _might_gain(self, least: float, most: float) -> bool:
        seconds = (most - least) * self._seconds_for_weights
        return most - least > 2 * LEAST_GAIN * most and seconds > MESSAGES * self._link.latency

    @functools.cached_property
    def _seconds_for_weights(self) -> float:
        """For a token to pass through them all and back."""
        return 6 * sum(p.numel() for p in self._sharded.parameters.values()) / self._cluster.device.rate(4)

    def _offer(self, ends: np.ndarray, packing: Packing, call: Call) -> Offer | None:
        if not packing.traveller:
            return None
        weights = self._replicas.checksum(may_have_stepped=not self._averaging.is_due)
        likeness = hash((packing.likeness, weights))
        return Offer(ends, packing.is_causal, packing.traveller.load, likeness, self._may_mix(call))

    @functools.cached_property
    def _pool(self) -> World:
        return self._world if self._mesh.shape[0] == 1 else self._world.within(self._mesh, (1,))

    def _agree(self, own: Offer | None, has_backward: bool) -> tuple[bool, Journey | None]:
        """Whether moving tokens would pay in some pool, and this rank's part if they do move."""
        offers = [offer for offer in self._pool.gather(own) if offer]
        can_go = len(offers) == self._pool.size and len({offer.likeness for offer in offers}) == 1
        lists, may_move = [offer.ends for offer in offers], all(offer.may_move for offer in offers)
        shares = Shares(at_home(lists), [], [])
        if can_go:
            shares = share_out(lists, offers[0].is_causal, self._costs(offers[0].load, has_backward))
        is_worth, may_move = len(shares.pieces) > len(lists), may_move and can_go
        if self._pool is not self._world:  # all run one kind of program, so that their orders can be compared
            is_worth = bool(self._world.control.meet(AGREE, number=is_worth).most)
            may_move = bool(self._world.control.meet(AGREE, number=may_move).least)
        if not (is_worth and may_move):
            return is_worth, None
        loads = self._sharded.summary.loads
        for rank, before, after in zip(self._pool.ranks, shares.before, shares.after, strict=True):
            earlier = loads.get(rank, (0.0, 0.0))
            loads[rank] = earlier[0] + before, earlier[1] + after
        return True, Journey(self._pool.everyone, lists, shares.pieces)

    def _costs(self, load: Load, has_backward: bool) -> Costs:
        link, device = self._link, self._cluster.device
        work, trips = (1 + 2 * has_backward) / device.rate(load.itemsize), 1 + has_backward
        sending = trips / link.bandwidth
        latency = trips * load.messages * (link.latency + 4 * device.launch)
        return Costs(load.token * work, load.pair * work, load.carry * sending, load.context * sending, latency)

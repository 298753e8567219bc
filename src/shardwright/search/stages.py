"""The choice of stages, micro-batches and schedule, on top of each choice of strategies within a stage.

The tables are those of the whole batch, with the stages' axis idle. They are added up for each part of the model, the
parts are assigned to the stages, and each schedule's bubble and micro-batches in flight follow from a formula. As with
any estimate, the best is then lowered for its true figures.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.cost.update import STATE_COPIES
from shardwright.errors import ShardwrightError
from shardwright.lowering.policy import Policy
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import Staging, possible_count
from shardwright.pipeline.micro_batches import MicroBatches
from shardwright.pipeline.schedules import warm_up
from shardwright.search.elimination import Table
from shardwright.search.parts import Parts, Priced
from shardwright.search.problem import Cost, Problem
from shardwright.search.tradeoffs import COVER, Estimate, Tradeoffs

MOST_MICRO_BATCHES = 128  # unless the user asks for more
CHUNKS_A_STAGE = (1, 2, 4, 8)
DELAYED_BUBBLE, DELAYED_BYTES = 1 / 3, 0.8  # of the usual bubble, and of a micro-batch's activations
THRIFT = 0.05  # many stagings are nearly as fast as each other, so 1% of time may buy a fifth of the memory
CROWDED = 0.05  # of an operator's time, if a micro-batch has just one row for each of its ranks
HOPE = 0.93  # of an estimate, which the schedule may turn out to take
Mask = NDArray[np.bool_]
Chunks = tuple[tuple[str, ...], ...]


class Savings(NamedTuple):
    """Ways to hold less, from the fastest to the smallest."""

    selective: Mask
    recomputed: Mask  # for each, by part


class Offer(NamedTuple):
    staging: Staging
    savings: Savings
    seconds: Table  # for each of them
    bytes: Table


class Staged(Tradeoffs):
    _held_calls = 1

    def __init__(self, problem: Problem, blocks: list[str]) -> None:
        request, self._rows = problem.request, max(1, problem.graph.rows())
        self._axis, self._parts = request.stages_axis(), Parts(problem.propagation)
        self._earlier = request.precedent.staging if request.precedent else None
        self._stages = problem.mesh.shape[problem.mesh.names.index(self._axis)] if self._axis else 1
        if len(self._parts.names) < self._stages and not self._earlier:
            raise ShardwrightError(
                f"The pipeline has {self._stages} stages, and the model has {len(self._parts.names)} blocks and other "
                f"modules with parameters to give them. Make {self._axis!r} shorter."
            )
        self._priced = functools.cache(lambda chosen: self._parts.priced(problem, chosen, self._found[chosen]))
        self._offers = functools.cache(lambda chosen, regather: list(self._offer(self._priced(chosen), regather)))
        self._cuttings, self._batching = functools.cache(self._cut), functools.cache(self._micro_batched)
        self._is_ahead = functools.cache(self._runs_ahead)
        self._calls = problem.calls
        self._in_flight = min(self._stages, (request.micro_batches or self._rows) * self._calls)
        # Of each call, as the solver is to assume.
        self._micro_batches = request.micro_batches or min(self._rows, -(-4 * self._stages // self._calls))
        super().__init__(problem, blocks)

    def _regathers(self) -> tuple[bool, ...]:
        """Groups of ranks with batches of their own run different numbers of micro-batches, and can't meet in them."""
        problem, graph = self.problem, self.problem.graph
        group, uses = problem.request.model_parallel_axes(problem.mesh), problem.candidates.uses
        apart = (use for axis, use in enumerate(uses) if axis not in group and problem.mesh.shape[axis] > 1)
        if graph.is_local and (graph.plain or any(use.name != "data" for use in apart)):
            return (False,)
        return (True,) if graph.plain else (False, True)

    def has_rows_to_cut(self) -> bool:
        return self._calls > 1 or any(self._counts(self._priced(chosen).replicas)[-1] > 1 for chosen in self._found)

    def explore(self, limit: float) -> None:
        """The solver weighs one micro-batch, which can't show when the limit is met. So try a few prices of memory."""
        seconds, memory = self._corner(self.regathers[0], self.recomputed[0], 0.0)
        for share in (0.1, 1.0, 1e3):  # of the time, that all of the memory is worth
            if share <= 1 or self.best(limit).bytes > limit:
                self._corner(self.regathers[0], self.recomputed[0], share * seconds / max(memory, 1.0))

    def time_weights(self, regather: bool, recomputed: int, exposure: float, selective: bool = False) -> Table:
        """Rows that go to ranks can't go to micro-batches, so another cut that is nearly as good is better."""
        weights = super().time_weights(regather, recomputed, exposure, selective)
        weights[Cost.CROWDING] = CROWDED * self._micro_batches**2
        return weights

    def _memory_weights(self, regather: bool, recomputed: int, selective: bool = False) -> Table:
        weights = super()._memory_weights(regather, recomputed) / self._stages
        weights[[Cost.BLOCK_BYTES, Cost.BOUNDARY_BYTES, Cost.OTHER_BYTES]] *= self._in_flight / self._micro_batches
        weights[Cost.SELECTIVE_BYTES] = 4 * weights[Cost.BLOCK_BYTES]  # where memory is short, these are what is kept
        return weights

    def _hidden(self, estimate: Estimate) -> float:
        return HOPE * estimate.seconds

    def _fit(self, chosen: tuple[int, ...], regather: bool, limit: float) -> Estimate:
        def best_of(offer: Offer) -> tuple[float, float, int, Offer]:
            excess, scores = np.maximum(offer.bytes - limit, 0), offer.seconds * max(offer.bytes[0], 1) ** THRIFT
            level = int(np.lexsort((scores, excess))[0])
            return excess[level], scores[level], level, offer

        *_, level, offer = min(map(best_of, self._offers(chosen, regather)), key=lambda found: found[:2])
        recomputed = frozenset(itertools.compress(self._parts.names, offer.savings.recomputed[level]))
        policy = Policy(regather, bool(offer.savings.selective[level]), recomputed)
        figures = float(offer.seconds[level]), float(offer.bytes[level])
        return Estimate(*figures, self.problem, list(chosen), policy, self._gaps[chosen], offer.staging)

    @functools.cached_property
    def _unsplit(self) -> str:
        """Why the rows can't be cut."""
        for module, reason in self.problem.graph.plain.items():
            return f"{module or 'the model'} runs as plain Python, because {reason}"
        return "the batch has one row" if self._rows < 2 else self._batching(2).why_unsplit()

    def _micro_batched(self, count: int) -> MicroBatches:
        problem, strategies = self.problem, self.problem.strategies(next(iter(self._found)))
        rows = problem.propagation.row_cuts(strategies)
        return MicroBatches(Solution(problem.graph, problem.prices, strategies, rows=rows, calls=self._calls), count)

    def _runs_ahead(self, count: int) -> bool:
        """Whether backward can run in the call."""
        return count * self._calls > 1 and self._batching(count).linear_loss() is not None

    def _counts(self, replicas: int) -> list[int]:
        """Of micro-batches. Those that give all replicas the same rows, and a few others in case there are none."""
        unsplit = self._unsplit
        if self._earlier:
            return [1 if unsplit else possible_count(self._rows, self._earlier.micro_batches)]
        if wanted := self.problem.request.micro_batches:
            if wanted > 1 and unsplit:
                raise ShardwrightError(f"The rows can't be cut into micro-batches, as {unsplit}. Drop micro_batches.")
            if possible_count(self._rows, wanted) != wanted:
                raise ShardwrightError(
                    f"{self._rows} rows can't be cut into {wanted} micro-batches, of which only the last may be "
                    f"shorter. Pass micro_batches={possible_count(self._rows, wanted)}."
                )
            return [wanted]
        each = -(-self._rows // replicas)
        wanted_counts = (n for n in range(1, min(each, MOST_MICRO_BATCHES) + 1) if not each % n or n.bit_count() == 1)
        counts = {
            possible_count(self._rows, count) for count in wanted_counts if count * self._stages * self._calls > 1
        }
        return [1] if unsplit or not counts else sorted(counts)

    def _schedules(self, replicas: int) -> Iterator[tuple[int, bool, bool]]:
        earlier = self._earlier
        for count in self._counts(replicas):
            is_alone, is_ahead = count * self._calls == 1, self._is_ahead(min(count, 2))
            zero_bubble = [earlier.zero_bubble] if earlier else [False, True][: 1 + (self._stages > 1)]
            keeps = [earlier.keeps] if earlier else [True] if is_alone else [False] if is_ahead else [True, False]
            yield from itertools.product([count], zero_bubble, keeps)

    def _cut(self) -> list[Chunks]:
        """Even in time, with one or more chunks a stage, and even in memory. The fastest strategies stand for all."""
        if self._earlier:
            return [self._earlier.chunks]
        (costs, _, outputs, _), stages = self._priced(next(iter(self._found))), self._stages
        seconds = costs[:, Cost.COMPUTE] + costs[:, Cost.EXPOSED]
        activations = (costs[:, Cost.BLOCK_BYTES] + costs[:, Cost.OTHER_BYTES]) / self._micro_batches
        resting = costs[:, Cost.STATE_BYTES] + outputs
        sizes = [resting + min(self._in_flight, stages - stage) * activations for stage in range(stages)]
        each = (n for n in CHUNKS_A_STAGE if n == 1 or 1 < stages <= len(seconds) / n)
        return list(dict.fromkeys(map(self._parts.cut, (*([seconds] * (stages * n) for n in each), sizes))))

    def _savings(self, members: Mask) -> Savings:
        """Each stage recomputes its first blocks, whose activations it would hold the longest."""
        request, are_blocks = self.problem.request, self._parts.are_blocks
        if self._earlier and request.precedent:
            recomputed = np.array([[name in request.precedent.policy.recomputed for name in self._parts.names]])
            return Savings(np.array([request.precedent.policy.selective]), recomputed)
        places = (np.cumsum(members * are_blocks, 1) * members).sum(0)
        most = int(places.max())
        counts = {"none": [0, 0], "auto": [0, *range(most + 1)]}.get(request.recompute, [most])
        return Savings(np.arange(len(counts)) > 0, are_blocks & (places <= np.array(counts)[:, None]))

    def _offer(self, priced: Priced, regather: bool) -> Iterator[Offer]:
        problem, stages, calls = self.problem, self._stages, self._calls
        cost, device, are_blocks = priced.costs.T, problem.prices.device, self._parts.are_blocks
        link = problem.prices.link((problem.mesh.names.index(self._axis),)) if self._axis and stages > 1 else None
        crossing = cost[Cost.BOUNDARY_BYTES].sum() / max(self.blocks, 1)  # from one block to the next
        for chunks in self._cuttings():
            numbers, each = {name: n for n, names in enumerate(chunks) for name in names}, len(chunks) // stages
            chunk_of = np.array([numbers.get(name, 0) for name in self._parts.names])
            members = np.arange(stages)[:, None] == chunk_of % stages
            homes = self._earlier.homes if self._earlier else self._parts.homes(chunk_of % stages) if link else {}
            savings, own = self._savings(members), cost @ members.T
            again, selective = savings.recomputed, savings.selective[:, None] & are_blocks & ~savings.recomputed

            replays = (again * cost[Cost.REPLAY] + selective * cost[Cost.SELECTIVE_REPLAY]) @ members.T
            work = own[Cost.COMPUTE] + own[Cost.EXPOSED] + replays
            adding = own[Cost.STATE_BYTES] / STATE_COPIES / device.memory_bandwidth  # to the gradients' sums
            each_micro_batch = 2 * device.launch * (members @ priced.operators) + adding
            each_micro_batch += regather * 3 * own[Cost.REGATHER_EXPOSED]
            weights_travel = own[Cost.HIDEABLE] + regather * own[Cost.REGATHER_HIDEABLE]

            blocks = np.maximum(1, members.astype(float) @ are_blocks)
            gathered = own[Cost.GATHERED_BYTES] * (np.minimum(1, 2 / blocks) if regather else 3)
            resting = own[Cost.STATE_BYTES] + calls * members @ priced.outputs + gathered
            kept = np.where(again, cost[Cost.BOUNDARY_BYTES], cost[Cost.BLOCK_BYTES])
            kept = np.where(selective, cost[Cost.SELECTIVE_BYTES], kept) + cost[Cost.OTHER_BYTES]
            replaying = own[Cost.BLOCK_BYTES] / blocks * (again | selective).any(1, keepdims=True)
            started = _started(stages, len(chunks))[chunk_of]

            for cuts, zero_bubble, keeps in self._schedules(priced.replicas):
                rows, count, is_ahead = -(-self._rows // cuts), cuts * calls, self._is_ahead(min(cuts, 2))
                ragged = count * -(-rows // priced.replicas) / -(-self._rows // priced.replicas)
                busy = ragged * work * (1 if is_ahead or keeps else 4 / 3) + count * each_micro_batch
                busy += np.maximum(0.0, count * weights_travel - COVER * busy) if regather else weights_travel
                bubble = DELAYED_BUBBLE if zero_bubble and is_ahead else 1 - zero_bubble / 3
                idle = bubble * (stages - 1) / (each * count)
                seconds = busy.max(1) * (1 + idle + (-count % stages) / count * (each > 1))
                if link:
                    hop = link.latency + crossing / cuts / link.bandwidth
                    seconds = np.maximum(seconds, each * count * hop) + 2 * (len(chunks) - 1) * hop
                    seconds += 2 * each * count * hop * (1 - link.overlap)
                waiting = DELAYED_BYTES * zero_bubble * (chunk_of % stages) / each
                in_flight = count if keeps else np.minimum(count, started + waiting)
                # A delayed weight gradient holds its product's input and its result's gradient, whatever is recomputed.
                held = kept * in_flight + (cost[Cost.BLOCK_BYTES] - kept).clip(0) * np.minimum(count, waiting)
                sizes = (resting + (held @ members.T + replaying) * rows / self._rows).max(1)
                staging = Staging(self._axis, stages, chunks, homes, cuts, zero_bubble, keeps, self._unsplit)
                yield Offer(staging, savings, seconds, sizes)


def _started(stages: int, chunks: int) -> Table:
    """The micro-batches that each chunk has begun by its stage's first backward."""
    counts = np.zeros(chunks)
    for stage in range(stages):
        for forward in range(warm_up(stages, chunks, stage) + 1):
            counts[forward // stages * stages % chunks + stage] += 1
    return counts

"""The fastest choices on one mesh whose estimated memory fits.

Minimising `time + price * bytes` finds the corners of the trade-off between the two. What a corner still lacks is made
up by recomputing: what lies between the blocks' products, or some whole blocks, or both.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from shardwright.lowering.policy import Policy
from shardwright.lowering.staging import Staging
from shardwright.search.elimination import Table
from shardwright.search.problem import Cost, Problem, state_bytes

COVER = 0.8  # the share of computation that transfers can run under
SLACK = 1.05
CORNERS = 5  # solves on the way to the memory limit
ACTIVATIONS = (Cost.BLOCK_BYTES, Cost.SELECTIVE_BYTES, Cost.BOUNDARY_BYTES, Cost.OTHER_BYTES)


class Estimate(NamedTuple):
    seconds: float
    bytes: float
    problem: Problem
    chosen: list[int]
    policy: Policy
    gap: float  # the share of the cost that the solver minimised by which it may exceed the least
    staging: Staging | None = None


class Tradeoffs:
    def __init__(self, problem: Problem, blocks: list[str]) -> None:
        """Early blocks are recomputed first, as their activations are held the longest."""
        self.problem, self.order, self.blocks, request = problem, blocks, len(blocks), problem.request
        self.regathers = self._regathers()
        self.allowance = self._frugal_bytes() if request.recompute == "frugal" else math.inf
        all_are = request.recompute == "full" or not self.allowance
        self.recomputed = range(self.blocks * all_are, self.blocks * (request.recompute != "none") + 1)
        may_select = 0 in self.recomputed[:-1] and not problem.graph.plain
        self.selectives: tuple[bool, ...] = (False, True)[: 1 + may_select]
        if precedent := request.precedent:
            self.selectives = (precedent.policy.selective,)
            count = len(set(blocks) & set(precedent.policy.recomputed))
            self.order = sorted(blocks, key=lambda block: block not in precedent.policy.recomputed)
            self.regathers = (precedent.policy.regather and True in self.regathers,)
            self.recomputed = range(count, count + 1)
        self._found: dict[tuple[int, ...], Table] = {}
        self._gaps: dict[tuple[int, ...], float] = {}
        self._corner = functools.cache(self._solve_corner)
        self.best = functools.cache(self._best)
        for exposure in (1.0, 0.1):
            self._corner(self.regathers[0], self.recomputed[0], 0.0, exposure)

    @property
    def _held_calls(self) -> int:
        """Without a schedule, every call's forward comes before any backward."""
        return self.problem.calls

    def _frugal_bytes(self) -> int:
        """Activations may be kept within these: less than DDP needs, if it could run the model at all."""
        whole = sum(map(state_bytes, set(self.problem.graph.parameters.values())))
        return whole if whole <= self.problem.request.limit else 0

    def _regathers(self) -> tuple[bool, ...]:
        is_sharded = any(use.shards_storage for use in self.problem.candidates.uses) or self.problem.graph.plain
        return (True,) if is_sharded else (False, True)

    def fastest(self) -> Estimate:
        return self.best(math.inf)

    def _best(self, limit: float) -> Estimate:
        """Of the choices found so far, the fastest that fits, or else the smallest."""
        options = (self._fit(chosen, regather, limit) for chosen in self._found for regather in self.regathers)
        return min(options, key=lambda option: (max(option.bytes, limit), option.seconds))

    def might_beat(self, seconds: float, limit: float) -> bool:
        """Whether it would, if all that can overlap did, and its peak were somewhat below the estimate."""
        if self._hidden(self.fastest()) >= seconds:
            return False
        roomy = limit * SLACK
        if self.fastest().bytes > roomy:
            self.explore(roomy)
        return self.best(roomy).bytes <= roomy and self._hidden(self.best(roomy)) < seconds

    def _hidden(self, estimate: Estimate) -> float:
        totals, (_, selective, recomputed, *_) = self._found[tuple(estimate.chosen)], estimate.policy
        weights = self.time_weights(False, len(recomputed), 0.0, selective)
        weights[[Cost.EXPOSED, Cost.CROWDING]] = 1 - self.problem.request.cluster.link.overlap, 0.0
        return self.problem.calls * float(weights @ totals)

    def activation_bytes(self, estimate: Estimate) -> float:
        """The part of its memory that grows with the batch."""
        kinds, (regather, selective, recomputed, *_) = [*ACTIVATIONS], estimate.policy
        weights = self._memory_weights(regather, len(recomputed), selective)
        return float(weights[kinds] @ self._found[tuple(estimate.chosen)][kinds])

    def explore(self, limit: float) -> None:
        regather = self.regathers[-1]
        for recomputed in dict.fromkeys((self.recomputed[0], self.recomputed[-1])):
            fast = self._corner(regather, recomputed, price=0.0)
            small = self._corner(regather, recomputed, price=1e3 * fast[0] / max(fast[1], 1.0))
            for _ in range(CORNERS):
                if fast[1] <= limit or small[1] > limit:
                    break
                middle = self._corner(regather, recomputed, price=(small[0] - fast[0]) / (fast[1] - small[1]))
                if not small[1] < middle[1] < fast[1]:
                    break
                fast, small = (fast, middle) if middle[1] <= limit else (middle, small)

    def priced(self, price: float) -> Estimate:
        """The best where each byte of the parameters, their gradients and their state costs so many seconds."""
        weights = self.time_weights(True, 0, 0.3)
        weights[Cost.STATE_BYTES] = price
        self._solved(weights)
        return self._fewest_blocks(
            min(self._found, key=lambda chosen: weights @ self._found[chosen]), True, False, math.inf
        )

    def _solve_corner(
        self, regather: bool, recomputed: int, price: float, exposure: float = 0.3
    ) -> tuple[float, float]:
        seconds, memory = self.time_weights(regather, recomputed, exposure), self._memory_weights(regather, recomputed)
        totals = self._solved(seconds + price * memory)
        return float(seconds @ totals), float(memory @ totals)

    def _solved(self, weights: Table) -> Table:
        values, excess = self.problem.solve(weights)
        if (chosen := tuple(values)) not in self._found:
            self._found[chosen] = self.problem.totals(values)
            self.best.cache_clear()
            self._gaps[chosen] = excess and min(1.0, excess / float(weights @ self._found[chosen]))
        return self._found[chosen]

    def time_weights(self, regather: bool, recomputed: int, exposure: float, selective: bool = False) -> Table:
        weights = np.zeros(len(Cost))
        weights[[Cost.COMPUTE, Cost.EXPOSED]], weights[Cost.HIDEABLE] = 1.0, exposure
        weights[Cost.REGATHER_EXPOSED], weights[Cost.REGATHER_HIDEABLE] = regather, regather * exposure
        weights[Cost.REPLAY] = recomputed / max(self.blocks, 1)
        weights[Cost.SELECTIVE_REPLAY] = selective * (1 - weights[Cost.REPLAY])
        return weights

    def _memory_weights(self, regather: bool, recomputed: int, selective: bool = False) -> Table:
        weights, blocks = np.zeros(len(Cost)), max(self.blocks, 1)
        weights[[Cost.STATE_BYTES, Cost.OTHER_BYTES]] = 1.0
        weights[Cost.GATHERED_BYTES] = min(1.0, 2 / blocks) if regather else 1.0
        weights[Cost.BLOCK_BYTES] = min(1.0, ((blocks - recomputed) * (not selective) + 1) / blocks)
        weights[Cost.SELECTIVE_BYTES] = selective * (blocks - recomputed) / blocks
        weights[Cost.BOUNDARY_BYTES] = 1.0 if selective else recomputed / blocks
        weights[[*ACTIVATIONS, Cost.GATHERED_BYTES]] *= self._held_calls
        return weights

    def _fit(self, chosen: tuple[int, ...], regather: bool, limit: float) -> Estimate:
        """Recompute as little as the limit allows."""
        aim = min(limit, self.allowance)
        options = (self._fewest_blocks(chosen, regather, selective, aim) for selective in self.selectives)
        return min(options, key=lambda option: (max(option.bytes, aim), option.seconds))

    def _fewest_blocks(self, chosen: tuple[int, ...], regather: bool, selective: bool, aim: float) -> Estimate:
        totals, sizes = self._found[chosen], {}
        for count in self.recomputed:
            sizes[count] = float(self._memory_weights(regather, count, selective) @ totals)
            if sizes[count] <= aim:
                break
        count = min(sizes, key=sizes.__getitem__)
        hidden, exposed = (float(self.time_weights(regather, count, share, selective) @ totals) for share in (0.0, 1.0))
        seconds = self.problem.calls * (exposed - min(0.9 * (exposed - hidden), COVER * totals[Cost.COMPUTE]))
        precedent = self.problem.request.precedent
        policy = precedent.policy if precedent else Policy()
        policy = policy._replace(regather=regather, selective=selective, recomputed=frozenset(self.order[:count]))
        return Estimate(seconds, sizes[count], self.problem, list(chosen), policy, self._gaps[chosen])

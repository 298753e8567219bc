"""The choice of stages, micro-batches and schedule, on top of each choice of strategies within a stage.

The tables are those of the whole batch, with the stages' axis idle. They are added up for each part of the model, the
parts are dealt to the stages, and each schedule's bubble and micro-batches in flight follow from a formula. As with any
estimate, the best is then lowered for its true figures.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Node
from shardwright.graph.model import block_of, fork, parameter
from shardwright.layout.layout import largest_share
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import Staging, part_of, possible_count
from shardwright.pipeline.timetable import head_start
from shardwright.pipeline.turns import Turns
from shardwright.rules.strategy import Cut
from shardwright.search.elimination import Table
from shardwright.search.problem import STATE_COPIES, Cost, Problem
from shardwright.search.survey import Survey
from shardwright.search.tradeoffs import Estimate, Tradeoffs

MOST_MICRO_BATCHES, MOST_CHUNKS = 128, 8  # unless the user asks for more; and for each stage
SLOWEST = (
    8  # the power of the chunks' costs whose sum the cuts minimise: nearly the largest, and ties go to the evenest
)
DELAYED_BUBBLE, DELAYED_BYTES = 1 / 3, 0.8  # of the usual bubble, and of a micro-batch's activations
THRIFT = 0.05  # many stagings are nearly as fast as each other, so 1% of time may buy a fifth of the memory
HOPE = 0.93  # of an estimate, which the schedule may turn out to take


class Offers(NamedTuple):
    """For each staging, and each count of recomputed blocks."""

    stagings: list[Staging]
    seconds: Table
    bytes: Table


class Staged(Tradeoffs):
    def __init__(self, problem: Problem, blocks: list[str]) -> None:
        request, self._rows = problem.request, problem.survey.graph.rows()
        self._axis = request.stages_axis()
        self._stages = problem.mesh.shape[problem.mesh.names.index(self._axis)] if self._axis else 1
        self._parts, self._part_of = _parts(problem.survey)
        if len(self._parts) < self._stages and not request.precedent:
            raise ShardwrightError(
                f"The pipeline has {self._stages} stages, and the model has {len(self._parts)} blocks and other "
                f"modules with parameters to give them. Make {self._axis!r} shorter."
            )
        self._offers = functools.cache(self._offer)
        self._in_flight = min(self._stages, request.micro_batches or self._rows)
        self._turns = request.micro_batches or min(self._rows, 4 * self._stages)  # as the solver is to assume
        # Any number of blocks to recompute, taken from the front, is spread evenly over the stages.
        spread = sorted(range(len(blocks)), key=lambda index: f"{index:032b}"[::-1])
        super().__init__(problem, [blocks[index] for index in spread])

    def _regathers(self) -> tuple[bool, ...]:
        graph = self.problem.survey.graph
        return (False,) if graph.is_local else (True,) if graph.plain else (False, True)

    def _memory_weights(self, regather: bool, recomputed: int) -> Table:
        weights = super()._memory_weights(regather, recomputed) / self._stages
        weights[[Cost.BLOCK_BYTES, Cost.BOUNDARY_BYTES, Cost.OTHER_BYTES]] *= self._in_flight / self._turns
        return weights

    def _hidden(self, estimate: Estimate) -> float:
        return HOPE * estimate.seconds

    def _fit(self, chosen: tuple[int, ...], regather: bool, limit: float) -> Estimate:
        stagings, seconds, sizes = self._offers(chosen, regather)
        scores = seconds * np.maximum(sizes[:, :1], 1) ** THRIFT
        best = np.lexsort((scores.ravel(), np.maximum(sizes, min(limit, sizes.max())).ravel()))[0]
        index, count = divmod(int(best), sizes.shape[1])
        figures = float(seconds[index, count]), float(sizes[index, count])
        recomputed = self.order[: self.recomputed[count]]
        return Estimate(*figures, self.problem, list(chosen), regather, recomputed, self._gaps[chosen], stagings[index])

    @functools.cached_property
    def _tail(self) -> tuple[str, bool]:
        """Why the rows can't be cut, and whether backward can run in the call."""
        problem, graph = self.problem, self.problem.survey.graph
        if graph.plain or self._rows < 2:
            return "it runs as plain Python" if graph.plain else "the batch has one row", False
        strategies = problem.strategies(next(iter(self._found)))
        turns = Turns(Solution(graph, problem.prices, strategies, rows=problem.survey.row_cuts(strategies)), 2)
        return turns.why_unsplit(), turns.linear_loss() is not None

    def _counts(self, replicas: int) -> list[int]:
        """Of micro-batches. Those that give all replicas the same rows, and a few others in case there are none."""
        request, (unsplit, _) = self.problem.request, self._tail
        if request.precedent and request.precedent.staging:
            return [1 if unsplit else possible_count(self._rows, request.precedent.staging.micro_batches)]
        if wanted := request.micro_batches:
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
        return [1] if unsplit else sorted({possible_count(self._rows, count) for count in wanted_counts})

    def _by_part(self, chosen: tuple[int, ...]) -> tuple[Table, Table, int]:
        """Each part's costs and its number of operators, and the ranks that share a micro-batch's rows."""
        problem, totals = self.problem, self._found[chosen]
        costs, operators = np.zeros((len(self._parts), len(Cost))), np.zeros(len(self._parts))
        strategies, columns = problem.strategies(chosen), dict[int, Table]()
        for node, variable in problem.folding.variables.items():
            if variable not in columns:
                columns[variable] = problem.node_table(node, problem.folding.saved.of(node), [strategies[node]])[:, 0]
            costs[self._part_of[node]] += columns[variable]
            operators[self._part_of[node]] += node.op not in (parameter, fork) and columns[variable][Cost.COMPUTE] > 0
        for node in problem.survey.prepared.beside_loss & strategies.keys():  # which are kept for the whole batch
            share = largest_share(strategies[node].results[0], problem.mesh)
            costs[self._part_of[node], Cost.STATE_BYTES] += node.result.bytes * share
        for row in Cost:  # the edges' costs go with the weights, or else with the work
            by = costs[:, Cost.COMPUTE if row in (Cost.EXPOSED, Cost.REPLAY) else Cost.STATE_BYTES]
            costs[:, row] += max(0.0, totals[row] - costs[:, row].sum()) * by / max(by.sum(), 1e-30)
        heavy = {node: strategies[node] for node in problem.survey.heavy}
        sharing = (
            math.prod(n for n, c in zip(problem.mesh.shape, heavy[node].choices, strict=True) if _cuts_rows(c, cut))
            for node, cut in problem.survey.row_cuts(heavy).items()
        )
        return costs, operators, max(sharing, default=1)

    def _cuttings(self, costs: Table) -> Iterator[tuple[tuple[str, ...], ...]]:
        """Even in time, with one or more chunks a stage, and even in memory."""
        precedent, stages = self.problem.request.precedent, self._stages
        if precedent and precedent.staging:
            yield precedent.staging.chunks
            return
        seconds = costs[:, Cost.COMPUTE] + costs[:, Cost.EXPOSED]
        activations = (costs[:, Cost.BLOCK_BYTES] + costs[:, Cost.OTHER_BYTES]) / self._turns
        sizes = [costs[:, Cost.STATE_BYTES] + min(self._turns, stages - s) * activations for s in range(stages)]
        each = (n for n in (1, 2, 4, MOST_CHUNKS) if n == 1 or 1 < stages <= len(self._parts) / n)
        for prices in (*([seconds] * (stages * n) for n in each), sizes):
            yield tuple(tuple(self._parts[a:b]) for a, b in itertools.pairwise(even_cuts(prices)))

    def _offer(self, chosen: tuple[int, ...], regather: bool) -> Offers:
        problem, stages, (unsplit, is_ahead) = self.problem, self._stages, self._tail
        costs, operators, replicas = self._by_part(chosen)
        precedent, device, offers = problem.request.precedent, problem.prices.device, []
        link = problem.prices.link((problem.mesh.names.index(self._axis),)) if self._axis else None
        again = np.array(self.recomputed)[:, None] / max(self.blocks, 1)
        crossing = costs[:, Cost.BOUNDARY_BYTES].sum() / max(self.blocks, 1)  # from one block to the next
        for chunks in dict.fromkeys(self._cuttings(costs)):
            stage_of = {name: index % stages for index, names in enumerate(chunks) for name in names}
            members = np.array([[stage_of.get(name, 0) == stage for name in self._parts] for stage in range(stages)])
            own, each = (members @ costs).T, len(chunks) // stages
            homes = precedent.staging.homes if precedent and precedent.staging else self._homes(stage_of, chunks)
            blocks = np.maximum(1, members @ np.array([bool(block_of(name)) for name in self._parts]))
            resting = own[Cost.STATE_BYTES] + own[Cost.GATHERED_BYTES] * (np.minimum(1, 2 / blocks) if regather else 2)
            kept = own[Cost.OTHER_BYTES] + own[Cost.BLOCK_BYTES] * (1 - again) + own[Cost.BOUNDARY_BYTES] * again
            adding = own[Cost.STATE_BYTES] / STATE_COPIES / device.memory_bandwidth  # to the gradients' sums
            each_turn = 2 * device.launch * (members @ operators) + adding
            gathering = 3 * regather * (own[Cost.REGATHER_EXPOSED] + 0.3 * own[Cost.REGATHER_HIDEABLE])
            started = np.array([head_start(stages, len(chunks), stage) + 1 for stage in range(stages)]) / each
            for count, delays, keeps in self._schedules(replicas, is_ahead):
                rows = -(-self._rows // count)
                ragged = count * -(-rows // replicas) / -(-self._rows // replicas)
                work = ragged * (own[Cost.COMPUTE] + own[Cost.EXPOSED] + own[Cost.REPLAY] * again)
                busy = (work * (1 if is_ahead or keeps else 4 / 3) + count * (each_turn + gathering)).max(1)
                idle = (stages - 1) / (each * count) * (DELAYED_BUBBLE if delays and is_ahead else 1 - delays / 3)
                idle += (-count % stages) / count * (each > 1)
                seconds = busy * (1 + idle) + (1 - regather) * own[Cost.HIDEABLE].max()
                if link and stages > 1:
                    hop = link.latency + crossing / count / link.bandwidth
                    seconds = np.maximum(seconds, each * count * hop) + 2 * (len(chunks) - 1) * hop
                    seconds += 2 * each * count * hop * (1 - link.overlap)
                waiting = DELAYED_BYTES * delays * np.arange(stages) / each
                in_flight = count if keeps else np.minimum(count, started + waiting)
                replaying = own[Cost.BLOCK_BYTES] / blocks * (again > 0)
                sizes = (resting + (kept * in_flight + replaying) * rows / self._rows).max(1)
                offers.append(
                    (Staging(self._axis, stages, chunks, homes, count, delays, keeps, unsplit), seconds, sizes)
                )
        stagings, times, sizes = zip(*offers, strict=True)
        return Offers(list(stagings), np.array(times), np.array(sizes))

    def _schedules(self, replicas: int, is_ahead: bool) -> Iterator[tuple[int, bool, bool]]:
        earlier = self.problem.request.precedent and self.problem.request.precedent.staging
        for count in self._counts(replicas):
            delays = [earlier.delays] if earlier else [False, True][: 1 + (self._stages > 1)]
            keeps = [earlier.keeps] if earlier else [True] if count == 1 else [False] if is_ahead else [True, False]
            yield from itertools.product([count], delays, keeps)

    def _homes(self, stage_of: dict[str, int], chunks: tuple[tuple[str, ...], ...]) -> dict[str, int]:
        """A tied parameter is stored with the first of its modules."""
        named, position = self.problem.survey.graph.parameters, {name: i for i, name in enumerate(self._parts)}
        firsts = {}
        for name, value in sorted(named.items(), key=lambda pair: -position[_holder(pair[0])]):
            firsts[value] = stage_of[_holder(name)]
        return {name: firsts[v] for name, v in named.items() if self._stages > 1 and v.ndim and v.bytes}


def even_cuts(costs: list[Table]) -> list[int]:
    """Where each chunk begins, and the last ends. `costs` has what each part would cost in each chunk."""
    count = len(costs[0])
    best, choices = np.array([0.0, *[math.inf] * count]), []
    is_empty = np.tri(count + 1, dtype=bool)
    for chunk in costs:
        sums = np.concatenate([[0], np.cumsum(chunk / max(costs[0].sum() / len(costs), 1e-30))])
        totals = np.where(is_empty, math.inf, best[:, None] + (sums[None] - sums[:, None]) ** SLOWEST)
        best, choices = totals.min(0), [totals.argmin(0), *choices]
    return list(itertools.accumulate(choices, lambda end, starts: int(starts[end]), initial=count))[::-1]


def _holder(parameter_name: str) -> str:
    return part_of(parameter_name.rpartition(".")[0])


def _parts(survey: Survey) -> tuple[list[str], dict[Node, int]]:
    """The blocks and the other modules with parameters, as they run, and the one that each node counts towards."""
    graph, numbers, found, latest = survey.graph, dict[str, int](), dict[Node, int](), 0
    holders = dict.fromkeys(map(_holder, graph.parameters))
    for node in survey.prepared.planned:
        name = part_of(node.module)
        if node.op not in (parameter, fork) and (name in holders or block_of(name)) and not graph.plain:
            latest = max(latest, numbers.setdefault(name, len(numbers)))
        found[node] = latest
    for name in holders:
        numbers.setdefault(name, len(numbers))
    found |= {value.node: numbers[_holder(value.name)] for value in graph.parameters.values() if value.node}
    return list(numbers) or [""], found


def _cuts_rows(choice: object, rows: Cut) -> bool:
    return isinstance(choice, Cut) and (choice.name, choice.outer) == (rows.name, rows.outer)

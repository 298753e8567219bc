"""A staged step's time and memory: each distinct chunk is lowered, and the schedule is played with their figures."""

import math
from collections import deque
from collections.abc import Hashable

from shardwright.comm.pending import CollectiveKind, Traffic
from shardwright.cost.update import MOMENTS
from shardwright.graph.ir import Value
from shardwright.graph.model import as_stored, block_of, is_loss
from shardwright.layout.layout import PARTIAL, REPLICATED, Layout, local_shape, replicated
from shardwright.layout.mesh import coordinates
from shardwright.lowering.prediction import EARLIER, Collective, Figures, Phase, or_update
from shardwright.lowering.program import Program
from shardwright.lowering.rank import Jobs
from shardwright.lowering.solution import Solution, held_for
from shardwright.ops.statistics import precise
from shardwright.pipeline.costs import PieceCost, cost_of
from shardwright.pipeline.pieces import Pieces
from shardwright.pipeline.schedules import (
    BACKWARD,
    BOTH,
    FORWARD,
    SENDS_IN_FLIGHT,
    Action,
    Interval,
    Kind,
    Kinds,
    order,
    timed,
)
from shardwright.rules.strategy import unconnected_groups


class Stages:
    """It stands for a Program where a solution is staged. The figures are those of each stage's first rank."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.pieces = solution, Pieces(solution)
        pieces, outputs = self.pieces, solution.graph.outputs
        self._staging, self._here, self._jobs = pieces.staging, coordinates(pieces.mesh, 0), Jobs()
        loss, staging = pieces.batching.linear_loss(), self._staging
        differentiable = tuple(i for i, output in enumerate(outputs) if output.requires_grad)
        usual = tuple(i for i in differentiable if is_loss(outputs[i]))[:1] or differentiable
        self._reached = pieces.reached(usual, pieces.gradient_masks(self._jobs, 0))
        keeps = staging.keeps or staging.micro_batches == 1
        self.rounds: list[Kinds] = [BOTH] if loss is not None else [FORWARD, BACKWARD if keeps else BOTH]
        self.rounds = self.rounds if usual else [FORWARD]
        self._known: dict[Hashable, tuple[PieceCost, int]] = {}  # with the chunk that it was made for
        self._chunks = list(map(self._chunk_cost, range(pieces.tail)))
        prologues = map(pieces.prologue, range(staging.stages))
        self._prologues = [cost_of(prologue, self._reached, self._jobs, spends=True) for prologue in prologues]
        self._tail = cost_of(pieces.tail_piece(), self._reached.keys() & outputs, self._jobs)
        self._sends = {(kind, c): self._sent(kind, c) for kind in BOTH for c in range(pieces.tail)}
        self.intervals: list[tuple[Action, Interval]] = []
        self._ends = self._play()
        self.memories = list(map(self._memory, range(staging.stages)))
        self.busy = [self._total(stage, "seconds") for stage in range(staging.stages)]

    def program(self, rank: int) -> Program:
        """Of the rank's first chunk."""
        mesh, axis = self.solution.mesh, self._staging.axis
        stage = coordinates(mesh, rank)[mesh.names.index(axis)] if axis else 0
        return Program(self.pieces.chunk(stage).solution, rank, aliases=True)

    def input_layout(self, value: Value) -> Layout:
        """Any stage may read it, so every rank is given all of it."""
        return replicated(self.solution.mesh)

    def by_stage(self) -> list[tuple[float, int]]:
        return [(busy, sum(memory.values())) for busy, memory in zip(self.busy, self.memories, strict=True)]

    def figures(self) -> Figures:
        stages = range(self._staging.stages)
        stage = max(stages, key=self.busy.__getitem__)
        step = max(self._ends[each] + self._update(each) for each in stages)
        computing, update = self._total(stage, "computing"), self._update(stage)
        seconds = {
            "compute": computing,
            "exposed communication": max(0.0, self.busy[stage] - computing),
            "optimizer": update,
            "bubble": max(0.0, step - update - self.busy[stage]),
        }
        return Figures(seconds, max(self.memories, key=lambda memory: sum(memory.values())), self._collectives(stage))

    def _chunk_cost(self, chunk: int) -> PieceCost:
        pieces, (nodes, sources) = self.pieces, self.pieces.contents[chunk]
        links = [(place, values) for (maker, place), values in pieces.links.items() if maker == chunk]
        seeded = [value for place, values in links for value in values if place in self._reached.get(value, ())]
        calls = tuple((node.op, pieces.strategies.get(node), self.solution.recomputes(node)) for node in nodes)
        key = calls, tuple((v.shape, v.requires_grad) for v in (*sources, *seeded))
        if key not in self._known:
            piece = pieces.chunk(chunk)
            self._known[key] = cost_of(piece, seeded, self._jobs, pieces.sums(piece), self._staging.zero_bubble), chunk
        found, twin = self._known[key]
        return found.renamed(dict(zip(self._blocks(twin), self._blocks(chunk), strict=False)))

    def _blocks(self, chunk: int) -> list[str]:
        return list(dict.fromkeys(block_of(node.module) for node in self.pieces.contents[chunk][0]))

    def _bytes(self, value: Value, layout: Layout, like: Value | None = None) -> int:
        return (
            math.prod(local_shape(value.shape, layout, self.pieces.mesh, self._here)) * (like or value).dtype.itemsize
        )

    def _transfer(self, phase: Phase, kind: CollectiveKind, count: int, module: str) -> list[Collective]:
        pieces, axis = self.pieces, self._staging.axis
        if not axis or self._staging.stages == 1:
            return []
        group = unconnected_groups(pieces.mesh, self._here)((pieces.mesh.names.index(axis),))
        seconds = pieces.prices.transfer(Traffic(kind, group, count))
        return [Collective(phase, kind, (axis,), count, module, seconds)]

    def _sent(self, kind: Kind, chunk: int) -> list[Collective]:
        """After one action."""
        pieces, sent = self.pieces, list[Collective]()
        for (maker, reader), values in pieces.links.items():
            crosses = reader != pieces.tail and (reader - maker) % self._staging.stages
            if kind != "weights" and crosses and chunk == (maker if kind == "forward" else reader):
                for value in (v for v in values if kind == "forward" or reader in self._reached.get(v, ())):
                    module = value.node.module if value.node else ""
                    sent += self._transfer(kind, "send", self._bytes(value, pieces.layout(value)), module)
        return sent

    def _tied(self, stage: int, phase: Phase, sending: bool = False) -> list[Collective]:
        """The visiting weights, or their gradients, that a stage sends, or else that it takes part in."""
        pieces, sent = self.pieces, []
        for value, home, reader in pieces.tied():
            ends = (home, reader) if phase == "forward" else (reader, home)
            if stage in ends[: 2 - sending] and (phase == "forward" or value in self._reached):
                like = pieces.as_used(value) if phase == "forward" else pieces.as_summed(value)
                sent += self._transfer(phase, "send", self._bytes(value, pieces.layout(value), like), value.name)
        return sent

    def _shared(self) -> list[Collective]:
        """What every stage's tail is given."""
        pieces, outputs, stages = self.pieces, self.solution.graph.outputs, self._staging.stages
        sizes = (self._joined_bytes(value) for value in pieces.joined if value not in outputs)
        return [
            c for count in sizes for c in self._transfer("forward", "broadcast", count * (stages - 1) // stages, "")
        ]

    def _joined_bytes(self, value: Value, is_running: bool = False) -> int:
        value, layout = held_for(value, self.pieces.strategies) or (value, self.pieces.joining(value))
        like = Value((), precise(value.dtype)) if is_running and layout[0] == PARTIAL else value
        return self._bytes(value, (REPLICATED, *layout[1:]), like)

    def _sending(self, action: Action) -> float:
        return sum(collective.seconds for collective in self._sends[action[:2]])

    def _seconds(self, action: Action, field: str = "seconds") -> float:
        """What the link can't overlap is taken from the device."""
        pieces, axis = self.pieces, self._staging.axis
        overlap = pieces.prices.link((pieces.mesh.names.index(axis),)).overlap if axis and field == "seconds" else 1.0
        return getattr(self._chunks[action.chunk], field).get(action.kind, 0.0) + (1 - overlap) * self._sending(action)

    def _around(self, stage: int, phase: Phase, field: str = "seconds") -> float:
        """A stage's own time before its first action, or after its last."""
        visits = sum(c.seconds for c in self._tied(stage, phase)) if field == "seconds" else 0.0
        return getattr(self._prologues[stage], field).get(phase, 0.0) + visits

    def _total(self, stage: int, field: str) -> float:
        actions = (action for passes in self.rounds for action in order(self._staging, stage, passes))
        around = sum(self._around(stage, phase, field) for phase in ("forward", "backward"))
        return sum(self._seconds(a, field) for a in actions) + around + sum(getattr(self._tail, field).values())

    def _play(self) -> list[float]:
        """When each stage has its gradients. All meet for the tail, after the first round."""
        stages = range(self._staging.stages)
        clocks = [self._around(stage, "forward") for stage in stages]
        for number, passes in enumerate(self.rounds):
            orders = [order(self._staging, stage, passes) for stage in stages]
            intervals = timed(orders, self._seconds, self._sending, clocks)
            self.intervals += intervals.items()
            clocks = [intervals[actions[-1]].end for actions in orders]
            if not number:
                tail = sum(self._tail.seconds.values()) + sum(collective.seconds for collective in self._shared())
                clocks = [max(clocks) + tail] * len(clocks)
        return [clock + self._around(stage, "backward") for stage, clock in enumerate(clocks)]

    def _stored(self, stage: int) -> list[Value]:
        return [value for value in self.pieces.weights if self.pieces.home(value) in (None, stage)]

    def _is_trained(self, value: Value) -> bool:
        return value in self._reached or (bool(self.solution.graph.plain) and value.requires_grad)

    def _update(self, stage: int) -> float:
        return sum(
            self.pieces.prices.update(value, self._bytes(value, self.pieces.batching.layout(value)))
            for value in self._stored(stage)
        )

    def _memory(self, stage: int) -> dict[str, int]:
        pieces, graph, stages = self.pieces, self.solution.graph, self._staging.stages
        shards = {v: self._bytes(v, pieces.batching.layout(v), as_stored(v)) for v in self._stored(stage)}
        trained = [count for value, count in shards.items() if self._is_trained(value)]
        leaving = [value for value, home, _ in pieces.tied() if home == stage]
        used = [value for value in dict.fromkeys((*pieces.leaves(stage), *leaving)) if value in pieces.weights]
        summed = [v for v in (*used, *graph.inputs.values()) if v in self._reached]
        sums = [self._bytes(v, (REPLICATED, *pieces.layout(v)[1:]), pieces.as_summed(v)) for v in summed]
        # Wide sums are rounded one by one and reduced when the activations are gone.
        is_wide = any(pieces.as_summed(v).dtype != as_stored(v).dtype for v in summed)
        prologue, held = self._prologues[stage], dict[tuple[int, int], int]()
        peak = max(max(sums) // 2 if is_wide else 0, prologue.peaks["backward"] - prologue.leaves["forward"])
        visiting = sum(self._bytes(v, pieces.layout(v), pieces.as_used(v)) for v in used if v not in shards)
        joined = [v for v, maker in pieces.joined.items() if maker % stages == stage or v not in graph.outputs]
        for number, passes in enumerate(self.rounds):
            outputs = self._tail.leaves["forward"] * number  # which the caller holds through a later round
            sent = deque[int](maxlen=SENDS_IN_FLIGHT)
            for kind, chunk, micro_batch in order(self._staging, stage, passes):
                held.pop((chunk, micro_batch), None)
                peak = max(peak, sum(held.values()) + self._chunks[chunk].peaks[kind] + outputs + sum(sent))
                sent += (collective.bytes for collective in self._sends[kind, chunk])
                if kind != "weights" and (passes != FORWARD or BACKWARD in self.rounds):
                    held[chunk, micro_batch] = self._chunks[chunk].leaves[kind]
            peak = max(peak, sum(held.values()) + max(self._tail.peaks.values()))
        copies = sum(value.bytes for value in graph.inputs.values())  # for a second run
        memory = {
            "parameters": sum(shards.values()),
            "optimizer state": MOMENTS * sum(trained),
            "buffers and inputs": sum(value.bytes for value in graph.sources() if value not in pieces.weights),
            "gradients": max(sum(sums), sum(trained)),
            "activations": peak + copies + sum(self._joined_bytes(value, is_running=True) for value in joined),
            "gathered weights": prologue.leaves["forward"] + visiting,
        }
        return or_update(memory | ({EARLIER: sum(trained)} if self.solution.accumulates else {}), trained)

    def _collectives(self, stage: int) -> list[Collective]:
        def of(piece: PieceCost, phase: str) -> list[Collective]:
            return [collective for collective in piece.collectives if collective.phase == phase]

        found = [*of(self._prologues[stage], "forward"), *self._tied(stage, "forward", sending=True)]
        for number, passes in enumerate(self.rounds):
            for action in order(self._staging, stage, passes):
                found += [*of(self._chunks[action.chunk], action.kind), *self._sends[action[:2]]]
            found += [] if number else [*self._shared(), *self._tail.collectives]
        return [*found, *self._tied(stage, "backward", sending=True), *of(self._prologues[stage], "backward")]

"""A staged step's time and memory: each distinct chunk is lowered, and the timetable is played with their figures."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from shardwright.backend.reuse import reuse_buffers
from shardwright.comm.pending import Traffic
from shardwright.graph.ir import Routine, Value
from shardwright.graph.model import as_stored, block_of, is_loss
from shardwright.layout.layout import REPLICATED, Layout, local_shape, replicated
from shardwright.layout.mesh import coordinates
from shardwright.lowering.liveness import liveness
from shardwright.lowering.prediction import Collective, Figures, Phase, collectives_of, timeline
from shardwright.lowering.program import Program
from shardwright.lowering.rank import Jobs
from shardwright.lowering.solution import Solution
from shardwright.pipeline.halves import add_product, add_to, halves
from shardwright.pipeline.pieces import Piece, Pieces
from shardwright.pipeline.timetable import BACKWARD, BOTH, FORWARD, Action, Kind, Passes, Slot, order, timed
from shardwright.rules.strategy import unconnected_groups

SWEEPS = {add_to: 3, add_product: 1}  # over a sum's bytes, beyond what making its term takes


class Bill(NamedTuple):
    """For one run of a piece."""

    seconds: dict[Kind, float]
    computing: dict[Kind, float]
    peaks: dict[Kind, int]  # while each runs
    leaves: dict[Kind, int]  # held after each
    collectives: list[Collective]


class Stages:
    """It stands for a Program where a solution is staged. The figures are those of each stage's first rank."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.pieces = solution, Pieces(solution)
        pieces, outputs = self.pieces, solution.graph.outputs
        self._staging, self._here, self._jobs = pieces.staging, coordinates(pieces.mesh, 0), Jobs()
        loss, staging = pieces.turns.linear_loss(), self._staging
        differentiable = tuple(i for i, output in enumerate(outputs) if output.requires_grad)
        usual = tuple(i for i in differentiable if is_loss(outputs[i]))[:1] or differentiable
        self._reached = pieces.reached(usual, pieces.gradient_masks(self._jobs, 0))
        keeps = staging.keeps or staging.micro_batches == 1
        self.rounds: list[Passes] = [BOTH] if loss is not None else [FORWARD, BACKWARD if keeps else BOTH]
        self.rounds = self.rounds if usual else [FORWARD]
        self._known: dict[Hashable, Bill] = {}
        self._chunks = list(map(self._chunk_bill, range(pieces.tail)))
        self._prologues = list(map(self._prologue_bill, range(staging.stages)))
        self._tail = self._bill(pieces.tail_piece(), [value for value in outputs if value in self._reached])
        self._sends = {(kind, c): self._sent(kind, c) for kind in BOTH for c in range(pieces.tail)}
        self.slots: list[tuple[Action, Slot]] = []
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

    def _chunk_bill(self, chunk: int) -> Bill:
        pieces, (nodes, sources) = self.pieces, self.pieces.contents[chunk]
        links = [(place, values) for (maker, place), values in pieces.links.items() if maker == chunk]
        seeded = [value for place, values in links for value in values if place in self._reached.get(value, ())]
        calls = tuple((node.op, pieces.strategies.get(node), self.solution.recomputes(node)) for node in nodes)
        key = calls, tuple((v.shape, v.requires_grad) for v in (*sources, *seeded))
        if key not in self._known:
            self._known[key] = self._bill(pieces.chunk(chunk), seeded, is_chunk=True)
            self._known[key, "blocks"] = self._blocks(chunk)  # type: ignore[assignment]
        names = dict(zip(self._known[key, "blocks"], self._blocks(chunk), strict=False))
        return self._known[key]._replace(collectives=_renamed(self._known[key].collectives, names))

    def _blocks(self, chunk: int) -> list[str]:
        return list(dict.fromkeys(block_of(node.module) for node in self.pieces.contents[chunk][0]))

    def _prologue_bill(self, stage: int) -> Bill:
        piece = self.pieces.prologue(stage)
        return self._bill(piece, [value for value in piece.results if value in self._reached])

    def _bill(self, piece: Piece, seeded: Iterable[Value], is_chunk: bool = False) -> Bill:
        program, seeded = Program(piece.solution, 0, jobs=self._jobs, aliases=True), set(seeded)
        program.usual = tuple(i for i, value in enumerate(piece.results) if value in seeded)
        forward, phase = program.forward(program.usual), program.backward(program.usual)
        own = zip(piece.solution.graph.sources(), piece.sources, strict=True)
        types = {mine: as_stored(value).dtype for mine, value in own if is_chunk and value in self.pieces.weights}
        first, second, gradients, _, delayed = halves(program, phase, types, is_chunk and self._staging.delays)
        parts: dict[Kind, list] = {"forward": forward.nodes, "backward": first, "weights": second}  # type: ignore[type-arg]

        seconds, computing = Counter[Kind](), Counter[Kind]()
        for span in (span for span in timeline(program) if not span.axes):
            kind: Kind = "weights" if span.task in delayed else span.phase
            seconds[kind] += span.end - span.start  # type: ignore[assignment]
            computing[kind] += span.task.seconds  # type: ignore[assignment]
        for kind, nodes in parts.items():
            added = sum(SWEEPS.get(node.op, 0) * node.operands[0].bytes for node in nodes if node.operands)  # type: ignore[call-overload]
            for tally in (seconds, computing):
                tally[kind] += added / self.pieces.prices.device.memory_bandwidth  # type: ignore[assignment]

        backward = Routine([], [*first, *second], list(gradients.values()))
        nodes = [*reuse_buffers(forward).nodes, *reuse_buffers(backward).nodes]
        totals, last_uses = liveness(nodes, () if is_chunk else forward.outputs)
        arrived = sum(program.rank.given[v].bytes for v in piece.solution.graph.inputs.values() if v.node) * is_chunk
        peaks, leaves, end = {}, {}, 0
        for kind, part in parts.items():
            start, end = end, end + len(part)
            alive = (v for node in nodes[:end] for v in node.results if last_uses.get(v, -1) >= end)
            peaks[kind] = arrived + max(totals[start:end], default=0)
            leaves[kind] = sum(value.bytes for value in alive) + arrived * (kind == "forward")
        return Bill(dict(seconds), dict(computing), peaks, leaves, collectives_of(program))

    def _bytes(self, value: Value, layout: Layout, like: Value | None = None) -> int:
        return (
            math.prod(local_shape(value.shape, layout, self.pieces.mesh, self._here)) * (like or value).dtype.itemsize
        )

    def _transfer(self, phase: Phase, kind: str, count: int, module: str) -> list[Collective]:
        pieces, axis = self.pieces, self._staging.axis
        if not axis or self._staging.stages == 1:
            return []
        group = unconnected_groups(pieces.mesh, self._here)((pieces.mesh.names.index(axis),))
        seconds = pieces.prices.transfer(Traffic(kind, group, count))  # type: ignore[arg-type]
        return [Collective(phase, kind, (axis,), count, module, seconds)]  # type: ignore[arg-type]

    def _sent(self, kind: Kind, chunk: int) -> list[Collective]:
        """After one action."""
        pieces, stages, sent = self.pieces, self._staging.stages, []
        for (maker, reader), values in pieces.links.items() if kind != "weights" else ():
            if (
                reader != pieces.tail
                and (reader - maker) % stages
                and chunk == (maker if kind == "forward" else reader)
            ):
                for value in (v for v in values if kind == "forward" or reader in self._reached.get(v, ())):
                    module = value.node.module if value.node else ""
                    sent += self._transfer(kind, "send", self._bytes(value, pieces.layout(value)), module)  # type: ignore[arg-type]
        return sent

    def _loans(self, stage: int, phase: Phase, sending: bool = False) -> list[Collective]:
        """The borrowed weights, or their gradients, that a stage sends, or else that it takes part in."""
        pieces, sent = self.pieces, []
        for value, home, reader in pieces.borrowed():
            ends = (home, reader) if phase == "forward" else (reader, home)
            if stage in ends[: 2 - sending] and (phase == "forward" or value in self._reached):
                like = pieces.as_used(value) if phase == "forward" else as_stored(value)
                sent += self._transfer(phase, "send", self._bytes(value, pieces.layout(value), like), value.name)
        return sent

    def _shared(self) -> list[Collective]:
        """What every stage's tail is given."""
        pieces, outputs, stages = self.pieces, self.solution.graph.outputs, self._staging.stages
        sizes = (self._joined_bytes(value) for value in pieces.joined if value not in outputs)
        return [
            c for count in sizes for c in self._transfer("forward", "broadcast", count * (stages - 1) // stages, "")
        ]

    def _joined_bytes(self, value: Value) -> int:
        return self._bytes(value, (REPLICATED, *self.pieces.joining(value)[1:]))

    def _sending(self, action: Action) -> float:
        return sum(collective.seconds for collective in self._sends[action[:2]])

    def _seconds(self, action: Action, field: str = "seconds") -> float:
        """What the link can't overlap is taken from the device."""
        pieces, axis = self.pieces, self._staging.axis
        overlap = pieces.prices.link((pieces.mesh.names.index(axis),)).overlap if axis and field == "seconds" else 1.0
        return getattr(self._chunks[action.chunk], field).get(action.kind, 0.0) + (1 - overlap) * self._sending(action)

    def _around(self, stage: int, phase: Phase, field: str = "seconds") -> float:
        """A stage's own time before its first action, or after its last."""
        loans = sum(c.seconds for c in self._loans(stage, phase)) if field == "seconds" else 0.0
        return getattr(self._prologues[stage], field).get(phase, 0.0) + loans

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
            slots = timed(orders, self._seconds, self._sending, clocks)
            self.slots += slots.items()
            clocks = [slots[actions[-1]].end for actions in orders]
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
            self.pieces.prices.update(value, self._bytes(value, self.pieces.turns.layout(value)))
            for value in self._stored(stage)
        )

    def _memory(self, stage: int) -> dict[str, int]:
        pieces, graph, stages = self.pieces, self.solution.graph, self._staging.stages
        shards = {v: self._bytes(v, pieces.turns.layout(v), as_stored(v)) for v in self._stored(stage)}
        trained = sum(count for value, count in shards.items() if self._is_trained(value))
        lent = [value for value, home, _ in pieces.borrowed() if home == stage]
        used = [value for value in dict.fromkeys((*pieces.leaves(stage), *lent)) if value in pieces.weights]
        sums = sum(self._bytes(v, pieces.layout(v), as_stored(v)) for v in used if v in self._reached)
        borrowed = sum(self._bytes(v, pieces.layout(v), pieces.as_used(v)) for v in used if v not in shards)
        joined = [v for v, maker in pieces.joined.items() if maker % stages == stage or v not in graph.outputs]
        peak = self._tail.peaks["backward"]
        for passes in self.rounds:
            held: dict[tuple[int, int], int] = {} if passes != BACKWARD else held  # noqa: F821
            for kind, *run in order(self._staging, stage, passes):
                bill, place = self._chunks[run[0]], (run[0], run[1])
                held.pop(place, None)
                peak = max(peak, sum(held.values()) + bill.peaks[kind])
                if kind != "weights" and (passes != FORWARD or BACKWARD in self.rounds) and bill.leaves[kind]:
                    held[place] = bill.leaves[kind]
        return {
            "parameters": sum(shards.values()),
            "optimizer state": 2 * trained,
            "buffers and inputs": sum(value.bytes for value in graph.sources() if value not in pieces.weights),
            "gradients": max(sums, trained),
            "activations": peak + sum(map(self._joined_bytes, joined)),
            "gathered weights": self._prologues[stage].leaves["forward"] + borrowed,
        }

    def _collectives(self, stage: int) -> list[Collective]:
        def of(bill: Bill, phase: str) -> list[Collective]:
            return [collective for collective in bill.collectives if collective.phase == phase]

        found = [*of(self._prologues[stage], "forward"), *self._loans(stage, "forward", sending=True)]
        for number, passes in enumerate(self.rounds):
            for action in order(self._staging, stage, passes):
                found += [*of(self._chunks[action.chunk], action.kind), *self._sends[action[:2]]]
            found += [] if number else [*self._shared(), *self._tail.collectives]
        return [*found, *self._loans(stage, "backward", sending=True), *of(self._prologues[stage], "backward")]


def _renamed(collectives: list[Collective], blocks: dict[str, str]) -> list[Collective]:
    """For a chunk that was priced as its twin."""

    def module(name: str) -> str:
        return blocks.get(block := block_of(name), block) + name.removeprefix(block)

    return [Collective(c.phase, c.kind, c.axes, c.bytes, module(c.module), c.seconds) for c in collectives]

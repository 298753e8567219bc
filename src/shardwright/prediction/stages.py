"""The actions of a staged step. Each distinct piece is lowered once."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from shardwright.comm.pending import CollectiveKind, Traffic
from shardwright.graph.ir import Op, Routine, Value, root_of
from shardwright.graph.model import as_stored, block_of, is_loss
from shardwright.layout.layout import PARTIAL, REPLICATED, Layout, local_shape
from shardwright.layout.mesh import coordinates
from shardwright.lowering.accumulation import add_product, add_to
from shardwright.lowering.policy import ACTIVATIONS, GRADIENTS
from shardwright.lowering.program import Program
from shardwright.lowering.rank import Jobs
from shardwright.lowering.solution import Solution, held_for
from shardwright.ops.statistics import precise
from shardwright.pipeline.pieces import Piece, Pieces
from shardwright.pipeline.schedules import BACKWARD, BOTH, FORWARD, ONCE, Action, Kind, Kinds, order
from shardwright.pipeline.zero_bubble import split_backward
from shardwright.prediction.profile import Profile
from shardwright.prediction.simulator import Collective, Cost, Phase, Stage
from shardwright.prediction.state import GATHERED_WEIGHTS, State
from shardwright.rules.strategy import unconnected_groups

SWEEPS: dict[Op, int] = {add_to: 3, add_product: 1}  # over a sum's bytes, beyond what making its term takes
Costs = dict[Kind, Cost]


class Stages:
    def __init__(self, solution: Solution) -> None:
        self._solution, self._pieces, self._jobs = solution, Pieces(solution), Jobs()
        pieces, outputs = self._pieces, solution.graph.outputs
        self._schedule = solution.schedule
        self._staging, self._here = pieces.staging, coordinates(pieces.mesh, 0)
        self._axes = (pieces.mesh.names.index(self._staging.axis),) if self._staging.axis else ()
        differentiable = solution.graph.differentiable()
        usual = tuple(i for i in differentiable if is_loss(outputs[i]))[:1] or differentiable
        self._reached = pieces.reached(usual, pieces.gradient_masks(self._jobs, 0))
        self._around_tail: tuple[Kinds, Kinds] = FORWARD, ()  # what runs before the tail, and after it
        if usual and pieces.batching.linear_loss() is not None:
            self._around_tail = BOTH, ()
        elif usual:
            self._around_tail = FORWARD, BACKWARD if pieces.keeps else BOTH
        self._known: dict[Hashable, tuple[Costs, int]] = {}  # with the chunk that they were made for
        self._chunks, self._tail = list(map(self._chunk, range(pieces.tail))), self._tail_cost()

    def stage(self, stage: int) -> Stage:
        pieces, graph, (before, after) = self._pieces, self._solution.graph, self._around_tail
        state = State(self._solution, [v for v in pieces.weights if pieces.home(v) in (None, stage)], self._reached)
        leaving = [value for value, home, _ in pieces.tied() if home == stage]
        used = [value for value in dict.fromkeys((*pieces.leaves(stage), *leaving)) if value in pieces.weights]
        summed = [v for v in (*used, *graph.inputs.values()) if v in self._reached]
        sums = [self._bytes(v, (REPLICATED, *pieces.layout(v)[1:]), pieces.as_summed(v)) for v in summed]
        borrowed = sum(self._bytes(v, pieces.layout(v), pieces.as_used(v)) for v in used if v not in state.shards)
        stages = self._staging.stages
        joined = [v for v, maker in pieces.joined.items() if maker % stages == stage or v not in graph.outputs]
        copies = sum(value.bytes for value in graph.inputs.values())  # for a second run
        gathering, reducing, _ = self._costs(pieces.prologue(stage), self._reached, spends=True).values()
        throughout = {
            GRADIENTS: max(sum(sums), state.gradients),
            ACTIVATIONS: self._solution.calls * (copies + sum(self._joined_bytes(v, is_running=True) for v in joined)),
            GATHERED_WEIGHTS: gathering.leaves + borrowed,
        }

        # Wide sums are rounded one by one and reduced when the activations are gone.
        is_wide = any(pieces.as_summed(v).dtype != as_stored(v).dtype for v in summed)
        peak = max(max(sums) // 2 if is_wide else 0, reducing.peak - gathering.leaves)
        epilogue = self._with_tied(reducing, stage, "backward")._replace(peak=peak, kinds={GRADIENTS: peak})
        first = {
            Action("prologue", stage, ONCE): self._with_tied(gathering, stage, "forward"),
            **self._actions(stage, before, is_kept=before == BOTH or after == BACKWARD),
        }
        second = {
            Action("tail", stage, ONCE): self._tail,
            **self._actions(stage, after, is_kept=True),
            Action("epilogue", stage, ONCE): epilogue._replace(curve=[(0.0, peak)]),
        }
        return Stage(state, [first, second], throughout)

    def _actions(self, stage: int, kinds: Kinds, is_kept: bool) -> dict[Action, Cost]:
        costs = {action: self._chunks[action.chunk][action.kind] for action in order(self._schedule, stage, kinds)}
        return costs if is_kept else {action: cost._replace(leaves=0) for action, cost in costs.items()}

    def _costs(self, piece: Piece, seeded: Collection[Value], is_chunk: bool = False, spends: bool = False) -> Costs:
        """`seeded` has the results that get gradients, which backward frees if it `spends` them."""
        program = Program(piece.solution, 0, jobs=self._jobs, aliases=True)
        program.usual = tuple(i for i, value in enumerate(piece.results) if value in seeded)
        forward, phase = program.forward(program.usual), program.backward(program.usual)
        sums, zero_bubble = (self._pieces.sums(piece), self._staging.zero_bubble) if is_chunk else ({}, False)
        for_inputs, for_weights, gradients, _, delayed = split_backward(program, phase, sums, zero_bubble)
        backward = Routine([], [*for_inputs, *for_weights], list(gradients.values()))
        seeds = phase.routine.inputs[len(phase.saved) :]
        profile = Profile(program, (forward, backward), () if is_chunk else forward.outputs, seeds if spends else ())
        places = profile.places["backward"]
        costs: Costs = {
            "forward": profile.cost("forward"),
            "backward": profile.cost("backward", places[: len(for_inputs)], delayed),
            "weights": profile.cost("backward", places[len(for_inputs) :], set(phase.tasks) - delayed),
        }

        # A chunk holds what other chunks have sent it, and adds its weights' gradients to the step's sums.
        arrived = [program.rank.given[v] for v in piece.solution.graph.inputs.values() if v.node and is_chunk]
        given, saved = sum(value.bytes for value in arrived), set(map(root_of, forward.outputs)).intersection(arrived)
        for (kind, cost), nodes in zip(costs.items(), (forward.nodes, for_inputs, for_weights), strict=True):
            swept = sum(SWEEPS[node.op] * node.operands[0].bytes for node in nodes if node.op in SWEEPS)
            costs[kind] = cost._replace(
                computing=cost.computing + swept / self._pieces.prices.device.memory_bandwidth,
                peak=cost.peak + given,
                leaves=cost.leaves + sum(value.bytes for value in saved) * (kind == "forward"),
                curve=[(seconds, count + given) for seconds, count in cost.curve],
            )
        return costs

    def _chunk(self, chunk: int) -> Costs:
        pieces, (nodes, sources) = self._pieces, self._pieces.contents[chunk]
        links = [(place, values) for (maker, place), values in pieces.links.items() if maker == chunk]
        seeded = [value for place, values in links for value in values if place in self._reached.get(value, ())]
        calls = tuple((node.op, pieces.strategies.get(node), self._solution.recomputes(node)) for node in nodes)
        key = calls, tuple((v.shape, v.requires_grad) for v in (*sources, *seeded))
        if key not in self._known:
            self._known[key] = self._costs(pieces.chunk(chunk), seeded, is_chunk=True), chunk
        found, twin = self._known[key]
        blocks = dict(zip(self._blocks(twin), self._blocks(chunk), strict=False))
        overlap, costs = pieces.prices.link(self._axes).overlap, Costs()
        for kind, cost in found.items():
            messages = (
                [] if kind == "weights" else self._messages("forward" if kind == "forward" else "backward", chunk)
            )
            costs[kind] = cost._replace(  # what the link can't overlap is taken from the device
                communicating=cost.communicating + (1 - overlap) * _seconds(messages),
                collectives=[replace(each, module=_renamed(each.module, blocks)) for each in cost.collectives],
                messages=messages,
            )
        return costs

    def _blocks(self, chunk: int) -> list[str]:
        return list(dict.fromkeys(block_of(node.module) for node in self._pieces.contents[chunk][0]))

    def _tail_cost(self) -> Cost:
        """Every stage is first given what it reads. The caller holds its outputs until the step ends."""
        pieces, outputs, stages = self._pieces, self._solution.graph.outputs, self._staging.stages
        sizes = (self._joined_bytes(value) * (stages - 1) // stages for value in pieces.joined if value not in outputs)
        shared = [self._transfer("forward", "broadcast", count, "") for count in sizes if stages > 1]
        forward, backward, _ = self._costs(pieces.tail_piece(), self._reached.keys() & outputs).values()
        calls = self._solution.calls
        peak = max(forward.peak, backward.peak) + (calls - 1) * forward.leaves
        return Cost(
            computing=calls * (forward.computing + backward.computing),
            communicating=calls * (_seconds(shared) + forward.communicating + backward.communicating),
            collectives=calls * [*shared, *forward.collectives, *backward.collectives],
            peak=peak,
            leaves=calls * forward.leaves,
            curve=[(0.0, peak)],
        )

    def _with_tied(self, cost: Cost, stage: int, phase: Phase) -> Cost:
        """A prologue's time, with that of sending or receiving tied weights after it, or their gradients before it."""
        pieces, seconds, sent = self._pieces, 0.0, []
        for value, home, reader in pieces.tied():
            if stage in (home, reader) and (phase == "forward" or value in self._reached):
                sender, like = (
                    (home, pieces.as_used(value)) if phase == "forward" else (reader, pieces.as_summed(value))
                )
                transfer = self._transfer(phase, "send", self._bytes(value, pieces.layout(value), like), value.name)
                seconds += transfer.seconds
                sent += [transfer] * (stage == sender)
        collectives = [*cost.collectives, *sent] if phase == "forward" else [*sent, *cost.collectives]
        return Cost(cost.computing, cost.communicating + seconds, collectives=collectives)

    def _messages(self, phase: Phase, chunk: int) -> list[Collective]:
        pieces, sent = self._pieces, []
        for (maker, reader), values in pieces.links.items():
            crosses = reader != pieces.tail and (reader - maker) % self._staging.stages
            if crosses and chunk == (maker if phase == "forward" else reader):
                for value in (v for v in values if phase == "forward" or reader in self._reached.get(v, ())):
                    module = value.node.module if value.node else ""
                    sent.append(self._transfer(phase, "send", self._bytes(value, pieces.layout(value)), module))
        return sent

    def _transfer(self, phase: Phase, kind: CollectiveKind, count: int, module: str) -> Collective:
        traffic = Traffic(kind, unconnected_groups(self._pieces.mesh, self._here)(self._axes), count)
        return Collective(phase, kind, traffic.group.axes, count, module, self._pieces.prices.transfer(traffic))

    def _bytes(self, value: Value, layout: Layout, like: Value | None = None) -> int:
        shape = local_shape(value.shape, layout, self._pieces.mesh, self._here)
        return math.prod(shape) * (like or value).dtype.itemsize

    def _joined_bytes(self, value: Value, is_running: bool = False) -> int:
        value, layout = held_for(value, self._pieces.strategies) or (value, self._pieces.joining(value))
        like = Value((), precise(value.dtype)) if is_running and layout[0] == PARTIAL else value
        return self._bytes(value, (REPLICATED, *layout[1:]), like)


def _seconds(collectives: Sequence[Collective]) -> float:
    return sum(collective.seconds for collective in collectives)


def _renamed(module: str, blocks: dict[str, str]) -> str:
    block = block_of(module)
    return blocks.get(block, block) + module.removeprefix(block)

"""What one run of a piece costs, in its forward and its inputs' and its weights' gradients."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import Node, Op, Routine, Value, root_of
from shardwright.graph.model import block_of
from shardwright.lowering.accumulation import add_product, add_to
from shardwright.lowering.liveness import liveness
from shardwright.lowering.prediction import Collective, collectives_of, timeline
from shardwright.lowering.program import Program
from shardwright.lowering.rank import Jobs
from shardwright.pipeline.pieces import Piece
from shardwright.pipeline.schedules import BOTH, Kind
from shardwright.pipeline.zero_bubble import split_backward

SWEEPS: dict[Op, int] = {add_to: 3, add_product: 1}  # over a sum's bytes, beyond what making its term takes


class PieceCost(NamedTuple):
    seconds: dict[Kind, float]
    computing: dict[Kind, float]
    peaks: dict[Kind, int]  # while each runs
    leaves: dict[Kind, int]  # held after each
    collectives: list[Collective]

    def renamed(self, blocks: Mapping[str, str]) -> "PieceCost":
        """For a twin of the piece."""

        def module(name: str) -> str:
            return blocks.get(block := block_of(name), block) + name.removeprefix(block)

        twins = [Collective(c.phase, c.kind, c.axes, c.bytes, module(c.module), c.seconds) for c in self.collectives]
        return self._replace(collectives=twins)


def cost_of(
    piece: Piece,
    seeded: Collection[Value],
    jobs: Jobs,
    sums: dict[Value, torch.dtype] | None = None,
    zero_bubble: bool = False,
    spends: bool = False,
) -> PieceCost:
    """`seeded` has the results that get gradients, which backward frees if it `spends` them.

    Only a chunk has `sums`, which it adds its weights' gradients to.
    """
    program, is_chunk = Program(piece.solution, 0, jobs=jobs, aliases=True), sums is not None
    program.usual = tuple(i for i, value in enumerate(piece.results) if value in seeded)
    forward, phase = program.forward(program.usual), program.backward(program.usual)
    first, second, gradients, _, delayed = split_backward(program, phase, sums or {}, zero_bubble)
    parts: dict[Kind, list[Node]] = dict(zip(BOTH, (forward.nodes, first, second), strict=True))

    bandwidth = piece.solution.prices.device.memory_bandwidth
    seconds = {
        kind: sum(SWEEPS[node.op] * node.operands[0].bytes for node in nodes if node.op in SWEEPS) / bandwidth
        for kind, nodes in parts.items()
    }
    computing = dict(seconds)
    for span in (span for span in timeline(program) if not span.axes):
        kind: Kind = "weights" if span.task in delayed else span.phase
        seconds[kind] += span.end - span.start
        computing[kind] += span.task.seconds

    backward = Routine([], [*first, *second], list(gradients.values()))
    nodes = [*reuse_buffers(forward).nodes, *reuse_buffers(backward).nodes]
    seeds = phase.routine.inputs[len(phase.saved) :]
    totals, last_uses = liveness(nodes, () if is_chunk else forward.outputs, seeds if spends else ())
    arrived = [program.rank.given[v] for v in piece.solution.graph.inputs.values() if v.node and is_chunk]
    kept = set(map(root_of, forward.outputs)).intersection(arrived)
    peaks, leaves, end = {}, {}, 0
    for kind, part in parts.items():
        start, end = end, end + len(part)
        alive = (v for node in nodes[:end] for v in node.results if last_uses.get(v, -1) >= end)
        peaks[kind] = sum(value.bytes for value in arrived) + max(totals[start:end], default=0)
        leaves[kind] = sum(value.bytes for value in (*alive, *(kept if kind == "forward" else ())))
    return PieceCost(seconds, computing, peaks, leaves, collectives_of(program))

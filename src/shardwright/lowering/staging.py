"""How a step is cut in depth, into the stages of a pipeline, and in time, into micro-batches."""

from dataclasses import dataclass

from shardwright.graph.model import block_of
from shardwright.layout.mesh import MICRO_BATCHES, Mesh


@dataclass(frozen=True)
class Staging:
    axis: str | None  # of the stages, if there are several
    stages: int
    chunks: tuple[tuple[str, ...], ...]  # the modules of each, in order. Stages take them round-robin
    homes: dict[str, int]  # the stage that stores each parameter. All store one that has no rows to leave out
    micro_batches: int
    zero_bubble: bool = False  # weights' gradients wait, to fill the bubble
    keeps: bool = False  # where backward can't run in the call: all micro-batches' activations, or else none
    unsplit: str = ""  # why the rows can't be cut

    @property
    def schedule(self) -> str:
        chunks = len(self.chunks) // self.stages
        parts = ["one forward, one backward", *[f"interleaved in {chunks} chunks a stage"] * (chunks > 1)]
        return ", ".join([*parts, *["weight gradients delayed"] * self.zero_bubble])

    def modules(self, stage: int) -> list[str]:
        return [name for chunk in self.chunks[stage :: self.stages] for name in chunk]


def with_micro_batches(mesh: Mesh, micro_batches: int) -> Mesh:
    return Mesh(**{MICRO_BATCHES: micro_batches}, **dict(zip(mesh.names, mesh.shape, strict=True)))


def part_of(module: str) -> str:
    """What goes to one stage whole: a block, or a module outside them."""
    return block_of(module) or module


def part_with(parameter: str) -> str:
    return part_of(parameter.rpartition(".")[0])


def possible_count(rows: int, wanted: int) -> int:
    """Rows are chunked as any factor is, and an empty micro-batch is left out."""
    return max(1, -(-rows // max(1, -(-rows // wanted))))

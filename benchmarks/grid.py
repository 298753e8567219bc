"""Bytes sent and peak memory per rank for one transformer layer under 1D, 2D and 2.5D tensor parallelism.

    python -m benchmarks.grid

A small layer is measured on 4 and 8 ranks, beside its plans' figures. A large one is planned for 16, 64 and 256.
Memory is live tensors and AdamW's state, without the layer's input, of which every rank is handed the whole.
"""

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.live import LiveTensors, local_bytes
from shardwright.comm.pending import recording
from shardwright.cost.specs import Device, Link
from shardwright.planning.plan import summary_of

Grid = tuple[int, ...]  # (ranks,), (row, col) or (depth, row, col)
MEASURED: dict[int, list[Grid]] = {4: [(4,), (2, 2)], 8: [(8,), (2, 4), (2, 2, 2)]}
PLANNED: dict[int, list[Grid]] = {
    16: [(16,), (4, 4), (4, 2, 2)],
    64: [(64,), (8, 8), (4, 4, 4)],
    256: [(256,), (16, 16), (4, 8, 8)],
}
SMALL, LARGE = (8, 128, 256), [(64, 4096, 16384), (32, 128, 16384)]  # rows, length, hidden
MEMORY_TOLERANCE = 0.15
MIB = 1 << 20


class Layer(nn.Module):
    def __init__(self, hidden: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.norm1, self.norm2 = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden) for _ in range(4))
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = (p(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for p in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return (x + self.down(F.gelu(self.up(self.norm2(x))))).square().mean()


def options(grid: Grid) -> dict[str, Any]:
    """The input is pinned as a layer before this one would leave it. With no overlap, 1D is the usual kind."""
    if len(grid) == 1:
        mesh, recipe, pin = sw.Mesh(tp=grid[0]), {"tensor": "tp"}, (None, "tp", None)
    else:
        axes = ("depth", "row", "col")[-len(grid) :]
        mesh = sw.Mesh(**dict(zip(axes, grid, strict=True)))
        recipe, pin = {"2.5d": ("row", "col", *axes[:-2])}, (axes[:-1], None, "col")
    cluster = sw.Cluster(1, mesh.size, Device(7e14, 1 << 50, 3e12, launch=0.0), Link(5e10, 1e-9, overlap=0.0))
    return {"mesh": mesh, "recipe": recipe, "pins": {"x": pin}, "cluster": cluster, "recompute": "none"}


def predicted(plan: sw.Plan) -> tuple[int, int]:
    return plan.sent_bytes, plan.peak_bytes - summary_of(plan).figures.memory["buffers and inputs"]


def measure(grids: list[Grid]) -> list[tuple[int, int, int, int]]:
    """For each grid: bytes sent and peak memory, as measured and then as predicted."""
    found = []
    for grid in grids:
        x = torch.randn(SMALL, generator=torch.Generator().manual_seed(0))
        model = sw.parallelize(Layer(SMALL[2], 32), (x,), **options(grid))
        with recording() as traffic, LiveTensors() as live:
            model(x).backward()
        # The few bytes with which each call checks that the ranks agree go over no axis, and are not in a plan.
        sent = sum(one.bytes for one in traffic if one.group.axes[0] in model.plan.mesh.names)
        found.append((sent, live.peak + 3 * local_bytes(model), *predicted(model.plan)))
    return found


def label(grid: Grid) -> str:
    return f"{('1D', '2D', '2.5D')[len(grid) - 1]}, {' × '.join(map(str, grid))}"


def print_measured() -> bool:
    print("Measured: {} rows of {} tokens, hidden size {}.\n".format(*SMALL))
    print("| ranks | layout | sent, MiB | predicted | peak, MiB | predicted |\n| ---: | --- |" + " ---: |" * 4)
    agree = True
    for ranks, grids in MEASURED.items():
        for grid, *by_rank in zip(grids, *launch(measure, ranks, grids), strict=True):
            sent, peak, plan_sent, plan_peak = map(max, zip(*by_rank, strict=True))
            agree &= sent == plan_sent and abs(plan_peak / peak - 1) <= MEMORY_TOLERANCE
            cells = " | ".join(f"{count / MIB:.2f}" for count in (sent, plan_sent, peak, plan_peak))
            print(f"| {ranks} | {label(grid)} | {cells} |", flush=True)
    return agree


def print_planned() -> None:
    print(f"\nPredicted: hidden size {LARGE[0][2]:,}, in MiB.\n")
    titles = "".join(f" sent, {rows * length:,} tokens | peak |" for rows, length, _ in LARGE)
    print(f"| ranks | layout |{titles}\n| ---: | --- |" + " ---: |" * 2 * len(LARGE))
    with torch.device("meta"):
        layer, inputs = Layer(LARGE[0][2], 64), [torch.empty(shape) for shape in LARGE]
    for ranks, grids in PLANNED.items():
        for grid in grids:
            counts = [count for x in inputs for count in predicted(sw.plan(layer, (x,), **options(grid)))]
            print(f"| {ranks} | {label(grid)} | {' | '.join(f'{count / MIB:,.0f}' for count in counts)} |", flush=True)


def main() -> int:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    agree = print_measured()
    print_planned()
    print(
        f"\nTarget: the plans' bytes exactly, and their peaks within {MEMORY_TOLERANCE:.0%}.",
        "Met." if agree else "Missed.",
    )
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())

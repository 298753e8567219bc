"""How long a save of 1 GiB stalls training, in the background and blocking.

    python -m benchmarks.saving

The job is a stack of layers and AdamW's state for them, under the `fsdp` recipe. A stall is the slowest rank's time in
`sw.save`. CPU ranks also lose the processor time that the writing thread takes, so the last column is what a save adds
to a run of steps that outlasts it. Pass `--folder` on the disk that your checkpoints go to.
"""

import argparse
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from benchmarks.launch import launch

WIDTH, MOST = 2048, 0.2
LAYER_BYTES = 3 * 4 * WIDTH**2  # a float32 weight and its two moments


def measure(folder: str, layers: int, repeats: int, steps: int) -> list[tuple[str, float, float]]:
    """For each run: its kind, its stall, and its whole time."""
    x = torch.ones(dist.get_world_size(), WIDTH)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    model = sw.parallelize(model, (x,), recipe={"fsdp": "dp"})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run(kind: str) -> tuple[str, float, float]:
        dist.barrier()
        start = time.perf_counter()
        future = None if kind == "none" else sw.save(folder, model, optimizer, wait=kind == "blocking")
        stall = time.perf_counter() - start
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if future:
            future.result()
        return kind, stall, time.perf_counter() - start

    run("none")
    return [run(kind) for _ in range(repeats) for kind in ("none", "background", "blocking")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="after each save")
    parser.add_argument("--folder", help="by default the system's temporary one")
    args = parser.parse_args()
    layers = -(-(args.mebibytes << 20) // LAYER_BYTES)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        by_rank = launch(measure, args.ranks, folder, layers, args.repeats, args.steps)
    stalls, totals = dict[str, list[float]](), dict[str, list[float]]()
    for (kind, *_), *_ in (runs := list(zip(*by_rank, strict=True))):
        stalls[kind] = [max(stall for _, stall, _ in run) for run in runs if run[0][0] == kind]
        totals[kind] = [max(total for *_, total in run) for run in runs if run[0][0] == kind]
    print(f"{layers * LAYER_BYTES >> 20} MiB on {args.ranks} ranks, medians of {args.repeats} saves.\n")
    print("| save | stall, s | the first one's, s | added to the run, s |\n| --- | ---: | ---: | ---: |")
    for kind in ("blocking", "background"):
        added = statistics.median(totals[kind]) - statistics.median(totals["none"])
        print(f"| {kind} | {statistics.median(stalls[kind]):.2f} | {stalls[kind][0]:.2f} | {added:.2f} |")
    ratio = statistics.median(stalls["background"]) / statistics.median(stalls["blocking"])
    print(f"\nThe stalls' ratio is {ratio:.2f}. Target: under {MOST}.", "Met." if ratio < MOST else "Missed.")
    return int(ratio >= MOST)


if __name__ == "__main__":
    sys.exit(main())

"""Check Shardwright on this machine's GPUs, and write one report.

    make gpu                  # everything
    make gpu ARGS=--quick     # fewer plans and no compiling

It exits non-zero if there is no GPU, if a part fails, or if a figure misses its target.
"""

import argparse
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.launch import RankFailed, launch

STYLES = ("data", "fsdp", "tensor", "ulysses", "ring")
PRECISIONS = (None, "bf16")


class Part(NamedTuple):
    title: str
    function: Callable
    ranks: int
    args: tuple


def parts(devices, form):
    """`form` is "full", "quick", or "tiny" for a rehearsal on CPU ranks."""
    from benchmarks.gpu.attention import kernels
    from benchmarks.gpu.common import Job
    from benchmarks.gpu.graphs import graphs
    from benchmarks.gpu.offload import CASES, offload
    from benchmarks.gpu.parity import parity
    from benchmarks.gpu.speed import speed
    from benchmarks.gpu.trainers import race

    # Hidden size, MLP, layers, heads, key heads and vocabulary. The primes make shards unequal, and heads are fused.
    small, large = (512, 1031, 2, 8, 2, 1033), (2048, 5632, 8, 16, 4, 32000)
    padded, packed = Job(small, 2, 301, "padded"), Job(small, 1, 4500, "packed")
    timed = [Job(large, 4, 2048), Job(large, 4, 2048, "padded"), Job(large, 1, 8192, "packed")]
    alone = list(itertools.product([padded, packed], [None], PRECISIONS))
    split = [*itertools.product([padded], STYLES, PRECISIONS), (packed, "ulysses", "bf16"), (packed, "ring", "bf16")]
    lengths, heads, repeats = (2048, 8192), 32, 3
    trainers, tuned, steps = ["SFT"], Job(large, 4, 1024, "padded"), 15
    places, squeezed = CASES, Job((2048, 5632, 2, 16, 4, 32000), 1, 8192)
    replayed = Job(large, 1, 512)
    if form == "full":
        compiled = padded._replace(compile=True)
        alone += itertools.product([compiled], [None], PRECISIONS)
        split = [*itertools.product([padded, packed], (None, *STYLES), PRECISIONS), (compiled, "tensor", "bf16")]
        timed, repeats = [*timed, Job(large, 1, 512), Job(large, 1, 32768), timed[0]._replace(compile=True)], 8
        trainers, steps = ["SFT", "LoRA", "DPO"], 60
    local = padded._replace(local=True)
    alone += [(padded, None, "autocast"), (local, None, "autocast")]
    split += [(local, "data", None), (local, "fsdp", "autocast"), (padded, "tensor", "autocast")]
    staged = Job((*small[:2], max(2, devices), *small[3:]), 2, 301, "padded")
    split += [(staged, "pipeline", precision) for precision in PRECISIONS]
    if form == "tiny":
        padded, packed = (Job((32, 47, 1, 4, 2, 67), 1, 12, mask) for mask in ("padded", "packed"))
        alone, split, timed = [], [(packed, "ring", "bf16"), (padded, "pipeline", None)], [padded]
        split.append((padded._replace(local=True), "fsdp", "autocast"))
        lengths, heads, repeats = (12,), 4, 1
        trainers, tuned, steps = ["LoRA", "DPO"], Job(padded.sizes, 2, 12), 4
        places, squeezed = CASES[::2], Job((16, 32, 1, 2, 2, 23), 1, 12)
        replayed = Job(padded.sizes, 1, 12)
    ranks = max(devices, 2)
    every = [
        Part("Parity on one rank", parity, 1, (alone,)),
        Part(f"Parity on {ranks} ranks" + " that share the GPU" * (devices == 1), parity, ranks, (split,)),
        Part(f"A step on {devices} rank" + "s" * (devices > 1), speed, devices, (timed, repeats)),
        Part("Attention", kernels, devices, (lengths, heads, repeats)),
        Part("Whole jobs", race, devices, (trainers, tuned, steps)),
        Part("Offloading and tiles", offload, devices, (places, squeezed, repeats)),
        Part("CUDA graphs", graphs, devices, (["fsdp", "tensor"], replayed, repeats)),
    ]
    return [part for part in every if part.args[0]]


def table(rows):
    cells = [row.cells | {"missed": row.missed} for row in rows]
    names = [*dict.fromkeys(name for row in rows for name in row.cells), "missed"]
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def without_figures(row):
    """Times and memory mean nothing at a rehearsal's sizes."""
    return row._replace(missed=", ".join(target for target in ("parity", "not run") if target in row.missed))


def write_report(path, machine, parts, run):
    """Whether all went well. The file is written after every part, and a part that fails doesn't stop the next."""
    sections, troubles = [f"# Shardwright on {machine}"], []

    def add(section):
        print(section, end="\n\n", flush=True)
        sections.append(section)
        path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    add(f"PyTorch {torch.__version__}, Python {sys.version.split()[0]}.")
    for title, function, ranks, args in parts:
        start = time.monotonic()
        try:
            rows = run(function, ranks, *args)[0]
            body, trouble = table(rows), ", ".join(dict.fromkeys(row.missed for row in rows if row.missed))
        except RankFailed as error:
            body, trouble = f"````\n{error}\n````", "failed"
        troubles += [f"{title} ({trouble})"] * bool(trouble)
        add(f"## {title}\n\n{body}\n\nIt took {time.monotonic() - start:.0f} s.")
    add(f"Missed a target or failed: {'; '.join(troubles)}." if troubles else "Every target was met.")
    return not troubles


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="by default gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="on two CPU ranks at tiny sizes, to test the check")
    args = parser.parse_args(argv)
    devices = 2 if args.rehearse else torch.cuda.device_count()
    if not devices:
        return f"There is no GPU that PyTorch {torch.__version__} can use. Set PYTHON to one with a CUDA build."
    if not importlib.util.find_spec("transformers"):
        return "The check trains models of the transformers library. Install it."
    if args.report.is_dir() or not args.report.parent.is_dir():
        return f"Can't write the report to {args.report}. Name a file in a folder that exists."

    def run(function, ranks, *arguments):
        results = launch(function, ranks, *arguments, gpus=0 if args.rehearse else devices, timeout=timeout)
        return [list(map(without_figures, rows)) for rows in results] if args.rehearse else results

    form, timeout = ("tiny", 300) if args.rehearse else ("quick", 115) if args.quick else ("full", 1800)
    machine = f"{devices} × {'CPU' if args.rehearse else torch.cuda.get_device_name()}"
    return 0 if write_report(args.report, machine, parts(devices, form), run) else 1

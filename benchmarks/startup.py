"""Seconds from the built model to the end of its first step, with empty caches and again with full ones.

    python -m benchmarks.startup smollm2 --modes eager

Each entrant has caches of its own. In the race they share Inductor's, so the first to compile pays for the others.
"""

import argparse
import os
import tempfile
import time
from unittest import mock

import torch

from benchmarks.launch import launch
from benchmarks.race import RANKS, entrants, prepare
from benchmarks.workloads import WORKLOADS, parse_with_workloads

CACHES = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")  # the last holds Inductor's precompiled headers


def first_step(name, entrant, compiled):
    torch.manual_seed(0)
    start = time.perf_counter()
    prepare(entrant, WORKLOADS[name], compiled)()
    return time.perf_counter() - start


def cold_and_cached(*job):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, dict.fromkeys(CACHES, folder)):
        return [launch(first_step, RANKS, *job)[0] for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    args = parse_with_workloads(parser, default=["few-tokens", "smollm2"])
    for name in args.workloads:
        for mode in args.modes:
            for entrant in entrants(WORKLOADS[name], mode)[1:]:
                cold, cached = cold_and_cached(name, entrant, mode == "compiled")
                print(f"{name:12} {entrant:12} {mode:9} {cold:6.1f} s, and {cached:5.1f} s cached", flush=True)


if __name__ == "__main__":
    main()

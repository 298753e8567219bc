"""What a new length, and the checks of each call, cost the host on SmolLM2-135M: `python -m benchmarks.varying`."""

import argparse
import contextlib
import random
import statistics
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.models import llama, tokens
from shardwright.lowering.sizes import Sizes
from shardwright.lowering.transfers import Transfers
from shardwright.runtime.autograd import Run
from shardwright.runtime.entry import EntryPoint

SMOLLM2 = {"hidden": 576, "mlp": 1536, "layers": 30, "heads": 9, "kv_heads": 3, "vocabulary": 49152, "tied": True}
ROWS, LONGEST, LENGTHS = 2, 128, 12
MOST_FOR_LENGTH, MOST_FOR_CHECKS = 0.05, 0.01
# All that a step does for a size, or to check a call.
TIMED = [(EntryPoint, "binding_for"), (Sizes, "__getitem__"), (Transfers, "route"), (Run, "_meet")]


def measure():
    """For each length, the seconds in those and in the whole step, at first and when it comes again."""
    spent = []

    def timed(function):
        def call(*args):
            dist.barrier() if function.__name__ in ("binding_for", "check_backward") else None  # lag is no cost of ours
            start = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - start)
            return result

        return call

    def step(length):
        spent.clear()
        start = time.perf_counter()
        model(**tokens(model, ROWS, length)).loss.backward()
        return sum(spent), time.perf_counter() - start

    with contextlib.ExitStack() as stack:
        for owner, name in TIMED:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        torch.manual_seed(0)
        model = llama(**SMOLLM2)
        model = sw.parallelize(model, kwargs=tokens(model, ROWS, LONGEST))
        step(LONGEST)
        return [(n, step(n), step(n)) for n in random.Random(0).sample(range(64, LONGEST), LENGTHS)]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    found = launch(measure, 2)[0]
    print("| length | host, new, ms | host, again, ms | step, s |\n| ---: | ---: | ---: | ---: |")
    for length, (new, _), (again, whole) in found:
        print(f"| {length} | {1e3 * new:,.1f} | {1e3 * again:.1f} | {whole:.2f} |")
    new = statistics.median(new for _, (new, _), _ in found)
    checks = statistics.median(again / whole for _, _, (again, whole) in found)
    print(f"\nA new length takes a median of {1e3 * new:.1f} ms. The guards and meetings take {checks:.2%} of a step.")
    sys.exit(new > MOST_FOR_LENGTH or checks > MOST_FOR_CHECKS)

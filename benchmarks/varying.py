"""What new lengths cost, and the check that starts each call: `python -m benchmarks.varying`."""

import argparse
import random
import statistics
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from shardwright.runtime.bound import Bound

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.models import llama, tokens
from benchmarks.workloads import SMALL
from shardwright.runtime import runner

ROWS, LENGTHS, FEW = 4, 50, 8
MOST_FOR_LENGTHS, MOST_FOR_CHECK = 1.2, 0.01


def measure(compile):
    torch.manual_seed(0)
    model = llama(**SMALL)
    first, *others = [tokens(model, ROWS, n) for n in (192, *random.Random(0).sample(range(64, 192), FEW + LENGTHS))]
    model = sw.parallelize(model, kwargs=first, compile=compile)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def seconds(action):
        dist.barrier()
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def step(batch):
        return seconds(lambda: (model(**batch).loss.backward(), optimizer.step(), optimizer.zero_grad()))

    step(first)
    with mock.patch.object(runner, "capture", wraps=runner.capture) as capture:
        new, again = zip(*((step(batch), step(batch)) for batch in others), strict=True)
    with mock.patch.object(Bound, "__call__"):  # which leaves all that a call does before its program
        check = statistics.median(seconds(lambda: model(**first)) for _ in range(100))
    ratios = sum(new[FEW:]) / sum(again[FEW:]), sum(new[:LENGTHS]) / sum(again[:LENGTHS])
    return *ratios, capture.call_count, check, statistics.mean(again)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    later, from_start, captures, check, step = launch(measure, 2, parser.parse_args().compile)[0]
    print(f"{LENGTHS} new lengths take {later:.2f} times as long as their steps do again, after the first {FEW}.")
    print(f"With those, they take {from_start:.2f} times as long. {captures} lengths were captured.")
    print(f"The check takes {1e3 * check:.1f} ms, or {check / step:.2%} of the mean step of {step:.2f} s.")
    sys.exit(later > MOST_FOR_LENGTHS or check / step > MOST_FOR_CHECK)

"""What the ranks' meetings cost in a step of SmolLM2-135M's size: `python -m benchmarks.meetings`."""

import argparse
import statistics
import sys
import time

import torch

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.models import llama, tokens
from shardwright.capture import Call
from shardwright.runtime.agreement import check_backward, check_call
from shardwright.runtime.world import World

SMOLLM2 = {"hidden": 576, "mlp": 1536, "layers": 30, "heads": 9, "kv_heads": 3, "vocabulary": 49152, "tied": True}
ROWS, LENGTH, MOST = 2, 128, 0.01


def measure():
    """By the clock, and in CPU time, which other work on the machine disturbs less."""
    torch.manual_seed(0)
    model = llama(**SMOLLM2)
    batch = tokens(model, ROWS, LENGTH)
    world, call = World(), Call(model.forward, (), batch)
    model = sw.parallelize(model, kwargs=batch, recipe={"data": "dp"})

    def meetings():
        check_call(world, "call the model", call, {}, 1)
        check_backward(world, "run backward", [torch.ones(()), None], [True, False], {})

    def seconds(action, repeats):
        found = []
        for _ in range(1 + repeats):
            wall, cpu = time.perf_counter(), time.process_time()
            action()
            found.append((time.perf_counter() - wall, time.process_time() - cpu))
        return [statistics.median(column) for column in zip(*found[1:], strict=True)]

    return seconds(meetings, 200), seconds(lambda: model(**batch).loss.backward(), 3)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    meetings, step = launch(measure, 2)[0]
    for clock, met, stepped in zip(("By the clock", "In CPU time"), meetings, step, strict=True):
        print(f"{clock}, both meetings take {1e3 * met:.2f} ms, or {met / stepped:.3%} of a step of {stepped:.2f} s.")
    sys.exit(meetings[0] / step[0] > MOST)

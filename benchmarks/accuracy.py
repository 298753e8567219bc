"""Predicted against measured step time and peak memory on two ranks: `python -m benchmarks.accuracy`."""

import argparse
import random
import statistics
import sys
import time

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.live import LiveTensors
from benchmarks.models import gpt, llama, tokens

WORKLOADS = {  # a model, its rows and their length
    "Llama, few tokens": (lambda: llama(384, 1024, 3, 6, 2, 8192), 2, 96),
    "Llama, many tokens": (lambda: llama(256, 768, 3, 4, 2, 2048), 8, 192),
    "GPT, long rows": (lambda: gpt(256, 2, 4, 4096), 2, 768),
}
PLANS = ("searched", "data", "fsdp", "tensor")
ROUNDS = 24
TIME_TOLERANCE, BEST_TOLERANCE, MEMORY_TOLERANCE = 0.2, 0.05, 0.1


def measure(workload):
    """Each plan's predicted seconds, its seconds in each round, and its predicted and measured bytes."""
    build, rows, length = WORKLOADS[workload]
    steps, figures, cluster = {}, {}, sw.Cluster.measure(refresh=True)  # the machine's speed drifts
    for name in PLANS:
        model = build()
        batch = tokens(model, rows, length)
        recipe = None if name == "searched" else {name: "x"}
        model = sw.parallelize(model, kwargs=batch, cluster=cluster, recipe=recipe)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step(model=model, optimizer=optimizer, batch=batch):
            dist.barrier()
            start = time.perf_counter()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            return time.perf_counter() - start

        step()
        held = [*model.parameters(), *(x for state in optimizer.state.values() for x in state.values())]
        with LiveTensors() as live:
            step()
        resting = sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in held)
        steps[name], figures[name] = step, [model.plan.step_seconds, model.plan.peak_bytes, resting + live.peak]
    shuffler = random.Random(0)  # the same order on both ranks
    rounds = [{name: steps[name]() for name in shuffler.sample(PLANS, len(PLANS))} for _ in range(ROUNDS)]
    return {name: (seconds, [r[name] for r in rounds], *sizes) for name, (seconds, *sizes) in figures.items()}


def regret(plans):
    """How much slower the predicted best is than the measured best. Speed drifts, so steps of one round are paired."""
    _, chosen, *_ = min(plans.values(), key=lambda row: row[0])
    return max(statistics.median(a / b for a, b in zip(chosen, row[1], strict=True)) for row in plans.values()) - 1


def measure_all():
    return {workload: measure(workload) for workload in WORKLOADS}


def report(link):
    results = launch(measure_all, 2, link=link)[0]
    print(f"\n{link or 'loopback'}\n\n| model | plan | predicted s | measured s | predicted MiB | measured MiB |")
    print("| --- " * 6 + "|")
    for workload, plans in results.items():
        for name, (predicted, measured, expected, peak) in plans.items():
            sizes = f"{expected / 2**20:.0f} | {peak / 2**20:.0f}"
            print(f"| {workload} | {name} | {predicted:.3f} | {min(measured):.3f} | {sizes} |")
    rows = [row for plans in results.values() for row in plans.values()]
    time_error = statistics.median(abs(predicted / min(measured) - 1) for predicted, measured, _, _ in rows)
    memory_error = max(abs(expected / peak - 1) for _, _, expected, peak in rows)
    slower = max(map(regret, results.values()))
    print(
        f"\nMedian error in time {time_error:.0%}. The predicted best is at most {slower:.0%} slower than the measured "
        f"best. Largest error in memory {memory_error:.0%}.",
        flush=True,
    )
    return time_error > TIME_TOLERANCE or slower > BEST_TOLERANCE or memory_error > MEMORY_TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", default=["loopback", "2gbit"], help="a rate needs root and iproute2")
    missed = [report(None if link == "loopback" else link) for link in parser.parse_args().links]
    sys.exit(any(missed))

"""Where the time of Shardwright's step goes: `python -m benchmarks.shares --link 2gbit`.

Each share is the ranks' mean, in the fastest of several profiled steps. Waiting, which includes placing what arrives,
is all that a better schedule could save. Gloo's own threads share the cores, so their time counts towards whatever they
interrupt.
"""

import argparse
import re
import statistics

import torch
import torch.distributed as dist

from benchmarks.launch import launch
from benchmarks.race import RANKS, prepare
from benchmarks.workloads import WORKLOADS, parse_with_workloads

PARTS = {
    "products": r"^aten::(b|add)?mm|^mkldnn",
    "attention": "_attention_for_cpu",
    "sending": "^c10d",
    "waiting": " over ",
    "optimizer": "adamw",
}


def measure(name, compiled, steps):
    step = prepare("shardwright", WORKLOADS[name], compiled)
    step()
    profiles = []
    for _ in range(steps):  # the first generates code, and the profiler's records make the heap grow for a while
        with torch.profiler.profile() as profile:
            dist.barrier()
            seconds, _ = step()
        shares = dict.fromkeys(PARTS, 0.0)
        for event in profile.key_averages():
            if part := next((part for part, pattern in PARTS.items() if re.search(pattern, event.key)), None):
                shares[part] += event.self_cpu_time_total / 1e6 / seconds
        profiles.append((seconds, shares | {"the rest": 1 - sum(shares.values())}))
    return profiles


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--link", help="the rate between the two hosts, such as 2gbit")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--steps", type=int, default=6)
    args = parse_with_workloads(parser, default=["few-tokens", "many-tokens", "long", "smollm2"])
    if args.steps < 2:
        parser.error("--steps must be at least 2, as the first profiled step generates code")
    columns = [*PARTS, "the rest"]
    print("| share of the step |", " | ".join(columns), "|\n| ---", "| ---: " * len(columns) + "|")
    for name in args.workloads:
        ranks = launch(measure, RANKS, name, args.compile, args.steps, link=args.link)
        fastest = min(zip(*ranks, strict=True), key=lambda step: max(seconds for seconds, _ in step))
        means = (statistics.mean(shares[column] for _, shares in fastest) for column in columns)
        print(f"| {name} |", " | ".join(f"{mean:.0%}" for mean in means), "|", flush=True)


if __name__ == "__main__":
    main()

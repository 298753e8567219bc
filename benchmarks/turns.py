"""Shardwright, DDP and tensor parallelism take turns in one pair of processes: `python -m benchmarks.turns`.

A machine's drift then slows the steps of a turn alike, so this tells small gains apart, which the race can't.
"""

import argparse
import statistics

import torch

from benchmarks.launch import launch
from benchmarks.race import OURS, RANKS, entrants, prepare
from benchmarks.workloads import WORKLOADS, parse_with_workloads
from shardwright.ranks.heap import keep_freed_memory
from shardwright.ranks.threads import gloo_in_background

WARM_UP = 2  # turns


def measure(name, turns, ours):
    """By peer, each turn's speed-up."""
    keep_freed_memory()
    workload = WORKLOADS[name]
    peers = [entrant for entrant in entrants(workload, "eager") if entrant in ("ddp", "tp")]
    with gloo_in_background(torch.device("cpu")):
        steps = {entrant: prepare(entrant, workload, False) for entrant in (*peers, ours)}
    times = [{entrant: step()[0] for entrant, step in steps.items()} for _ in range(WARM_UP + turns)][WARM_UP:]
    return {peer: [seconds[peer] / seconds[ours] for seconds in times] for peer in peers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--link", help="the rate between the two hosts, such as 2gbit")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--batch", choices=OURS, default="global")
    args = parse_with_workloads(parser, default=["few-tokens", "many-tokens", "long", "smollm2", "chat", "host"])
    if args.turns < 4:
        parser.error("--turns must be at least 4, to have quartiles")
    print("| workload | best peer | median speed-up | its quartiles |\n| --- | --- | ---: | ---: |")
    for name in args.workloads:
        speedups = launch(measure, RANKS, name, args.turns, OURS[args.batch], link=args.link)[0]
        peer = min(speedups, key=lambda peer: statistics.median(speedups[peer]))
        low, median, high = statistics.quantiles(speedups[peer])
        print(f"| {name} | {peer} | {median:.2f} | {low:.2f}, {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()

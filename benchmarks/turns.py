"""Shardwright and the best peer take turns, step by step, in one pair of processes: `python -m benchmarks.turns`.

A machine's drift then slows both steps of a pair alike, so this tells small gains apart, which the race can't.
"""

import argparse
import statistics

import torch

from benchmarks.launch import launch
from benchmarks.race import BEST_PEERS, RANKS, prepare
from benchmarks.workloads import WORKLOADS
from shardwright.ranks.heap import keep_freed_memory
from shardwright.ranks.threads import gloo_in_background

WARM_UP = 2  # pairs


def measure(name, pairs):
    keep_freed_memory()
    with gloo_in_background(torch.device("cpu")):
        peer, ours = (prepare(entrant, WORKLOADS[name], False) for entrant in (BEST_PEERS[name], "shardwright"))
    return [peer()[0] / ours()[0] for _ in range(WARM_UP + pairs)][WARM_UP:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=BEST_PEERS, default=list(BEST_PEERS))
    parser.add_argument("--link", help="the rate between the two hosts, such as 2gbit")
    parser.add_argument("--pairs", type=int, default=12)
    args = parser.parse_args()
    if args.pairs < 4:
        parser.error("--pairs must be at least 4, to have quartiles")
    print("| workload | peer | median speed-up | its quartiles |\n| --- | --- | ---: | ---: |")
    for name in args.workloads:
        low, median, high = statistics.quantiles(launch(measure, RANKS, name, args.pairs, link=args.link)[0])
        print(f"| {name} | {BEST_PEERS[name]} | {median:.2f} | {low:.2f}, {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()

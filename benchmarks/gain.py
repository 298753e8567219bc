"""Where the gain over a hand-written recipe comes from: `python -m benchmarks.gain`.

The variants share one pair of processes and take turns. The settings for the allocator and for gloo's threads hold for
the whole process, so the peer and the eager step are timed both before and after them.
"""

import argparse
from unittest import mock

import torch

from benchmarks.launch import launch
from benchmarks.overlap import MODES
from benchmarks.race import RANKS, prepare
from benchmarks.workloads import WORKLOADS
from shardwright.comm.group import Group
from shardwright.ranks import world
from shardwright.runtime import entry, model

CPU = torch.device("cpu")
PEERS = {"few-tokens": "tp", "many-tokens": "ddp", "long": "tp", "smollm2": "ddp", "chat": "ddp", "host": "ddp"}


def measure(name, rounds):
    def variant(entrant, compiled=False):
        return prepare(entrant, WORKLOADS[name], compiled)

    def fastest(steps):
        times = [{label: step()[0] for label, step in steps.items()} for _ in range(2 + rounds)]
        return {label: min(each[label] for each in times[2:]) for label in steps}

    def blocking():
        with mock.patch.multiple(Group, **MODES["no overlap"]):
            return eager()

    with mock.patch.object(entry, "keep_freed_memory"), mock.patch.object(world, "gloo_in_background"):
        peer, eager = variant(PEERS[name]), variant("shardwright")
        before = fastest({"the peer": peer, "the plan, with blocking collectives": blocking, "+ the schedule": eager})
    with world.gloo_in_background(CPU):
        pass  # entering changes the existing threads for good
    steps = {"the peer, with the process's settings": peer, "+ the process's settings": eager}
    with mock.patch.object(model, "orders_for_onednn", return_value=()):
        steps["+ Inductor"] = variant("shardwright", compiled=True)
    if world.World().from_first(lambda: model.orders_for_onednn(CPU)):
        steps["+ oneDNN"] = variant("shardwright", compiled=True)
    return before | fastest(steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=PEERS, default=["few-tokens", "many-tokens"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    columns = [launch(measure, RANKS, name, args.rounds)[0] for name in args.workloads]
    print("| seconds a step |", " | ".join(args.workloads), "|\n| ---", "| ---: " * len(columns) + "|")
    for label in dict.fromkeys(label for column in columns for label in column):
        print(f"| {label} |", " | ".join(f"{x[label]:.3f}" if label in x else "" for x in columns), "|")

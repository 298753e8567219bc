"""Measure the ranks that this is started on, alone or under torchrun, and write a cluster file."""

import argparse

from shardwright.cli.options import output_file
from shardwright.cost.cluster import Cluster
from shardwright.ranks.world import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=output_file, default="cluster.toml", metavar="FILE", help="(default: cluster.toml)"
    )


def run(arguments: argparse.Namespace) -> None:
    world = World()
    cluster = Cluster.measure(refresh=True)
    world.from_first(lambda: cluster.save(arguments.out))
    if world.rank == 0:
        print(f"Wrote {arguments.out}:\n\n{arguments.out.read_text(encoding='utf-8')}")
        if cluster.devices_per_host == 1:
            print("With one rank on a host, `link` is a stand-in. Start several with torchrun to measure it.")

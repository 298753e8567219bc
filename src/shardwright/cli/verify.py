"""Run a model sharded and whole on this machine, and compare every output, gradient and buffer."""

import argparse
import contextlib
import functools
import io
import os
import sys
from typing import Any

import torch

from shardwright.api.verify import verify
from shardwright.cli.launch import launch
from shardwright.cli.models import Example, load_example
from shardwright.cli.options import add_model_arguments, load_cluster, plan_options, up_to
from shardwright.errors import ShardwrightError
from shardwright.limits import MAX_RANKS
from shardwright.ranks.world import World

DEFAULT_RANKS, MAX_LOCAL_RANKS, DEFAULT_SEQ = 4, 64, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=up_to(MAX_RANKS), help=f"processes to start (default: the mesh's size, or {DEFAULT_RANKS})")
    add_model_arguments(parser, batch="one a rank", seq=str(DEFAULT_SEQ))
    add("--cluster", metavar="NAME_OR_FILE", help="plan as if the ranks were one of its hosts (default: measured)")
    add("--tolerance", type=float, help="the largest relative error allowed (default: 1e-3, or 0.1 in 16 bits)")


def run(arguments: argparse.Namespace) -> None:
    options = plan_options(arguments) | {"tolerance": arguments.tolerance}
    ranks = arguments.ranks or (arguments.mesh.size if arguments.mesh else DEFAULT_RANKS)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ShardwrightError("verify starts its own ranks. Run it without torchrun, or call sw.verify in a script.")
    if ranks > MAX_LOCAL_RANKS:
        raise ShardwrightError(f"Each of {ranks} ranks would hold the whole model here. Use at most {MAX_LOCAL_RANKS}.")
    if arguments.mesh and arguments.mesh.size != ranks:
        raise ShardwrightError(f"{arguments.mesh} has {arguments.mesh.size} ranks, and --ranks is {ranks}. Drop one.")
    if arguments.cluster:
        options["cluster"] = load_cluster(arguments.cluster, 1, ranks)
    sizes = {"batch": arguments.batch, "seq": arguments.seq}
    print(launch(ranks, functools.partial(_on_each_rank, arguments.model, sizes, options)), end="")


def _on_each_rank(model: str, sizes: dict[str, int | None], options: dict[str, Any]) -> str:
    def load() -> Example:
        torch.manual_seed(0)  # every rank must draw the same batch
        with contextlib.redirect_stdout(sys.stderr):
            return load_example(model, sizes, (world.size, DEFAULT_SEQ), "cpu")

    with contextlib.redirect_stderr(io.StringIO()):  # a refusal is to be the only line there
        world = World()
    example = world.together(load)
    with contextlib.redirect_stdout(io.StringIO()) as verdict:
        verify(example.model, example.args, example.kwargs, **options)
    return f"Ran {world.size} ranks on the {'GPUs' if world.device.type == 'cuda' else 'CPU'}. {verdict.getvalue()}"

"""A Wan block's step under Ulysses on two hosts: with overlap, without it, and with no communication.

    python -m benchmarks.overlap        # needs root, iproute2 and two idle cores

The hosts are network namespaces. Their link is slowed until an exchange takes as long as one projection. Noise only
adds time, so the three take turns and each one's fastest step counts.
"""

import argparse
import contextlib
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwright as sw
from benchmarks.launch import launch
from shardwright.comm.group import Group
from shardwright.cost.specs import Device, Link

RANKS, TEXT_TOKENS, HEAD_WIDTH = 2, 16, 64
LEAST_HIDDEN = 0.5


class WanBlock(nn.Module):
    """Self-attention with Q/K norm across heads, cross-attention to text and an MLP, with a loss."""

    def __init__(self, hidden: int) -> None:
        from diffusers.models.transformers.transformer_wan import WanTransformerBlock

        super().__init__()
        self.block = WanTransformerBlock(hidden, 4 * hidden, hidden // HEAD_WIDTH, cross_attn_norm=True)

    def forward(self, x: Tensor, text: Tensor, modulation: Tensor) -> Tensor:
        return self.block(x, text, modulation, None).square().mean()


def blocking(start: Callable[..., Any]) -> Callable[..., Any]:
    def start_and_wait(*args: Any) -> list[Any]:
        for work in start(*args):
            work.wait()
        return []

    return start_and_wait


def receive_zeros(group: Group, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> list[Any]:
    """Whatever lay in the buffers might be denormal, and slow the products."""
    for buffer in receives.values():
        buffer.zero_()
    return []


MODES: dict[str, dict[str, Any]] = {
    "overlap": {},
    "no overlap": {"exchange": blocking(Group.exchange), "all_reduce": blocking(Group.all_reduce)},
    "no communication": {"exchange": receive_zeros, "all_reduce": lambda *args: []},
}


def measure(shape: tuple[int, int, int], flops: float, bandwidth: float, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    rows, _, hidden = shape
    inputs = torch.randn(shape), torch.randn(rows, TEXT_TOKENS, hidden), torch.randn(rows, 6, hidden)
    link = Link(bandwidth, 1e-4)
    cluster = sw.Cluster(RANKS, 1, Device(flops, 1 << 40, 1e10), link, link)
    model = sw.parallelize(WanBlock(hidden), inputs, mesh=sw.Mesh(sp=RANKS), recipe={"ulysses": "sp"}, cluster=cluster)
    fastest = dict.fromkeys(MODES, float("inf"))
    for _ in range(rounds):
        for mode, patches in MODES.items():
            with mock.patch.multiple(Group, **patches) if patches else contextlib.nullcontext():
                model.zero_grad()
                dist.barrier()
                start = time.perf_counter()
                model(*inputs).backward()
                dist.barrier()
                fastest[mode] = min(fastest[mode], time.perf_counter() - start)
    return fastest


def projection_seconds(tokens: int, hidden: int) -> float:
    torch.set_num_threads(1)
    x, weight = torch.randn(tokens, hidden), torch.randn(hidden, hidden)
    return min(timeit.repeat(lambda: x @ weight.T, number=1, repeat=10))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--hidden", type=int, default=512, help=f"a multiple of {RANKS * HEAD_WIDTH}")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    tokens = args.rows * args.length // RANKS
    seconds = projection_seconds(tokens, args.hidden)
    bandwidth = 4 * tokens * args.hidden * (RANKS - 1) / RANKS / seconds
    shape, flops = (args.rows, args.length, args.hidden), 2 * tokens * args.hidden**2 / seconds
    fastest = launch(measure, RANKS, shape, flops, bandwidth, args.rounds, link=f"{round(8 * bandwidth)}bit")[0]

    print("{} rows of {} tokens, hidden size {},".format(*shape), f"over {8 * bandwidth / 1e9:.2f} Gbit/s.\n")
    print("| | step, ms | communication that shows, ms |\n| --- | ---: | ---: |")
    exposed = {mode: step - fastest["no communication"] for mode, step in fastest.items()}
    for mode, step in fastest.items():
        print(f"| {mode} | {1e3 * step:.0f} | {1e3 * exposed[mode]:.0f} |")
    hidden = 1 - exposed["overlap"] / exposed["no overlap"]
    met = exposed["no overlap"] > 0 and hidden >= LEAST_HIDDEN
    print(f"\nOverlap hides {hidden:.0%}. Target: {LEAST_HIDDEN:.0%}.", "Met." if met else "Missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())

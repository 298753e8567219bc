"""What the parts of the GPU check share: their sizes, their batches and their tables."""

import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.models import llama, tokens


class Job(NamedTuple):
    sizes: tuple[int, ...]  # of the Llama
    rows: int  # for each rank
    length: int
    mask: str = "none"  # or "padded", or "packed"
    compile: bool = False
    local: bool = False  # whether each rank calls the model on its own rows

    def __str__(self):
        return (
            f"{self.rows} × {self.length:,}, mask: {self.mask}" + ", compiled" * self.compile + ", local" * self.local
        )

    def make(self, dtype):
        """The model and the whole batch, the same on every rank."""
        torch.manual_seed(0)
        with device():
            model = llama(*self.sizes).to(dtype)
        batch = tokens(model, self.rows * dist.get_world_size(), self.length)
        ids, places = batch["input_ids"], torch.arange(self.length, device=device())
        if self.mask == "padded":
            kept = places < torch.linspace(self.length // 2, self.length, len(ids), device=device())[:, None]
            batch |= {"attention_mask": kept.long(), "labels": ids.masked_fill(~kept, -100)}
        if self.mask == "packed":
            batch["position_ids"] = (places % min(700, self.length // 3)).repeat(len(ids), 1)
        return model, batch


class Row(NamedTuple):
    cells: dict[str, str]
    missed: str = ""  # the targets


def device():
    return torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else torch.device("cpu")


def own_rows(batch):
    return {name: x.chunk(dist.get_world_size())[dist.get_rank()] for name, x in batch.items()}


def synchronize():
    if device().type == "cuda":
        torch.cuda.synchronize()


def best_seconds(action, repeats):
    """Of the slowest rank, after a call to warm up. Calls are timed in threes, so that the host can run ahead."""
    action()
    seconds = []
    for _ in range(repeats):
        dist.all_reduce(torch.zeros(1, device=device()))
        synchronize()
        start = time.perf_counter()
        for _ in range(3):
            action()
        synchronize()
        seconds.append((time.perf_counter() - start) / 3)
    slowest = torch.tensor(seconds, device=device())
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.min().item()


def largest_error(actual, expected):
    """Of any tensor, relative to its length. NaN if any is."""
    return torch.stack([(a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]).max().item()

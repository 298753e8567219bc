"""What a branch on a value costs under batch="local", when it is in the model's root: `python -m benchmarks.fallback`.

The model with the branch and the one without take turns in one pair of processes.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.workloads import WORKLOADS

NAMES, WARM_UP, TURNS, MOST = ("few-tokens", "many-tokens", "deep"), 2, 10, 1.1


class Root(nn.Module):
    def __init__(self, model, branches):
        super().__init__()
        self.model, self.branches = model, branches

    def forward(self, **batch):
        loss = self.model(**batch).loss
        return loss / 2 if self.branches and loss > 1000 else loss


def stepper(name, branches):
    job = WORKLOADS[name].make()
    batch = {key: x.chunk(dist.get_world_size())[dist.get_rank()] for key, x in job.batch.items()}
    model = sw.parallelize(Root(job.model, branches), kwargs=batch, batch="local")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        dist.barrier()
        start = time.perf_counter()
        model(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start

    return step


def measure(name):
    with_branch, without = stepper(name, True), stepper(name, False)
    return [with_branch() / without() for _ in range(WARM_UP + TURNS)][WARM_UP:]


def main():
    print("| workload | a step's time over that without the branch | its quartiles |\n| --- | ---: | ---: |")
    medians = []
    for name in NAMES:
        low, median, high = statistics.quantiles(launch(measure, 2, name)[0])
        medians.append(median)
        print(f"| {name} | {median:.2f} | {low:.2f}, {high:.2f} |", flush=True)
    return int(max(medians) > MOST)


if __name__ == "__main__":
    sys.exit(main())

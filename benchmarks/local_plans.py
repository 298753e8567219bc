"""The one line's forecast beside that of the same tokens as one batch: `python -m benchmarks.local_plans`.

It fails if a rank's own batch is predicted to be over 3% slower, or takes over half as long again to plan.
"""

import sys
import time

from torch import nn

import shardwright as sw
from benchmarks.models import on_meta, tokens
from benchmarks.planning import in_fresh_process

SLOWER, LONGER = 1.03, 1.5
# The model, the hosts of eight H100s, the length of each rank's row, and whether its logits are returned.
CASES = [
    ("llama3/8b", 8, 8192, True),
    ("llama3/70b", 32, 8192, True),
    ("llama3/405b", 128, 8192, True),
    ("llama3/8b", 2, 131072, False),
    ("llama3/8b", 2, 131072, True),
    ("experts/qwen3-30b-a3b", 4, 8192, True),
]


class OnlyLoss(nn.Module):
    """As a trainer calls a model."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).loss


def forecast(name, hosts, length, has_logits, batch):
    """The seconds of a step and of planning."""
    model, cluster = on_meta(name), sw.Cluster.preset("h100", hosts=hosts)
    inputs, start = tokens(model, 1 if batch == "local" else cluster.size, length), time.process_time()
    model = model if has_logits else OnlyLoss(model)
    plan = sw.plan(model, kwargs=inputs, batch=batch, cluster=cluster, precision="bf16")
    return plan.step_seconds, time.process_time() - start


def main():
    print("| model | GPUs | tokens a rank | returns | step, s | against global | planning, s | against global |")
    print("| --- " * 8 + "|")
    missed = False
    for case in CASES:
        (name, hosts, length, has_logits), whole = case, in_fresh_process(forecast, *case, "global")
        step, planning = in_fresh_process(forecast, *case, "local")
        slower, longer, returns = step / whole[0], planning / whole[1], "logits too" if has_logits else "its loss"
        figures = f"{step:.2f} | {slower:.3f} | {planning:.1f} | {longer:.2f}"
        print(f"| {name} | {8 * hosts} | {length:,} | {returns} | {figures} |", flush=True)
        missed |= slower > SLOWER or longer > LONGER
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""The loss and every gradient under a plan, against the plain model in float32 on the same device."""

import copy

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.gpu.common import Row, device, largest_error, own_rows

FLOAT32 = 1e-4
BF16 = 2.0  # times the error of the plain model in bfloat16


def casting(precision):
    return torch.autocast(device().type, torch.bfloat16, enabled=precision == "autocast")


def loss_and_gradients(model, batch, precision=None, averages=False):
    """It `averages` the gradients over the ranks, as DDP would."""
    with casting(precision):
        loss = model(**batch).loss
    loss.backward()
    grads = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
    loss, *grads = (x.detach().flatten().float() for x in (loss, *grads))
    for grad in grads if averages else ():
        dist.all_reduce(grad.div_(dist.get_world_size()))
    return [loss, *grads]


def parity(cases):
    """Each case is a job, a recipe's style or None, and a precision: None, "bf16" or "autocast"."""
    rows = []
    for job, style, precision in cases:
        plain, batch = job.make(torch.float32)
        rounded, model = copy.deepcopy(plain).bfloat16(), copy.deepcopy(plain)
        batch = own_rows(batch) if job.local else batch
        expected, limit = loss_and_gradients(plain, batch, averages=job.local), FLOAT32
        if precision:
            limit = BF16 * largest_error(loss_and_gradients(rounded, batch, averages=job.local), expected)
        options = {"recipe": {style: "ranks"} if style else None, "micro_batches": 2 if style == "pipeline" else None}
        options |= {"batch": "local" if job.local else "global", "precision": "bf16" if precision == "bf16" else None}
        with casting(precision):
            model = sw.parallelize(model, kwargs=batch, **options, compile=job.compile)
        error = torch.tensor(largest_error(loss_and_gradients(model, batch, precision), expected), device=device())
        dist.all_reduce(error.nan_to_num_(torch.inf), dist.ReduceOp.MAX)
        cells = {"batch": str(job), "plan": style or "searched", "precision": precision or "float32"}
        figures = {"error": f"{error.item():.1e}", "limit": f"{limit:.1e}"}
        rows.append(Row(cells | figures, "" if error <= limit else "parity"))
    return rows

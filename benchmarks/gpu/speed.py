"""A step's time and memory in bfloat16, against the plan's forecast and against PyTorch's own ways."""

import gc
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from benchmarks.gpu.common import Row, best_seconds, device, own_rows
from benchmarks.live import LiveTensors

SLOWEST, TIME_TOLERANCE, MEMORY_TOLERANCE = 0.97, 0.2, 0.1


def prepare(entrant, job):
    model, batch = job.make(torch.bfloat16 if device().type == "cuda" else torch.float32)
    if entrant == "Shardwright":
        return sw.parallelize(model, kwargs=batch, compile=job.compile), batch
    for layer in model.model.layers if job.compile else ():
        layer.compile()
    if entrant == "FSDP2":
        mesh = init_device_mesh(device().type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    if entrant == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return model, own_rows(batch)


def peak_and_waits(step, optimizer):
    """The most bytes in use during a step, and how often the host waits for a GPU."""
    if device().type == "cpu":
        held = [x for weight, state in optimizer.state.items() for x in (weight, *state.values())]
        with LiveTensors() as live:
            step()
        return live.peak + sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in held), 0
    torch.cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    return torch.cuda.max_memory_allocated(), sum("called a synchronizing" in str(one.message) for one in caught)


def measure(entrant, job, repeats):
    """The seconds, the bytes and the waits, and the plan if there is one."""
    gc.collect()
    before = torch.cuda.memory_allocated() if device().type == "cuda" else 0
    model, batch = prepare(entrant, job)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds, (peak, waits) = best_seconds(step, repeats), peak_and_waits(step, optimizer)
    forecast = (model.plan.step_seconds, model.plan.peak_bytes) if entrant == "Shardwright" else None
    return seconds, peak - before, waits, forecast


def speed(jobs, repeats):
    rows, rivals = [], ["DDP", "FSDP2"] if dist.get_world_size() > 1 else ["plain"]
    for job in jobs:
        results = {entrant: measure(entrant, job, repeats) for entrant in (*rivals, "Shardwright")}
        best = min(results[rival][0] for rival in rivals)
        for entrant, (seconds, peak, waits, forecast) in results.items():
            cells = {"batch": str(job), "entrant": entrant, "ms": f"{seconds * 1e3:.1f}"}
            cells |= {"speed": f"{best / seconds:.2f}", "GiB": f"{peak / 2**30:.2f}", "host waits": str(waits)}
            missed = {}
            if forecast:
                cells |= {"forecast ms": f"{forecast[0] * 1e3:.1f}", "forecast GiB": f"{forecast[1] / 2**30:.2f}"}
                missed["speed"] = best / seconds < SLOWEST
                missed["time forecast"] = abs(forecast[0] / seconds - 1) > TIME_TOLERANCE
                missed["memory forecast"] = abs(forecast[1] / peak - 1) > MEMORY_TOLERANCE
            rows.append(Row(cells, ", ".join(target for target, is_missed in missed.items() if is_missed)))
    return rows

"""A program's forward and backward on full rows, captured as one CUDA graph and replayed on other tokens."""

from unittest import mock

import torch

import shardwright as sw
from benchmarks.gpu.attention import TOLERANCE
from benchmarks.gpu.common import Row, best_seconds, device, largest_error
from shardwright.runtime.executable import Executable


def generated_step(model, batch):
    """The generated functions alone, without the hosts' meetings. The outputs serve as their own gradients."""
    with mock.patch.object(Executable, "forward", autospec=True, side_effect=Executable.forward) as spy:
        model(**batch)
    program, seed, shardings, tensors, _ = spy.call_args.args

    @torch.no_grad()
    def step():
        outputs, saved, _ = program.forward(seed, shardings, tensors)
        seeds = [x.clone() if index in program.differentiable else None for index, x in enumerate(outputs)]
        return [*outputs, *program.backward(saved, seeds).values()]

    return step


def replay(job, style, repeats):
    model, batch = job.make(torch.bfloat16)
    batch.pop("labels")  # which a program reads on the host
    step = generated_step(sw.parallelize(model, kwargs=batch, recipe={style: "ranks"}), batch)
    eager, graph = best_seconds(step, repeats), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog goes on asking the device
        found = step()
    batch["input_ids"].add_(1).remainder_(job.sizes[-1])
    graph.replay()
    error = largest_error(*([x.float() for x in each] for each in (found, step())))
    cells = {"batch": str(job), "plan": style, "ms": f"{eager * 1e3:.1f}"}
    cells |= {"replayed ms": f"{best_seconds(graph.replay, repeats) * 1e3:.1f}", "difference": f"{error:.1e}"}
    return Row(cells, "" if error <= TOLERANCE else "parity")


def graphs(styles, job, repeats):
    if device().type != "cuda":
        return [Row({"skipped": "A CPU has no graphs."})]
    return [replay(job, style, repeats) for style in styles]

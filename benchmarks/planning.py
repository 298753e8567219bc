"""How long planning takes, and how its predictions compare with published runs: `python -m benchmarks.planning`."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import shardwright as sw
from benchmarks.models import gpt, on_meta, tokens

TURNS = 3
# The model, the hosts of eight H100s, the rows of 8,192 tokens, the options, and the most units and gigabytes allowed.
SPEED = [
    ("llama3/8b", 8, 64, {"mesh": sw.Mesh(dp=8, tp=8)}, 1, 1.5),
    ("llama3/8b", 128, 1024, {"mesh": sw.Mesh(dp=128, tp=8)}, 3, 1.5),
    ("llama3/8b", 8, 64, {}, None, None),
    ("llama3/8b", 128, 1024, {}, None, None),
    ("llama3/405b", 128, 1024, {}, 4, 3),
    ("llama3/405b", 2048, 2048, {}, 5, 3),
    ("experts/qwen3-30b-a3b", 4, 32, {}, 5, 3),
    ("experts/mixtral-8x7b", 8, 64, {}, 5, 3),
    ("experts/deepseek-v3", 32, 256, {}, 10, 3),
]


def export_seconds():
    model = on_meta("llama3/8b")
    start = time.process_time()
    torch.export.export(model, (), tokens(model, 8, 8192), strict=False)
    return time.process_time() - start


def plan_seconds(size, hosts, rows, options):
    model, cluster = on_meta(size), sw.Cluster.preset("h100", hosts=hosts)
    start = time.process_time()
    plan = sw.plan(model, kwargs=tokens(model, rows, 8192), cluster=cluster, precision="bf16", **options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, plan


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def speed():
    """Noise only adds time, so the unit and the first row, which is nearest its target, take turns at their best."""
    turns = [(in_fresh_process(export_seconds), in_fresh_process(plan_seconds, *SPEED[0][:4])) for _ in range(TURNS)]
    unit, first = min(unit for unit, _ in turns), min((run for _, run in turns), key=lambda run: run[0])
    missed = False
    print(f"One unit, a torch.export of Llama 3 8B, took {unit:.1f} s of CPU time.\n")
    print("| model | GPUs | mesh | seconds | units | peak GB | predicted step, s |\n" + "| --- " * 7 + "|")
    for row, (size, hosts, rows, options, most_units, most_gigabytes) in enumerate(SPEED):
        seconds, gigabytes, plan = in_fresh_process(plan_seconds, size, hosts, rows, options) if row else first
        how = f"{plan.mesh}, {'given' if options else 'searched'}"
        figures = f"{seconds:.1f} | {seconds / unit:.1f} | {gigabytes:.2f} | {plan.step_seconds:.3f}"
        print(f"| {size} | {8 * hosts} | {how} | {figures} |", flush=True)
        missed |= bool(most_units) and (seconds / unit > most_units or gigabytes > most_gigabytes)
    return missed


def published():
    """Sources: pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md; NVIDIA/Megatron-LM, README;
    NVIDIA-NeMo/Automodel, docs/performance-summary.mdx; The Llama 3 Herd of Models, table 4."""
    model, cluster = on_meta("llama3/8b"), sw.Cluster.preset("h100-96gb")
    options = {"cluster": cluster, "precision": "bf16", "recipe": {"fsdp": "dp"}}
    # The run's recomputation is given by the memory that it took.
    titan = sw.plan(model, kwargs=tokens(model, 16, 8192), memory="82.4GiB", **options)

    hidden, layers, vocabulary, rows, length = 4096, 30, 131072, 192, 4096
    with torch.device("meta"):
        model = gpt(hidden, layers, 32, vocabulary)
    options |= {"cluster": sw.Cluster.preset("h100", hosts=12), "recipe": {"data": "dp", "tensor": "tp"}}
    megatron = sw.plan(model, kwargs=tokens(model, rows, length), mesh=sw.Mesh(dp=48, tp=2), **options)
    # Three times the forward's products, with causal attention counted at half.
    flops = 6 * rows * length * hidden * (layers * (12 * hidden + length) + vocabulary)

    # One of the run's 16 micro-batches, with the whole of the optimizer's step.
    model = on_meta("experts/qwen3-30b-a3b")
    options |= {"cluster": sw.Cluster.preset("h100"), "recipe": {"fsdp": "ep", "expert": "ep"}}
    experts = sw.plan(model, kwargs=tokens(model, 32, 4096), **options)

    model, mesh = on_meta("llama3/405b"), sw.Mesh(dp=64, pp=16, tp=8)
    options |= {"cluster": sw.Cluster.preset("h100", hosts=1024), "mesh": mesh, "recompute": "none"}
    options["recipe"] = {"fsdp": "dp", "pipeline": "pp", "tensor": "tp"}
    herd = sw.plan(model, kwargs=tokens(model, 2048, 8192), **options)
    weights = model.num_parameters(exclude_embeddings=True)
    herd_flops = 6 * 2048 * 8192 * (weights + 126 * 16384 * 8192) / mesh.size

    runs = [
        ("Llama 3.1 8B, FSDP on 8 H100s, eager, tokens/s/GPU", 5762, 2 * 8192 / titan.step_seconds, 0.15),
        ("GPT 7.1B, tensor 2 x data 48, TFLOP/s/GPU", 466, flops / 96 / megatron.step_seconds / 1e12, 0.15),
        ("Qwen3-30B-A3B, FSDP and experts on 8 H100s, tokens/s/GPU", 12040, 4 * 4096 / experts.step_seconds, 0.25),
        (
            "Llama 3 405B, tensor 8 x pipeline 16 x FSDP 64, TFLOP/s/GPU",
            430,
            herd_flops / herd.step_seconds / 1e12,
            0.2,
        ),
    ]
    print("\n| run | published | predicted | error |\n| --- | --- | --- | --- |")
    for name, figure, predicted, _ in runs:
        print(f"| {name} | {figure:,} | {predicted:,.0f} | {predicted / figure - 1:+.0%} |")
    return any(abs(predicted / figure - 1) > tolerance for _, figure, predicted, tolerance in runs)


if __name__ == "__main__":
    sys.exit(speed() | published())

"""Hand-written training loops with batch="local", in steps that take turns with DDP's: `python -m benchmarks.loops`.

In `documents` each rank has one row, of a log-normal length, and in `padded` eight shorter ones. `pretrain` and
`experts` accumulate full rows. It fails if a step's gradient norm differs from DDP's.
"""

import argparse
import contextlib
import random
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from benchmarks.launch import launch
from shardwright.ranks.heap import keep_freed_memory
from shardwright.ranks.threads import gloo_in_background

RANKS, WARM_UP, WORDS, TOLERANCE = 2, 3, 2048, 2e-3
CALLS = {"documents": 1, "padded": 1, "pretrain": 4, "experts": 2}  # in a step
SIZES = {"hidden_size": 384, "intermediate_size": 1344, "num_hidden_layers": 6, "vocab_size": WORDS, "use_cache": False}
HEADS = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192}


def build(job):
    import transformers

    torch.manual_seed(0)
    if job == "experts":
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **HEADS, **EXPERTS))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))


def padded_batch(draw):
    lengths = torch.tensor([[min(512, round(128 * draw.lognormvariate(0, 0.6)))] for _ in range(8)])
    mask = torch.arange(lengths.max()) < lengths
    ids = torch.tensor(draw.choices(range(WORDS), k=mask.numel())).view(mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def batches(job, draw):
    if job == "padded":
        return [padded_batch(draw)]
    lengths = [min(3072, round(900 * draw.lognormvariate(0, 0.6))) if job == "documents" else 256] * CALLS[job]
    rows = (torch.tensor([draw.choices(range(WORDS), k=length)]) for length in lengths)
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def step(model, optimizer, calls):
    """Its seconds, and its gradient's norm."""
    dist.barrier()
    start = time.perf_counter()
    for inputs in calls:
        with contextlib.nullcontext() if inputs is calls[-1] else model.no_sync():
            (model(**inputs).loss / len(calls)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
    return time.perf_counter() - start, norm


def measure(job, turns):
    """For each turn, DDP's step and Shardwright's."""
    keep_freed_memory()
    draw = random.Random(dist.get_rank())
    steps = [batches(job, draw) for _ in range(WARM_UP + turns)]
    with gloo_in_background(torch.device("cpu")):
        theirs = DistributedDataParallel(build(job), gradient_as_bucket_view=True, process_group=dist.new_group())
    models = theirs, sw.parallelize(build(job), kwargs=steps[0][0], batch="local")
    optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True) for model in models]
    return [[step(*pair, calls) for pair in zip(models, optimizers, strict=True)] for calls in steps][WARM_UP:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(CALLS), help=f"of {', '.join(CALLS)}")
    parser.add_argument("--link", help="the rate between the two hosts, such as 1gbit")
    parser.add_argument("--turns", type=int, default=12)
    args, worst = parser.parse_args(), 0.0
    if unknown := set(args.jobs) - set(CALLS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    for job in args.jobs:
        turns = launch(measure, RANKS, job, args.turns, link=args.link)[0]
        theirs, ours = (sum(seconds for seconds, _ in column) for column in zip(*turns, strict=True))
        worst = max(worst, *(abs(own / expected - 1) for (_, expected), (_, own) in turns))
        print(f"{job:10} takes {ours:.2f} s against DDP's {theirs:.2f} s: {theirs / ours:.2f} times its speed")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

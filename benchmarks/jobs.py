"""TRL's trainers on SmolLM2-135M-Instruct, with sw.attach and under DDP, from the built trainer to the last step.

    python -m benchmarks.jobs sft lora dpo grpo
    python -m benchmarks.jobs dpo --pairs trl-lib/ultrafeedback_binarized

The texts are paragraphs of Python's language reference: one is a prompt, the next is its answer, and the one after is
rejected. `--pairs` takes a data set of real preferences from the hub. Both entrants get fresh one-thread ranks, empty
caches and the same settings for the allocator, and Shardwright's time includes measuring the machine and planning.
The entrants take turns to go first, as a machine's speed drifts. It fails if Shardwright is slower over all rounds, or
if a step's gradient norm differs by more than 0.5%. For GRPO only the first counts, as rounding may change a sample.
"""

import argparse
import os
import sys
import tempfile
import time
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.launch import launch
from shardwright.ranks.heap import keep_freed_memory

MODEL, RANKS, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 5e-3
JOBS, ENTRANTS = ("sft", "lora", "dpo", "grpo"), ("ddp", "shardwright")
COLUMNS = {"sft": ("prompt", "completion"), "dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt",)}


def examples(kind):
    parts = [" ".join(part.split()) + "\n" for topic in topics.values() for part in topic.split("\n\n")]
    parts = [part for part in parts if 60 < len(part) < 600]
    return [dict(zip(COLUMNS[kind], parts[start:], strict=False)) for start in range(0, 600, 3)]


def build(job, args, folder):
    import datasets
    import peft
    import transformers
    import trl

    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    settings = {
        "max_steps": args["steps"],
        "per_device_train_batch_size": args["rows"],
        "activation_checkpointing": args["checkpointing"],
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    rows = datasets.Dataset.from_list(examples(job.replace("lora", "sft")))
    if job == "dpo":
        rows = datasets.load_dataset(args["pairs"], split="train[:200]") if args["pairs"] else rows
        return trl.DPOTrainer(model(), model(), trl.DPOConfig(folder, **settings), train_dataset=rows)
    if job == "grpo":
        config = trl.GRPOConfig(folder, **settings, num_generations=args["rows"], max_completion_length=32)
        return trl.GRPOTrainer(model(), lambda completions, **_: [-len(x) / 100 for x in completions], config, rows)
    adapters = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM") if job == "lora" else None
    return trl.SFTTrainer(model(), trl.SFTConfig(folder, **settings), train_dataset=rows, peft_config=adapters)


def train(job, entrant, args):
    """The seconds in all, and each step's gradient norm."""
    keep_freed_memory()  # Shardwright does so by itself
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        trainer = build(job, args, folder)
        os.environ["XDG_CACHE_HOME"] = folder
        dist.barrier()
        start = time.perf_counter()
        if entrant == "shardwright":
            sw.attach(trainer)
        trainer.train()
        dist.barrier()
        norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
        return time.perf_counter() - start, norms[:1] if job == "grpo" else norms


def race(job, args):
    """Whether it is faster, and right."""
    seconds, norms = dict.fromkeys(ENTRANTS, 0.0), {entrant: [] for entrant in ENTRANTS}
    for entrant in (entrant for turn in range(args.rounds) for entrant in ENTRANTS[:: -1 if turn % 2 else 1]):
        with mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
            taken, curve = launch(train, RANKS, job, entrant, vars(args))[0]
        seconds[entrant] += taken
        norms[entrant] += curve
        print(f"{job:5} {entrant:12} {taken:6.1f} s for {args.steps} steps", flush=True)
    speed = seconds["ddp"] / seconds["shardwright"]
    difference = max(abs(ours / theirs - 1) for theirs, ours in zip(*norms.values(), strict=True))
    print(f"{job:5} has {speed:.2f} times DDP's speed. The norms differ by at most {difference:.1e} of DDP's.")
    return speed >= 1 and difference <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rows", type=int, default=4, help="in each rank's batch")
    parser.add_argument("--pairs", help="a data set of preferences, for dpo")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=False, help="on in TRL")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    return int(not all([race(job, args) for job in args.jobs]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())

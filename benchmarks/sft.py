"""TRL's SFTTrainer on SmolLM2-135M-Instruct, with sw.attach and under DDP, from the built trainer to the last step.

    python -m benchmarks.sft

The chats are Python's language reference, as questions and answers. Both entrants get fresh one-thread ranks, empty
caches and the same settings for the allocator, and Shardwright's time includes measuring the machine and planning.
The entrants take turns to go first, as a machine's speed drifts. It fails if Shardwright is slower over all rounds, or
if a step's loss differs by more than 0.1%.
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

MODEL, RANKS, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 1e-3
ENTRANTS = "ddp", "shardwright"


def chats():
    return [
        [{"role": "user", "content": f"Tell me about {name} in Python."}, {"role": "assistant", "content": part}]
        for name, topic in topics.items()
        for part in topic.split("\n\n")[1:7]
    ]


def train(entrant, args):
    """The seconds in all, those before the first step began, and each step's loss."""
    import datasets
    import transformers
    import trl

    keep_freed_memory()  # Shardwright does so by itself
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder,
            max_steps=args["steps"],
            max_length=args["length"],
            per_device_train_batch_size=args["rows"],
            activation_checkpointing=args["checkpointing"],
            learning_rate=5e-5,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        trainer = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_dict({"messages": chats()}))
        os.environ["XDG_CACHE_HOME"] = folder
        dist.barrier()
        start = time.perf_counter()
        if entrant == "shardwright":
            sw.attach(trainer)
        attached = time.perf_counter()
        trainer.train()
        dist.barrier()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return time.perf_counter() - start, attached - start, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--rows", type=int, default=1, help="in each rank's batch")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True, help="TRL's default")
    args = parser.parse_args()
    seconds, losses = dict.fromkeys(ENTRANTS, 0.0), {entrant: [] for entrant in ENTRANTS}
    for entrant in (entrant for turn in range(args.rounds) for entrant in ENTRANTS[:: -1 if turn % 2 else 1]):
        with mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
            taken, planning, curve = launch(train, RANKS, entrant, vars(args))[0]
        seconds[entrant] += taken
        losses[entrant] += curve
        print(
            f"{entrant:12} {taken:6.1f} s for {args.steps} steps, of which {planning:4.1f} s in attach; "
            f"the loss goes from {curve[0]:.4f} to {curve[-1]:.4f}",
            flush=True,
        )
    ratio = seconds["shardwright"] / seconds["ddp"]
    difference = max(abs(ours / theirs - 1) for theirs, ours in zip(*losses.values(), strict=True))
    print(f"Shardwright takes {ratio:.2f} times DDP's time. The losses differ by at most {difference:.1e} of DDP's.")
    return int(ratio > 1 or not difference <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())

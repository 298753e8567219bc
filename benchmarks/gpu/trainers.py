"""Whole jobs of TRL's trainers with bf16=True: under DDP, under FSDP2, and with sw.attach and no other option."""

import contextlib
import copy
import gc
import importlib.util
import io
import os
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import shardwright as sw
from benchmarks.gpu.common import Row, device, synchronize
from benchmarks.gpu.speed import SLOWEST
from benchmarks.models import llama

LIBRARIES = "accelerate", "datasets", "peft", "trl"
WARM_STEPS, LATEST_START, TOLERANCE = 3, 3.0, 5e-2


class Clock(transformers.TrainerCallback):
    """It waits for the device only at the ends of the steady steps, so that the host can run ahead between them."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in (WARM_STEPS, state.max_steps):
            synchronize()
            self.times.append(time.perf_counter())


def tokenizer(size):
    """Its words are the tokens' numbers."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(size)}, "2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    fast.add_special_tokens({"pad_token": "<pad>", "eos_token": "<end>"})
    return fast


def examples(kind, job, steps):
    generator = torch.Generator().manual_seed(0)

    def text(most):
        length = int(torch.randint(most // 4, most, (), generator=generator)) if job.mask == "padded" else most
        return "".join(
            f" {token}" for token in torch.randint(job.sizes[-1] - 2, (length,), generator=generator).tolist()
        )

    names = ("prompt", "chosen", "rejected") if kind == "DPO" else ("prompt", "completion")
    return [{name: text(job.length // 2) for name in names} for _ in range(steps * job.rows * dist.get_world_size())]


def build(entrant, kind, job, steps, folder):
    import datasets
    import peft
    import trl

    datasets.disable_progress_bars()
    torch.manual_seed(0)
    with device():
        model = llama(*job.sizes)
    settings = {"bf16": True, "use_cpu": device().type == "cpu", "max_steps": steps, "max_length": job.length}
    settings |= {"per_device_train_batch_size": job.rows, "activation_checkpointing": False, "learning_rate": 1e-5}
    settings |= {"save_strategy": "no", "logging_steps": WARM_STEPS, "disable_tqdm": True}
    settings |= {"ddp_find_unused_parameters": False}
    if entrant == "FSDP2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": False}}
    data = datasets.Dataset.from_list(examples(kind, job, steps))
    given = {"train_dataset": data, "processing_class": tokenizer(job.sizes[-1] - 2)}
    if kind == "DPO":
        return trl.DPOTrainer(model, copy.deepcopy(model), trl.DPOConfig(folder, **settings), **given)
    lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if kind == "LoRA" else None
    return trl.SFTTrainer(model, trl.SFTConfig(folder, **settings), peft_config=lora, **given)


def train(entrant, kind, job, steps):
    """The seconds through the first steps, those of the rest, and the losses and gradients' norms."""
    from accelerate.state import AcceleratorState, GradientState

    gc.collect()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=folder, HF_HUB_DISABLE_TELEMETRY="1"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        stack.callback(GradientState._reset_state)
        trainer = build(entrant, kind, job, steps, folder)
        dist.all_reduce(torch.zeros(1, device=device()))
        synchronize()
        trainer.add_callback(clock := Clock())
        (sw.attach(trainer) if entrant == "Shardwright" else trainer).train()
    began, started, ended = clock.times
    logged = [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]
    return started - began, ended - started, torch.tensor(logged)


def race(kinds, job, steps):
    if missing := [name for name in LIBRARIES if not importlib.util.find_spec(name)]:
        return [Row({"not run": f"Install {', '.join(missing)}."}, "not run")]
    # The trainer takes FSDP2 only on several GPUs.
    rows, rivals = [], ["DDP", "FSDP2"] if device().type == "cuda" and dist.get_world_size() > 1 else ["DDP"]
    train("DDP", kinds[0], job, WARM_STEPS + 1)  # or the first entrant would pay for imports and CUDA's start
    for kind in kinds:
        results = {entrant: train(entrant, kind, job, steps) for entrant in (*rivals, "Shardwright")}
        best, (ddp_start, _, ddp_logged) = min(results[rival][1] for rival in rivals), results["DDP"]
        for entrant, (start, steady, logged) in results.items():
            difference = (logged / ddp_logged - 1).abs().max().item()
            cells = {"job": kind, "entrant": entrant, "start s": f"{start:.1f}", "whole s": f"{start + steady:.1f}"}
            cells |= {"step ms": f"{steady / (steps - WARM_STEPS) * 1e3:.1f}", "speed": f"{best / steady:.2f}"}
            missed = {
                "parity": not difference <= TOLERANCE,
                "speed": best / steady < SLOWEST,
                "start": start > ddp_start + LATEST_START,
            }
            targets = ", ".join(target for target in missed if missed[target] and entrant == "Shardwright")
            rows.append(Row(cells | {"difference": f"{difference:.1e}"}, targets))
    return rows

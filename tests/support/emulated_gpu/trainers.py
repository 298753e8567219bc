"""One steady step of a trainer with bf16=True, as the first of eight ranks whose others are faked."""

import contextlib
import io
import os
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl.trainer.dpo_trainer
import trl.trainer.sft_trainer
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from trl.kernels import chunked_logprob

import shardwright as sw
from shardwright.runtime.entry import sharded_of
from tests.integrations import tiny
from tests.support.emulated_gpu.counting import Counts

RANKS, ROWS, LENGTH, VOCABULARY, WARM_STEPS = 8, 4, 24, 1000, 4


class Job(NamedTuple):
    trainer: str  # "sft", "dpo", or "lm" for transformers' own with the model's loss
    lora: bool
    padded: bool
    entrant: str  # "attach" or "fsdp2"
    layers: int
    checkpointing: bool
    recipe: str


class TritonKernel:
    """Like Triton's, it takes its operands' addresses, and it counts as one operator."""

    def __init__(self, in_torch):
        self._in_torch = in_torch

    def __getitem__(self, grid):
        return self.run

    def run(self, *args, enable_fp_fusion, **constants):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        if not all(x.data_ptr() and x.is_cuda for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton")
        with _disable_current_modes():
            self._in_torch(*args, **constants)
        tensors[0].mul_(1)


def join_ranks():
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    dist.get_backend_config = lambda group=None: "cuda:nccl"
    dist.ProcessGroup.set_timeout = lambda group, timeout: None  # which NCCL has, and the fake one lacks


def use_triton():
    vars(chunked_logprob).update(
        _TRITON_AVAILABLE=True,
        triton=SimpleNamespace(cdiv=lambda a, b: -(-a // b)),
        _forward_kernel=TritonKernel(chunked_logprob._forward_tile),
        _backward_kernel=TritonKernel(chunked_logprob._backward_tile),
    )


def examples(job):
    """Padded batches differ in length too, as real ones do."""
    generator = torch.Generator().manual_seed(0)

    def letters(most):
        count = int(torch.randint(most // 3, most, (), generator=generator)) if job.padded else most
        return torch.randint(3, 29, (count,), generator=generator).tolist()

    def example():
        if job.trainer == "dpo":
            text = {name: letters(LENGTH // 2) for name in ("prompt", "chosen", "rejected")}
            return {name: "".join(chr(ord("a") + token - 3) for token in tokens) for name, tokens in text.items()}
        return {"input_ids": letters(LENGTH)}

    return datasets.Dataset.from_list([example() for _ in range(RANKS * ROWS * (WARM_STEPS + 2))])


def build(job, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = tiny.llama(**sizes, num_hidden_layers=job.layers, vocab_size=VOCABULARY, tie_word_embeddings=False)
    model.save_pretrained(folder)  # from where DPO loads its reference model
    model, tokenizer = type(model).from_pretrained(folder), tiny.tokenizer()
    settings = {
        "bf16": True,
        "max_steps": WARM_STEPS + 2,
        "per_device_train_batch_size": ROWS,
        "activation_checkpointing": job.checkpointing,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if job.entrant == "fsdp2":
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True}}
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM") if job.lora else None
    given = {"train_dataset": examples(job), "processing_class": tokenizer}
    if job.trainer == "lm":
        model = peft.get_peft_model(model, lora) if lora else model
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), collator, **given)
    kind, config = {"sft": (trl.SFTTrainer, trl.SFTConfig), "dpo": (trl.DPOTrainer, trl.DPOConfig)}[job.trainer]
    return kind(model, args=config(folder, **settings), peft_config=lora, **given)


class OneStep(transformers.TrainerCallback):
    """From the end of one to the end of the next, with its batch's loading and its optimizer."""

    def __init__(self, meetings):
        self.counts, self._meetings, self.meetings = Counts(LlamaDecoderLayer.forward, VOCABULARY), meetings, 0

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step >= WARM_STEPS:
            self.meetings = self._meetings() - self.meetings
        if state.global_step == WARM_STEPS:
            self.counts.__enter__()
        elif state.global_step > WARM_STEPS:
            self.counts.__exit__(None, None, None)
            control.should_training_stop = True


def measure(job):
    """Once in a process."""
    join_ranks()
    use_triton()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder
        trainer, control = build(job, folder), SimpleNamespace(meetings=0)
        if job.entrant == "attach":
            recipe = {} if job.recipe == "auto" else {"mesh": sw.Mesh(ranks=RANKS), "recipe": {job.recipe: "ranks"}}
            sw.attach(trainer, cluster=sw.Cluster.preset("h100"), **recipe)
            control = sharded_of(trainer.model).world.control
        trainer.add_callback(step := OneStep(lambda: control.meetings))
        loss = trainer.train().training_loss
    counts, models = step.counts, (trainer.model, getattr(trainer, "ref_model", None))
    assert not counts.traced, "the step that was counted is not steady: it captured or compiled something"
    return {
        "operators": counts.operators.total(),
        "kernels": counts.kernels,
        "waits": counts.waits,
        "collectives": counts.collectives.total(),
        "bytes": counts.bytes,
        "meetings": step.meetings,
        "blocks": sum(isinstance(x, LlamaDecoderLayer) for model in models if model for x in model.modules()),
        "plain_blocks": len(counts.plain_blocks),
        "full_logits": counts.made_logits,
        "loss": loss,
        "by_operator": dict(counts.operators.most_common()),
    }

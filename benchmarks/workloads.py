"""The training jobs that are timed, and tensor parallelism for each as an expert would write it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleOutput, RowwiseParallel, parallelize_module

from benchmarks.models import llama, tokens

SMALL = {"hidden": 512, "mlp": 1536, "layers": 4, "heads": 8, "kv_heads": 4, "vocabulary": 16384}
SMOLLM2 = {"hidden": 576, "mlp": 1536, "layers": 30, "heads": 9, "kv_heads": 3, "vocabulary": 49152, "tied": True}
LENGTHS = [256, 96, 180, 128, 72, 240, 150, 200]


class Job(NamedTuple):
    model: nn.Module  # whose result has a loss
    batch: dict[str, torch.Tensor]
    layers: nn.ModuleList


class Workload(NamedTuple):
    make: Callable[[], Job]
    rows: int
    split: Callable[[nn.Module, Any], None] | None  # tensor parallelism over two ranks, where the heads divide
    tolerance: float = 2e-3  # of the loss
    is_language: bool = True


def language(sizes, rows, length, dtype=torch.float32):
    def make():
        model = llama(**sizes).to(dtype)
        return Job(model, tokens(model, rows, length), model.model.layers)

    workload = Workload(make, rows, None if sizes["kv_heads"] % 2 else split_llama)
    return workload if dtype == torch.float32 else workload._replace(tolerance=0.1)


def chat(lengths=LENGTHS):
    """Padded rows, of which only the second halves have labels."""
    model = llama(**SMALL | {"vocabulary": 32768})
    ids, ends = tokens(model, 8, 256)["input_ids"], torch.tensor(lengths)[:, None]
    is_real, is_question = torch.arange(256) < ends, torch.arange(256) < ends // 2
    labels = ids.masked_fill(is_question | ~is_real, -100)
    return Job(model, {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}, model.model.layers)


def classifier():
    """A BERT of the small Llama's size, with one label for each of the chat's padded rows."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = transformers.BertConfig(**sizes, vocab_size=16384, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertForSequenceClassification(config)
    is_real = torch.arange(256) < torch.tensor(LENGTHS)[:, None]
    batch = {
        "input_ids": torch.randint(16384, (8, 256), generator=torch.Generator().manual_seed(0)),
        "attention_mask": is_real.long(),
        "labels": torch.arange(8) % 2,
    }
    return Job(model, batch, model.bert.encoder.layer)


def experts():
    """A Qwen3-MoE of the small Llama's size, in which each token chooses 2 of 16 experts of width 512."""
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "vocab_size": 16384, "use_cache": False}
    attention = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
    routed = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **attention, **routed))
    return Job(model, tokens(model, 4, 256), model.model.layers)


def split_llama(model, mesh):
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    styles |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallelize_module(model, mesh, styles)
    # A compiled layer's backward fails if its input is a collective still in flight.
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output + 0)


class Denoiser(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, video, timestep, text, target):
        return {"loss": nn.functional.mse_loss(self.net(video, timestep, text, return_dict=False)[0], target)}


def video():
    """Wan's architecture with 4 layers of width 512, on one row of 2,048 patches."""
    from diffusers import WanTransformer3DModel

    net = WanTransformer3DModel(num_attention_heads=8, attention_head_dim=64, text_dim=512, ffn_dim=2048, num_layers=4)
    noisy, target = torch.randn(2, 1, 16, 8, 32, 32)
    batch = {"video": noisy, "timestep": torch.tensor([500]), "text": torch.randn(1, 64, 512), "target": target}
    return Job(Denoiser(net), batch, net.blocks)


def split_wan(model, mesh):
    """Its Q/K norm runs across heads, so Q and K are gathered for it and split again."""
    for block in model.net.blocks:
        parallelize_module(block.ffn, mesh, {"net.0.proj": ColwiseParallel(), "net.2": RowwiseParallel()})
        for attention in (block.attn1, block.attn2):
            styles = {"to_v": ColwiseParallel(), "to_out.0": RowwiseParallel()}
            for name in "qk":
                styles[f"to_{name}"] = ColwiseParallel(output_layouts=Replicate())
                styles[f"norm_{name}"] = PrepareModuleOutput(
                    output_layouts=Replicate(), desired_output_layouts=Shard(2)
                )
            parallelize_module(attention, mesh, styles)
            attention.heads //= mesh.size()


WORKLOADS = {
    "few-tokens": language(SMALL, 2, 128),
    "many-tokens": language(SMALL, 8, 256),
    "long": language(SMALL, 1, 4096),
    "smollm2": language(SMOLLM2, 2, 256),
    "chat": Workload(chat, 8, split_llama),
    "sorted-chat": Workload(lambda: chat(sorted(LENGTHS)), 8, split_llama),
    "classifier": Workload(classifier, 8, None, is_language=False),
    "deep": language(SMALL | {"layers": 16, "vocabulary": 4096}, 16, 64),
    "host": language({"hidden": 32, "mlp": 64, "layers": 30, "heads": 4, "kv_heads": 2, "vocabulary": 128}, 2, 8),
    "moe": Workload(experts, 4, None),
    "video": Workload(video, 1, split_wan, is_language=False),
    "bf16": language(SMALL, 2, 128, torch.bfloat16),  # a CPU without bf16 instructions takes seconds even for this
}


def parse_with_workloads(parser, default):
    """The parser's arguments, and `workloads`: the names on the command line."""
    parser.add_argument("workloads", nargs="*", default=default, help=f"of {', '.join(WORKLOADS)}")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    return args

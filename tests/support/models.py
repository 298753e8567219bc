"""Tiny unmodified Hugging Face and diffusers models, and their batches.

Sizes are awkward on purpose: a prime vocabulary, fewer key/value heads than ranks, padding and ignored labels that
fall unevenly, and a first batch with no padding at all. The libraries are imported late, because that takes seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

VOCAB = 101
Batch = dict[str, Any]


@dataclass
class Case:
    construct: Callable[..., nn.Module]
    draw: Callable[[int, int, int], Batch]

    def build(self, **config: Any) -> nn.Module:
        """The same model on every call and rank, with no dropout and no zero bias. `config` overrides its sizes."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = self.construct(**config)
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for module in model.modules():
            _remove_dropout(module)
        return model

    def batch(self, step: int = 0, rows: int = 4, length: int = 12) -> Batch:
        """Keyword arguments, the same on every call and rank. Text is padded from step 1 on."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1 + step)
            return self.draw(step, rows, length)


class Denoiser(nn.Module):
    """A diffusion model with its training loss."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, target: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(**inputs, return_dict=False)[0], target)


def _remove_dropout(module: nn.Module) -> None:
    if isinstance(module, nn.Dropout):
        module.p = 0.0
    for name, value in vars(module).items():
        if "drop" in name and isinstance(value, float):
            setattr(module, name, 0.0)


def text(step: int, rows: int, length: int) -> Batch:
    ids = torch.randint(3, VOCAB, (rows, length))
    mask, labels = torch.ones_like(ids), ids.clone()
    if step > 0:
        mask[0, length * 3 // 5 :] = 0
        labels[mask == 0] = -100
        labels[-1, : length // 4] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def images(step: int, rows: int, length: int) -> Batch:
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(10, (rows,))}


def speech(step: int, rows: int, length: int) -> Batch:
    return {"input_features": torch.randn(rows, 8, 40), "labels": text(step, rows, length)["labels"]}


def video(step: int, rows: int, length: int) -> Batch:
    shape = (rows, 4, 3, 6, 10)  # 45 tokens
    return {
        "target": torch.randn(shape),
        "hidden_states": torch.randn(shape),
        "timestep": torch.randint(1000, (rows,)),
        "encoder_hidden_states": torch.randn(rows, 7, 16),
    }


def latents(step: int, rows: int, length: int) -> Batch:
    return {
        "target": torch.randn(rows, 4, 8, 8),
        "hidden_states": torch.randn(rows, 4, 8, 8),
        "timestep": torch.randint(1000, (rows,)),
        "class_labels": torch.randint(10, (rows,)),
    }


def features(step: int, rows: int, length: int) -> Batch:
    return {"input": torch.randn(rows, length, 64)}


def _mlp() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))


def _transformer(name: str, **defaults: Any) -> Callable[..., nn.Module]:
    def construct(**config: Any) -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**defaults | config))

    return construct


def _denoiser(name: str, **defaults: Any) -> Callable[..., nn.Module]:
    def construct(**config: Any) -> nn.Module:
        import diffusers

        return Denoiser(getattr(diffusers, name)(**defaults | config))

    return construct


TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
ENCODER = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TOKENS | ENCODER | {"num_attention_heads": 8, "num_key_value_heads": 2}

# fmt: off
T5 = TOKENS | {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
WHISPER = TOKENS | {
    "d_model": 64, "decoder_start_token_id": 1, "num_mel_bins": 8, "max_source_positions": 20,
    "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 128,
    "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 128, "begin_suppress_tokens": None,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 10}
DIT = {
    "num_attention_heads": 4, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2, "sample_size": 8,
    "num_embeds_ada_norm": 10,
}
WAN = {
    "num_attention_heads": 4, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 16,
    "freq_dim": 32, "ffn_dim": 96, "num_layers": 2, "rope_max_seq_len": 32,
}
# fmt: on

CASES = {
    "mlp": Case(_mlp, features),
    "llama": Case(_transformer("LlamaForCausalLM", **DECODER, tie_word_embeddings=True), text),
    "qwen3": Case(_transformer("Qwen3ForCausalLM", **DECODER, head_dim=8), text),
    "gemma2": Case(_transformer("Gemma2ForCausalLM", **DECODER, head_dim=8, sliding_window=8), text),
    "phi3": Case(_transformer("Phi3ForCausalLM", **DECODER), text),
    "mixtral": Case(_transformer("MixtralForCausalLM", **DECODER, num_local_experts=4), text),
    "gpt2": Case(_transformer("GPT2LMHeadModel", **TOKENS, n_embd=64, n_layer=2, n_head=4), text),
    "neox": Case(_transformer("GPTNeoXForCausalLM", **TOKENS, **ENCODER), text),
    "bert": Case(_transformer("BertForMaskedLM", **TOKENS, **ENCODER), text),
    "t5": Case(_transformer("T5ForConditionalGeneration", **T5), text),
    "whisper": Case(_transformer("WhisperForConditionalGeneration", **WHISPER), speech),
    "vit": Case(
        _transformer("ViTForImageClassification", **ENCODER, image_size=32, patch_size=8, num_labels=10), images
    ),
    "resnet": Case(_transformer("ResNetForImageClassification", **RESNET), images),
    "dit": Case(_denoiser("DiTTransformer2DModel", **DIT), latents),
    "wan": Case(_denoiser("WanTransformer3DModel", **WAN), video),
}

"""Tiny models of kinds that no rule was written for. Each builder returns a model and its keyword arguments."""

from functools import partial

import torch
from torch import nn

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "use_cache": False}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0}


def text():
    ids = torch.randint(3, 37, (3, 7))
    mask = torch.arange(7) < torch.tensor([[7], [4], [6]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}


def from_transformers(name, batch, **config):
    import transformers

    model = getattr(transformers, name)
    return model(model.config_class(**config)), batch()


def language_model(name, **config):
    return partial(from_transformers, name, text, **SIZES | config)


def checkpointed(reentrant):
    model, batch = language_model("MistralForCausalLM", **LLAMA)()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, batch


def lora():
    import peft

    model, batch = language_model("MistralForCausalLM", **LLAMA)()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_dora=True)
    return peft.get_peft_model(model, config), batch


def transformer():
    batch = {"src": torch.randn(5, 3, 8), "tgt": torch.randn(4, 3, 8), "src_key_padding_mask": torch.eye(3, 5).bool()}
    model = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0)
    return model, batch | {"tgt_mask": torch.ones(4, 4).triu(1).bool(), "tgt_is_causal": True}


ARCHITECTURES = {
    "nn.Transformer": transformer,
    "checkpointing": partial(checkpointed, False),
    "reentrant checkpointing": partial(checkpointed, True),
    "lora": lora,
    "opt": language_model("OPTForCausalLM", ffn_dim=24, word_embed_proj_dim=8),
    "bloom": language_model("BloomForCausalLM"),
    "swin": partial(
        from_transformers,
        "SwinForImageClassification",
        images,
        image_size=16,
        embed_dim=8,
        depths=[2],
        num_heads=[2],
        window_size=2,
    ),
}


def build(builder):
    """In float64 and training mode, with no dropout and no zero bias."""
    torch.manual_seed(0)
    model, batch = builder()
    for module in model.double().train().modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model, {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in batch.items()}

"""A language model, built from a configuration for transformers."""

import inspect
import json
import operator
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, did_you_mean, refusing

FORMS = "Give a hub name, a folder, a config.json or module:function."
MAX_CONFIG_BYTES = 1 << 24
MAX_LAYERS = 4096


def language_model(name: str, rows: int, seq: int | None, default_seq: int, device: str) -> tuple[nn.Module, Tensor]:
    """The model, and rows of tokens for it."""
    with refusing(f"{name} needs transformers", "Install shardwright[transformers], or give module:function."):
        import transformers
    transformers.logging.set_verbosity_error()
    config = _read_config(name, transformers)
    text = config.get_text_config() if has_vision(config) else config
    _check_numbers(name, text)
    with refusing(f"{name} has no usable number of layers", "Set num_hidden_layers to a whole number."):
        layers = operator.index(getattr(text, "num_hidden_layers", 0))
    if not 0 <= layers <= MAX_LAYERS:
        raise ShardwrightError(f"{name} has {layers:,} layers, and the limit is {MAX_LAYERS:,}. Check the number.")
    config.use_cache = text.use_cache = False
    builder = _builder(config, transformers)
    with refusing(f"Can't build a model from {name}", "Check its configuration."), torch.device(device):
        model = builder.from_config(config, dtype=torch.float32).train()
        positions = getattr(text, "max_position_embeddings", None) or sys.maxsize
        seq = seq or min(default_seq, positions)
        tokens = torch.randint(config.get_text_config().vocab_size, (rows, seq))
    # On meta nothing notices a look-up past the end of a table of learned positions.
    if seq > positions and any(
        isinstance(m, nn.Embedding) and 0 <= len(m.weight) - positions <= 2 for m in model.modules()
    ):
        raise ShardwrightError(f"{name} has {positions} positions, and --seq is {seq}. Use shorter rows.")
    return model, tokens


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def with_adapters(model: nn.Module, rank: int) -> nn.Module:
    """Low-rank adapters on every linear layer but the head, and all else frozen."""
    with refusing("--lora needs peft", "Install it with pip install peft."):
        import peft
    with refusing("Can't add adapters to the model", "Add them in a function, and give module:function."):
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def _read_config(name: str, transformers: Any) -> Any:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ShardwrightError(f"There is no file or folder {name!r}. {FORMS}")
        with refusing(f"{name!r} is not a file or a folder, and can't be had from the hub", FORMS):
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    path = path / "config.json" if path.is_dir() else path
    with refusing(f"Can't read the configuration {path}", FORMS), path.open("rb") as file:
        fields = json.loads(file.read(MAX_CONFIG_BYTES))
    kind = fields.pop("model_type", None) if isinstance(fields, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ShardwrightError(
            f"{path} has the model_type {kind!r}, which transformers doesn't know."
            f"{did_you_mean(kind, transformers.CONFIG_MAPPING.keys()) if isinstance(kind, str) else ''} "
            "Correct it, or build the model yourself and give module:function."
        )
    with refusing(f"The configuration {path} is invalid", "Correct it."):
        return transformers.AutoConfig.for_model(kind, **fields)


def _check_numbers(name: str, config: Any) -> None:
    """transformers doesn't check a field that is given by another of its names."""
    aliases = {field: alias for alias, field in config.attribute_map.items()}
    for field, default in inspect.signature(type(config)).parameters.items():
        value = getattr(config, field, None)
        if type(default.default) is int and field in aliases and not isinstance(value, int | list | tuple | None):
            raise ShardwrightError(
                f"{name} has {value!r:.40} for {aliases[field]} ({field}), which must be a whole number. "
                "Write it without quotes or a decimal point."
            )


def _builder(config: Any, transformers: Any) -> Any:
    """Encoders have a causal head too, and encoder-decoders a decoder alone, so those come first."""
    if has_vision(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise ShardwrightError(
        f"A {config.model_type!r} is not a language model, so its inputs can't be guessed. "
        "Give module:function, for a function that returns the model and its example inputs."
    )

"""A language model, built from a configuration for transformers."""

import contextlib
import inspect
import itertools
import json
import operator
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, did_you_mean, refusing
from shardwright.limits import (
    MAX_EXPERTS,
    MAX_LABELS,
    MAX_LAYERS,
    MAX_MODULES,
    MAX_STEP_TOKENS,
    check_limit,
    check_nesting,
)

FORMS = "Give a hub name, a folder, a config.json or module:function."
MAX_CONFIG_BYTES = 1 << 24
# The keys over which a configuration or a model loops, up to any "_per_" in them.
COUNTS = {
    r"(.*_)?(layers?|depths?|blocks|stages|repeats|flows)|block_sizes": MAX_LAYERS,
    r"attention_types|first_k_dense_replace|num_hidden_groups|inner_group_num|num_self_attends": MAX_LAYERS,
    r"(.*_)?experts?": MAX_EXPERTS,
    r"num_labels": MAX_LABELS,
}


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
    if layers < 0:
        raise ShardwrightError(f"{name} has {layers:,} layers. Check the number.")
    config.use_cache = text.use_cache = False
    builder = _builder(config, transformers)
    with refusing(f"{name} has no usable max_position_embeddings", "Set it to a whole number."):
        positions = operator.index(getattr(text, "max_position_embeddings", None) or sys.maxsize)
    seq = seq or min(default_seq, positions)
    check_limit(f"--batch ({rows:,}) × --seq ({seq:,})", rows * seq, MAX_STEP_TOKENS)
    building = refusing(f"Can't build a model from {name}", "Check its configuration.")
    with building, torch.device(device), _counting_modules(config):
        model = builder.from_config(config, dtype=torch.float32).train()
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
    adding = refusing("Can't add adapters to the model", "Add them in a function, and give module:function.")
    with adding, next(model.parameters(), torch.empty(0)).device:  # or peft would fill them on the CPU first
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def _read_config(name: str, transformers: Any) -> Any:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ShardwrightError(f"There is no file or folder {name!r}. {FORMS}")
        what = f"{name!r} is not a file or a folder, and can't be had from the hub"
        with refusing(what, FORMS):
            text = json.dumps(transformers.PretrainedConfig.get_config_dict(name)[0])
        _checked_fields(text, name)
        with refusing(what, FORMS):
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    path = path / "config.json" if path.is_dir() else path
    with refusing(f"Can't read the configuration {path}", FORMS), path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES)
        text = data.decode(json.detect_encoding(data))
    fields = _checked_fields(text, str(path))
    kind = fields.pop("model_type", None) if isinstance(fields, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ShardwrightError(
            f"{path} has the model_type {kind!r}, which transformers doesn't know."
            f"{did_you_mean(kind, transformers.CONFIG_MAPPING.keys()) if isinstance(kind, str) else ''} "
            "Correct it, or build the model yourself and give module:function."
        )
    with refusing(f"The configuration {path} is invalid", "Correct it."):
        return transformers.AutoConfig.for_model(kind, **fields)


def _checked_fields(text: str, source: str) -> Any:
    """Before transformers sees them, as some configurations loop over their own numbers."""
    check_nesting(text, source)
    with refusing(f"Can't read the configuration {source}", FORMS):
        fields = json.loads(text)
    for keys, number in _numbers(fields):
        key = keys[-1].partition("_per_")[0] if keys else ""
        for pattern, limit in COUNTS.items() if number > MAX_LAYERS else ():
            if re.fullmatch(pattern, key):
                check_limit(f"In {source}, {'.'.join(keys)}", number, limit)
    return fields


def _numbers(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if not str(key).endswith(("2id", "_to_id")):  # whose keys are any words
                yield from _numbers(item, (*keys, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _numbers(item, keys)
    elif isinstance(value, int | float):
        yield keys, value


@contextlib.contextmanager
def _counting_modules(config: Any) -> Iterator[None]:
    """For counts that multiply, and those that only one architecture has."""
    counter = itertools.count()

    def count(*_: object) -> None:
        if next(counter) == MAX_MODULES:
            named = {name for frame, _ in traceback.walk_stack(None) for name in frame.f_code.co_names}
            sizes = [(number, keys) for keys, number in _numbers(config.to_dict()) if keys[-1] in named]
            largest = ", ".join(f"{'.'.join(keys)} is {number}" for number, keys in sorted(sizes, reverse=True)[:4])
            raise ValueError(f"it has more modules than the limit of {MAX_MODULES:,}: {largest}")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield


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

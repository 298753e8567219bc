"""What MODEL names: a configuration for transformers, or a function of the user's."""

import contextlib
import importlib
import inspect
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright.errors import ShardwrightError, did_you_mean

FORMS = "Give a hub name, a folder, a config.json or module:function."
MAX_CONFIG_BYTES = 1 << 24
MAX_LAYERS = 4096


class Example(NamedTuple):
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    batch: tuple[int, int] | None  # rows and tokens a row, where they are known


def load_example(name: str, given: Mapping[str, int | None], defaults: tuple[int, int], device: str) -> Example:
    """`given` has what the user chose of `batch` and `seq`. Only a configuration's model is put on `device`."""
    sizes = {key: size for key, size in given.items() if size}
    if not os.path.exists(name) and (match := re.fullmatch(r"(.+):(\w+)", name)):
        return _from_function(match[1], match[2], sizes)
    return _from_config(name, sizes.get("batch", defaults[0]), sizes.get("seq"), defaults[1], device)


def _from_function(module_name: str, function_name: str, sizes: dict[str, int]) -> Example:
    name, file = f"{module_name}:{function_name}", Path(module_name)
    folder, module_name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), module_name)
    if file.suffix == ".py" and not os.path.isfile(file):
        raise ShardwrightError(f"There is no file {str(file)!r}. {FORMS}")
    with _refusing(f"Can't import {name}", "Check the name, and run the command in the module's folder."):
        module = _import(module_name, folder.resolve())
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ShardwrightError(
            f"{module_name} has no function {function_name!r}.{did_you_mean(function_name, vars(module))} "
            "Name one that returns a model and its example inputs."
        )
    with _refusing(f"Can't call {name}", "--batch and --seq, when given, are passed as batch= and seq=."):
        inspect.signature(function).bind(**sizes)
    with _refusing(f"{name} failed", "Call it from Python to see where."):
        returned = function(**sizes)
    batch = (sizes["batch"], sizes["seq"]) if len(sizes) == 2 else None
    match returned:
        case nn.Module() as model, Mapping() as kwargs:
            return Example(model, (), kwargs, batch)
        case nn.Module() as model, tuple() | list() as args:
            return Example(model, tuple(args), {}, batch)
        case nn.Module() as model, torch.Tensor() as tensor:
            return Example(model, (tensor,), {}, batch)
        case nn.Module() as model, tuple() | list() as args, Mapping() | None as kwargs:
            return Example(model, tuple(args), kwargs or {}, batch)
    raise ShardwrightError(
        f"{name} returned a {type(returned).__name__} that is not a model and its inputs. "
        "Return (model, args), (model, kwargs) or (model, args, kwargs)."
    )


def _import(name: str, folder: Path) -> ModuleType:
    """The folder's module, even if Python has another of that name, such as `profile`. That one stays in place."""
    sys.path.insert(0, str(folder))
    top, path = name.partition(".")[0], folder.joinpath(*name.split("."))
    files = [str(file) for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()]
    is_taken = top in sys.modules or top in sys.stdlib_module_names
    if not files or not is_taken or getattr(sys.modules.get(name), "__file__", None) in files:
        return importlib.import_module(name)
    package = ModuleType(f"_folder_{zlib.crc32(bytes(folder)):x}")
    package.__path__ = [str(folder)]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{name}")


def _from_config(name: str, rows: int, seq: int | None, default_seq: int, device: str) -> Example:
    with _refusing(f"{name} needs transformers", "Install shardwright[transformers], or give module:function."):
        import transformers
    transformers.logging.set_verbosity_error()
    config = _read_config(name, transformers)
    if not 0 <= (layers := getattr(config, "num_hidden_layers", 0)) <= MAX_LAYERS:
        raise ShardwrightError(f"{name} has {layers:,} layers, and the limit is {MAX_LAYERS:,}. Check the number.")
    config.use_cache = False
    builder = _language_model(config, transformers)
    with _refusing(f"Can't build a model from {name}", "Check its configuration."), torch.device(device):
        model = builder.from_config(config, dtype=torch.float32).train()
        positions = getattr(config, "max_position_embeddings", None) or sys.maxsize
        seq = seq or min(default_seq, positions)
        tokens = torch.randint(config.get_text_config().vocab_size, (rows, seq))
    # On meta nothing notices a look-up past the end of a table of learned positions.
    if seq > positions and any(
        isinstance(m, nn.Embedding) and 0 <= len(m.weight) - positions <= 2 for m in model.modules()
    ):
        raise ShardwrightError(f"{name} has {positions} positions, and --seq is {seq}. Use shorter rows.")
    return Example(model, (), {"input_ids": tokens, "labels": tokens.clone()}, (rows, seq))


def _read_config(name: str, transformers: Any) -> Any:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ShardwrightError(f"There is no file or folder {name!r}. {FORMS}")
        with _refusing(f"{name!r} is not a file or a folder, and can't be had from the hub", FORMS):
            return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    path = path / "config.json" if path.is_dir() else path
    with _refusing(f"Can't read the configuration {path}", FORMS), path.open("rb") as file:
        fields = json.loads(file.read(MAX_CONFIG_BYTES))
    kind = fields.pop("model_type", None) if isinstance(fields, dict) else None
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ShardwrightError(
            f"{path} has the model_type {kind!r}, which transformers doesn't know."
            f"{did_you_mean(kind, transformers.CONFIG_MAPPING.keys()) if isinstance(kind, str) else ''} "
            "Correct it, or build the model yourself and give module:function."
        )
    with _refusing(f"The configuration {path} is invalid", "Correct it."):
        return transformers.AutoConfig.for_model(kind, **fields)


def _language_model(config: Any, transformers: Any) -> Any:
    """Encoders have a causal head too, and encoder-decoders a decoder alone, so those come first."""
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


@contextlib.contextmanager
def _refusing(what: str, fix: str) -> Iterator[None]:
    """Libraries and the user's code raise anything, at any length."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split("\n")[:2])[:300].rstrip(". ")
        raise ShardwrightError(f"{what}: {type(error).__name__}: {reason}. {fix}") from error

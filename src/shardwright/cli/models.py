"""What MODEL names: a configuration for transformers, or a function of the user's."""

import importlib
import inspect
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright.errors import ShardwrightError, did_you_mean, refusing
from shardwright.integrations.configs import FORMS, has_vision, language_model

TEXT_ONLY = (
    "The rows are text alone: the vision tower's weights count, but not its time or its activations. "
    "For those, give module:function with images among the inputs."
)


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
    model, tokens = language_model(name, sizes.get("batch", defaults[0]), sizes.get("seq"), defaults[1], device)
    if has_vision(model.config):
        print(TEXT_ONLY, file=sys.stderr)
    return Example(model, (), {"input_ids": tokens, "labels": tokens.clone()}, (len(tokens), tokens.shape[1]))


def _from_function(module_name: str, function_name: str, sizes: dict[str, int]) -> Example:
    name, file = f"{module_name}:{function_name}", Path(module_name)
    folder, module_name = (file.parent, file.stem) if file.suffix == ".py" else (Path(), module_name)
    if file.suffix == ".py" and not os.path.isfile(file):
        raise ShardwrightError(f"There is no file {str(file)!r}. {FORMS}")
    with refusing(f"Can't import {name}", "Check the name, and run the command in the module's folder."):
        module = _import(module_name, folder.resolve())
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ShardwrightError(
            f"{module_name} has no function {function_name!r}.{did_you_mean(function_name, vars(module))} "
            "Name one that returns a model and its example inputs."
        )
    with refusing(f"Can't call {name}", "--batch and --seq, when given, are passed as batch= and seq=."):
        inspect.signature(function).bind(**sizes)
    with refusing(f"{name} failed", "Call it from Python to see where."):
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

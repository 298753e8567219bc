"""Find the files of a set of weights, and list their tensors."""

import functools
import json
import pickle
import re
import zipfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardwright.checkpoint.folders import is_inside
from shardwright.checkpoint.stored import Cache, Stored
from shardwright.comm.routes import Box, select
from shardwright.errors import ShardwrightError

Source = str | PathLike[str]
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The first that any file matches. A name such as model.fp16.safetensors is a variant of the weights.
PATTERNS = (
    *map(re.escape, (WEIGHTS, INDEX)),
    *(rf"{stem}\.safetensors{index}" for stem in (r"[^.]*", ".*") for index in (r"\.index\.json", "")),
    *(rf".*pytorch_model\.bin{index}" for index in ("", r"\.index\.json")),
)
DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool}
DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "C64": torch.complex64}


def contents(source: Source) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for path in _files(Path(source) if Path(source).exists() else _download(source)):
        try:
            stored |= _pickled(path) if path.suffix == ".bin" else _safetensors(path)
        except (OSError, SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
            reason, fix = str(error).partition("\n")[0].rstrip("."), "copy or download it again"
            raise ShardwrightError(f"Can't read {path}: {reason}. If it is missing or damaged, {fix}.") from error
    return stored


def _safetensors(path: Path) -> dict[str, Stored]:
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it can't be iterated over)
        # Narrower types come with scales that would be left out. As bytes, they fit no parameter.
        kinds = {name: (tuple(x.get_shape()), DTYPES.get(x.get_dtype(), torch.uint8)) for name, x in slices.items()}
    return _listed(path, kinds, lambda: safe_open(path, "pt").get_slice)


def _pickled(path: Path) -> dict[str, Stored]:
    def load() -> dict[str, Tensor]:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        if not isinstance(state, dict):
            raise pickle.UnpicklingError(f"it holds a {type(state).__name__}, not a state dict")
        return {name: x for name, x in state.items() if isinstance(x, Tensor)}

    state = load()
    kinds = {key: (tuple(x.shape), x.dtype if x.dtype in DTYPES.values() else torch.uint8) for key, x in state.items()}
    kept = None if zipfile.is_zipfile(path) else state  # PyTorch's oldest format can't be mapped
    return _listed(path, kinds, lambda: (load() if kept is None else kept).get)


def _listed(path: Path, kinds: dict[str, Any], open_file: Callable[[], Any]) -> dict[str, Stored]:
    def read(name: str, cache: Cache, box: Box) -> Tensor:
        if path not in cache:
            cache[path] = open_file()
        return select(cache[path](name), box) if box else cache[path](name)[...]

    return {
        name: Stored(path, name, shape, dtype, functools.partial(read, name), frozenset([name]))
        for name, (shape, dtype) in kinds.items()
    }


def _sets(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.exists())  # a killed export may leave links to nothing
    return next(filter(None, ([file for file in files if re.fullmatch(form, file.name)] for form in PATTERNS)), [])


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        if len(found := _sets(path)) != 1:
            raise ShardwrightError(
                f"{path} has {len(found)} sets of weights, and one is needed. "
                "Pass the path of a .safetensors or .bin file, or of its .index.json."
            )
        path = found[0]
    if path.suffix != ".json":
        return [path]
    try:
        names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        if not all(map(is_inside, names)):
            raise ValueError("it names a file outside its folder")
        return [path.parent / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardwrightError(f"The index {path} is damaged: {error!r}. Copy or download it again.") from error


def _download(name: Source) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ShardwrightError(f"The weights {name} don't exist. Pass a folder, a file or a hub name.")
    try:
        from huggingface_hub import snapshot_download

        fetch = functools.partial(snapshot_download, name, ignore_patterns=["*/*"])
        folder = Path(fetch(allow_patterns=["*model*.safetensors*"]))
        return folder if folder.is_dir() and _sets(folder) else Path(fetch(allow_patterns=["*pytorch_model*.bin*"]))
    except Exception as error:
        raise ShardwrightError(
            f"The weights {name} are no folder here, and fetching them from the hub failed: {error}. Check the name."
        ) from error

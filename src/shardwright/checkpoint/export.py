"""Write a sharded model's weights as ordinary safetensors."""

import json
import math
import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from shardwright.checkpoint.folders import make_folder, shared_folder
from shardwright.checkpoint.weights import INDEX, WEIGHTS
from shardwright.runtime.runner import runner_of
from shardwright.runtime.state import distinct_state, whole_on_cpu

FILE_BYTES = 2 << 30  # the first rank holds one file's tensors at a time


def save_weights(folder: str | os.PathLike[str], model: nn.Module) -> None:
    """Write what `weights=` and `from_pretrained` read: safetensors, and the configuration if the model has one.

    Every rank must call it, and the first one writes.
    """
    world = runner_of(model).world
    folder = shared_folder(folder, world)
    state = world.together(lambda: distinct_state(model))
    sizes = {name: math.prod(tensor.shape) * tensor.element_size() for name, tensor in state.items()}
    files = _files(sizes)
    world.from_first(lambda: _clear(folder))
    for file, names in files.items():
        wholes: dict[str, Tensor] = {}
        for name in names:
            whole = whole_on_cpu(state[name])
            if world.rank == 0:
                wholes[name] = whole
        world.from_first(lambda: save_file(wholes, folder / file, {"format": "pt"}))  # noqa: B023 (called at once)
    world.from_first(lambda: _describe(folder, model, files, sum(sizes.values())))


def _files(sizes: dict[str, int]) -> dict[str, list[str]]:
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > FILE_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": names for i, names in enumerate(groups, 1)}


def _clear(folder: Path) -> None:
    """Readers would prefer, or mix in, the files of an earlier export."""
    make_folder(folder)
    for file in (folder / INDEX, folder / WEIGHTS, *folder.glob("model-?????-of-?????.safetensors")):
        file.unlink(missing_ok=True)


def _describe(folder: Path, model: nn.Module, files: dict[str, list[str]], total_bytes: int) -> None:
    if len(files) > 1:
        places = {name: file for file, names in files.items() for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": places}))
    for attribute in ("config", "generation_config"):
        if save := getattr(getattr(model, attribute, None), "save_pretrained", None):
            save(folder)

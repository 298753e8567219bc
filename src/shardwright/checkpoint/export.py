"""Write a sharded model's weights as ordinary safetensors."""

import contextlib
import functools
import json
import math
import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.checkpoint.files import INDEX, WEIGHTS
from shardwright.checkpoint.folders import owner_of, shared_folder
from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.checkpoint.modules import agreed_tensors
from shardwright.checkpoint.records import serialised
from shardwright.checkpoint.staging import staged
from shardwright.checkpoint.stored import Cache, Stored
from shardwright.comm.routes import Box, select
from shardwright.tensors.sharded import whole_tensor
from shardwright.tensors.state import distinct_state, whole_on_cpu

FILE_BYTES = 2 << 30  # the first rank holds one file's tensors at a time
EXTRA_STATE = "extra_state.pt"  # the entries that safetensors has no place for


def save_weights(folder: str | os.PathLike[str], model: nn.Module) -> None:
    """Write what `weights=` and `from_pretrained` read: safetensors, and the configuration if the model has one.

    Every rank must call it, and the first one writes. It replaces the folder's earlier weights, atomically.
    """
    world = owner_of(model).world
    path, model = shared_folder(folder, world, "export the weights"), torch_private.inside_compiled(model)
    if any(library.export(model, path, world) for library in LIBRARIES):
        return
    state = world.together(model.state_dict)
    tensors, others = agreed_tensors(state, world), distinct_state(state)[1]
    files, extra_state = _files(world.together(lambda: _as_saved(model, tensors))), serialised(others, world)
    outdated = [EXTRA_STATE, *(name for library in LIBRARIES for name in library.overriding_files)]
    with contextlib.ExitStack() as stack:
        new = world.from_first(lambda: stack.enter_context(staged(path, outdated)))
        for file, contents in files.items():
            wholes: Cache = {}
            with world.control.running("gather tensors to export them"):
                for name in sorted({name for x in contents.values() for name in x.sources}):
                    whole = whole_tensor(tensors[name].detach())
                    if world.rank == 0:
                        wholes[name] = whole_on_cpu(whole)
            world.from_first(functools.partial(_write, new / file, contents, wholes))
        world.from_first(lambda: others and (new / EXTRA_STATE).write_bytes(extra_state))
        world.from_first(lambda: _describe(new, model, files))
        world.from_first(stack.close)


def _as_saved(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Stored]:
    """Each is read from the model's whole tensors, which the cache holds by name."""

    def read(name: str, wholes: Cache, box: Box) -> Tensor:
        return select(wholes[name], box)

    saved = {
        name: Stored(Path(), name, tuple(x.shape), x.dtype, functools.partial(read, name), frozenset([name]))
        for name, x in state.items()
    }
    for library in LIBRARIES:
        saved = library.as_saved(model, saved)
    return saved


def _bytes(x: Stored) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _files(saved: dict[str, Stored]) -> dict[str, dict[str, Stored]]:
    groups: list[dict[str, Stored]] = [{}]
    filled, sources = 0, frozenset[str]()
    for name, x in saved.items():
        if filled and filled + _bytes(x) > FILE_BYTES and x.sources.isdisjoint(sources):  # each is gathered once
            groups.append({})
            filled = 0
        groups[-1][name], filled, sources = x, filled + _bytes(x), x.sources
    if len(groups) == 1:
        return {WEIGHTS: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": group for i, group in enumerate(groups, 1)}


def _write(file: Path, tensors: dict[str, Stored], wholes: Cache) -> None:
    save_file({name: x.whole(wholes).contiguous() for name, x in tensors.items()}, file, {"format": "pt"})


def _describe(folder: Path, model: nn.Module, files: dict[str, dict[str, Stored]]) -> None:
    index = {
        "metadata": {"total_size": sum(_bytes(x) for tensors in files.values() for x in tensors.values())},
        "weight_map": {name: file for file, tensors in files.items() for name in tensors},
    }
    if len(files) > 1:
        (folder / INDEX).write_text(json.dumps(index))
    for library in LIBRARIES:
        library.describe(model, folder, index)

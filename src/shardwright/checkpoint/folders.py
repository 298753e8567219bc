"""The folder that a checkpoint or an export is in, and the model that it is of."""

import os
from pathlib import Path

from torch import nn

from shardwright import torch_private
from shardwright.checkpoint import background
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import require_equal
from shardwright.ranks.world import World
from shardwright.runtime.entry import ATTRIBUTE, sharded_of
from shardwright.runtime.model import ShardedModel


def owner_of(model: nn.Module) -> ShardedModel:
    """A script may have compiled the model after parallelize."""
    is_wrapper = isinstance(model, nn.Module) and ATTRIBUTE not in vars(model)
    return sharded_of(torch_private.inside_compiled(model) if is_wrapper else model)


def shared_folder(folder: str | os.PathLike[str], world: World, what: str) -> Path:
    """The first thing that the ranks do together, when they are about to do `what`."""
    world.control.begin(what)
    background.settle(world)
    path = world.together(lambda: _as_path(folder))
    require_equal(world, {"the folder": str(path)}, "Pass the same one on every rank, since it holds the whole model")
    return path


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardwrightError(
            f"The folder {folder} can't be made: {error.strerror}. Pass a folder, or a new name in a writable one."
        ) from error


def is_inside(name: str) -> bool:
    """Whether a file that an index names is in the index's folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ShardwrightError(f"The folder is a {type(folder).__name__}. Pass its path first, and then the model.")
    return Path(folder)

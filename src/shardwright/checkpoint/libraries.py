"""How a library of models keeps weights in files. `integrations` adds the libraries."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from shardwright.checkpoint.stored import Stored
from shardwright.ranks.world import World


class Library:
    """Each method leaves alone a model that is not the library's."""

    overriding_files: tuple[str, ...] = ()  # that its loader would apply on top of a whole model's weights

    def as_loaded(self, model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
        """The files' tensors, in the names and shapes that the library's own loader would give them."""
        return stored

    def as_saved(self, model: nn.Module, state: dict[str, Stored]) -> dict[str, Stored]:
        """The model's tensors, in the names and shapes that the library's own loader expects."""
        return state

    def export(self, model: nn.Module, folder: Path, world: World) -> bool:
        """With all ranks. Write a model that the library stores as something else than its state dict."""
        return False

    def describe(self, model: nn.Module, folder: Path, index: Mapping[str, object]) -> None:
        """Write what the library's loader needs beside the weights."""

    def make_plain(self, model: nn.Module) -> None:
        """Put plain tensors in place of the library's own kinds. The model computes what it did."""

    def set_up(self, model: nn.Module, kwargs: Mapping[str, object]) -> None:
        """Do now what the model would do to itself in this call, which capture would have to refuse once."""

    def looping_methods(self, model: nn.Module) -> list[str]:
        """The model's methods that call it in a loop, which may be longer on one rank than on another."""
        return []

    def adopt(self, model: nn.Module, world: World) -> None:
        """Make the library's own methods work on a model whose parameters have just been sharded."""


LIBRARIES: list[Library] = []

"""What a library of models knows about the first values of its tensors. `integrations` adds the libraries."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn


class Step(NamedTuple):
    """A call of an initialiser."""

    owner: nn.Module
    method: str
    arguments: tuple[nn.Module, ...] = ()
    runs_on_meta: bool = True
    fill: int | None = None  # in place of a call, the owner's tensor named `method` is filled with it

    def run(self) -> None:
        member = getattr(self.owner, self.method)
        member(*self.arguments) if self.fill is None else member.fill_(self.fill)


class Adapter(NamedTuple):
    """Tensors that were added to one layer of a finished model."""

    names: list[str]
    # Makes them again on the default device, by name, given a function that returns any other tensor of the model.
    make: Callable[[Callable[[str], Tensor]], Mapping[str, Tensor]]


class Builder:
    """Each method leaves alone a module that is not the library's."""

    trusted = ""  # a package whose constructors leave all values to the initialisers that they call
    finishers: tuple[str, ...] = ()  # the methods by which a constructor asks for `steps`

    def steps(self, inwards: list[nn.Module]) -> list[Step]:
        """What the first module's finisher does to the last one's tensors."""
        return []

    def tied_later(self, module: nn.Module) -> list[str]:
        """The names that are given another's tensor once that is initialised."""
        return []

    def constructor(self, module: nn.Module) -> Callable[[], nn.Module] | None:
        """Builds the module again from its configuration. Unless the package is trusted, that gives the values."""
        return None

    def wrapped(self, module: nn.Module) -> nn.Module | None:
        """The layer that stood in this module's place when the model was built."""
        return None

    def adapters(self, model: nn.Module) -> list[Adapter]:
        return []

    def copies(self, model: nn.Module) -> dict[str, str]:
        """For each tensor that was added as a copy, the name of the original."""
        return {}

    def saved_name(self, model: nn.Module, name: str) -> str:
        """What the library's own files call an added tensor."""
        return name


BUILDERS: list[Builder] = []


def added_names(model: nn.Module) -> dict[str, str]:
    """The tensors that a base model's files don't hold, each with its name in files that do."""
    return {
        name: builder.saved_name(model, name)
        for builder in BUILDERS
        for names in (builder.copies(model), *(adapter.names for adapter in builder.adapters(model)))
        for name in names
    }

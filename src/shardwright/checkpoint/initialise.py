"""Values for tensors that were built on `meta`, from the model's own initialisers, one module at a time."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardwright.capture.state import named_buffers
from shardwright.checkpoint.deferred import Deferred, Deferring
from shardwright.errors import ShardwrightError
from shardwright.tensors.parameters import holder

# Two conventions, in the order in which constructors apply them.
OWN_INITIALISERS = ("reset_parameters", "_reset_parameters")  # module.reset_parameters(), as in torch.nn
OWNERS_INITIALISER = "_init_weights"  # owner._init_weights(module), as in libraries of pretrained models


def initial_values(model: nn.Module, names: list[str], seed: int) -> Iterator[tuple[str, Tensor | Deferred]]:
    """CPU tensors to slice, the same on every rank for one seed. The model is left as it was."""
    if not names:
        return
    tensors = (*model.named_parameters(), *named_buffers(model))
    scratch = copy.deepcopy(model, {id(tensor): _like(tensor, "meta") for _, tensor in tensors})
    by_module: dict[str, list[str]] = {}
    for name in names:
        by_module.setdefault(name.rpartition(".")[0], []).append(name)
    for index, (path, wanted) in enumerate(by_module.items()):
        values = _initialised(scratch, path, wanted, hash((seed, index)) % 2**63, marker=0)
        # What no initialiser writes keeps its filling. Integers have no NaN to show that, so they are filled twice.
        exact = all(isinstance(value, Deferred) or value.is_floating_point() for value in values.values())
        again = values if exact else _initialised(scratch, path, wanted, hash((seed, index)) % 2**63, marker=1)
        for name, value in values.items():
            if isinstance(value, Tensor) and (value.is_meta or not torch.equal(value, again[name][...])):
                raise ShardwrightError(
                    f"{name} is on the meta device, and no weights or initialiser give it values. Set it in a "
                    f"reset_parameters method of {type(model.get_submodule(path)).__name__}, or build it on the CPU."
                )
            yield name, value


def _initialised(
    scratch: nn.Module, path: str, names: list[str], seed: int, marker: int
) -> dict[str, Tensor | Deferred]:
    """Only these tensors are real, so the initialisers of the enclosing modules cost nothing for the others."""
    parts = path.split(".") if path else []
    outwards = [scratch.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        reals = {name: _like(getattr(*holder(scratch, name)), "cpu") for name in names}
        deferring = Deferring(reals.values())
        for name, real in reals.items():
            if not deferring.covers(real):
                real.fill_(math.nan if real.is_floating_point() else marker)
            setattr(*holder(scratch, name), real)
        deferring.run(lambda: _call_initialisers(outwards))
        values = {name: getattr(*holder(scratch, name)) for name in names}
        for name, value in values.items():
            setattr(*holder(scratch, name), _like(value, "meta"))
        return {name: deferring.result(value) for name, value in values.items()}


def _call_initialisers(outwards: list[nn.Module]) -> None:
    for module in outwards:
        if method := next((method for method in OWN_INITIALISERS if hasattr(type(module), method)), None):
            getattr(module, method)()
    for depth, module in enumerate(outwards):
        owners = (owner for owner in outwards[depth:] if hasattr(type(owner), OWNERS_INITIALISER))
        if (owner := next(owners, None)) is not None:
            getattr(owner, OWNERS_INITIALISER)(module)


def _like(tensor: Tensor, device: str) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

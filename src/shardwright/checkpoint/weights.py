"""Match a model's tensors to those in files."""

import itertools
import logging
import os
import re
from collections.abc import Iterator

from torch import Tensor, nn

from shardwright.checkpoint.builders import added_names
from shardwright.checkpoint.files import Source, contents
from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.checkpoint.stored import Stored
from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.tensors.parameters import ties

log = logging.getLogger("shardwright")


def find_weights(source: Source, model: nn.Module) -> dict[str, list[Stored]]:
    """By a tensor's first name, where it is stored: more than once if the files hold several of its tied names."""
    stored = contents(source)
    for library in LIBRARIES:
        stored = library.as_loaded(model, stored)
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    tied = {names[0]: names for names in ties(state.items())}
    added = added_names(model)
    parameters = [name for name in tied if isinstance(state[name], nn.Parameter) and name not in added]
    required = [name for name in parameters if state[name].is_meta] or parameters

    def matches(here: str, there: str) -> dict[str, list[Stored]]:
        found = {}
        for first, names in tied.items():
            inner = [name.removeprefix(here) for name in names if name.startswith(here)]
            places = [stored[there + name] for name in inner if there + name in stored]
            if not places and state[first].is_meta:  # one with values may be the wrapper's own
                others = [added.get(name, "").removeprefix(here) for name in names] if first in added else []
                places = [stored[there + name] for name in others or map(_unwrapped, inner) if there + name in stored]
            if places:
                found[first] = places
        return found

    candidates = [matches(here, there) for here, there in _prefixes(stored, model)]
    complete = [found for found in candidates if all(name in found for name in required)]
    if not complete:
        nearest = max(candidates, key=len)
        missing = [name for name in required if name not in nearest]
        raise ShardwrightError(
            f"The weights in {source} lack {missing[0]} and {len(missing) - 1} other parameters."
            f"{did_you_mean(missing[0], stored)} Pass this model's weights, and build any new module on the CPU."
        )
    found = complete[0]
    if found is not candidates[0] and any(other != found for other in complete):
        raise ShardwrightError(f"The weights in {source} fit the model under several prefixes. Save only one model.")
    takers: dict[str, str] = {}
    for name, places in found.items():
        for place in places:
            if (other := takers.setdefault(place.name, name)) != name:
                raise ShardwrightError(
                    f"{place.name} in {source} could be either {other} or {name}. Build the new one on the CPU."
                )
            _check_fit(name, state[name], place)
    _check_unused(
        source, {place.name for place in stored.values()}, {place.name for places in found.values() for place in places}
    )
    return found


def _prefixes(stored: dict[str, Stored], model: nn.Module) -> Iterator[tuple[str, str]]:
    """What may start the model's names, and what the files then have in its place.

    The files hold the model itself, or one of its children, or a model of which it is a child. The same goes for
    what the model only wraps: a submodule that has all its parameters.
    """
    paths = [name.split(".")[:-1] for name, _ in model.named_parameters(remove_duplicate=False)]
    shared = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]
    for depth in range(len(shared) + 1):
        root = "".join(f"{part}." for part in shared[:depth])
        yield root, ""
        for child, _ in model.get_submodule(root[:-1]).named_children():
            yield f"{root}{child}.", ""
        for prefix in dict.fromkeys(name.partition(".")[0] + "." for name in stored):
            yield root, prefix


def _unwrapped(name: str) -> str:
    """A wrapper takes a layer's place and keeps it as a child, so `up.inner.weight` was saved as `up.weight`."""
    parts = name.split(".")
    return ".".join([*parts[:-2], parts[-1]]) if len(parts) > 2 else name


def _check_fit(name: str, tensor: Tensor, place: Stored) -> None:
    if place.shape != tensor.shape or place.dtype.is_floating_point != tensor.is_floating_point():
        raise ShardwrightError(
            f"{place.file} is for another model: {name} is {place.dtype} {list(place.shape)} there, and "
            f"{tensor.dtype} {list(tensor.shape)} here. Build the model from these weights' configuration, unquantised."
        )


def _check_unused(source: Source, names: set[str], used: set[str]) -> None:
    """A spare head or table is common. Spare layers mean that the model is not the one that was saved."""
    unused, kinds = sorted(names - used), {re.sub(r"\d+", "#", name) for name in used}
    for name in unused:
        if re.sub(r"\d+", "#", name) in kinds:
            raise ShardwrightError(
                f"The weights in {source} are for another model: this one has no {name}. "
                "Build the model from these weights' configuration."
            )
    if unused and os.environ.get("RANK", "0") == "0":
        log.warning("The model has no place for %d tensors of %s, such as %s", len(unused), source, unused[0])

"""A model's state dict in a checkpoint. It comes back through the model's own `load_state_dict`."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import registered_tensors
from shardwright.checkpoint.parts import Part, empty_on_cpu, part_of, part_to_write
from shardwright.checkpoint.records import tensors_in, with_tensors
from shardwright.errors import ShardwrightError, refusing
from shardwright.ranks.world import World
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.state import distinct_state, first_names, sharding_of, whole_on_cpu

State = Mapping[str, Any]
BUILD_ALIKE = "Build the model as it was built for the save."


def described(state: State) -> dict[str, Any]:
    """What a checkpoint's record has of the model, beside its tensors' shapes."""
    (tensors, others), firsts = distinct_state(state), first_names(state)
    return {
        "dtypes": {name: x.dtype for name, x in tensors.items()},
        "stored as": {name: firsts.get(name, name) for name in state},
        "other entries": others,
        "on the device": [x for x in tensors_in(others) if not x.is_cpu],
        "versions": torch_private.versions_of(state),
    }


def model_parts(state: State, world: World) -> dict[str, Part]:
    """With all ranks. Of plain tensors the first rank's are kept, and ranks take turns to keep what is gathered."""
    parts = {}
    for index, (name, x) in enumerate(agreed_tensors(state, world).items()):
        if sharding_of(x):
            parts[f"model.{name}"] = part_to_write(x, index)
            continue
        if _is_spread(x):
            with world.control.running("gather tensors for a checkpoint"):
                x, keeper = whole_on_cpu(x), index % world.size
        else:
            keeper = 0
        parts[f"model.{name}"] = part_of(x) if keeper == world.rank else Part(tuple(x.shape), [])
    return parts


def agreed_tensors(state: State, world: World) -> dict[str, Tensor]:
    """With all ranks. The distinct ones, once it is known that all ranks would gather the same."""
    tensors = distinct_state(state)[0]
    spread = [(index, name, x) for index, (name, x) in enumerate(tensors.items()) if _is_spread(x)]
    facts = {name: f"{x.dtype} {list(x.shape)} as tensor {index}" for index, name, x in spread}
    world.control.meet("save a state dict", facts, "Make state_dict() give the same entries on every rank")
    return tensors


def _is_spread(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


class SavedModel:
    """A checkpoint's state dict, laid out like the model's own. Its `tensors` are still to be read."""

    def __init__(
        self, folder: Path, record: dict[str, Any], model: nn.Module, own: State, device: torch.device
    ) -> None:
        self.folder, self.model, self.own = folder, model, own
        self._firsts, shapes = first_names(self.own), record["shapes"]
        # The first release kept no more than the shapes, of each tensor under its first name.
        ties = {name: first for name, first in self._firsts.items() if first in shapes}
        stored_as = record.get("stored as") or ties | {name: name for name in shapes}
        self._difference = self._compare({name: shapes.get(first, "no tensor") for name, first in stored_as.items()})
        on_device = set(map(id, record.get("on the device", ())))
        entries = with_tensors(record.get("other entries", {}), lambda x: x.to(device) if id(x) in on_device else x)
        made: dict[tuple[str, object], Tensor] = {}
        for name, first in stored_as.items():
            if first in shapes:
                like, shape = self.own.get(name), tuple(shapes[first])
                sharding = sharding_of(like) if getattr(like, "shape", None) == shape else None
                dtype = record.get("dtypes", {}).get(first) or getattr(like, "dtype", torch.float64)
                entries[name] = made.setdefault((first, sharding), empty_on_cpu(shape, dtype, sharding))
        self.tensors = [(f"model.{first}", x) for (first, _), x in made.items()]
        versions = record.get("versions", torch_private.versions_of(self.own))
        self._state = torch_private.with_versions({name: entries[name] for name in stored_as}, versions)

    def check_ties(self) -> None:
        """Once the tensors are read. Otherwise the last of a tensor's names would overwrite the others."""
        for name, first in self._firsts.items():
            one, other = self._state.get(first), self._state.get(name)
            if one is not other and isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape:
                pairs = zip(part_of(one).blocks, part_of(other).blocks, strict=True)
                if not all(a.isclose(b.to(a.dtype), 0, 0, equal_nan=True).all() for (_, a), (_, b) in pairs):
                    raise ShardwrightError(
                        f"The model ties {first} to {name}, but they differ in {self.folder}. {BUILD_ALIKE}"
                    )

    def load(self) -> None:
        what = self._difference or f"The model's load_state_dict doesn't take its state dict from {self.folder}"
        fix = BUILD_ALIKE if self._difference else "Make it, or a hook on it, undo what state_dict() does."
        with refusing(what, fix), self.model.register_load_state_dict_post_hook(self._settle):
            self.model.load_state_dict(self._state)

    def _compare(self, saved: dict[str, Any]) -> str | None:
        """The first difference. It is refused at once unless the model has code that may make up for it."""
        own = {name: list(x.shape) if name in self._firsts else "no tensor" for name, x in self.own.items()}
        differences = {
            name: f"{self.folder} is for another model: {name} is {saved.get(name, 'missing')} there, and "
            f"{own.get(name, 'missing')} here"
            for name in own | saved
            if own.get(name) != saved.get(name)
        }
        for name, difference in differences.items():
            if not any(map(torch_private.customises_loading, _modules_above(self.model, name))):
                raise ShardwrightError(f"{difference}. {BUILD_ALIKE}")
        return next(iter(differences.values()), None)

    @torch.no_grad()
    def _settle(self, model: nn.Module, keys: Any) -> None:
        """A model may leave out, rename or add entries as it saves, and have no code that undoes this as it loads."""
        if self._state.keys() != self.own.keys():
            return
        held = registered_tensors(model)
        memories, listed = set(map(_memory, held.values())), {_memory(self.own[name]) for name in self._firsts}
        untaken = []
        for key in keys.unexpected_keys:
            name = torch_private.without_checkpoint_wrappers(key)
            if name in self._firsts and _memory(self.own[name]) in memories:
                self.own[name].copy_(self._state[name])
            else:
                untaken.append(key)
        unfilled = [key for key in keys.missing_keys if key not in held or _memory(held[key]) not in listed]
        # If there are both, something may have been saved as a copy from which nothing leads back.
        keys.unexpected_keys[:], keys.missing_keys[:] = (untaken, unfilled) if untaken and unfilled else ([], [])


def _modules_above(model: nn.Module, name: str) -> Iterator[nn.Module]:
    yield model
    child, _, rest = name.partition(".")
    with contextlib.suppress(AttributeError):
        yield from _modules_above(model.get_submodule(child), rest) if rest else ()


def _memory(x: Tensor) -> int:
    if isinstance(x, ShardedTensor):
        return _memory(x._view.base if x._view else torch_private.local_tensor(x))
    return id(x if _is_spread(x) or x.layout != torch.strided else x.untyped_storage())


@contextlib.contextmanager
def undoing_a_failure(model: nn.Module, world: World) -> Iterator[None]:
    """With all ranks. `load_state_dict` finds out what doesn't fit only as it copies."""

    @torch.no_grad()
    def keep() -> None:
        for x in (*model.parameters(), *model.buffers()):
            if sharding_of(x) or not _is_spread(x):
                local = (torch_private.local_tensor(x) if sharding_of(x) else x).detach()
                undo.callback(_put_back, x if type(x) is Tensor else local, local.to("cpu", copy=True))
        for module in model.modules():
            for name, x in module.named_buffers(recurse=False):
                undo.callback(setattr, module, name, x)
            if all(
                getattr(type(module), f) is not getattr(nn.Module, f) for f in ("get_extra_state", "set_extra_state")
            ):
                undo.callback(module.set_extra_state, with_tensors(module.get_extra_state(), Tensor.clone))

    with contextlib.ExitStack() as undo:
        world.together(keep)
        yield
        undo.pop_all()


@torch.no_grad()
def _put_back(x: Tensor, value: Tensor) -> None:
    (x if x.shape == value.shape else x.resize_(value.shape)).copy_(value)

"""The libraries' own `save_pretrained`, given whole tensors on the ranks that write."""

import contextlib
import functools
import inspect
import logging
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright.checkpoint.folders import make_folder
from shardwright.checkpoint.libraries import Library
from shardwright.checkpoint.staging import staged
from shardwright.checkpoint.wholes import fetched, gathered
from shardwright.integrations.kinds import has_adapters, is_a, is_of_diffusers, is_of_transformers, overriding
from shardwright.ranks.control import digest
from shardwright.ranks.roll_call import all_are_here
from shardwright.ranks.world import World, job_name
from shardwright.tensors.sharded import ShardedTensor

log = logging.getLogger("shardwright")
# A rank waits so long for the others to save too. Scripts often save on the first alone, and seldom on another.
FIRST_RANKS_SECONDS, WRITERS_SECONDS, OTHER_RANKS_SECONDS = 5, 20, 60
State = dict[str, Any]


class SavePretrained(Library):
    def adopt(self, model: nn.Module, world: World) -> None:
        for module in model.modules():
            if is_a(module, "peft", "PeftModel") or is_of_transformers(module) or is_of_diffusers(module):
                vars(module)["save_pretrained"] = _saving_whole(module, world)


def gathered_for_saving(model: nn.Module, state: State, folder: Path, world: World, writes: bool) -> State:
    """With all ranks. What the model's library will write is whole where it `writes`."""
    return state | gathered(_to_be_written(model, state), folder, world, writes or runs_to_save(model))


def fetched_for_saving(model: nn.Module, state: State, folder: Path) -> State:
    """On one rank alone."""
    return state | fetched(_to_be_written(model, state), folder)


def runs_to_save(model: Any) -> bool:
    """peft runs a prompt's encoder to save it, which takes all ranks."""
    return is_a(model, "peft", "PeftModel") and any(x.is_prompt_learning for x in model.peft_config.values())


def _to_be_written(model: Any, state: State) -> dict[str, ShardedTensor]:
    """Beside its adapters, peft may write biases and embeddings. The frozen rest is far larger, and is left alone."""
    sharded = {name: x for name, x in state.items() if isinstance(x, ShardedTensor)}
    if not has_adapters(model) or is_of_diffusers(model):
        return sharded
    layers = [getattr(model, f"get_{side}_embeddings", lambda: None)() for side in ("input", "output")]
    embeddings = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    return {
        name: x
        for name, x in sharded.items()
        if x.requires_grad or name.startswith(embeddings) or {"bias", *model.peft_config} & set(name.split("."))
    }


def _saving_whole(model: Any, world: World) -> Callable[..., Any]:
    own = model.save_pretrained

    @functools.wraps(own)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        save = _Save(model, own, args, kwargs)
        if not (sharded := _to_be_written(model, save.state)):
            return save.run(save.state, save.would_write)
        seconds = (
            FIRST_RANKS_SECONDS if world.rank == 0 else WRITERS_SECONDS if save.would_write else OTHER_RANKS_SECONDS
        )
        if not all_are_here(next(iter(sharded.values())).device_mesh, "save_pretrained", seconds):
            if not save.would_write or _came_late(save.folder, sharded, world):
                return make_folder(save.folder)
            return save.run(fetched_for_saving(model, save.state, save.folder), True)
        world.control.begin("save the model")
        writes = _is_chosen(save, world)
        state = gathered_for_saving(model, save.state, save.folder, world, writes)
        return world.together(lambda: save.run(state, writes) if writes or runs_to_save(model) else None)

    return save_pretrained


class _Save:
    """One rank's call of a library's own save_pretrained."""

    def __init__(self, model: Any, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._own = model, own
        names = [x.name for x in inspect.signature(own).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
        names = names or ["save_directory"]  # an override may take only *args and **kwargs
        self._first, self._arguments = names[0], dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or self._first not in self._arguments:
            raise TypeError("save_pretrained takes a folder, and then arguments by name")
        self.folder, given = Path(self._arguments[self._first]), self._arguments.get("state_dict")
        self.state = dict(model.state_dict(keep_vars=True) if given is None else given)
        self.is_main = bool(self._arguments.get("is_main_process", True))
        # As under DDP: diffusers writes its weights whatever it is told, and transformers may look at the rank.
        self.would_write = self.is_main or is_of_diffusers(model)
        if hasattr(type(model), "should_save_on_this_rank"):
            self.would_write = model.should_save_on_this_rank(self.is_main)
        neutral = (self._first, "state_dict", "is_main_process")
        self.options = digest({name: x for name, x in self._arguments.items() if name not in neutral})

    def run(self, state: State, writes: bool) -> Any:
        state = {name: x.detach() if isinstance(x, Tensor) else x for name, x in state.items()}
        arguments = self._arguments | ({} if writes else {"is_main_process": False})
        if arguments.get("state_dict") is not None:
            arguments["state_dict"] = state
        with contextlib.ExitStack() as stack:
            if writes and not arguments.get("push_to_hub"):  # which uploads the folder, under that folder's name
                arguments[self._first] = str(stack.enter_context(staged_with_card(self.folder)))
            # Not every library's save_pretrained takes a state dict.
            stack.enter_context(overriding(self._model, state_dict=lambda *args, **kwargs: dict(state)))
            return self._own(arguments.pop(self._first), **arguments)


def _is_chosen(save: _Save, world: World) -> bool:
    """With all ranks. Of those that would write the same to one folder, one does. A mark shows who shares a folder."""

    def leave_mark() -> None:
        make_folder(save.folder)
        if world.rank in marks:
            marks[world.rank].touch()

    wishes = world.gather((not save.is_main, world.rank, uuid.uuid4().hex, save.would_write and save.options))
    marks = {rank: save.folder / f".rank-{token}" for _, rank, token, wish in sorted(wishes) if wish == save.options}
    try:
        world.together(leave_mark)
        return world.together(lambda: next((rank for rank, mark in marks.items() if mark.exists()), None) == world.rank)
    finally:
        if world.rank in marks:
            with contextlib.suppress(OSError):
                marks[world.rank].unlink()


def _came_late(folder: Path, tensors: dict[str, ShardedTensor], world: World) -> bool:
    """Whether the first rank gave up waiting, and wrote these very weights there. It may have ended by now."""
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key = f"shardwright/saved alone/{job_name()}/{world.ranks[0]}/{world.number}"
    saved = str(digest((folder.absolute(), [x.writes for x in tensors.values()])))
    if world.rank == 0:
        store.set(key, saved)
    return world.rank > 0 and folder.is_dir() and store.check([key]) and store.get(key).decode() == saved


@contextlib.contextmanager
def staged_with_card(folder: Path) -> Iterator[Path]:
    """peft adds to the model card that it finds."""
    with staged(folder) as new:
        if (folder / "README.md").is_file():
            shutil.copyfile(folder / "README.md", new / "README.md")
        yield new


def all_are_saving(device_mesh: DeviceMesh, world: World, method: str) -> bool:
    are_here = all_are_here(device_mesh, method, OTHER_RANKS_SECONDS if world.rank else FIRST_RANKS_SECONDS)
    if world.rank and not are_here:
        log.warning("Rank %d called %s without all the others, and wrote nothing: rank 0 writes.", world.rank, method)
    return are_here

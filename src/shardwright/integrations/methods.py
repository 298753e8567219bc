"""The libraries' own methods that would go wrong on a parallelized model, replaced on that model alone."""

import contextlib
import functools
import inspect
import logging
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright.checkpoint.folders import make_folder
from shardwright.checkpoint.libraries import Library
from shardwright.checkpoint.staging import staged
from shardwright.ranks.control import digest
from shardwright.ranks.roll_call import all_are_here
from shardwright.ranks.world import World, job_name
from shardwright.tensors import fetching
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.state import whole_on_cpu

log = logging.getLogger("shardwright")
# A rank waits so long for the others to save too. Scripts often save on the first alone, and seldom on another.
FIRST_RANKS_SECONDS, WRITERS_SECONDS, OTHER_RANKS_SECONDS = 5, 20, 60
State = dict[str, Any]


class Methods(Library):
    def adopt(self, model: nn.Module, world: World) -> None:
        for module in model.modules():
            if saves_itself(module):
                vars(module)["save_pretrained"] = _saving_whole(module, world)
            if is_a(module, "transformers.modeling_utils", "PreTrainedModel"):
                vars(module)["enable_input_require_grads"] = _hooking_once(module)


def is_a(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def has_adapters(model: nn.Module) -> bool:
    return is_a(model, "peft", "PeftModel") or bool(vars(model).get("_hf_peft_config_loaded"))


def is_of_diffusers(module: nn.Module) -> bool:
    return is_a(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_tuner(module: nn.Module) -> bool:
    """A layer to which peft has added adapters."""
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def saves_itself(model: nn.Module) -> bool:
    return (
        is_a(model, "peft", "PeftModel")
        or is_a(model, "transformers.modeling_utils", "PreTrainedModel")
        or is_of_diffusers(model)
    )


def gathered_for_saving(model: nn.Module, state: State, world: World, writes: bool | None = None) -> State:
    """With all ranks. What the model's library will write is whole where it `writes`, by default on the first.

    peft looks at its adapters on every rank.
    """
    keep = (world.rank == 0 if writes is None else writes) or is_a(model, "peft", "PeftModel")
    return state | gathered(_to_be_written(model, state), world, keep)


def gathered(tensors: Mapping[Any, Tensor], world: World, keep: bool) -> dict[Any, Tensor]:
    """One at a time, so that a rank that keeps none never holds more."""

    def gather(x: Tensor) -> Tensor:
        whole = whole_on_cpu(x)
        return whole if keep else x

    world.control.begin("save the model")
    with world.control.running("gather tensors to save them"):
        return _each_once(tensors, gather)


def _each_once(tensors: Mapping[Any, Tensor], convert: Callable[[Any], Tensor]) -> dict[Any, Tensor]:
    """Tied tensors stay tied."""
    converted = {key: convert(x) for key, x in {id(x): x for x in tensors.values()}.items()}
    return {name: converted[id(x)] for name, x in tensors.items()}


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
            return save.run(fetched_for_saving(model, save.state), True)
        world.control.begin("save the model")
        writes = _is_chosen(save, world)
        state = gathered_for_saving(model, save.state, world, writes)
        takes_part = writes or is_a(model, "peft", "PeftModel")  # which runs a prompt's encoder to save it
        return world.together(lambda: save.run(state, writes) if takes_part else None)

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
        state = _each_once(state, lambda x: x.detach() if isinstance(x, Tensor) else x)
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


def fetched_for_saving(model: nn.Module, state: State) -> State:
    """On one rank alone."""
    return state | _each_once(_to_be_written(model, state), _fetched)


def _fetched(x: ShardedTensor) -> Tensor:
    fetcher = fetching.fetcher_of(x)
    return fetcher.fetch(x, "save_pretrained") if fetcher else whole_on_cpu(x)


@contextlib.contextmanager
def overriding(model: nn.Module, **methods: Callable[..., Any]) -> Iterator[None]:
    before = {name: vars(model)[name] for name in methods if name in vars(model)}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(model)[name]
        vars(model).update(before)


def _hooking_once(model: Any) -> Callable[[], None]:
    """Some trainers turn checkpointing off and on in every step, and each new hook would need a new capture."""
    own = model.enable_input_require_grads

    @functools.wraps(own)
    def enable_input_require_grads() -> None:
        if not getattr(model, "_require_grads_hooks", None):
            own()

    return enable_input_require_grads

"""Let accelerate prepare a parallelized model without wrapping or moving it, and save and resume it as under DDP."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.api.changes import has_changed
from shardwright.api.wrapper import inside, wrapper_of
from shardwright.checkpoint.libraries import Library
from shardwright.checkpoint.wholes import fetched, gathered, sharded_in, split_like_parameters
from shardwright.errors import ShardwrightError
from shardwright.integrations.kinds import is_parallelized, overriding
from shardwright.integrations.methods import all_are_saving
from shardwright.ranks.world import World
from shardwright.runtime.entry import ATTRIBUTE, NOT_COMPILED, sharded_of
from shardwright.runtime.reads import HANDING_ON
from shardwright.tensors.comm_hooks import BUCKET_SETTINGS
from shardwright.tensors.state import first_names, full_state_dict

log = logging.getLogger("shardwright")


class Accelerate(Library):
    def adopt(self, model: nn.Module, world: World) -> None:
        if "accelerate" in sys.modules:
            _extend(sys.modules["accelerate"].Accelerator)
            HANDING_ON.add(sys.modules["accelerate.utils.operations"].ConvertOutputsToFp32.__call__.__code__)


def check_accelerator(accelerator: Any) -> None:
    state, sizes = accelerator.state, getattr(accelerator, "parallelism_config", None)
    others = {
        "FSDP (fsdp=)": getattr(state, "fsdp_plugin", None),
        "DeepSpeed (deepspeed=)": getattr(state, "deepspeed_plugin", None),
        "Megatron-LM": getattr(state, "megatron_lm_plugin", None),
        "a parallelism_config": sizes and sizes.total_size > sizes.dp_replicate_size,
    }
    for name in (name for name, setting in others.items() if setting):
        raise ShardwrightError(
            f"{name} is turned on, and would shard the model a second time. Remove it from the arguments and from "
            "accelerate's configuration. docs/migrating.md says what its settings become."
        )
    if accelerator.mixed_precision == "fp8":
        raise ShardwrightError("Mixed precision in fp8 would replace the sharded layers. Use bf16.")


@functools.cache
def _extend(kind: Any) -> None:
    """An Accelerator may be made before the model or after it, so its class changes. Other models see no change."""

    def replace(new: Callable[..., Any]) -> None:
        old = getattr(kind, new.__name__)
        setattr(kind, new.__name__, functools.wraps(old)(lambda *args, **kwargs: new(old, *args, **kwargs)))

    @replace
    def prepare(old: Any, self: Any, *things: Any, **options: Any) -> Any:
        if any(map(is_parallelized, things)):
            check_accelerator(self)
        return old(self, *things, **options)

    @replace
    def prepare_model(
        old: Any, self: Any, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not is_parallelized(model):
            return old(self, model, device_placement, evaluation_mode)
        check_accelerator(self)
        if has_changed(model) and not evaluation_mode and (again := sharded_of(model).parallelize_again):
            again()  # DDP would wrap it only now
        dynamo, entry = self.state.dynamo_plugin, vars(model)[ATTRIBUTE]
        if dynamo.backend.value != "NO" and entry.is_news(NOT_COMPILED):
            log.warning(NOT_COMPILED)
        with overriding(dynamo, backend=type(dynamo.backend).NO):  # the plan's programs are what there is to compile
            old(self, inside(model), device_placement=False, evaluation_mode=True)  # which leaves out DDP
        if evaluation_mode or not (requests := sharded_of(model).requests):
            return model
        if (settings := self.ddp_handler) and not requests.averaging.comm_hook:
            given = settings.to_kwargs().items()
            vars(model).update({name: x for name, x in given if name in (*BUCKET_SETTINGS, "broadcast_buffers")})
            settings.register_comm_hook(model)
        return wrapper_of(model)

    @replace
    def get_state_dict(old: Any, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return full_state_dict(model) if is_parallelized(model) else old(self, model, *args, **kwargs)

    @replace
    def save(old: Any, self: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        model = next(filter(is_parallelized, self._models), None)
        if model is not None and sharded_in(obj):
            saving = _Saving(self, model, "save")
            obj = saving.whole(obj, Path(f).parent if isinstance(f, str | Path) else Path())
            if not saving.writes:
                return None
        return old(self, obj, f, *args, **kwargs)

    @replace
    def save_model(old: Any, self: Any, model: nn.Module, save_directory: str, *args: Any, **kwargs: Any) -> Any:
        if not is_parallelized(model):
            return old(self, model, save_directory, *args, **kwargs)
        saving = _Saving(self, model, "save_model")
        state = saving.whole(model.state_dict(), save_directory)
        with overriding(self, get_state_dict=lambda *args, **kwargs: state if saving.writes else None):
            return old(self, model, save_directory, *args, **kwargs)

    @replace
    def save_state(old: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if (model := next(filter(is_parallelized, self._models), None)) is None:
            return old(self, *args, **kwargs)
        saving = _Saving(self, model, "save_state")

        def make_whole(models: Any, weights: list[Any], folder: str) -> None:
            """After the script's own hooks, which may have saved some of the weights and dropped them."""
            holders = *self._optimizers, *self._custom_objects
            for holder, state in zip(holders, saving.whole([x.state_dict() for x in holders], folder), strict=True):
                stack.enter_context(overriding(holder, state_dict=lambda state=state: state))
            wholes = saving.whole(weights, folder)
            weights[:] = wholes if saving.writes else []

        with contextlib.ExitStack() as stack:
            stack.enter_context(overriding(self, get_state_dict=lambda model, unwrap: model.state_dict()))
            stack.enter_context(self.register_save_state_pre_hook(make_whole))
            return old(self, *args, **kwargs)

    @replace
    def load_state(old: Any, self: Any, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any) -> Any:
        if not any(map(is_parallelized, self._models)):
            return old(self, input_dir, load_kwargs, **kwargs)

        def read_shards(models: list[nn.Module], folder: str) -> None:
            for model in filter(is_parallelized, models):
                stack.enter_context(overriding(model, state_dict=_ties(model.state_dict()).copy))
            for optimizer in self._optimizers:
                stack.enter_context(overriding(optimizer, load_state_dict=_loading_shards(optimizer)))

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.register_load_state_pre_hook(read_shards))
            return old(self, input_dir, {"mmap": True} | (load_kwargs or {}), **{"map_location": "cpu"} | kwargs)


class _Saving:
    """One rank's call of a method that scripts call on all ranks, or on the first alone."""

    def __init__(self, accelerator: Any, model: nn.Module, method: str) -> None:
        sharded, on_each_node = sharded_of(model), accelerator.project_configuration.save_on_each_node
        self.writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        self._world, self._all_are_here = sharded.world, all_are_saving(sharded.device_mesh, sharded.world, method)

    def whole(self, data: Any, folder: str | Path) -> Any:
        if self._all_are_here:
            return gathered(data, Path(folder), self._world, self.writes)
        return fetched(data, Path(folder)) if self.writes else data


def _ties(state: dict[str, Any]) -> dict[str, Tensor]:
    """All that safetensors wants to know of a state dict as it loads. It reads that off the tensors' addresses."""
    firsts, marks = first_names(state), {name: torch.empty(1, device="cpu") for name in state}
    return {name: marks[firsts.get(name, name)] for name in state}


def _loading_shards(optimizer: Any) -> Callable[[dict[str, Any]], None]:
    load = optimizer.load_state_dict
    return lambda state: load(split_like_parameters(state, optimizer))

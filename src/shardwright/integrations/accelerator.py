"""Let accelerate prepare a parallelized model: with its mixed precision, but without wrapping or moving the model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright.checkpoint.libraries import Library
from shardwright.errors import ShardwrightError
from shardwright.ranks.world import World
from shardwright.runtime.entry import ATTRIBUTE
from shardwright.tensors.state import full_state_dict


class Accelerate(Library):
    def adopt(self, model: nn.Module, world: World) -> None:
        if "accelerate" in sys.modules:
            _extend(sys.modules["accelerate"].Accelerator)


def is_parallelized(thing: object) -> bool:
    return isinstance(thing, nn.Module) and ATTRIBUTE in vars(thing)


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
    if state.dynamo_plugin.backend.value != "NO":
        raise ShardwrightError("torch.compile (torch_compile=) is turned on. Pass compile=True to Shardwright instead.")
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
    def prepare_model(old: Any, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_parallelized(model):
            return old(self, model, *args, **kwargs)
        check_accelerator(self)
        return old(self, model, device_placement=False, evaluation_mode=True)  # which only leaves out the wrapping

    @replace
    def get_state_dict(old: Any, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return full_state_dict(model) if is_parallelized(model) else old(self, model, *args, **kwargs)

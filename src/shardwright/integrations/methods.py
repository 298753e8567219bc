"""The libraries' own methods that would go wrong on a parallelized model, replaced on that model alone."""

import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright.checkpoint.libraries import Library
from shardwright.ranks.roll_call import all_are_here
from shardwright.ranks.world import World
from shardwright.tensors import lending
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.state import whole_on_cpu

log = logging.getLogger("shardwright")
# A rank waits so long for the others to save too. Scripts often save on the first alone, and never on another.
FIRST_RANKS_SECONDS, OTHER_RANKS_SECONDS = 5, 60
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


def saves_itself(model: nn.Module) -> bool:
    return (
        is_a(model, "peft", "PeftModel")
        or is_a(model, "transformers.modeling_utils", "PreTrainedModel")
        or is_a(model, "diffusers.models.modeling_utils", "ModelMixin")
    )


def gathered_for_saving(model: nn.Module, state: State, world: World) -> State:
    """With all ranks. What the model's library will write is whole on the first, and adapters are whole on all."""
    return state | gathered(_to_be_written(model, state), world, keep=world.rank == 0 or has_adapters(model))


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
    if not has_adapters(model) or is_a(model, "diffusers.models.modeling_utils", "ModelMixin"):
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
        call = inspect.signature(own).bind(*args, **kwargs)
        given = call.arguments.get("state_dict", kwargs.get("state_dict"))
        state = dict(model.state_dict(keep_vars=True) if given is None else given)
        if not (sharded := _to_be_written(model, state)):
            return own(*args, **kwargs)

        def write(wholes: State) -> Any:
            wholes = _each_once(wholes, lambda x: x.detach() if isinstance(x, Tensor) else x)
            holder = call.arguments if "state_dict" in call.arguments else call.arguments.get("kwargs", {})
            if given is not None:
                holder["state_dict"] = wholes
            if world.rank:
                call.arguments["is_main_process"] = False
            with _with_state(model, wholes):
                return own(*call.args, **call.kwargs)

        if not all_are_saving(next(iter(sharded.values())).device_mesh, world, "save_pretrained"):
            return None if world.rank else write(borrowed_for_saving(model, state))
        state = gathered_for_saving(model, state, world)
        if is_a(model, "peft", "PeftModel"):  # which runs a prompt's encoder to save it
            return world.together(lambda: write(state))
        return world.from_first(lambda: write(state))

    return save_pretrained


def all_are_saving(device_mesh: DeviceMesh, world: World, method: str) -> bool:
    are_here = all_are_here(device_mesh, method, OTHER_RANKS_SECONDS if world.rank else FIRST_RANKS_SECONDS)
    if world.rank and not are_here:
        log.warning("Rank %d called %s without all the others, and wrote nothing: rank 0 writes.", world.rank, method)
    return are_here


def borrowed_for_saving(model: nn.Module, state: State) -> State:
    """On the first rank alone."""
    return state | _each_once(_to_be_written(model, state), _borrowed)


def _borrowed(x: ShardedTensor) -> Tensor:
    lender = lending.lender_of(x)
    return lender.borrow(x, "save_pretrained") if lender else whole_on_cpu(x)


@contextlib.contextmanager
def _with_state(model: nn.Module, state: State) -> Iterator[None]:
    """Not every library's save_pretrained takes a state dict."""
    vars(model)["state_dict"] = lambda *args, **kwargs: dict(state)
    try:
        yield
    finally:
        del vars(model)["state_dict"]


def _hooking_once(model: Any) -> Callable[[], None]:
    """Some trainers turn checkpointing off and on in every step, and each new hook would need a new capture."""
    own = model.enable_input_require_grads

    @functools.wraps(own)
    def enable_input_require_grads() -> None:
        if not getattr(model, "_require_grads_hooks", None):
            own()

    return enable_input_require_grads

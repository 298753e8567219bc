"""Put a model's parameters and buffers on the ranks, and get them back."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright import torch_private
from shardwright.capture.state import has_channels_last, named_buffers, tensor_slots
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.ranks.world import World
from shardwright.tensors import fetching
from shardwright.tensors.aliases import Alias, span
from shardwright.tensors.differences import notice_optimizers
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.shards import Sharding


class Replaced(Tensor):
    """A parameter, or a view of one, that the script holds from before parallelize. Each use goes to its successor."""

    successor: Tensor
    path: str

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("successor", "path", "__class__", "__torch_function__", "__torch_dispatch__")
        return object.__getattribute__(self, name) if is_own else getattr(self.successor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.successor, name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_private.tree_map_only(cls, lambda old: old.successor, (args, kwargs or {}))
        return func(*args, **kwargs)


def holder(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def ties(named: Iterable[tuple[str, Tensor]]) -> list[list[str]]:
    """The names of each distinct tensor."""
    names: dict[int, list[str]] = {}
    for name, tensor in list(named):
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def check_tensors(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *named_buffers(model)):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            raise ShardwrightError(
                f"{name} is a {type(tensor).__name__} with the layout {tensor.layout}. Pass a model of plain, dense "
                "tensors: run a lazy one once first, and don't shard or quantise it beforehand."
            )
        if torch_private.has_backward_hooks(tensor):
            raise ShardwrightError(f"{name} has a hook, and will be replaced. Register the hook after parallelize.")
    spans = sorted((*span(x), name) for name, x in model.named_parameters() if x.numel() and not x.is_meta)
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end:
            raise ShardwrightError(
                f"{first} and {second} are different parameters in the same memory, and sharding would untie them. "
                "Keep one Parameter, and take the view in forward."
            )


def shard_parameters(
    model: nn.Module,
    shardings: dict[str, Sharding],
    shard: Callable[[str, Tensor], Tensor],
    gradient: Callable[[str, Tensor], Tensor],
    aliases: Mapping[str, list[Alias]],
) -> None:
    """Replace each parameter, keeping ties, by a DTensor of what `shard` gives for its name and its old tensor."""
    _adapt_optimizers()
    # One at a time, so that each old tensor is freed before the next is cut.
    for first, *others in ties(model.named_parameters(remove_duplicate=False)):
        old, sharding = model.get_parameter(first), shardings[first]
        new = nn.Parameter(sharding.wrap(shard(first, old)), old.requires_grad)
        vars(new).update(vars(old), **{"_channels_last": True} if has_channels_last(old) else {})
        if old.grad is not None:
            new.grad, old.grad = gradient(first, old.grad.detach().to_dense()), None
        for alias in aliases.get(first, ()):
            _replace(alias.tensor, alias.of(new), first)
        _replace(old, new, first)
        for name in (first, *others):
            setattr(*holder(model, name), new)
    for slot in tensor_slots(model)[1].values() if aliases else ():
        slot.table[slot.key] = x.successor if type(x := slot.get()) is Replaced else x
    fetching.offer(dict(model.named_parameters()))


def _replace(old: Tensor, new: Tensor, path: str) -> None:
    if isinstance(old, nn.Parameter) or old.untyped_storage().resizable():  # or else an array may point into it
        old.data = old.new_empty(0)
    old.__dict__, old.__class__ = {"successor": new, "path": path}, Replaced


def broadcast_buffers(model: nn.Module, world: World, loaded: Mapping[str, Tensor] = {}, as_ddp: bool = False) -> None:
    """`loaded` has new values for some, by their first names. One that needn't move stays the caller's own tensor.

    DDP leaves each rank its own values of the tensors that are plain attributes.
    """
    copies, registered = dict[int, Tensor](), set(map(id, model.buffers()))
    for name, tensor in named_buffers(model):
        if isinstance(tensor, ShardedTensor):  # a view of a parameter
            continue
        if id(tensor) not in copies:
            mine = loaded.get(name, tensor).detach().to(world.device, copy=True)
            is_own = as_ddp and id(tensor) not in registered and name not in loaded
            first = mine if is_own else collectives.broadcast(world.everyone, mine, mine.shape, 0).wait()
            copies[id(tensor)] = first
            is_number = tensor.is_cpu and not tensor.ndim and id(tensor) not in registered  # which any device can read
            if tensor.device == world.device or is_number:
                tensor.data = tensor.data if torch.equal(tensor, first.to(tensor.device)) else first.to(tensor.device)
                copies[id(tensor)] = tensor
        setattr(*holder(model, name), copies[id(tensor)])


@functools.cache
def _adapt_optimizers() -> None:
    _refuse_stale_optimizers()
    _shard_loaded_state()
    _leave_steps_uncompiled()
    notice_optimizers()
    # Its rank would step only its own shards of its share of the parameters. The plan divides the state already.
    torch_private.keep_zero_unpartitioned(lambda x: isinstance(x, ShardedTensor))


def _refuse_stale_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if type(tensor) is Replaced:
                    raise ShardwrightError(
                        f"This optimizer holds {tensor.path} as it was before parallelize. "
                        "Build the optimizer after calling parallelize."
                    )

    register_optimizer_step_pre_hook(check)


def _leave_steps_uncompiled() -> None:
    """Dynamo gives up on a step over sharded tensors, and would compile its helpers alone, which then misjudge it."""

    @torch_private.behind_graph_break
    def mark(optimizer: torch.optim.Optimizer) -> None:
        if any(isinstance(p, ShardedTensor) for group in optimizer.param_groups for p in group["params"]):
            torch_private.outside_dynamo(inspect.unwrap(type(optimizer).step))

    def mark_if_compiled(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch_private.is_in_compiled_code():  # since the mark holds for the whole class
            mark(optimizer)

    register_optimizer_step_pre_hook(mark_if_compiled)


def _shard_loaded_state() -> None:
    """What torch.load gives an optimizer is whole. Left so, it would be right, but be gathered in every step."""
    seen: weakref.WeakKeyDictionary[torch.optim.Optimizer, object] = weakref.WeakKeyDictionary()

    @torch_private.behind_graph_break
    def shard(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if seen.get(optimizer) is optimizer.state:  # load_state_dict replaces it
            return
        seen[optimizer] = optimizer.state
        for p, state in optimizer.state.items():
            if not isinstance(p, ShardedTensor) or not p.ndim or not isinstance(state, dict):
                continue
            for key, x in state.items():
                if type(x) is Tensor and x.shape == p.shape and not x.is_sparse and key != "step":
                    state[key] = p.sharding.wrap(p.sharding.cut(x, x.dtype, x.device))

    register_optimizer_step_pre_hook(shard)

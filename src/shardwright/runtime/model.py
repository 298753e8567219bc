"""A model whose weights have one layout over the ranks, and all that its calls share."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.backend.inductor import Fuser
from shardwright.backend.onednn import orders_for_onednn
from shardwright.errors import ShardwrightError
from shardwright.layout.layout import Layout, Shape
from shardwright.layout.mesh import coordinates
from shardwright.ranks.world import World
from shardwright.rules.experts import OWN_TOKENS
from shardwright.runtime.accumulation import Accumulation
from shardwright.runtime.budget import Budget
from shardwright.runtime.decoding import Decoder
from shardwright.runtime.gathering import Gatherer
from shardwright.runtime.memory import explaining_memory, give_tiers
from shardwright.runtime.plain import Plain
from shardwright.runtime.programs import Programs
from shardwright.runtime.requests import OnRequest
from shardwright.runtime.seeds import Seeds
from shardwright.search.summary import Summary
from shardwright.tensors.shards import Sharding


class NewParametersError(ShardwrightError):
    """Before a call has begun."""


class ShardedModel:
    def __init__(self, model: nn.Module, world: World, summary: Summary, compile: bool, batch: str) -> None:
        self.model, self.world, self.summary, self.mesh = model, world, summary, summary.mesh
        self.per_rank, is_local = batch == "per-rank", batch == "local"
        self.groups, self.device_mesh = world.groups(self.mesh), world.device_mesh(self.mesh)
        self.shardings = {name: self.sharding(*placed) for name, placed in summary.parameters.items()}
        give_tiers(self.shardings.values(), summary, world.device)
        self.parameters: dict[str, Any] = {}  # once they are sharded, whatever takes their places later
        self.heads = weakref.WeakValueDictionary[Any, Tensor]()  # whole, while unmade logits need them
        self.seeds = Seeds(world.device)
        self.accumulation = Accumulation(model, self.parameters, summary, is_local)
        # The ranks that run one call together.
        self.model_group = (
            world.within(self.mesh, summary.as_precedent().model_parallel_axes(self.mesh)) if is_local else world
        )
        self.packs_tokens = summary.packs_tokens
        self.asks_caller = False  # what it reads of a result, so that padding can be left out
        self.routes_tokens = any(decision.implementation == OWN_TOKENS for decision in summary.decisions.values())
        gatherer = (
            OnRequest(world, self.parameters, self.shardings, self.accumulation, self.model_group.size == 1)
            if is_local
            else Gatherer(world, self.parameters, self.shardings)
        )
        budget = Budget(world, model, summary)
        self.plain = Plain(gatherer, summary, budget)
        self.decoder = Decoder(model, self.plain, None if is_local else world)
        self.requests = gatherer if isinstance(gatherer, OnRequest) else None  # under batch="local"
        fuser = Fuser(world.device, world.from_first(lambda: orders_for_onednn(world.device))) if compile else None
        self.programs = Programs(self.model_group, world.rank, summary, self.groups, fuser, budget)
        self.is_compiled, self.told = compile, set[str]()  # what the user needs no more warning of
        self.parallelize_again: Callable[[], nn.Module] | None = None  # with the same example and options
        self.origin = 0  # of the latest entry point or capture

    def for_copy(self, model: nn.Module) -> "ShardedModel":
        """With all ranks, which have just met. The model has copies of the shards."""
        world = copy.copy(self.world)
        world.number = world.control.meetings
        batch = "local" if self.requests else "per-rank" if self.per_rank else "global"
        twin = ShardedModel(model, world, self.summary, self.is_compiled, batch)
        twin.asks_caller = self.asks_caller
        for name, parameter in model.named_parameters():
            parameter.sharding = twin.shardings[name]  # type: ignore[attr-defined]
        return twin

    def sharding(self, shape: Shape, layout: Layout) -> Sharding:
        return Sharding(shape, layout, self.mesh, coordinates(self.mesh, self.world.rank), self.device_mesh)

    @contextlib.contextmanager
    def running(self, activity: str) -> Iterator[None]:
        with (
            self.world.control.running(activity),
            explaining_memory(self.summary, self.world.device),
            self.seeds.noting(),
        ):
            yield

    def next_origin(self) -> int:
        self.origin += 1
        return self.origin

    def is_given_weights(self, path: str) -> bool:
        """By torch.func.functional_call, in place of its own."""
        own = (
            self.model.get_submodule(path).named_parameters(path, remove_duplicate=False)
            if torch_private.is_in_functional_call()
            else ()
        )
        return any(tensor is not self.parameters.get(name) for name, tensor in own)

    def has_other_parameters(self, path: str, module: nn.Module) -> bool:
        """Than were sharded under these names, as when adapters are added or unloaded."""
        named = module.named_parameters(path, remove_duplicate=False)
        return any(x is not self.parameters.get(name) or self._is_resized(name) for name, x in named)

    def check_new_parameters(self, path: str, module: nn.Module) -> None:
        """A rank with a call of its own may have weights of its own, as under DDP."""
        own = {id(x) for name, x in self.parameters.items() if not self._is_resized(name)}
        for name in (name for name, x in module.named_parameters(path) if id(x) not in own and not self.requests):
            raise NewParametersError(f"{name} was added or replaced after parallelize. Call parallelize again.")

    def _is_resized(self, name: str) -> bool:
        return name in self.shardings and self.parameters[name].shape != self.shardings[name].shape

"""A model whose weights have one layout over the ranks. Each module that holds any is an entry point to them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shardwright import torch_private
from shardwright.backend.inductor import Fuser
from shardwright.backend.onednn import orders_for_onednn
from shardwright.capture import Call
from shardwright.capture.patches import is_capturing
from shardwright.errors import ShardwrightError
from shardwright.layout.layout import Layout, Shape
from shardwright.layout.mesh import coordinates
from shardwright.ranks.world import World
from shardwright.runtime.accumulation import Accumulation
from shardwright.runtime.budget import Budget
from shardwright.runtime.entry import ATTRIBUTE, NOT_COMPILED, EntryPoint, whole_call
from shardwright.runtime.gathering import Gatherer, OnRequest
from shardwright.runtime.local import LocalCalls
from shardwright.runtime.memory import explaining_memory
from shardwright.runtime.plain import Plain
from shardwright.runtime.programs import Programs
from shardwright.runtime.seeds import Seeds
from shardwright.search.summary import Summary
from shardwright.tensors.shards import Sharding


class ShardedModel:
    def __init__(self, model: nn.Module, world: World, summary: Summary, compile: bool, batch: str) -> None:
        self.model, self.world, self.summary, self.mesh = model, world, summary, summary.mesh
        self.per_rank, is_local = batch == "per-rank", batch == "local"
        self.groups, self.device_mesh = world.groups(self.mesh), world.device_mesh(self.mesh)
        self.shardings = {name: self.sharding(*placed) for name, placed in summary.parameters.items()}
        self.parameters: dict[str, Any] = {}  # once they are sharded, whatever takes their places later
        self.seeds = Seeds(world.device)
        self.accumulation = Accumulation(self.parameters, summary)
        # The ranks that run one call together.
        self.team = world.within(self.mesh, summary.as_precedent().team_axes(self.mesh)) if is_local else world
        gatherer = (
            OnRequest(world, self.parameters, self.shardings, self.accumulation, self.team.size == 1)
            if is_local
            else Gatherer(world, self.parameters, self.shardings)
        )
        budget = Budget(world, model, summary)
        self.plain = Plain(gatherer, summary, budget)
        self.local = LocalCalls(self, gatherer) if isinstance(gatherer, OnRequest) else None
        fuser = Fuser(world.device, world.from_first(lambda: orders_for_onednn(world.device))) if compile else None
        self.programs = Programs(self.team, world.rank, summary, self.groups, fuser, budget)
        self.told = {NOT_COMPILED} if compile else set()  # what the user needs no more warning of
        self._origin = 0

    def open_entry_points(self) -> EntryPoint:
        """Once the parameters are sharded. Returns the model's own."""
        self.parameters.update(self.model.named_parameters(remove_duplicate=False))
        for path, module in self.model.named_modules():
            names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
            if names:
                self.plain.serve(module, {name: f"{path}.{name}".lstrip(".") for name in names})
            has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
            if not path or (has_forward and any(True for _ in module.parameters())):
                EntryPoint(self, path, module)
        return vars(self.model)[ATTRIBUTE]

    def as_one_call(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """For a method that calls the model as often as it likes, such as to decode."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_capturing():
                return method(*args, **kwargs)
            with self.running(f"call {method.__name__}"):
                return self.plain.run(whole_call(self.world, Call(method, args, kwargs), per_rank=False))

        return call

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
        self._origin += 1
        return self._origin

    def is_given_weights(self, path: str) -> bool:
        """By torch.func.functional_call, in place of its own."""
        own = (
            self.model.get_submodule(path).named_parameters(path, remove_duplicate=False)
            if torch_private.is_in_functional_call()
            else ()
        )
        return any(tensor is not self.parameters.get(name) for name, tensor in own)

    def check_parameters(self, path: str) -> None:
        for name, tensor in self.model.get_submodule(path).named_parameters(path, remove_duplicate=False):
            if tensor is not self.parameters.get(name):
                raise ShardwrightError(f"{name} was added or replaced after parallelize. Change the model before it.")


def sharded_of(model: nn.Module) -> ShardedModel:
    entry = vars(model).get(ATTRIBUTE) if isinstance(model, nn.Module) else None
    if entry is None or entry.path:
        raise ShardwrightError(f"This {type(model).__name__} is not parallelized. Pass what sw.parallelize returned.")
    return entry.sharded

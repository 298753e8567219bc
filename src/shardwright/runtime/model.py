"""A model whose weights have one layout over the ranks. Each module that holds any is an entry point to them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardwright import torch_private
from shardwright.backend.inductor import Fuser
from shardwright.backend.onednn import orders_for_onednn
from shardwright.errors import ShardwrightError
from shardwright.layout.layout import Layout, Shape
from shardwright.layout.mesh import coordinates
from shardwright.lowering.instructions import Seed
from shardwright.runtime.accumulation import Accumulation
from shardwright.runtime.entry import ATTRIBUTE, EntryPoint
from shardwright.runtime.memory import explaining_memory
from shardwright.runtime.plain import Plain
from shardwright.runtime.programs import Programs
from shardwright.runtime.shards import Sharding
from shardwright.runtime.world import World
from shardwright.search.summary import Summary


class ShardedModel:
    def __init__(self, model: nn.Module, world: World, summary: Summary, compile: bool, per_rank: bool) -> None:
        self.model, self.world, self.summary, self.mesh, self.per_rank = model, world, summary, summary.mesh, per_rank
        self.groups, self.device_mesh = world.groups(self.mesh), world.device_mesh(self.mesh)
        self.shardings = {name: self.sharding(*placed) for name, placed in summary.parameters.items()}
        self.seed, self.random_calls = world.from_first(torch.initial_seed), 0
        self.accumulation = Accumulation()
        self.plain = Plain(world, summary.request.precision, summary.regather)
        fuser = Fuser(world.device, world.from_first(lambda: orders_for_onednn(world.device))) if compile else None
        self.programs = Programs(world, summary, self.groups, fuser)
        self._origin = 0

    def open_entry_points(self) -> EntryPoint:
        """Once the parameters are sharded. Returns the model's own."""
        for path, module in self.model.named_modules():
            names = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
            if names:
                self.plain.lend(module, {name: self.shardings[f"{path}.{name}".lstrip(".")] for name in names})
            has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
            if not path or (has_forward and any(True for _ in module.parameters())):
                EntryPoint(self, path, module)
        return vars(self.model)[ATTRIBUTE]

    def sharding(self, shape: Shape, layout: Layout) -> Sharding:
        return Sharding(shape, layout, self.mesh, coordinates(self.mesh, self.world.rank), self.device_mesh)

    @contextlib.contextmanager
    def running(self, activity: str) -> Iterator[None]:
        with self.world.control.running(activity), explaining_memory(self.summary, self.world.device):
            yield

    def next_origin(self) -> int:
        self._origin += 1
        return self._origin

    def check_parameters(self, path: str) -> None:
        for name, tensor in self.model.get_submodule(path).named_parameters(path, remove_duplicate=False):
            if name not in self.shardings or getattr(tensor, "placements", None) != self.shardings[name].placements:
                raise ShardwrightError(f"{name} was added or replaced after parallelize. Change the model before it.")

    def seed_for(self, path: str, is_random: bool) -> Seed:
        """A submodule draws its seed as dropout draws its mask, so that checkpointing repeats it."""
        device = self.world.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        if not is_random:
            return Seed(0, generator)
        if path:
            return Seed(self.world.gather(int(torch.randint(2**62, (), device="cpu")))[0], generator)
        if torch_private.is_in_backward():
            raise ShardwrightError(
                "A parallelized model with dropout can't be checkpointed from outside: it would draw other masks the "
                "second time. Pass recompute='full' to parallelize instead."
            )
        self.random_calls += 1
        return Seed(hash((self.seed, self.random_calls)), generator)


def sharded_of(model: nn.Module) -> ShardedModel:
    entry = vars(model).get(ATTRIBUTE) if isinstance(model, nn.Module) else None
    if entry is None or entry.path:
        raise ShardwrightError(f"This {type(model).__name__} is not parallelized. Pass what sw.parallelize returned.")
    return entry.sharded

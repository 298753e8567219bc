"""The forward of a parallelized model: find or build the step for this call, and run it."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from shardwright import torch_private
from shardwright.backend.inductor import Fuser
from shardwright.backend.onednn import orders_for_onednn
from shardwright.capture import Call, capture
from shardwright.capture.symbolic import Dims, Region
from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.model import Graph
from shardwright.layout.layout import Layout, Shape, canonical
from shardwright.layout.mesh import coordinates
from shardwright.lowering.family import Family
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Program
from shardwright.lowering.solution import Solution
from shardwright.lowering.template import filled, merged
from shardwright.runtime.accumulation import Accumulation
from shardwright.runtime.agreement import check_call, concatenate_rows
from shardwright.runtime.bound import Bound
from shardwright.runtime.heap import keep_freed_memory
from shardwright.runtime.parameters import holder
from shardwright.runtime.resizing import Resizer
from shardwright.runtime.settings import baked_in
from shardwright.runtime.shards import Sharding
from shardwright.runtime.solving import solve_together
from shardwright.runtime.step import Step
from shardwright.runtime.world import World
from shardwright.search.summary import Summary

KEPT_STEPS, KEPT_KINDS = 64, 8
Kind = tuple[Hashable, tuple[Hashable, ...], tuple[tuple[int, bool, torch.dtype], ...]]
Item = TypeVar("Item")


class Runner:
    def __init__(self, model: nn.Module, world: World, summary: Summary, compile: bool, per_rank: bool) -> None:
        self.model, self.world, self.summary, self.mesh, self.per_rank = model, world, summary, summary.mesh, per_rank
        self.plain_forward: Callable[..., Any] = model.forward
        self.groups, self.device_mesh = world.groups(self.mesh), world.device_mesh(self.mesh)
        self.shardings = {name: self._sharding(*placed) for name, placed in summary.parameters.items()}
        self.seed, self.random_calls = world.from_first(torch.initial_seed), 0
        self.accumulation = Accumulation()
        self._fuser = None
        if compile:
            self._fuser = Fuser(world.device, world.from_first(lambda: orders_for_onednn(world.device)))
        self._steps: dict[Hashable, Bound] = {}
        self._resizers: dict[Hashable, Resizer] = {}
        self._origin = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = self.world.device
        if device.type == "cpu":
            keep_freed_memory()
        with self.world.control.preparing("call the model"):
            call = self._checked_call(args, kwargs)
        call = whole_call(self.world, call, self.per_rank)
        tensors, kind = [tensor.to(device) for tensor in call.tensors], self._kind(call)
        key = kind, tuple(call.shapes)
        bound = self._steps.get(key) or self._resized(kind, call)
        facts = {f"the mode ({name})": value for name, value in self._mode(kind).items()}
        if not check_call(self.world, "call the model", call, facts, bound.origin if bound else 0) or not bound:
            bound = self._new(kind, call)
        _keep(self._steps, key, bound, KEPT_STEPS)
        if bound.step.is_random and torch_private.is_in_backward():
            raise ShardwrightError(
                "A parallelized model with dropout can't be checkpointed from outside: it would draw other masks the "
                "second time. Pass recompute='full' to parallelize instead."
            )
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self.random_calls += bound.step.is_random
        return bound(Seed(hash((self.seed, self.random_calls)), generator), tensors)

    @no_garbage_collection()
    def build(self, solution: Solution) -> Bound:
        self._origin += 1
        bound = self.world.together(lambda: self._bind(Program(solution, self.world.rank, self.groups)))
        return bound._replace(outputs=[x and self._sharding(*x) for x in _split_outputs(solution)])

    def keep(self, call: Call, bound: Bound) -> None:
        """Note a step that was captured for this call."""
        kind = self._kind(call)
        resizer = self._resizers.get(kind) or Resizer(self.world, self._region, self._bind_family)
        resizer.add(call, bound.step.program, bound.origin)
        _keep(self._resizers, kind, resizer, KEPT_KINDS)
        _keep(self._steps, (kind, tuple(call.shapes)), bound, KEPT_STEPS)

    def _new(self, kind: Kind, call: Call) -> Bound:
        """With all ranks."""
        self._origin += 1
        resizer = self._resizers.get(kind)
        # A setting that may differ between ranks, such as a path, can make one rank's history differ.
        if len(set(self.world.gather(resizer and resizer.history))) > 1:
            self._resizers.pop(kind, None)
        elif resizer and resizer.learn():
            bound = self._resized(kind, call)
            if set(self.world.gather(bound and bound.origin)) == {self._origin} and bound:
                return bound
        graph = self.world.together(lambda: self._capture(call))
        self.keep(call, bound := self.build(solve_together(self.world, graph, self.summary.as_precedent()).solution))
        return bound

    def _resized(self, kind: Kind, call: Call) -> Bound | None:
        if kind not in self._resizers or not (found := self._resizers[kind].find(call)):
            return None
        (_, family, bound), table = found
        outputs = filled(merged([_split_outputs(sample.solution) for sample in family.samples]), table.value)
        shardings = [x and self._sharding(x[0], canonical(x[1], self.mesh) or x[1]) for x in outputs]
        return bound._replace(step=bound.step.at(table), outputs=shardings)

    def _bind(self, program: Program, family: Family | None = None) -> Bound:
        step, graph = Step(program, self.world.device, self._fuser, family), program.solution.graph
        holders = {value: holder(self.model, name) for name, value in (graph.parameters | graph.buffers).items()}
        shardings = {value: self.shardings[name] for name, value in graph.parameters.items()}
        return Bound(step, self._origin, holders, shardings, [], self.world, self.accumulation)

    def _bind_family(self, family: Family) -> Bound:
        return self._bind(family.first, family)

    def _region(self, call: Call, dims: Dims) -> Region:
        return Region(self.model, call, self.summary.request.precision, dims)

    def __reduce__(self) -> NoReturn:
        raise ShardwrightError(
            "A parallelized model can't be copied or pickled. Copy it before parallelize, or save it with sw.save."
        )

    def _checked_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if torch.is_autocast_enabled(self.world.device.type):
            raise ShardwrightError(
                "A parallelized model can't run under torch.autocast. Call it outside, and pass precision='bf16' "
                "to parallelize."
            )
        return Call(self.plain_forward, args, kwargs)

    def _mode(self, kind: Kind) -> dict[str, int]:
        """What must be equal on all ranks. Strings and integers, such as a path or a rank, need not be."""
        _, settings, parameters = kind
        trainable = tuple([trained for _, trained, _ in parameters])
        numbers = tuple([v for v in settings if type(v) in (bool, float) and v == v])
        return {
            "modules in training": sum(module.training for module in self.model.modules()),
            "trainable parameters": sum(trainable),
            "a digest of the modules' settings": hash((trainable, numbers)),
        }

    def _kind(self, call: Call) -> Kind:
        """All that a graph has baked in, but for the inputs' sizes."""
        tables = (torch_private.own_tensors(module)[0] for module in self.model.modules())
        parameters = tuple(
            [(id(p), p.requires_grad, p.dtype) for table in tables for p in table.values() if p is not None]
        )
        return call.key(), baked_in(self.model), parameters

    def _capture(self, call: Call) -> Graph:
        for name, tensor in self.model.named_parameters(remove_duplicate=False):
            if name not in self.shardings or getattr(tensor, "placements", None) != self.shardings[name].placements:
                raise ShardwrightError(f"{name} was added or replaced after parallelize. Change the model before it.")
        return capture(self.model, call, self.summary.request.precision)

    def _sharding(self, shape: Shape, layout: Layout) -> Sharding:
        return Sharding(shape, layout, self.mesh, coordinates(self.mesh, self.world.rank), self.device_mesh)


def runner_of(model: nn.Module) -> Runner:
    runner = vars(model).get("shardwright_runner") if isinstance(model, nn.Module) else None
    if runner is None:
        raise ShardwrightError(f"This {type(model).__name__} is not parallelized. Pass what sw.parallelize returned.")
    return runner


def whole_call(world: World, call: Call, per_rank: bool) -> Call:
    if not per_rank or world.size == 1:
        return call
    return call.with_tensors(concatenate_rows(world, call, [tensor.to(world.device) for tensor in call.tensors]))


def _split_outputs(solution: Solution) -> tuple[Any, ...]:
    """The shape and the layout of each output that stays split, and None for the others."""
    graph = solution.graph
    return tuple((v.shape, solution.layout(v)) if graph.stays_split(v) else None for v in graph.outputs)


def _keep(recent: dict[Hashable, Item], key: Hashable, item: Item, most: int) -> None:
    recent.pop(key, None)
    recent[key] = item
    if len(recent) > most:
        del recent[next(iter(recent))]

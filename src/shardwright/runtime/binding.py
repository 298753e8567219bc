"""A program tied to a model's tensors at one size."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwright.capture import Capture
from shardwright.layout.layout import canonical
from shardwright.lowering.program import Outputs
from shardwright.ranks.control import digest
from shardwright.runtime.executable import Executable
from shardwright.runtime.handover import Handover
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.programs import Built
from shardwright.symbols import Number, with_numbers


class Owner(Protocol):
    capture: Capture

    def note_buffers(self) -> None: ...

    def note_gradients(self, grads: Sequence[Tensor | None]) -> None: ...


class Binding:
    def __init__(
        self, sharded: ShardedModel, activity: str, owner: Owner, built: Built, values: Sequence[Number]
    ) -> None:
        """The program may have been built for another capture, whose sources stand in the same order."""
        self.sharded, self.activity, self.owner, capture = sharded, activity, owner, owner.capture
        self.origin, self.fits, self.executable = built.origin, built.fits, built.executable.at(values)
        self._capture, self._numbers, self._orders = capture, capture.numbers(values), dict[Outputs | None, int]()
        own, graph = dict(zip(self.executable.sources, capture.graph.sources(), strict=True)), self.executable.graph
        slots = [capture.slots.get(mine) or ({}, None) for mine in own.values()]
        self._tables, self._keys = [table for table, _ in slots], [key for _, key in slots]
        self.names = {value: mine.name for value, mine in own.items()}
        self.shardings = {value: sharded.shardings[own[value].name] for value in graph.parameters.values()}
        self.parameters = {value: sharded.parameters[own[value].name] for value in graph.parameters.values()}
        self.trained = {value: x for value, x in self.parameters.items() if value.requires_grad}
        updated = capture.graph.updated()
        self.only_read = {value.name: capture.slots[value] for value in capture.buffers_read if value not in updated}
        self.gathered = [(own[value].name, value.dtype, layout) for value, layout in self.executable.gathered]
        split = tuple(
            (v.shape, self.executable.output_layout(v)) if graph.splits_outputs and graph.stays_split(v) else None
            for v in graph.outputs[: len(capture.graph.outputs)]
        )
        self._outputs = [
            placed and sharded.sharding(placed[0], canonical(placed[1], sharded.mesh) or placed[1])
            for placed in with_numbers(split, self.executable.numbers)
        ]
        self.handover = Handover(sharded, self.executable, self.names)
        used = self.executable.ways(self.executable.differentiable)
        places = {value: place for place, value in enumerate(self.executable.sources)}
        self._unused = [places[value] for value in self.trained if value not in used]
        self._inputs = [places[value] for value in graph.inputs.values()]
        self.is_pure = not (self.executable.is_random or graph.updates or capture.settings)
        self.routes_tokens = sharded.routes_tokens and not graph.keeps_tokens
        self.are_whole = [sharding is None for sharding in self._outputs]

    @functools.cached_property
    def order_of_weights(self) -> int:
        """Equal for programs that gather the same weights and reduce their gradients in one order."""
        graph = self._capture.graph
        stored = set(graph.parameters.values())
        names = [(v.name, v.requires_grad) for node in graph.nodes for v in node.operands if v in stored]
        return digest((names, self.order(None), self.handover.weights))

    def order(self, outputs: Outputs | None) -> int:
        if outputs not in self._orders:
            leaves, transfers = self.executable.order_of_weights(set(self.sharded.model_group.everyone.axes), outputs)
            self._orders[outputs] = digest(([self.names[v] for v in leaves if v in self.shardings], transfers))
        return self._orders[outputs]

    def order_of_tokens(self, outputs: Outputs | None, has_journey: bool) -> int:
        """Equal for programs that send tokens in one order, among their weights."""
        executable, sends = self.executable, has_journey or self.routes_tokens
        return executable.order_of_messages(outputs) if sends and isinstance(executable, Executable) else 0

    def sources(self, inputs: list[Tensor]) -> list[Tensor]:
        for slot in map(self._capture.slots.__getitem__, self._capture.assigned):  # whose old tensors others may hold
            slot.table[slot.key] = slot.get().clone(memory_format=torch.contiguous_format)
        tensors: list[Any] = list(map(dict.get, self._tables, self._keys))
        for place, x in zip(self._inputs, inputs, strict=False):  # a call may have a token map that it lacks
            tensors[place] = x
        for place in self._unused:  # or their hooks would run
            tensors[place] = tensors[place].detach()
        return tensors

    def as_outputs(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [sharding.wrap(x) if sharding else x for x, sharding in zip(parts, self._outputs, strict=True)]

    def returned(self, outputs: list[Tensor], inputs: list[Tensor]) -> Any:
        """It also makes the module's writes to plain settings."""
        for slot, value in self._capture.settings:
            slot.table[slot.key] = with_numbers(value, self._numbers)
        assert self._capture.returned
        buffers = [self._capture.slots[value].get() for value in self._capture.graph.buffers.values()]
        return self._capture.returned.filled(outputs, [*buffers, *inputs], self._numbers)

    def misjudges_writes(self, inputs: list[Tensor]) -> bool:
        """A graph takes each input to be dense and its own, which decides what a write to it reaches."""
        graph = self.executable.graph
        written = [x for name, x in zip(graph.inputs, inputs, strict=False) if name in graph.updates]
        return any(
            not x.is_contiguous() or sum(x.untyped_storage() is y.untyped_storage() for y in inputs) > 1
            for x in written
        )

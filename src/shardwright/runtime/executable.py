"""One rank's program as functions of plain tensors."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.backend.codegen import to_function
from shardwright.backend.inductor import Fuser
from shardwright.backend.profiling import with_module_names
from shardwright.backend.remaking import remakeable, with_remade
from shardwright.backend.reuse import reuse_buffers
from shardwright.backend.views import with_fewer_views
from shardwright.graph.ir import Routine, Value
from shardwright.layout.layout import Layout
from shardwright.lowering.accumulation import NOTHING, Owed, accumulating, with_terms
from shardwright.lowering.biases import with_fused_biases
from shardwright.lowering.instructions import Seed, Seeded
from shardwright.lowering.packed import with_packed_rows
from shardwright.lowering.program import BackwardPhase, Outputs, Program
from shardwright.lowering.shortcuts import with_shortcuts
from shardwright.lowering.sizes import Lookups, Sizes
from shardwright.lowering.tasks import transfers_of_weights
from shardwright.symbols import Number, Symbols
from shardwright.tensors.shards import Sharding

Function = Callable[[list[Any]], Any]


class Executable:
    def __init__(
        self, program: Program, device: torch.device, fuser: Fuser | None = None, symbols: Symbols | None = None
    ) -> None:
        """With `symbols`, it is made while reasoning with them, and called `at` some values."""
        self.program, self.solution, self.graph, self.device = program, program.solution, program.solution.graph, device
        self._fuser, self._symbols, self._lookups = fuser, symbols or Symbols(), Lookups()
        self._evaluator, self._values = self._symbols.evaluator(), self._symbols.examples
        self.numbers, self._sizes = self._evaluator(self._values), list[Sizes]()
        self.differentiable = program.differentiable
        self.sources, self._updated = self.graph.sources(), self.graph.updated()
        routine, backward = program.forward(program.differentiable), program.backward(program.differentiable)
        self._recipes = remakeable(routine.nodes, backward.routine.nodes, backward.saved) if fuser else {}
        self.saved = [value for value in backward.saved if value not in self._recipes]
        ends = routine.outputs[: len(routine.outputs) - len(backward.saved)]
        routine = routine._replace(outputs=[*ends, *self.saved])
        self.is_random = any(isinstance(node.op, Seeded) for node in routine.nodes)
        self._forward = self._function(routine, program.differentiable)
        self._backwards: dict[tuple[Outputs, bool, frozenset[Value]], Function] = {}

    def at(self, values: Sequence[Number]) -> "Executable":
        if not self._symbols.variables:
            return self
        sized = copy.copy(self)
        sized._values, sized.numbers = tuple(values), self._evaluator(values)
        sized._sizes = [Sizes(self._lookups.entries, sized.numbers)]
        return sized

    def forward(self, seed: Seed, shardings: dict[Value, Sharding], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """This rank's part of each output, and what backward needs. The `tensors` with `shardings` are DTensors."""
        given = dict(zip(self.sources, tensors, strict=True))
        local = {value: local_part(tensor, shardings.get(value)).to(self.device) for value, tensor in given.items()}
        local |= {value: local[value].clone() for value in self._updated}  # backward may need the old contents
        results = self._forward([seed, *local.values(), *self._sizes])
        outputs, updates = len(self.graph.outputs), len(self._updated)
        for value, update in zip(self._updated, results[outputs : outputs + updates], strict=True):
            given[value].copy_(update)
        saved = dict(zip(self.saved, results[outputs + updates :], strict=True))
        read = [given[value] for value in shardings if self.program.rank.given[value] in saved]
        return results[:outputs], saved, [*read, *(x for x in saved.values() if isinstance(x, Tensor))]

    def phase(self, outputs: Outputs) -> BackwardPhase:
        """The backward of these outputs alone."""
        if outputs not in self.program.backwards:
            with self._symbols.reasoning():
                self.program.backward(outputs)
            assert self._symbols.test()(self._values), "a part of a backward needs no more than the whole does"
        return self.program.backwards[outputs]

    def reached(self, grads: Sequence[Tensor | None]) -> Outputs:
        return tuple(index for index in self.program.differentiable if grads[index] is not None)

    def output_layout(self, value: Value) -> Layout:
        return self.program.solution.layout(value)

    def order_of_weights(self, team: set[str], outputs: Outputs | None = None) -> tuple[list[Value], Any]:
        """The weights that get gradients from these outputs, and the transfers that leave the team. Or a step's."""
        if outputs is None:
            leaves, backward = self.order_of_weights(team, self.program.usual)
            return leaves, (transfers_of_weights(self.program.tasks, team), backward)
        return self.phase(outputs).leaves, transfers_of_weights(self.phase(outputs).tasks, team)

    def replicas(self, outputs: Outputs) -> dict[Value, tuple[int, ...]]:
        """The gradients that end in one all-reduce, and its axes."""
        return {leaf: axes for leaves, axes in self.phase(outputs).last_reductions.values() for leaf in leaves}

    def term_layout(self, leaf: Value, outputs: Outputs) -> Layout:
        return self.phase(outputs).terms[leaf][1]

    def backward(
        self,
        saved: dict[Value, Any],
        grads: Sequence[Tensor | None],
        owed: Owed = NOTHING,
        own: frozenset[Value] = frozenset(),
    ) -> dict[Value, Tensor]:
        """Empties `saved`, so that each activation is freed when it has been used. `own` leaves get their terms."""
        key = outputs, accumulates, _ = self.reached(grads), owed is None or bool(owed), own
        phase = self.phase(outputs)
        if key not in self._backwards:
            given, nodes, gradients = phase.routine
            routine = Routine([*self.saved, *given[len(phase.saved) :]], with_remade(nodes, self._recipes), gradients)
            routine = accumulating(routine, phase.last_reductions) if accumulates else routine
            routine = with_terms(routine, {i: phase.terms[v][0] for i, v in enumerate(phase.leaves) if v in own})
            with self._symbols.reasoning():
                self._backwards[key] = self._function(routine, outputs)
        inputs = [*saved.values(), *(grads[index] for index in outputs), *[owed] * accumulates, *self._sizes]
        saved.clear()
        return dict(zip(phase.leaves, self._backwards[key](inputs), strict=True))

    def _function(self, routine: Routine, outputs: Outputs) -> Function:
        routine = self._lookups.general(routine) if self._symbols.variables else routine
        fuser, device = self._fuser, self.device
        if fuser:
            routine = fuser.fuse(routine, self.program.light_seconds(outputs))
        else:
            routine = with_fused_biases(routine) if device.type == "cuda" else routine
            routine = reuse_buffers(with_shortcuts(with_packed_rows(routine)))
        routine = with_fewer_views(routine)

        @functools.cache
        def generated(is_profiled: bool) -> Function:
            return to_function(with_module_names(routine) if is_profiled else routine, device)

        def run(inputs: list[Any]) -> Any:
            with torch.autocast(device.type, enabled=False):  # the graph has its casts
                return generated(torch_private.is_profiling())(inputs)

        return run


def local_part(tensor: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is None:
        return tensor.detach()
    local = torch_private.local_tensor(tensor).detach()
    return local if local.shape == sharding.local_shape else local.view(sharding.local_shape)

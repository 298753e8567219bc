"""One rank's program for one kind of call, as functions of plain tensors."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.backend.codegen import to_fx
from shardwright.backend.inductor import Fuser
from shardwright.backend.profiling import with_module_names
from shardwright.backend.remaking import remakeable, with_remade
from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import Routine, Value
from shardwright.lowering.accumulation import NOTHING, Owed, accumulating
from shardwright.lowering.family import Family, Table
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Outputs, Program
from shardwright.runtime.shards import Sharding

Function = Callable[[list[Any]], Any]


class Step:
    def __init__(
        self, program: Program, device: torch.device, fuser: Fuser | None = None, family: Family | None = None
    ) -> None:
        """With the `family` whose first sample the program is, call the step `at` some size."""
        self.program, self.graph, self.device = program, program.solution.graph, device
        self._fuser, self._family = fuser, family
        self._more_inputs: tuple[Table, ...] = ()
        self.sources = self.graph.sources()
        routine, backward = program.forward(program.differentiable), program.backward(program.differentiable)
        self._recipes = remakeable(routine.nodes, backward.routine.nodes, backward.saved) if fuser else {}
        self.saved = [value for value in backward.saved if value not in self._recipes]
        ends = routine.outputs[: len(routine.outputs) - len(backward.saved)]
        routine = routine._replace(outputs=[*ends, *self.saved])
        self.is_random = any(program.rank.seed in node.operands for node in routine.nodes)
        self._forward = self._function(self._general(routine, None), program.differentiable)
        self._backwards: dict[tuple[Outputs, bool], Function] = {}
        self.constants = {value: tensor.detach().to(device) for value, tensor in self.graph.constants.items()}
        named = self.graph.buffers | self.graph.inputs
        self._updated = [named[name] for name in self.graph.updates]

    def at(self, table: Table) -> "Step":
        resized = copy.copy(self)
        resized._more_inputs = (table,)
        return resized

    def forward(self, seed: Seed, shardings: dict[Value, Sharding], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """This rank's part of each output, and what backward needs. The `tensors` with `shardings` are DTensors."""
        given = dict(zip(self.sources, tensors, strict=True))
        local = {value: _local(tensor, shardings.get(value)) for value, tensor in given.items()}
        local |= {value: local[value].clone() for value in self._updated}  # backward may need the old contents
        results = self._forward([seed, *local.values(), *self._more_inputs])
        outputs, updates = len(self.graph.outputs), len(self._updated)
        for value, update in zip(self._updated, results[outputs : outputs + updates], strict=True):
            given[value].copy_(update)
        saved = dict(zip(self.saved, results[outputs + updates :], strict=True))
        read = [given[value] for value in shardings if self.program.rank.given[value] in saved]
        return results[:outputs], saved, [*read, *(x for x in saved.values() if isinstance(x, Tensor))]

    def reached(self, grads: Sequence[Tensor | None]) -> Outputs:
        return tuple(index for index in self.program.differentiable if grads[index] is not None)

    def backward(
        self, saved: dict[Value, Any], grads: Sequence[Tensor | None], owed: Owed = NOTHING
    ) -> dict[Value, Tensor]:
        """Empties `saved`, so that each activation is freed when backward has passed it."""
        key = outputs, accumulates = self.reached(grads), owed is None or bool(owed)
        phase = self.program.backward(outputs)
        if key not in self._backwards:
            given, nodes, gradients = phase.routine
            routine = Routine([*self.saved, *given[len(phase.saved) :]], with_remade(nodes, self._recipes), gradients)
            routine = self._general(routine, outputs)
            routine = accumulating(routine, phase.last_reductions) if accumulates else routine
            self._backwards[key] = self._function(routine, outputs)
        inputs = [*saved.values(), *(grads[index] for index in outputs), *self._more_inputs]
        inputs += [owed] if accumulates else []
        saved.clear()
        with torch.autocast(self.device.type, enabled=False):
            return dict(zip(phase.leaves, self._backwards[key](inputs), strict=True))

    def _general(self, routine: Routine, phase: Outputs | None) -> Routine:
        return self._family.general(routine, phase) if self._family else routine

    def _function(self, routine: Routine, outputs: Outputs) -> Function:
        routine = (
            self._fuser.fuse(routine, self.program.light_seconds(outputs)) if self._fuser else reuse_buffers(routine)
        )
        device = self.device

        @functools.cache
        def generated(is_profiled: bool) -> Function:
            return to_fx(with_module_names(routine) if is_profiled else routine, device, boxed=True).forward

        generated(False)
        return lambda inputs: generated(torch_private.is_profiling())(inputs)


def _local(tensor: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is None:
        return tensor.detach()
    return torch_private.local_tensor(tensor).detach().view(sharding.local_shape)

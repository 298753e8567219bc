"""One rank's program as functions of plain tensors."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.backend.codegen import to_function
from shardwright.backend.flattening import with_flat_tokens
from shardwright.backend.inductor import Fuser
from shardwright.backend.profiling import with_module_names
from shardwright.backend.remaking import remakeable, with_remade
from shardwright.backend.reuse import reuse_buffers
from shardwright.backend.views import with_fewer_views, with_joined_views
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import Routine, Value, is_view
from shardwright.layout.layout import Layout
from shardwright.lowering.accumulation import NONE, Sum, Taps, accumulating
from shardwright.lowering.backward import BackwardPhase
from shardwright.lowering.biases import with_fused_biases
from shardwright.lowering.casts import with_fewer_casts
from shardwright.lowering.instructions import Seed, Seeded
from shardwright.lowering.offloading import Offloading
from shardwright.lowering.packed import with_packed_rows
from shardwright.lowering.program import Outputs, Program
from shardwright.lowering.shortcuts import with_shortcuts
from shardwright.lowering.sizes import Lookups, Sizes
from shardwright.lowering.tables import for_every_row
from shardwright.lowering.tasks import transfers_of_weights
from shardwright.ranks.control import digest
from shardwright.rules.rule import OWN_ROUTES
from shardwright.symbols import Number, Symbols, with_numbers
from shardwright.tensors.shards import Sharding

Function = Callable[[list[Any]], Any]
Sums = Mapping[Value, tuple[int, Tensor]]  # earlier gradients, each with its place on the way to its storage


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
        self.sources = self.graph.sources()
        places = {value: place for place, value in enumerate(self.sources)}
        self._updated = [places[value] for value in self.graph.updated()]
        routine, backward = program.forward(program.differentiable), program.backward(program.differentiable)
        if fuser:
            self._recipes = remakeable(routine.nodes, backward.routine.nodes, backward.saved)
            self.saved = [value for value in backward.saved if value not in self._recipes]
        else:
            routine, self._recipes = with_flat_tokens(routine)
            self.saved = list(
                dict.fromkeys(self._recipes[v].args[0] if v in self._recipes else v for v in backward.saved)
            )
        ends = routine.outputs[: len(routine.outputs) - len(backward.saved)]
        self._offloading = Offloading(program.rank)
        routine = self._offloading.forward(routine._replace(outputs=[*ends, *self.saved]), self.saved)
        given, saved = program.rank.given, set(self.saved)
        self._read = [places[value] for value in self.graph.parameters.values() if given[value] in saved]
        self._reachable = _reachable(routine, len(ends))
        self.is_random = any(isinstance(node.op, Seeded) for node in routine.nodes)
        self._routine, self._forwards = (
            routine,
            {(False, False): self._function(routine, program.differentiable, self.saved)},
        )
        self._backwards: dict[Hashable, Function] = {}
        self._ways: dict[Outputs, dict[Value, list[Layout]]] = {}
        self._routed = tuple(  # what ranks must have alike to run each other's tokens through their experts
            (*((x.shape[1:], x.dtype, x.requires_grad) for x in node.operands), *node.kwargs.values())
            for node, strategy in self.solution.strategies.items()
            if OWN_ROUTES in strategy.rule.roles.values()
        )
        self._orders: dict[Outputs | None, int] = {}
        self.gathered = list(program.gathered)

    def at(self, values: Sequence[Number]) -> "Executable":
        if not self._symbols.variables:
            return self
        sized = copy.copy(self)
        sized._values, sized.numbers = tuple(values), self._evaluator(values)
        sized._sizes = [Sizes(self._lookups.entries, sized.numbers)]
        return sized

    def forward(
        self,
        seed: Seed,
        shardings: dict[Value, Sharding],
        tensors: Sequence[Tensor],
        weights: list[Tensor] | None = None,
    ) -> tuple[Any, ...]:
        """This rank's part of each output, and what backward needs. The `tensors` with `shardings` are DTensors.

        `weights` has what an earlier call has gathered. If it is empty, it gets what this one does.
        """
        local = list(map(local_part, tensors, map(shardings.get, self.sources), itertools.repeat(self.device)))
        for place in self._updated:
            local[place] = local[place].clone()  # backward may need the old contents
        results = self._forward(bool(weights), weights is not None and not weights)(
            [seed, *local, *(weights or ()), *self._sizes]
        )
        if weights is not None and not weights:
            weights += [results.pop() for _ in self.gathered][::-1]
        outputs, updates = len(self.graph.outputs), len(self._updated)
        for place, update in zip(self._updated, results[outputs : outputs + updates], strict=True):
            tensors[place].copy_(update)
        kept = results[outputs + updates :]
        reachable = itertools.compress(kept, self._reachable)
        watched = [*map(tensors.__getitem__, self._read), *(x for x in reachable if isinstance(x, Tensor))]
        return results[:outputs], dict(zip(self.saved, kept, strict=True)), watched

    def _forward(self, takes: bool, gives: bool) -> Function:
        """That takes the gathered weights as more inputs, or gives them as more outputs."""
        if (takes, gives) not in self._forwards:
            (inputs, nodes, outputs), weights = self._routine, list(self.program.gathered.values())
            nodes = [node for node in nodes if not (takes and node in self.program.gathering)]
            nodes = list(map(for_every_row, nodes)) if gives else nodes
            with self._symbols.reasoning():
                routine = Routine(inputs + weights * takes, nodes, outputs + weights * gives)
                self._forwards[takes, gives] = self._function(routine, self.differentiable, self.saved)
        return self._forwards[takes, gives]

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

    def order_of_weights(self, model_group: set[str], outputs: Outputs | None = None) -> tuple[list[Value], Any]:
        """The weights that get gradients from these outputs, and the transfers that leave the group. Or a step's."""
        if outputs is None:
            leaves, backward = self.order_of_weights(model_group, self.program.usual)
            return leaves, (transfers_of_weights(self.program.tasks, model_group), backward)
        return self.phase(outputs).leaves, transfers_of_weights(self.phase(outputs).tasks, model_group)

    def order_of_messages(self, outputs: Outputs | None) -> int:
        """Of all that the backward of these outputs sends. Or a step."""
        if outputs not in self._orders:
            tasks = self.phase(self.program.usual if outputs is None else outputs).tasks
            tasks = [*self.program.tasks, *tasks] if outputs is None else tasks
            self._orders[outputs] = digest([(task.module, each.kind) for task in tasks for each in task.traffic])
        return digest((self._orders[outputs], with_numbers(self._routed, self.numbers)))

    def ways(self, outputs: Outputs) -> dict[Value, list[Layout]]:
        """The layouts that each leaf's gradient takes, on the way to its storage."""
        if outputs not in self._ways:
            self._ways[outputs] = {
                leaf: [tap.layout for tap in taps] for leaf, taps in self.phase(outputs).taps.items()
            }
        return self._ways[outputs]

    def backward(
        self, saved: dict[Value, Any], grads: list[Tensor | None], stops: Taps = NONE, sums: Sums = NONE
    ) -> dict[Value, Tensor]:
        """Empties `saved` and `grads`, so that each tensor is freed when backward has passed it."""
        outputs, added = self.reached(grads), {leaf: place for leaf, (place, _) in sums.items()}
        key, phase = (outputs, tuple(stops.items()), tuple(added.items())), self.phase(outputs)
        if key not in self._backwards:
            with self._symbols.reasoning():
                # A compiled product has a kernel of its own, which can't add.
                given, nodes, ends = (
                    accumulating(phase, stops, added, not self._fuser) if stops or sums else phase.routine
                )
                routine = Routine([*self.saved, *given[len(phase.saved) :]], with_remade(nodes, self._recipes), ends)
                self._backwards[key] = self._function(self._offloading.backward(routine, phase.leaves, added), outputs)
        totals = (Sum(total, is_empty=False) for _, total in sums.values())
        inputs = [*saved.values(), *(grads[index] for index in outputs), *totals, *self._sizes]
        saved.clear()
        grads.clear()
        return dict(zip(phase.leaves, self._backwards[key](inputs), strict=True))

    @no_garbage_collection(touches_tensors=False)
    def _function(self, routine: Routine, outputs: Outputs, saved: Collection[Value] | None = None) -> Function:
        """A forward has `saved`, and its tokens are flat already."""
        fuser, device = self._fuser, self.device
        if not fuser:
            routine = with_flat_tokens(routine)[0] if saved is None else routine
            routine = with_fewer_casts(with_joined_views(routine), saved or ())
        routine = self._lookups.general(routine) if self._symbols.variables else routine
        if fuser:
            routine = fuser.fuse(routine, self.program.light_seconds(outputs))
        else:
            routine = reuse_buffers(with_shortcuts(with_packed_rows(with_fused_biases(routine))))
        routine = with_fewer_views(routine)

        @functools.cache
        @no_garbage_collection(touches_tensors=False)
        def generated(is_profiled: bool) -> Function:
            return to_function(with_module_names(routine) if is_profiled else routine, device)

        def run(inputs: list[Any]) -> Any:
            with torch.autocast(device.type, enabled=False):  # the graph has its casts
                return generated(torch_private.is_profiling())(inputs)

        return run


def _reachable(routine: Routine, ends: int) -> list[bool]:
    """For each saved value, whether the script may hold its memory, and so could change it before backward."""
    roots: dict[Value, Value] = {}  # of what PyTorch's own operators allocate, and of its views
    for node in routine.nodes:
        if is_view(node):
            roots |= dict.fromkeys(node.results, roots[node.operands[0]]) if node.operands[0] in roots else {}
        elif torch_private.schema(node.op) and not torch_private.mutates(node.op):
            roots |= {result: result for result in node.results}
    # Any other step may return what it is given.
    passed = (x for node in routine.nodes if not torch_private.schema(node.op) for x in node.operands)
    shown = {roots.get(value) for value in (*routine.outputs[:ends], *passed)} | {None}
    return [roots.get(value) in shown for value in routine.outputs[ends:]]


def local_part(tensor: Tensor, sharding: Sharding | None, device: torch.device) -> Tensor:
    if sharding is None:
        return tensor.detach().to(device)
    local = torch_private.local_tensor(tensor)
    return local if local.shape == sharding.local_shape else local.view(sharding.local_shape)

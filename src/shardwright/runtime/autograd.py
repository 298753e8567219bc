"""A program tied to a model's tensors at one size, and joined to autograd as a single node."""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.graph.model import fork
from shardwright.layout.layout import canonical
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Outputs
from shardwright.lowering.solution import held_for
from shardwright.ranks.agreement import BACKWARD, check_backward
from shardwright.ranks.control import digest
from shardwright.runtime.gradients import Delivery
from shardwright.runtime.programs import Built
from shardwright.symbols import Number, with_numbers

if TYPE_CHECKING:
    from shardwright.runtime.captures import Known
    from shardwright.runtime.model import ShardedModel

Handed = list[tuple[int, weakref.ref[Tensor]]]  # the outputs that the caller got, with their places


class Binding:
    def __init__(
        self, sharded: "ShardedModel", activity: str, known: "Known", built: Built, values: Sequence[Number]
    ) -> None:
        """The program may have been built for another capture, whose sources stand in the same order."""
        self.world, self.activity, capture = sharded.world, activity, known.capture
        self._after_call, self._orders = known.note_buffers, dict[Outputs | None, int]()
        self.origin, self.fits, self.executable = built.origin, built.fits, built.executable.at(values)
        self.sharded, self._capture, self._numbers = sharded, capture, capture.numbers(values)
        own, graph = dict(zip(self.executable.sources, capture.graph.sources(), strict=True)), self.executable.graph
        self._slots = {value: capture.slots[mine] for value, mine in own.items() if mine in capture.slots}
        self.handed: Handed = []  # of the latest call
        self._team = set(sharded.team.everyone.axes)
        self._names = {value: mine.name for value, mine in own.items()}
        self._shardings = {value: sharded.shardings[own[value].name] for value in graph.parameters.values()}
        self._parameters = {value: sharded.parameters[own[value].name] for value in graph.parameters.values()}
        self.gathered = [(own[value].name, value.dtype, layout) for value, layout in self.executable.gathered]
        split = tuple(
            (v.shape, self.executable.output_layout(v)) if graph.stays_split(v) else None for v in graph.outputs
        )
        self._outputs = [
            placed and sharded.sharding(placed[0], canonical(placed[1], sharded.mesh) or placed[1])
            for placed in with_numbers(split, self.executable.numbers)
        ]

    @functools.cached_property
    def order_of_weights(self) -> int:
        """Equal for programs that gather the same weights and reduce their gradients in one order."""
        graph = self._capture.graph
        stored = set(graph.parameters.values())
        names = [(v.name, v.requires_grad) for node in graph.nodes for v in node.operands if v in stored]
        return digest((names, self._order(None)))

    def _order(self, outputs: Outputs | None) -> int:
        if outputs not in self._orders:
            leaves, transfers = self.executable.order_of_weights(self._team, outputs)
            self._orders[outputs] = digest(([self._names[v] for v in leaves if v in self._shardings], transfers))
        return self._orders[outputs]

    def run(
        self, seed: Seed, inputs: list[Tensor], is_mine: bool = True, weights: list[Tensor] | None = None
    ) -> Sequence[Tensor]:
        """This rank's part of each output, of its own call or of one that it serves."""
        for slot in map(self._capture.slots.__getitem__, self._capture.assigned):  # whose old tensors others may hold
            slot.table[slot.key] = slot.get().clone(memory_format=torch.contiguous_format)
        tensors = {value: slot.get() for value, slot in self._slots.items()}
        tensors |= dict(zip(self.executable.graph.inputs.values(), inputs, strict=True))
        parts = _Run.apply(self, seed, is_mine, weights, *(tensors[value] for value in self.executable.sources))
        self._after_call()
        return parts

    def result(self, parts: Sequence[Tensor], inputs: list[Tensor]) -> Any:
        """What the module returns. It also makes the module's writes to plain settings."""
        outputs = [sharding.wrap(x) if sharding else x for x, sharding in zip(parts, self._outputs, strict=True)]
        for part, output in zip(parts, outputs, strict=True):
            # A write to a DTensor doesn't count as one to its shard.
            if output is not part and (node := cast(Any, part.grad_fn)):
                node.versions.append((output.detach(), torch_private.version(output)))
        self.handed += [(index, weakref.ref(x)) for index, x in enumerate(outputs) if x.requires_grad]
        for slot, value in self._capture.settings:
            slot.table[slot.key] = with_numbers(value, self._numbers)
        assert self._capture.returned
        buffers = [self._capture.slots[value].get() for value in self._capture.graph.buffers.values()]
        return self._capture.returned.filled(outputs, [*buffers, *inputs], self._numbers)

    def misjudges_writes(self, inputs: list[Tensor]) -> bool:
        """A graph takes each input to be dense and its own, which decides what a write to it reaches."""
        graph = self.executable.graph
        written = [x for name, x in zip(graph.inputs, inputs, strict=True) if name in graph.updates]
        return any(
            not x.is_contiguous() or sum(x.untyped_storage() is y.untyped_storage() for y in inputs) > 1
            for x in written
        )

    def forward(self, seed: Seed, tensors: Sequence[Tensor], weights: Any) -> tuple[Any, ...]:
        with self.sharded.running(self.activity):
            return self.executable.forward(seed, self._shardings, tensors, weights)

    def check_hooks(self, handed: Handed, grads: Sequence[Tensor | None]) -> None:
        """To autograd the outputs are siblings, so what flows from one to another passes no hook."""
        graph, strategies = self.executable.graph, self.executable.solution.strategies
        for index, x in ((index, reference()) for index, reference in handed):
            if x is None or not (x.retains_grad or torch_private.has_backward_hooks(x)):
                continue
            source = graph.outputs[index]
            while source.node and source.node.op is fork:
                source = source.node.operands[0]
            later = graph.dependents(
                set(source.node.results) if source.node and held_for(source, strategies) else {source}
            )
            if any(other != index and graph.outputs[other] in later for other in self.executable.reached(grads)):
                raise ShardwrightError(
                    f"The output of the shape {list(x.shape)} has a hook or retain_grad, which would miss the gradient "
                    "that reaches it inside the model. Compute the loss outside, from that output alone."
                )

    def check_backward(self, call: int, grads: Sequence[Tensor | None]) -> frozenset[Value]:
        """Returns the parameters for which some rank wants its own gradient, in place of the mean."""
        facts: dict[str, Any] = {
            "the call that backward is for": f"number {call}",
            "no_sync": self.sharded.accumulation.is_on,
        }
        if self.sharded.local:
            facts["the order of the weights' transfers"] = self._order(self.executable.reached(grads))
        is_shared = [sharding is None and not self.sharded.local for sharding in self._outputs]
        self.sharded.plain.gatherer.catch_up()
        local, trained = self.sharded.local, [value for value in self._shardings if value.requires_grad]
        wanted = {self._names[v] for v in trained if local.wants_own(self._parameters[v])} if local else set()
        if check_backward(self.world, BACKWARD, grads, is_shared, facts, bool(wanted)):
            wanted = wanted.union(*self.world.gather(wanted))
        return frozenset(value for value in trained if self._names[value] in wanted) if wanted else frozenset()

    def backward(
        self, saved: dict[Any, Any], grads: Sequence[Tensor | None], own: frozenset[Value], is_mine: bool
    ) -> list[Tensor | None]:
        """The gradient of each of the program's sources."""
        if local := self.sharded.local:
            local.averaging.note_backward()
            for leaf in own:
                local.averaging.watch(self._parameters[leaf])
        ways = self.executable.ways(self.executable.reached(grads))
        delivery = Delivery(self._parameters, ways, own, self.sharded.accumulation)
        found: dict[Value, Any] = self.executable.backward(saved, grads, delivery.stops, delivery.sums)
        for leaf in (leaf for leaf in self._parameters if leaf in found):
            if leaf in own:
                whole = delivery.of_one_call(leaf, found[leaf], self._team)
                found[leaf] = whole if is_mine else None
            else:
                found[leaf] = delivery.for_autograd(leaf, found[leaf])
        return [found.get(value) for value in self.executable.sources]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, binding: Binding, seed: Seed, is_mine: bool, weights: Any, *tensors: Tensor) -> Any:
        ctx.is_mine = is_mine
        ctx.handed = binding.handed = []
        ctx.call = binding.world.control.meetings
        results, ctx.saved, watched = binding.forward(seed, tensors, weights)
        ctx.binding, ctx.versions = binding, [(tensor, torch_private.version(tensor)) for tensor in watched]
        outputs = tuple(result.detach() for result in results)  # a saved output would hold its own autograd node
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in binding.executable.differentiable))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch_private.outside_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        binding, control = ctx.binding, ctx.binding.world.control
        with control.preparing(BACKWARD):
            _check_can_run(ctx.versions)
            binding.check_hooks(ctx.handed, grads)
        own = binding.check_backward(ctx.call, grads)
        retains = torch_private.backward_retains_graph()
        ctx.versions = ctx.versions if retains else None
        with binding.sharded.running(BACKWARD):
            return *[None] * 4, *binding.backward(dict(ctx.saved) if retains else ctx.saved, grads, own, ctx.is_mine)


def _check_can_run(versions: list[tuple[Tensor, int]] | None) -> None:
    if torch.is_grad_enabled():
        raise ShardwrightError("A parallelized model has no gradients of gradients. Drop create_graph=True.")
    if versions is None:
        raise ShardwrightError("Backward has already run and freed this call. Pass retain_graph=True to the first.")
    if any(torch_private.version(tensor) != version for tensor, version in versions):
        raise ShardwrightError(
            "A parameter, input or output that backward needs was changed in place after forward. "
            "Step the optimizer after backward, and clone an output before changing it."
        )

"""A decoding step as a program for one device, which takes whole weights and changes its arguments' objects."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.backend.codegen import to_function
from shardwright.backend.onednn import with_packed_weights
from shardwright.backend.views import with_fewer_views, with_joined_views
from shardwright.capture import Target
from shardwright.capture.refusal import Unsupported
from shardwright.capture.stateful import Flat, capture_stateful, fill, holders_of
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import Node, Routine, Value, needed, root_of, users
from shardwright.graph.model import Graph, parameter
from shardwright.ops.caches import Shared, append, attend, has_room, is_shared, with_room
from shardwright.passes import FOR_DECODING, decoding, run_passes
from shardwright.passes.independence import has_independent_rows
from shardwright.rules.losses import cross_entropy
from shardwright.rules.registry import is_random
from shardwright.symbols import Number, with_numbers
from shardwright.tensors.sharded import ShardedTensor

aten = torch.ops.aten


class Step:
    @no_garbage_collection()
    def __init__(self, target: Target, forward: Any, flat: Flat, groups: list[list[int]], may_copy: bool) -> None:
        """Each of the `groups` of places among the call's sizes is one symbol. It `may_copy` weights, to join them."""
        made = capture_stateful(target._replace(passes=FOR_DECODING), forward, flat, groups)
        (capture, self._skeleton, self._changed), graph = made, made.capture.graph
        if any(map(is_random, graph.nodes)):
            raise Unsupported("it draws random numbers, and a program would draw others")
        if any(node.op is cross_entropy for node in graph.nodes):
            raise Unsupported("it computes a loss")
        assert capture.returned
        self._capture, self._returned, self._device = capture, capture.returned, target.device
        self.guards, self._inputs = capture.guards.renew(), list(graph.inputs.values())
        self._example, self._firsts = flat.sizes, [first for first, *_ in groups]
        self.fixed = [self._firsts[index] for index in capture.symbols.fixed()]  # places that are no symbols after all
        firsts, count = {place: group[0] for group in groups for place in group}, len(self._example)
        self._equals = [firsts.get(place, count + place) for place in range(count)]  # among the sizes and the example
        self._holders = [holders_of(flat.skeleton, index) for index in range(len(flat.tensors))]
        self.has_independent_rows = has_independent_rows(graph, next((x.shape[0] for x in self._inputs if x.ndim), 0))
        with capture.symbols.reasoning():
            decoding.restore_kernels(graph)
            replaced = {x for index, x in enumerate(self._inputs) if not holders_of(self._skeleton, index)}
            decoding.append_in_place(graph, replaced)
            on_weights = [decoding.merge_adapters, decoding.join_projections] * may_copy
            run_passes(graph, [*on_weights, decoding.attend_directly])
        if may_copy and self._device.type == "cpu":
            graph.nodes = with_packed_weights(graph.nodes, decoding.invariants(graph))
        self._note_writes(graph)
        self._generate(graph, may_copy)

    def _note_writes(self, graph: Graph) -> None:
        readers, self._sources, self._updated = users(graph.nodes), graph.callers_tensors(), graph.updated()
        self._written = [index for index, x in enumerate(self._inputs) if x in self._updated]
        appends = {node: self._inputs.index(node.args[0]) for node in graph.nodes if node.op is append}
        self._appends = [(index, node["dim"], node["new"].shape[node["dim"]]) for node, index in appends.items()]
        roots = enumerate(root_of(x).node for x in graph.outputs[: len(self._returned.tensors)])
        self._aliases = [(appends[node], index) for index, node in roots if node in appends]  # an input, and an output
        self.shareable = {  # the inputs that are keys or values, and that only attention reads
            index
            for node, index in appends.items()
            if node["dim"] == 2 and node.result in graph.outputs and readers[node["old"]] == [node]
            if all(x.op is attend and node.result in x.args[1:3] for x in readers.get(node.result, ()))
        }

    def _generate(self, graph: Graph, may_copy: bool) -> None:
        """One function of the weights, one for each token, and one of the facts that capture assumed."""
        weights, fixed = set(graph.parameters.values()), decoding.invariants(graph)
        fixed = {x for x in fixed if may_copy or root_of(x) in weights or x in graph.constants}
        nodes = [node for node in graph.nodes if node.result not in fixed]
        outputs = self._as_own(graph, nodes, {*fixed, *graph.sources()})
        kept = [x for x in users(nodes) if x in fixed]
        once = needed([node for node in graph.nodes if node.op is not parameter], kept)
        self._weights = [x for x in dict.fromkeys([*kept, *users(once)]) if x in weights]
        self._prepare = to_function(Routine([*self._weights, *graph.constants], once, kept), self._device)
        with self._capture.symbols.reasoning():  # with one token, most transposes move only a dimension of size 1
            routine = with_fewer_views(with_joined_views(Routine([*kept, *self._sources], nodes, outputs)))
        self._run = self._function(routine, self._device)
        facts, ends = [node for fact in graph.assumptions for node in fact], [x[-1].result for x in graph.assumptions]
        self._facts = self._function(Routine(list(graph.constants), facts, ends), torch.device("cpu"))
        self._holds = self._capture.symbols.test()

    def _as_own(self, graph: Graph, nodes: list[Node], taken: set[Value]) -> list[Value]:
        """A graph has dropped the model's copies, so a result might show memory that something else does."""
        outputs, views = [*graph.outputs, *graph.updates.values()], self._returned.views
        for index, x in reversed(list(enumerate(outputs))):
            is_shown = (root := root_of(x)) in taken and index not in views
            if is_shown or not (root.node and root.node.op is append):
                op, outputs[index] = aten.clone.default if is_shown else aten.contiguous.default, Value.like(x)
                nodes.append(Node(op, (x,), {"memory_format": torch.contiguous_format}, [outputs[index]]))
            taken.update([root] * (index not in views))
        return outputs

    def _function(self, routine: Routine, device: torch.device) -> Callable[[Iterable[Tensor], Sequence[Number]], Any]:
        """Of a list of the inputs, and of the variables' values."""
        numbers = dict[Any, tuple[Value, Any]]()

        def as_input(number: Any) -> Value:
            if (key := torch_private.expression(number)) not in numbers:
                numbers[key] = Value((), torch.int64), self._capture.symbols.formula(number)
            return numbers[key][0]

        def filled(node: Node) -> Node:
            args, options = with_numbers((node.args, tuple(node.kwargs.items())), as_input)
            return node.calling(node.op, args, dict(options))

        nodes = list(map(filled, routine.nodes))
        inputs = [*routine.inputs, *(value for value, _ in numbers.values())]
        run = to_function(Routine(inputs, nodes, routine.outputs), device)
        formulas = [formula for _, formula in numbers.values()]
        return lambda tensors, values: run([*tensors, *(formula(*values) for formula in formulas)])

    def values_at(self, flat: Flat, sizes: list[int]) -> Sequence[Number] | None:
        """The variables', if the program serves a call with its skeleton and these sizes."""
        values = [sizes[first] for first in self._firsts]
        if sizes != list(map((sizes + self._example).__getitem__, self._equals)) or not self._holds(values):
            return None
        # A graph takes each input to be dense and its own, which decides what a write to it reaches.
        if self._written:
            memories = [id(x.untyped_storage()) for x in flat.tensors if type(x) is Tensor]
            written = (flat.tensors[index] for index in self._written)
            if any(not x.is_contiguous() or memories.count(id(x.untyped_storage())) > 1 for x in written):
                return None
        return values if all(self._facts(self._capture.graph.constants.values(), values)) else None

    def weights(self) -> list[Tensor]:
        """As plain code would read them, which gathers them."""
        slots = map(self._capture.slots.__getitem__, self._weights)
        return [slot.table[slot.key].detach() for slot in slots]

    def stamps(self) -> list[object]:
        """They change when a weight is written, be it one that was added after parallelize."""
        stored = (self._capture.slots[x].get() for x in self._weights)
        return [x.stamp if isinstance(x, ShardedTensor) else (x.data_ptr(), torch_private.version(x)) for x in stored]

    def prepared(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """All that depends only on the weights."""
        constants = (self._capture.slots[x].get() for x in self._capture.graph.constants)
        with torch_private.no_function_modes(), torch.autocast(self._device.type, enabled=False):
            return self._prepare([*(w.to(x.dtype) for w, x in zip(weights, self._weights, strict=True)), *constants])

    def __call__(self, flat: Flat, values: Sequence[Number], prepared: list[Tensor]) -> Any:
        """It empties `flat`."""
        capture, numbers = self._capture, self._capture.numbers(values)
        with torch_private.no_function_modes(), torch.autocast(self._device.type, enabled=False):
            self._make_room(flat, numbers)
            sources = [*(capture.slots[x].get() for x in capture.graph.buffers.values()), *flat.tensors]
            with torch_private.below_autograd():
                outputs = self._run(prepared + sources, values)
            for target, new in zip(self._updated, outputs[len(capture.graph.outputs) :], strict=True):
                if target in capture.assigned:
                    capture.slots[target].table[capture.slots[target].key] = new
                else:
                    sources[self._sources.index(target)].copy_(new)
        for slot, value in capture.settings:
            slot.table[slot.key] = with_numbers(value, numbers)
        tensors, integers = self._returned.filled(outputs, sources, numbers)
        result = fill(self._skeleton, [[], *flat.objects[1:]], flat.tensors + tensors, integers, self._changed)[0]
        olds = [(weakref.ref(flat.tensors[given]), tensors[made]) for given, made in self._aliases]
        del sources, flat.tensors
        for old, new in olds:
            if old() is not None and type(new) is Tensor:  # the script has kept it, and may write to either
                new.data = new.clone()
        return result

    def _make_room(self, flat: Flat, numbers: Any) -> None:
        for index, x in enumerate(flat.tensors):
            if type(x) is Shared and not (is_shared(x) and index in self.shareable):
                flat.replace(index, x.contents, self._holders[index])
        for index, dim, count in self._appends:
            x, count = flat.tensors[index], count if type(count) is int else numbers(count)
            if type(x) is Tensor and not has_room(x, dim, count):
                flat.replace(index, with_room(x, dim, count), self._holders[index])

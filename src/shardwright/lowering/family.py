"""One program for calls of many sizes, made from its samples at a few. It reads its sizes from a table."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright.graph.evaluate import evaluate
from shardwright.graph.ir import Node, Op, Routine, Value
from shardwright.layout.layout import Layout, Shape, held, splits
from shardwright.lowering.laws import Laws, Number, Undetermined
from shardwright.lowering.program import Outputs, Program
from shardwright.lowering.template import described, filled, merged, numbers_in, rebuilt

Slot = Number | tuple[Op, Any]  # an integer, or an instruction and its description
BUFFERS = ("pending", "staging", "panels")  # whose lengths are for the prediction of memory: no instruction reads them


class Family:
    def __init__(self, samples: Sequence[Program], sizes: Sequence[Sequence[int]]) -> None:
        """The samples have one form, and `sizes` has those that forward computes in each. The first's order is kept."""
        self.samples, self.first = samples, samples[0]
        self.slots: dict[Slot, int] = {}
        self._values: list[Value] = []
        self._calls: dict[Node, Node] = {}
        self._extents: set[Number] = set()
        self._placements = list(dict.fromkeys(map(merged, zip(*(x.placements for x in samples), strict=True))))
        self._assumptions = [
            [(nodes[0], _arguments(nodes)) for nodes in zip(*assumption, strict=True)]
            for assumption in zip(*(x.solution.graph.assumptions for x in samples), strict=True)
        ]
        for phase in (None, self.first.differentiable):
            self._merge(phase)
        self._whole = Laws(sizes)
        placed = ([filled(x, lambda n, i=i: n.samples[i]) for x in self._placements] for i in range(len(samples)))  # type: ignore[misc]
        self._local = Laws([[*own, *self._shards(theirs)] for own, theirs in zip(sizes, placed, strict=True)])
        numbers = {*self._extents, *numbers_in(tuple(self.slots))}
        constants = zip(*(sample.solution.graph.constants.values() for sample in samples), strict=True)
        if not all(map(self._local.explains, numbers)) or not all(x.equal(xs[0]) for xs in constants for x in xs):
            raise Undetermined

    def general(self, routine: Routine, phase: Outputs | None) -> Routine:
        """The first sample's forward, or its backward of some outputs, with a Table as one more input."""
        self._merge(phase)
        nodes, table = [self._calls.get(node, node) for node in routine.nodes], Value((0,), torch.uint8, name="sizes")
        read = {operand for node in nodes for operand in node.operands}
        lookups = [
            Node(operator.getitem, (table, i), {}, [value]) for i, value in enumerate(self._values) if value in read
        ]
        return Routine([*routine.inputs, table], [*lookups, *nodes], routine.outputs)

    def at(self, sizes: Sequence[int]) -> "Table":
        """Raises Undetermined unless the samples show what the program is at these sizes."""
        whole = functools.cache(self._whole.at(sizes))
        placements = [filled(placement, whole) for placement in self._placements]
        for shape, layout in placements:
            if any(min(s.outer, s.size) < 1 or shape[s.dim] % (s.outer * s.size) for s in splits(layout)):
                raise Undetermined
        value = functools.cache(self._local.at([*sizes, *self._shards(placements)]))
        if any(value(extent) < 2 for extent in self._extents):
            raise Undetermined
        for assumption in self._assumptions:
            nodes = (node.calling(node.op, *_filled_arguments(arguments, value)) for node, arguments in assumption)
            if not evaluate(nodes, self.first.solution.graph.constants):
                raise Undetermined
        return Table(self, value)

    def _shards(self, placements: Sequence[tuple[Shape, Layout]]) -> list[int]:
        """The sizes that splitting adds: where this rank's shards begin and end, their lengths and what follows."""
        mesh, here, sizes = self.first.solution.mesh, self.first.rank.here, []
        for _, layout in placements:
            parts = held(layout, mesh, here)
            for split in splits(layout):
                sizes += [parts[split].start, parts[split].stop, len(parts[split]), split.size - parts[split].stop]
        return sizes

    def _merge(self, phase: Outputs | None) -> None:
        for nodes in zip(*(sample.as_made(phase) for sample in self.samples), strict=True):
            node = nodes[0]
            if node in self._calls:
                continue
            for results in zip(*(other.results for other in nodes), strict=True):
                if results[0].name not in BUFFERS:
                    self._extents.update(numbers_in(merged([result.shape for result in results])))
            args, kwargs = _filled_arguments(_arguments(nodes), self._slot)
            instruction = merged([described(other.op) for other in nodes])
            if numbers_in(instruction):
                self._calls[node] = node.calling(operator.call, (self._slot((node.op, instruction)), *args), kwargs)
            else:
                self._calls[node] = node.calling(node.op, args, kwargs)

    def _slot(self, slot: Slot) -> Value:
        if slot not in self.slots:
            self.slots[slot] = len(self.slots)
            self._values.append(Value((), torch.int64, name="size"))
        return self._values[self.slots[slot]]


class Table:
    """A family's integers and instructions at one size."""

    def __init__(self, family: Family, value: Callable[[Number], int]) -> None:
        self.value, self._family, self._entries = value, family, list[Any]()
        self._route = functools.cache(family.first.rank.transfers.route)
        self._fill()

    def __getitem__(self, index: int) -> Any:
        if index >= len(self._entries):  # for a backward of other outputs than before
            self._fill()
        return self._entries[index]

    def _fill(self) -> None:
        for slot in list(self._family.slots)[len(self._entries) :]:
            if isinstance(slot, Number):
                self._entries.append(self.value(slot))
            else:
                self._entries.append(rebuilt(slot[0], filled(slot[1], self.value), self._route))


def _arguments(nodes: Sequence[Node]) -> Any:
    return merged([(node.args, tuple(node.kwargs.items())) for node in nodes])


def _filled_arguments(arguments: Any, value: Callable[[Number], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = filled(arguments, value)
    return args, dict(kwargs)

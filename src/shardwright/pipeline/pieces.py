"""A staged solution as pieces, each an ordinary graph with an ordinary solution.

A stage's *prologue* brings its weights from how they are stored to how they are used, once a step, and its backward
reduces their gradients. A *chunk* runs for each micro-batch. The *tail* runs once, on every stage. A value keeps its
layout from piece to piece, so a rank only ever talks to the ranks at its own place in other stages.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from shardwright.cost.time import Prices
from shardwright.graph.ir import Node, Value, users
from shardwright.graph.model import Graph, as_stored, fork, parameter
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, Placement, Split
from shardwright.lowering.program import Outputs
from shardwright.lowering.rank import Jobs, Rank
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import part_of
from shardwright.ops.statistics import precise
from shardwright.pipeline.micro_batches import MicroBatches
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Groups, Strategy, choices_of

Link = tuple[int, int]  # the places where a value is made and read: a chunk's number, or the tail's


class Piece(NamedTuple):
    solution: Solution
    sources: list[Value]  # the whole graph's, in the order of the piece's own sources and outputs
    results: list[Value]


class Tied(NamedTuple):
    """A weight that another stage than its home reads."""

    weight: Value
    home: int
    reader: int


class Pieces:
    def __init__(self, solution: Solution) -> None:
        assert solution.staging
        self.staging, self.graph, self._whole = solution.staging, solution.graph, solution
        self.batching = MicroBatches(solution, self.staging.micro_batches)
        self.mesh, self.strategies = self.batching.mesh, self.batching.strategies
        self.prices, self.tail = (
            Prices(solution.prices.cluster, self.mesh, solution.prices.density),
            len(self.staging.chunks),
        )
        self.weights = dict.fromkeys(self.graph.parameters.values())
        self._regather = solution.policy.regather
        self.keeps = self.staging.keeps or not self.batching.are_several  # activations, where backward comes later
        self._positions = {node: position for position, node in enumerate(self.graph.nodes)}
        self._users = users(self.strategies)
        self._places = self._place()
        self.links: dict[Link, dict[Value, None]] = {}
        reads = [(operand, place) for node, place in self._places.items() for operand in node.operands]
        for value, place in (*reads, *((output, self.tail) for output in self.graph.outputs)):
            if value.node in self.strategies and (maker := self.maker(value, place)) != place:
                self.links.setdefault((maker, place), {})[value] = None
        self.joined = {v: maker for (maker, place), vs in self.links.items() if place == self.tail for v in vs}
        self.contents = list(map(self._contents, range(self.tail)))

    def maker(self, value: Value, reader: int) -> int:
        """What follows from weights alone is made wherever it is read, but for the tail, which has no weights."""
        return self._places[value.node] if value.node in self._places else min(reader, self.tail - 1)

    def home(self, value: Value) -> int | None:
        """The stage that stores a source, unless all do."""
        return self.staging.homes.get(value.name) if value in self.weights else None

    def leaves(self, stage: int) -> list[Value]:
        """The weights, and the inputs that need gradients, which a stage's chunks read."""
        read = (value for _, sources in self.contents[stage :: self.staging.stages] for value in sources)
        return [value for value in dict.fromkeys(read) if value.node and value.node.op is parameter]

    def tied(self) -> list[Tied]:
        pairs = ((value, stage) for stage in range(self.staging.stages) for value in self.leaves(stage))
        return [Tied(v, home, stage) for v, stage in pairs if (home := self.home(v)) is not None and home != stage]

    def layout(self, value: Value) -> Layout:
        """In which a chunk is given a value."""
        own = self.batching.layout(value)
        if not value.node or value.node.op is not parameter or value not in self._users:
            return own
        (user,) = self._users[value]
        used = self.strategies[user].operands[user.operands.index(value)]
        micro_batch: Placement = PARTIAL_GRAD if value.requires_grad and self.mesh.shape[0] > 1 else REPLICATED
        if value not in self.weights:
            return used[0] if isinstance(used[0], Split) else micro_batch, *own[1:]
        if self._regather:  # only the sum over replicas waits for the end of the step
            used = tuple(b if (a, b) == (REPLICATED, PARTIAL_GRAD) else a for a, b in zip(own, used, strict=True))
        return micro_batch, *used[1:]

    def joining(self, value: Value) -> Layout:
        """In which a chunk leaves a value for the tail. Ragged shares of ragged micro-batches would add up to none."""
        micro_batch, *inner = self.layout(value)
        return micro_batch, *(
            REPLICATED if isinstance(micro_batch, Split) and placement == micro_batch else placement
            for placement in inner
        )

    def as_used(self, value: Value) -> Value:
        """A weight as its prologue leaves it."""
        return as_stored(value) if self._regather else value

    def sums(self, chunk: Piece) -> dict[Value, torch.dtype]:
        """For each weight among a chunk's own sources, the type that its gradients are added up in."""
        pairs = zip(chunk.solution.graph.sources(), chunk.sources, strict=True)
        return {own: self.as_summed(value).dtype for own, value in pairs if value in self.weights}

    def as_summed(self, value: Value) -> Value:
        """A source's gradient while micro-batches add to it. In 16 bits, each addition would round it."""
        stored, has_terms = as_stored(value), self.batching.are_several and not isinstance(self.layout(value)[0], Split)
        return Value(stored.shape, precise(stored.dtype)) if has_terms else stored

    def prologue(self, stage: int) -> Piece:
        read = dict.fromkeys(value for each in range(self.staging.stages) for value in self.leaves(each))
        own = [value for value in self.weights if value in read and self.home(value) in (None, stage)]
        moved = {value: (REPLICATED, *self.layout(value)[1:]) for value in own}
        results = {
            value: layout
            for value, layout in moved.items()
            if (layout, self.as_used(value).dtype) != (self.batching.layout(value), as_stored(value).dtype)
        }
        return self._piece(
            [], list(results), results.items(), lambda v: (self.batching.layout(v), self.as_used(v), as_stored(v))
        )

    def chunk(self, index: int) -> Piece:
        ends = [(value, self.layout(value)) for value in self.sent_by(index)]
        ends += [(value, self.joining(value)) for value in self.joined_by(index)]
        return self._piece(*self.contents[index], ends, lambda v: (self.layout(v), v, self.as_used(v)))

    def sent_by(self, chunk: int) -> list[Value]:
        """The first of its results. Those that are joined follow."""
        return list(
            dict.fromkeys(v for (a, b), values in self.links.items() if a == chunk and b != self.tail for v in values)
        )

    def joined_by(self, chunk: int) -> list[Value]:
        """For the tail."""
        return list(self.links.get((chunk, self.tail), ()))

    def tail_piece(self) -> Piece:
        results = [v for v in (*self.graph.outputs, *self.graph.updates.values()) if v not in self.joined]
        nodes, sources = self._walk(results, lambda node: node in self.batching.tail or node not in self.strategies)
        ends = [(value, self.batching.layout(value) if value.node in self.strategies else None) for value in results]
        return self._piece(nodes, sources, ends, lambda v: ((REPLICATED, *self.joining(v)[1:]), v, v))

    def gradient_masks(self, jobs: Jobs, rank: int, groups: Groups | None = None) -> dict[Node, list[bool]]:
        """Which operands each node passes a gradient to."""
        whole = Rank(Solution(self.graph, self.prices, self.strategies), rank, groups, jobs)
        return {
            node: [gradient is not None for gradient in whole.job(node, strategy).usual.gradients]
            for node, strategy in self.strategies.items()
            if node.op is not parameter and any(result.requires_grad for result in node.results)
        }

    def reached(self, outputs: Outputs, masks: dict[Node, list[bool]]) -> dict[Value, set[int]]:
        """For each value that gets a gradient from these outputs, the places that it gets one from."""
        reached = {self.graph.outputs[index]: {self.tail} for index in outputs}
        for node in reversed(masks):
            places = {self.maker(result, place) for result in node.results for place in reached.get(result, ())}
            for operand, flows in zip(node.operands, masks[node], strict=True) if places else ():
                if flows:
                    reached.setdefault(operand, set()).update(places)
        return reached

    def _place(self) -> dict[Node, int]:
        """A node runs in its module's chunk, or later if it reads from a later one."""
        chunk_of = {name: index for index, names in enumerate(self.staging.chunks) for name in names}
        weights, places = self.graph.weights(), dict[Node, int]()
        for node in self.strategies:
            if node in self.batching.tail:
                places[node] = self.tail
            elif node.op is not parameter and node.result not in weights:
                before = (places[operand.node] for operand in node.operands if operand.node in places)
                places[node] = max([chunk_of.get(part_of(node.module), 0), *before])
        return places

    def _contents(self, chunk: int) -> tuple[list[Node], list[Value]]:
        results = [*self.sent_by(chunk), *self.joined_by(chunk)]
        return self._walk(results, lambda node: node.op is not parameter and self._places.get(node, chunk) == chunk)

    def _walk(self, results: Iterable[Value], is_inside: Callable[[Node], bool]) -> tuple[list[Node], list[Value]]:
        """The nodes that make the results, in order, and what they are given."""
        nodes, sources, waiting = set[Node](), dict[Value, None](), list(results)
        while waiting:
            value = waiting.pop()
            if not value.node or not is_inside(value.node):
                sources[value] = None
            elif value.node not in nodes:
                nodes.add(value.node)
                waiting += value.node.operands
        return sorted(nodes, key=self._positions.__getitem__), list(sources)

    def _piece(
        self,
        nodes: list[Node],
        sources: list[Value],
        ends: Iterable[tuple[Value, Layout | None]],
        given: Callable[[Value], tuple[Layout, Value, Value]],
    ) -> Piece:
        """`given` says how a planned source lies, and what it is like as it is used and as it comes."""
        graph, strategies, positions = Graph(is_local=self.graph.is_local, splits_outputs=False), {}, {}
        ends, copies, wholes = list(ends), dict[Value, Value](), dict[Value, Value]()
        readers = Counter([*(v for node in nodes for v in node.operands), *(value for value, _ in ends)])

        def add(node: Node, layout: Layout | None) -> Value:
            graph.nodes.append(node)
            if layout:
                (rule,) = rules_for(node)
                strategies[node] = Strategy(rule, choices_of(rule, layout), (layout,) * len(node.operands), (layout,))
            return node.result

        def through_fork(value: Value, layout: Layout | None, module: str) -> Value:
            return add(Node(fork, (value,), {}, [Value.like(value)], module), layout)

        for number, value in enumerate(sources):
            own = copies[value] = Value.like(value, value.name)
            if value.node:
                layout, used, stored = given(value)
                own.dtype, module = used.dtype, value.node.module
                add(Node(parameter, (stored.dtype,), {}, [own], module), layout)
                copies[value] = through_fork(own, layout, "") if readers[value] > 1 else own
            table = graph.parameters if value in self.weights else graph.inputs
            table = graph.buffers if not value.node and value not in self.graph.inputs.values() else table
            table[str(number)], wholes[own] = own, value
        for node in nodes:
            graph.nodes.append(copy := node.copy(copies.__getitem__))
            copies.update(zip(node.results, copy.results, strict=True))
            positions[copy] = self._positions[node]
            if node in self.strategies:
                strategies[copy] = self.strategies[node]
        graph.outputs = [through_fork(copies[v], layout, v.node.module if v.node else "") for v, layout in ends]
        solution = Solution(graph, self.prices, strategies, self._whole.policy, positions=positions)
        return Piece(solution, [wholes[value] for value in graph.sources()], [value for value, _ in ends])

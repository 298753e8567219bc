"""One rank's whole step: a forward routine, and a backward for each set of outputs that get gradients."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence

from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import Node, Routine, Value, root_of
from shardwright.graph.model import is_loss, parameter
from shardwright.layout.layout import Layout, largest_share, replicated
from shardwright.lowering.backward import Backward, BackwardPhase, copy, finishing
from shardwright.lowering.balance import balanced
from shardwright.lowering.forward import Forward
from shardwright.lowering.instructions import Start
from shardwright.lowering.liveness import Ownership
from shardwright.lowering.rank import Jobs, Rank
from shardwright.lowering.schedule import schedule
from shardwright.lowering.solution import Solution
from shardwright.lowering.tiles import tiled
from shardwright.rules.strategy import Groups

Outputs = tuple[int, ...]  # those that get gradients


class Program:
    """Forward takes a Seed and the graph's sources. It returns the outputs, the buffers' updates and `saved`."""

    def __init__(
        self,
        solution: Solution,
        rank: int,
        groups: Groups | None = None,
        jobs: Jobs | None = None,
        aliases: bool = False,
    ) -> None:
        """With `aliases` an output may show the memory of a source, or of another."""
        self.solution, self._aliases = solution, aliases
        with _deep_recursion():
            solution = tiled(balanced(solution), rank)  # which the rank runs. The search and reports read the given one
            self.rank, graph = Rank(solution, rank, groups, jobs), solution.graph
            self._forward = Forward(self.rank, [])
            self._rows = self._forward.live_rows()
            for node, strategy in solution.strategies.items():
                if node.op is not parameter:
                    self._forward.run(node, strategy)
            ends = [*graph.outputs, *graph.updates.values()]
            self._ends = [self._forward.fetch(value, solution.layout(value), "").value for value in ends]
        self.gathered, self.gathering = self._forward.gathered, self._forward.gathering
        self.backwards: dict[Outputs, BackwardPhase] = {}
        self.differentiable = graph.differentiable()
        self.usual = tuple(i for i in self.differentiable if is_loss(graph.outputs[i])) or self.differentiable
        self._in_flight = solution.layer_bytes / 2 if solution.policy.regather else math.inf
        self.tasks = schedule(self._forward.tasks, self._in_flight, graph.is_local)

    def forward(self, outputs: Outputs) -> Routine:
        """The forward that saves what the gradients of these outputs, or of any fewer, need."""
        nodes, saved = [node for task in self.tasks for node in task.nodes], self.backward(outputs).saved
        inputs = [self.rank.seed, *self.rank.given.values()]
        taken: set[Value] = set()
        ends = [end if self._aliases else self._unshared(end, nodes, taken) for end in self._ends]
        _reduce_in_place(nodes, [*ends, *saved])
        return Routine(inputs, nodes, [*ends, *saved])

    def backward(self, outputs: Outputs) -> BackwardPhase:
        if outputs not in self.backwards:
            seeds = {self.rank.graph.outputs[i]: Value.like(self._ends[i], "grad") for i in outputs}
            with _deep_recursion(), no_garbage_collection(touches_tensors=False):
                backward = Backward(self._forward, seeds, self._rows)
            tasks = schedule(backward.tasks, self._in_flight, self.rank.graph.is_local)
            nodes = [node for task in tasks for node in task.nodes]
            made = {*seeds.values(), *(result for node in nodes for result in node.results)}
            read = [*(v for node in nodes for v in node.operands), *self._rows.values()]  # for any fewer outputs too
            saved = list(dict.fromkeys(value for value in read if value not in made))
            gradients = [taps[-1].value for taps in backward.taps.values()]
            _reduce_in_place(nodes, gradients)
            last = finishing(nodes, gradients)
            routine = Routine([*saved, *seeds.values()], [*nodes, *last], [node.result for node in last])
            self.backwards[outputs] = BackwardPhase(tasks, routine, list(backward.taps), saved, backward.taps)
        return self.backwards[outputs]

    def light_seconds(self, outputs: Outputs) -> dict[Value, float]:
        """The predicted time of each operator between products, by its result."""
        light = [task for task in (*self.tasks, *self.backward(outputs).tasks) if task.role == "light"]
        return {node.result: task.seconds / len(task.nodes) for task in light for node in task.nodes}

    def input_layout(self, value: Value) -> Layout:
        """Every rank is given a whole input. This is the smallest part of it that a rank reads."""
        mesh = self.solution.mesh
        return min(self._forward.layouts(value), key=lambda x: largest_share(x, mesh), default=replicated(mesh))

    def _unshared(self, end: Value, nodes: list[Node], taken: set[Value]) -> Value:
        """Copies were dropped from the graph, so an output may be a view of a parameter or an input."""
        root = root_of(end)
        if root.node and root not in taken:
            taken.add(root)
            return end
        nodes.append(Node(copy, (end,), {}, [Value.like(end)]))
        return nodes[-1].result


def _reduce_in_place(nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
    ownership = Ownership(nodes, outputs)
    for node in nodes:
        if isinstance(node.op, Start) and node.op.kind == "all_reduce" and len(node.operands) == 1:
            node.op.in_place = ownership.is_exclusive(node.operands[0])


@contextlib.contextmanager
def _deep_recursion() -> Iterator[None]:
    """Values are made on demand, so the depth follows the longest chain of nodes in a block."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 20_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)

"""A chunk's backward, which adds its weights' gradients to the step's sums, and may leave those for later."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Op, Value, users
from shardwright.lowering.program import BackwardPhase, Program
from shardwright.lowering.tasks import Task

aten = torch.ops.aten
Half = list[Node]


class Halves(NamedTuple):
    first: Half
    second: Half  # which no other stage waits for
    gradients: dict[Value, Value]  # of the sources that are no weights
    sums: dict[Value, Value]  # that the halves read and add to, by weight
    delayed: set[Task]


@dataclass
class Sum:
    """Of a weight's gradients. Its first term is written, which spares filling it with zeros."""

    tensor: Tensor
    is_empty: bool = True


def add_to(total: Sum, term: Tensor) -> None:
    (total.tensor.copy_ if total.is_empty else total.tensor.add_)(term.reshape(total.tensor.shape))
    total.is_empty = False


def add_product(total: Sum, left: Tensor, right: Tensor, transposed: bool) -> None:
    left, right = (right.t(), left.t()) if transposed else (left, right)
    torch.addmm(total.tensor, left, right, beta=int(not total.is_empty), out=total.tensor)
    total.is_empty = False


def halves(program: Program, phase: BackwardPhase, types: dict[Value, torch.dtype], delays: bool) -> Halves:
    """`types` has each weight's sum's. It goes by tasks, so that all of a stage's ranks cut at the same places."""
    delayed: set[Task] = set()
    for task in phase.tasks if delays else ():
        if (task.role == "heavy" and task.for_weights) or not delayed.isdisjoint(task.needs):
            delayed.add(task)
    late = {node for task in delayed for node in task.nodes}
    nodes, readers = phase.routine.nodes, users(phase.routine.nodes)
    makers = {result: node for node in nodes for result in node.results}
    becomes, gradients, sums, early = {node: [node] for node in nodes}, {}, {}, Half()
    for leaf, gradient in zip(phase.leaves, phase.routine.outputs, strict=True):
        if leaf not in types:
            gradients[leaf] = gradient
            continue
        total = sums[leaf] = Value(program.rank.given[leaf].shape, types[leaf], name="sum")
        chain, transposed = [makers[gradient]], False
        while (maker := makers.get(source := chain[-1].operands[0])) and len(readers[source]) == 1 and _keeps(maker):
            chain, transposed = [*chain, maker], transposed ^ (maker.op is not aten.reshape.default)
        if maker and maker.op is aten.mm.default and len(readers[source]) == 1 and source.dtype == total.dtype:
            becomes |= {node: [] for node in chain} | {maker: [_call(add_product, total, *maker.args, transposed)]}
        else:
            becomes[chain[0]], term = [], chain[0].operands[0]
            (becomes[makers[term]] if term in makers else early).append(_call(add_to, total, term))
    first, second = ([new for node in nodes if (node in late) == half for new in becomes[node]] for half in (0, 1))
    return Halves([*early, *first], second, gradients, sums, delayed)


def _keeps(node: Node) -> bool:
    """Whether it gives the same matrix, or its transpose."""
    if node.result.ndim != 2:
        return False
    return node.op is aten.t.default or (
        node.op is aten.reshape.default and node.result.shape == node.operands[0].shape
    )


def _call(function: Op, *args: object) -> Node:
    return Node(function, args, {}, [Value((0,), torch.uint8)])

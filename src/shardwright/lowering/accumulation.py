"""Backwards that give gradients unreduced: by putting off their last all-reduce, or as they are before any exchange."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwright.comm.buckets import reduce_bucket
from shardwright.comm.group import Group
from shardwright.comm.pending import Pending
from shardwright.graph.ir import Node, Op, Routine, Value, users
from shardwright.lowering.backward import Replicas
from shardwright.lowering.instructions import Start
from shardwright.lowering.program import copy

Owed = Mapping[Value, Tensor] | None  # this rank's terms of earlier gradients, or None to put these off too
NOTHING: Owed = {}
ALONE = Group((), size=1, index=0)


def accumulating(routine: Routine, reductions: Mapping[Op, Replicas]) -> Routine:
    """The routine with what is Owed as one more input."""
    owed = Value((0,), torch.uint8, name="owed")

    def changed(node: Node) -> Node:
        if not isinstance(node.op, Start) or node.op not in reductions:
            return node
        return node.calling(_reduction(node.op, reductions[node.op].leaves), (owed, *node.args), {})

    return Routine([*routine.inputs, owed], list(map(changed, routine.nodes)), routine.outputs)


def with_terms(routine: Routine, terms: Mapping[int, Value]) -> Routine:
    """Some outputs become copies of earlier values, taken before a reduction can overwrite them."""
    copies = {index: Node(copy, (term,), {}, [Value.like(term)]) for index, term in terms.items()}
    waiting, nodes = users(copies.values()), []
    for node in routine.nodes:
        nodes += [*(made for operand in node.operands for made in waiting.pop(operand, ())), node]
    outputs = [copies[index].result if index in copies else value for index, value in enumerate(routine.outputs)]
    return Routine(routine.inputs, nodes, outputs)


def _reduction(start: Start, leaves: tuple[Value, ...]) -> Op:
    def start_or_put_off(owed: Owed, *terms: Tensor) -> Pending[list[Tensor]]:
        if owed is None:
            return reduce_bucket(ALONE, terms, owned=start.in_place)
        return start(*(x + owed[v].view(x.shape) if v in owed else x for v, x in zip(leaves, terms, strict=True)))

    return start_or_put_off

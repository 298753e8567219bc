"""Drop the views that repeat or undo another. They do no work, but each costs the host a call."""

from collections.abc import Hashable

import torch

from shardwright.graph.ir import Node, Routine, Value
from shardwright.symbols import as_key

aten = torch.ops.aten
TRANSPOSE, RESHAPE, ALIAS = VIEWS = aten.t.default, aten.reshape.default, aten.alias.default


def with_fewer_views(routine: Routine) -> Routine:
    same, made, makers, nodes = dict[Value, Value](), dict[Hashable, Value](), dict[Value, Node](), list[Node]()

    def standing_for(value: Value) -> Value:
        return same.get(value, value)

    def shown_by(view: Node) -> Value | None:
        """An earlier value that equals it."""
        x = view.operands[0]
        if view.op is ALIAS:
            return x
        if (inner := makers.get(x)) and inner.op is view.op:
            source = inner.operands[0]
            if view.op is TRANSPOSE or as_key(source.shape) == as_key(view.result.shape):
                return source
        return made.get((view.op, view.args))

    for traced in routine.nodes:
        node = traced.calling(traced.op, *traced.arguments(standing_for))
        if node.op in VIEWS:
            if earlier := shown_by(node):
                same[node.result] = earlier
                continue
            made[node.op, node.args], makers[node.result] = node.result, node
        nodes.append(node)
    outputs = list(map(standing_for, routine.outputs))
    read = {*outputs, *(operand for node in nodes for operand in node.operands)}
    return Routine(routine.inputs, [node for node in nodes if node.op not in VIEWS or node.result in read], outputs)

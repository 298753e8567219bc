"""Fewer casts for the same numbers. Autocast makes one for each product that reads a value, and autograd one back."""

from collections import Counter
from collections.abc import Collection, Hashable

import torch

from shardwright.graph.ir import Node, Routine, Value, users
from shardwright.lowering.instructions import Start

aten = torch.ops.aten


def with_fewer_casts(routine: Routine, saved: Collection[Value]) -> Routine:
    """Of its outputs, those that are only `saved` may share memory."""
    readers, outputs = users(routine.nodes), set(routine.outputs)
    written = set(Counter(routine.outputs) - Counter(saved))
    firsts, same, nodes = dict[Hashable, Value](), dict[Value, Value](), list[Node]()
    for node in routine.nodes:
        if not same.keys().isdisjoint(node.operands):
            node = node.calling(node.op, *node.arguments(lambda value: same.get(value, value)))
        if node.op is aten._to_copy.default and node.kwargs.keys() == {"dtype"} and node.result not in written:
            (x,), own = node.operands, readers.get(node.result, [])
            if len(own) == 1 and node.result not in outputs and _casts_by_itself(own[0], node, same):
                same[node.result] = x
                continue
            is_only_read = all(each.op in (aten.mm.default, aten.t.default) for each in own)
            if is_only_read and (first := firsts.setdefault((x, node.result.dtype), node.result)) is not node.result:
                same[node.result] = first
                continue
        nodes.append(node)
    return Routine(routine.inputs, nodes, [same.get(value, value) for value in routine.outputs])


def _casts_by_itself(reader: Node, cast: Node, dropped: dict[Value, Value]) -> bool:
    """A bucket does so as it is packed, and a sum takes the type of its wider term."""
    if isinstance(reader.op, Start):
        return reader.op.kind == "all_gather" and len(reader.operands) > 1
    others = [x for x in reader.operands if x is not cast.result and x not in dropped]
    is_widened = torch.promote_types(cast.operands[0].dtype, cast.result.dtype) == cast.result.dtype
    is_sum = reader.op is aten.add.Tensor and not reader.kwargs and cast.operands[0].dtype.is_floating_point
    return is_sum and is_widened and [(x.dtype, x.ndim > 0) for x in others] == [(cast.result.dtype, True)]

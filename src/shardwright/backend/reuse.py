"""Let an elementwise operator write over an operand that dies there, where that saves allocating its result."""

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Routine, Value, is_view, wait

aten = torch.ops.aten
IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.mul.Scalar: aten.mul_.Scalar,
    aten.div.Scalar: aten.div_.Scalar,
    aten.addcmul.default: aten.addcmul_.default,
    aten.addmm.default: aten.addmm_.default,
    aten.neg.default: aten.neg_.default,
    aten.relu.default: aten.relu_.default,
    aten.tanh.default: aten.tanh_.default,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
}
# Views that never show one element twice.
ONE_TO_ONE = (aten.reshape.default, aten.permute.default, aten.t.default, aten.transpose.int)


def reuse_buffers(routine: Routine) -> Routine:
    roots: dict[Value, Value] = {}  # for each value that this routine allocates, or a view of one
    writable: set[Value] = set()
    last_use: dict[Value, float] = {}
    for position, node in enumerate(routine.nodes):
        is_operator = torch_private.schema(node.op) is not None
        for operand in node.operands:
            if root := roots.get(operand):  # a tape or a collective may hold on to what it is given
                last_use[root] = max(last_use.get(root, 0), position if is_operator else torch.inf)
        if is_view(node):
            if node.operands[0] in roots:
                roots.update(dict.fromkeys(node.results, roots[node.operands[0]]))
                writable.update(node.results if node.op in ONE_TO_ONE and node.operands[0] in writable else ())
        elif is_operator or (node.op is wait and len(node.results) == 1):  # a bucket's share a count of writes
            roots.update({result: result for result in node.results})
            writable.update(node.results)
    last_use.update({roots[output]: torch.inf for output in routine.outputs if output in roots})

    def dies_at(position: int, node: Node, x: object) -> bool:
        if not isinstance(x, Value) or x not in writable or last_use[roots[x]] != position:
            return False
        is_alone = sum(roots.get(operand) is roots[x] for operand in node.operands) == 1
        return is_alone and (x.ndim, x.shape, x.dtype) == (node.result.ndim, node.result.shape, node.result.dtype)

    nodes = list(routine.nodes)
    for position, node in enumerate(nodes):
        if node.op in IN_PLACE:
            commutes = node.op in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
            orders = [node.args, node.args[::-1]] if commutes else [node.args]
            if args := next((args for args in orders if dies_at(position, node, args[0])), None):
                nodes[position] = node.calling(IN_PLACE[node.op], args, node.kwargs)
    return routine._replace(nodes=nodes)

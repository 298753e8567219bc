"""A rotary embedding swaps the halves of each head and negates one. With the sign in its table, that is one roll."""

import torch

from shardwright.graph.ir import DEVICE, Node, Op, Value
from shardwright.graph.model import Graph
from shardwright.passes.needs import unknown_in_advance
from shardwright.symbols import symbolic_in

aten = torch.ops.aten


def recover_rotations(graph: Graph) -> None:
    unknown, nodes = unknown_in_advance(graph), list[Node]()

    def made(op: Op, shape: tuple[int, ...], like: Value, *args: object, **kwargs: object) -> Value:
        nodes.append(Node(op, args, kwargs, [Value(shape, like.dtype)], node.module))
        return nodes[-1].result

    for node in graph.nodes:
        swapped, table = node.operands if node.op is aten.mul.Tensor and len(node.operands) == 2 else (None, None)
        if swapped and table and table not in unknown and table.dtype.is_floating_point and (x := _turned(swapped)):
            half = x.shape[-1] // 2
            if table.shape[-1:] == x.shape[-1:]:
                options = {"dtype": table.dtype, "device": DEVICE}
                halves = tuple(made(aten.full.default, (half,), table, (half,), sign, **options) for sign in (-1, 1))
                signs = made(aten.cat.default, x.shape[-1:], table, halves, 0)
                rolled = made(aten.roll.default, x.shape, x, x, (half,), (x.ndim - 1,))
                node.set_arguments((rolled, made(aten.mul.Tensor, table.shape, table, table, signs)), {})
        nodes.append(node)
    graph.nodes = nodes


def _turned(swapped: Value) -> Value | None:
    """The `x` of `cat([-x[..., half:], x[..., :half]], -1)`."""
    joined, last = swapped.node, swapped.ndim - 1
    if not joined or joined.op is not aten.cat.default or len(joined.operands) != 2 or joined["dim"] not in (-1, last):
        return None
    negated, first = (half.node for half in joined.operands)
    second = negated.operands[0].node if negated and negated.op is aten.neg.default else None
    if not (first and second and first.op is second.op is aten.slice.Tensor) or symbolic_in(swapped.shape[-1:]):
        return None
    x, (half, odd) = first.operands[0], divmod(swapped.shape[-1], 2)
    found = [(cut.operands[0], cut["dim"], cut["start"], cut["end"], cut["step"]) for cut in (first, second)]
    is_whole = not odd and x.shape[-1] == 2 * half
    return x if is_whole and found == [(x, last, 0, half, 1), (x, last, half, 2 * half, 1)] else None

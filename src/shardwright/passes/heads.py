"""Finds a product with a weight whose result goes to a summed cross-entropy, and makes the two one node."""

from typing import Any

import torch

from shardwright.graph.ir import CAST, Node, Op, Value, made_by, users
from shardwright.graph.model import Graph, fork, is_loss, parameter
from shardwright.ops.head import Step
from shardwright.rules.losses import cross_entropy, head_loss

aten = torch.ops.aten
WIDER = 2  # than its input, a head must be for its logits to matter
STEPS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar, aten.tanh.default, aten.clamp.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)


def fuse_heads(graph: Graph) -> None:
    for loss in [node for node in graph.nodes if node.op is cross_entropy]:
        _Fusion(graph).try_at(loss)


def hand_over_logits(graph: Graph) -> None:
    """Where ranks divide another's call, that rank gets a head's operand in place of its logits."""
    for place, logits in enumerate(list(graph.outputs)):
        if (head := head_of(logits)) and stored_operands(head):
            hidden = Value(head["x"].shape, head["x"].dtype)
            graph.nodes.append(Node(aten.detach.default, (head["x"],), {}, [hidden], head.module))
            graph.handed_over = graph.handed_over | {place: len(graph.outputs)}
            graph.outputs = [*graph.outputs, hidden]


def head_of(logits: Value) -> Node | None:
    while forking := made_by(logits, fork):
        logits = forking.operands[0]
    return head if (head := made_by(logits, head_loss)) and logits is head.results[1] else None


def stored_operands(head: Node) -> list[tuple[Value, Value]]:
    """Its weight and bias, each after its parameter. Nothing if either is more than a cast of one."""
    pairs = []
    for used in head.operands[1:-1]:
        stored = used
        while step := made_by(stored, fork, CAST):
            stored = step.operands[0]
        pairs.append((stored, used))
    return pairs if all(made_by(stored, parameter) for stored, _ in pairs) else []


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers, self._new = graph, users(graph.nodes), list[Node]()
        self._visible = {*graph.outputs, *graph.updates.values(), *graph.pinned}

    def try_at(self, loss: Node) -> None:
        total, (logits, target) = self._sum_of(loss), self._behind_views(loss)
        product, bias, steps = self._behind_steps(logits)
        if not total or not product or not (operands := self._operands(product)):
            return
        x, weight = operands
        # The model may return the logits, or a wider copy of them, and do nothing else with them.
        others = [node for node in self._readers[logits] if not self._leads_to(node, loss)]
        if len(others) == 1 and logits not in self._visible and _is_widening(others[0]):
            logits, steps = others[0].result, [*steps, _step(others[0])]
            others = self._readers.get(logits, [])
        if others or len(self._readers.get(logits, ())) > 1 or logits in self._graph.updates.values():
            return
        needs_grad, wide = total.result.requires_grad, loss.result.dtype
        arguments = x, weight, bias, target, loss["ignored"], tuple(steps)
        fused = Node(head_loss, arguments, {}, [Value((), wide, needs_grad), logits], product.module, packed=True)
        finish = Node(CAST, (fused.result,), {"dtype": total.result.dtype}, total.results, total.module)
        nodes = [node for node in self._graph.nodes if node.result is not logits]
        at = nodes.index(total)
        self._graph.nodes = [*nodes[:at], *self._new, fused, finish, *nodes[at + 1 :]]
        self._graph.drop_dead_nodes()

    def _only_reader(self, value: Value) -> Node | None:
        readers = self._readers.get(value, [])
        return readers[0] if len(readers) == 1 and value not in self._visible else None

    def _leads_to(self, node: Node | None, loss: Node) -> bool:
        while node and node is not loss:
            node = self._only_reader(node.result)
        return node is loss

    def _sum_of(self, loss: Node) -> Node | None:
        reader = self._only_reader(loss.result)
        reader = self._only_reader(reader.result) if reader and reader.op is CAST else reader
        return reader if reader and reader.op in SUMS and is_loss(reader.result) else None

    def _behind_views(self, loss: Node) -> tuple[Value, Value]:
        """The logits as they were made, and a target for each of their rows."""
        logits, target = loss.operands
        dim = logits.ndim - 1  # of the classes
        found = logits, target
        while self._only_reader(logits) and (view := logits.node) and view.operands:
            source = view.operands[0]
            if view.op is aten.permute.default:
                order = [n % source.ndim for n in view["dims"]]
                dim = order.pop(dim)
                inverse = tuple(sorted(range(len(order)), key=order.__getitem__))
                target = self._add(aten.permute.default, _without(source, dim), target, inverse)
            elif view.op is aten.reshape.default and dim == logits.ndim - 1 and source.shape[-1:] == logits.shape[-1:]:
                dim = source.ndim - 1
                target = self._add(aten.reshape.default, source.shape[:-1], target, source.shape[:-1])
            elif view.op is aten.slice.Tensor and dim == source.ndim - 1 and (padding := _left_out(view)):
                target = self._add(aten.constant_pad_nd.default, source.shape[:-1], target, padding, loss["ignored"])
            elif not _is_widening(view):
                break
            logits = source
            found = (logits, target) if dim == logits.ndim - 1 else found
        return found

    def _behind_steps(self, logits: Value) -> tuple[Node | None, Value | None, list[Step]]:
        """The node that they come from, the bias that is added to its result, and the elementwise steps after that."""
        node, steps, bias = logits.node, list[Step](), None
        while node and len(node.operands) == 1 and (node.op in STEPS or _is_widening(node)):
            if node.args[0] is not node.operands[0] or not self._only_reader(node.operands[0]):
                return None, None, []
            node, steps = node.operands[0].node, [_step(node), *steps]
        if node and node.op is aten.add.Tensor and len(node.operands) == 2 and not node.kwargs:
            products, bias = node.operands
            fits = bias.shape == products.shape[-1:] and bias.dtype == products.dtype
            node = products.node if fits and self._only_reader(products) else None
        return node, bias, steps

    def _operands(self, product: Node) -> tuple[Value, Value] | None:
        """Float16 needs the loss's scale before any gradient is made."""
        if product.op not in (aten.linear.default, aten.matmul.default):
            return None
        x, weight = product.operands
        if product.op is aten.matmul.default:
            if not (turn := weight.node) or turn.op is not aten.permute.default or tuple(turn["dims"]) != (1, 0):
                return None
            weight = turn.operands[0]
        is_head = weight.ndim == 2 and x.ndim > 1 and weight in self._graph.weights() and x.dtype != torch.float16
        return (x, weight) if is_head and weight.shape[0] >= WIDER * weight.shape[1] > 0 else None

    def _add(self, op: Op, shape: tuple[int, ...], target: Value, *args: Any) -> Value:
        self._new.append(Node(op, (target, *args), {}, [Value(shape, target.dtype)]))
        return self._new[-1].result


def _is_widening(node: Node) -> bool:
    return node.op is CAST and torch.promote_types(node.operands[0].dtype, node.result.dtype) == node.result.dtype


def _step(node: Node) -> Step:
    return (torch.Tensor.to, (node.result.dtype,)) if node.op is CAST else (node.op, node.args[1:])


def _without(value: Value, dim: int) -> tuple[int, ...]:
    return value.shape[:dim] + value.shape[dim + 1 :]


def _left_out(view: Node) -> tuple[int, ...] | None:
    """As padding for a tensor without the last dimension."""
    source, start = view.operands[0], view["start"] or 0
    dim = view["dim"] % source.ndim
    if dim == source.ndim - 1 or view["step"] != 1 or type(start) is not int or start < 0:
        return None
    return *(0, 0) * (source.ndim - 2 - dim), start, source.shape[dim] - view.result.shape[dim] - start

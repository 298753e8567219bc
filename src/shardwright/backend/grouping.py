"""Which operators to fuse: those that touch the same tensors, with no product or collective between them.

An operator is put off until something needs it. So equal layers give equal groups, however their transfers were
scheduled, and products and collectives keep their order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Value, is_view, needed

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.convolution.default, aten.convolution_backward.default)
# Inductor's form of it adds with atomics on a GPU, in no fixed order, and is the slower one on the CPU.
UNFUSED = (*PRODUCTS, aten.embedding_dense_backward.default)
PATIENCE = 3  # products that a group waits through for more members, while it keeps its operands alive


@dataclass(eq=False)
class _Group:
    nodes: list[Node]
    made: set[Value]
    read: set[Value]
    waited: int = 0


def kernels(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """All the nodes, in groups, in an order in which they can run."""
    waiting: list[_Group] = []
    for node in nodes:
        feeding = [group for operand in node.operands for group in waiting if operand in group.made]
        if node.op in UNFUSED or not torch_private.schema(node.op) or (is_view(node) and not feeding):
            for group in list(waiting):
                group.waited += node.op in PRODUCTS
                if group in feeding or group.waited > PATIENCE:
                    waiting.remove(group)
                    yield from _closed(group)
            yield [node]
            continue
        read = {operand for operand in node.operands if operand.ndim}
        merged = _Group([], set(node.results), read)
        for group in dict.fromkeys([*feeding, *(group for group in waiting if not read.isdisjoint(group.read))]):
            waiting.remove(group)
            merged = _Group(merged.nodes + group.nodes, merged.made | group.made, merged.read | group.read)
        merged.nodes.append(node)
        waiting.append(merged)
    for group in waiting:
        yield from _closed(group)


def _closed(group: _Group) -> Iterator[list[Node]]:
    """Views at the end belong to whichever product came first, so they stay outside. A reshape may have to copy."""
    working = (node for node in group.nodes if not is_view(node) or node.op is aten.reshape.default)
    inside = needed(group.nodes, [result for node in working for result in node.results])
    yield inside
    yield from ([node] for node in group.nodes if node not in inside)

"""Make once what several layers make alike from the inputs, such as a view of a rotary table."""

from collections.abc import Hashable

from shardwright.graph.ir import Node, Value, needed, signature
from shardwright.graph.model import Graph
from shardwright.passes.needs import unknown_in_advance
from shardwright.symbols import as_key


def share_tables(graph: Graph) -> None:
    kept = unknown_in_advance(graph) | {*graph.outputs, *graph.updates.values()}
    firsts, same = dict[Hashable, Node](), dict[Value, Value]()
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.operands):
            node.set_arguments(*node.arguments(lambda value: same.get(value, value)))
        if kept.isdisjoint(node.results):
            first = firsts.setdefault((as_key(signature(node)), *node.operands), node)
            if first is not node:
                same.update(zip(node.results, first.results, strict=True))
                first.module *= first.module == node.module  # so that the first layer stays like the others
    for calls in graph.module_outputs.values():
        calls[:] = [[same.get(value, value) for value in values] for values in calls]
    graph.nodes = list(dict.fromkeys([*needed(graph.nodes, same.values()), *graph.nodes]))

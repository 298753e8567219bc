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
        if kept.isdisjoint(node.results):
            first = firsts.setdefault((as_key(signature(node)), *(same.get(x, x) for x in node.operands)), node)
            if first is not node:
                same.update(zip(node.results, first.results, strict=True))
                if first.module != node.module:
                    first.module = ""  # so that the first layer stays like the others
    graph.replace(same)
    graph.nodes = list(dict.fromkeys([*needed(graph.nodes, same.values()), *graph.nodes]))

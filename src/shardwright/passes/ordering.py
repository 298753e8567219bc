"""Give equal graphs one order. A loop over a set of strings, as of kinds of mask, runs in another in each process."""

import itertools

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph
from shardwright.rules.registry import is_random


def order_by_use(graph: Graph) -> None:
    """Neighbours that need no parameter and draw nothing are sorted by when their results are first needed."""
    drawn = {result for node in graph.nodes if is_random(node) for result in node.results}
    fixed = graph.dependents({*graph.parameters.values(), *drawn})
    wanted = [value for node in graph.nodes if node.result in fixed for value in node.operands]
    places: dict[Node | Value, int] = {}
    waiting = [*wanted, *graph.outputs, *graph.updates.values()][::-1]
    while waiting:
        value = waiting[-1]
        node = None if value in fixed else value.node
        if missing := [operand for operand in (node.operands if node else ()) if operand not in places]:
            waiting += reversed(missing)
        else:
            places.setdefault(waiting.pop(), len(places))
            places.setdefault(node or value, len(places))
    runs = itertools.groupby(graph.nodes, lambda node: node.result in fixed)
    graph.nodes = [
        node for is_fixed, run in runs for node in (run if is_fixed else sorted(run, key=places.__getitem__))
    ]
    constants = sorted(graph.constants.items(), key=lambda pair: places.get(pair[0], len(places)))
    graph.constants = dict(constants)

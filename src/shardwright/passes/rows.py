"""Run a function that treats rows one by one, such as a library's fused loss, only on the rows that are read."""

from shardwright.graph.ir import Node, needed
from shardwright.graph.model import Graph
from shardwright.passes.domains import is_total
from shardwright.passes.flags import Flags
from shardwright.passes.needs import Needs, unknown_in_advance
from shardwright.rules.selections import Code, on_flagged_rows
from shardwright.symbols import as_key


def skip_unread_rows(graph: Graph) -> None:
    if not any(hasattr(node.op, "row_operands") for node in graph.nodes):
        return
    flags, before = Flags(), dict[Node, list[Node]]()
    needs = Needs([*graph.outputs, *graph.updates.values()], unknown_in_advance(graph), flags, is_total)
    for node in reversed(graph.nodes):
        found, rows = [needs.found[x] for x in node.results if x in needs.found], node.result.shape[:1]
        if hasattr(node.op, "row_operands") and all(found):
            some = [x for need in found for x in need or ()]
            if all(as_key(x.shape) == as_key((*rows, *[1] * (x.ndim - 1))) for x in some):
                read = flags.any_of({flags.reshaped(x, rows) for x in some}, rows)
                code = Code(node.op, dict.fromkeys(node.op.row_operands, len(node.operands)))
                node.op, before[node] = on_flagged_rows, needed([*graph.nodes, *flags.nodes], [read])
                node.set_arguments((*node.args, read), {"code": code})
        needs.follow(node)
    graph.nodes = list(dict.fromkeys(each for node in graph.nodes for each in (*before.get(node, ()), node)))

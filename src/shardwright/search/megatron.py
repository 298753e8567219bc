"""Read Megatron's layout off a graph: which products pair up as column and row, and where the logits are.

Costs alone usually find it. But a user who names the style expects it on any cluster and at any size.
"""

from collections.abc import Iterator
from typing import NamedTuple

from shardwright.graph.ir import Node, Value
from shardwright.rules.strategy import Cut, cut_for
from shardwright.search.propagation import Kind, Propagation


class Wanted(NamedTuple):
    tensor: int  # among a node's operands and results
    dim: int


def wanted_splits(propagation: Propagation) -> dict[Kind, Wanted]:
    """Nodes of one kind that want different splits are left to the costs."""
    by_node = dict(_pairs(propagation)) | dict(_logits(propagation))
    by_kind: dict[Kind, set[Wanted]] = {}
    for node, kind in propagation.kind_of.items():
        if node in by_node:
            by_kind.setdefault(propagation.kinds[kind], set()).add(by_node[node])
    return {kind: wanted.pop() for kind, wanted in by_kind.items() if len(wanted) == 1}


def _logits(propagation: Propagation) -> Iterator[tuple[Node, Wanted]]:
    """Follow the classes of a loss back to the weight that makes them."""
    named = ((node, name) for node in propagation.graph.nodes if (name := _classes(propagation, node)))
    frontier = [
        (node, 0 if name in propagation.rules_of(node)[-1].places[0] else -1, Cut(name)) for node, name in named
    ]
    seen: set[Node] = set()
    while frontier:
        node, tensor, cut = frontier.pop()
        places = next(rule for rule in propagation.rules_of(node) if cut.name in rule.sizes).places
        yield node, Wanted(tensor, places[tensor][cut.name].dim)
        for operand, place in zip(node.operands, places, strict=False):
            if (source := operand.node) and source not in seen and cut.name in place:
                seen.add(source)
                index = len(source.operands) + source.results.index(operand)
                if earlier := cut_for(propagation.rules_of(source)[0], index, cut.at(place[cut.name])):
                    frontier.append((source, index, earlier))


def _classes(propagation: Propagation, node: Node) -> str | None:
    rules = propagation.rules_of(node)
    return next((name for rule in rules for name in rule.sizes if rule.roles.get(name) == "classes"), None)


def _pairs(propagation: Propagation) -> Iterator[tuple[Node, Wanted]]:
    """A projection is a column if only one other reads its result. That one is then a row, unless it widens."""
    sides = {node: found for node in propagation.heavy if (found := _sides(propagation, node))}
    readers: dict[Value, set[Node | None]] = {output: {None} for output in propagation.graph.outputs}
    for node in reversed(propagation.graph.nodes):
        onward = {node} if node in sides else {reader for r in node.results for reader in readers.get(r, ())}
        for operand in node.operands:
            if len(readers.setdefault(operand, set())) < 2:  # all that matters is whether there are several
                readers[operand] |= onward
    rows: set[Node] = set()
    for node, (_, column) in sides.items():
        reader, *others = readers.get(node.result) or {None}
        if reader and not others and node not in rows:
            row, beyond = sides[reader]
            if 2 * reader.operands[row.tensor].shape[row.dim] >= reader.results[-1].shape[beyond.dim]:
                rows.add(reader)
                yield from ((node, column), (reader, row))


def _sides(propagation: Propagation, node: Node) -> tuple[Wanted, Wanted] | None:
    """A projection's input features and its output features."""
    rule, is_weight = propagation.rules_of(node)[0], [operand in propagation.weights for operand in node.operands[:2]]
    if not rule.flops or sorted(is_weight) != [False, True]:
        return None
    at = is_weight.index(False)
    x, weight, result = rule.places[at], rule.places[1 - at], rule.places[-1]
    inputs = [Wanted(at, x[name].dim) for name in weight if name in x and name not in result]
    outputs = [Wanted(-1, result[name].dim) for name in weight if name in result and name not in x]
    return (inputs[0], outputs[0]) if inputs and outputs else None

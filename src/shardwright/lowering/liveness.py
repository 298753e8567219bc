"""Which values share memory, and the peak of what is alive."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Value, is_view, wait
from shardwright.lowering.instructions import Eager, Seeded, Start, differentiate
from shardwright.rules.implementation import Implementation

aten = torch.ops.aten


def is_eager(node: Node) -> bool:
    return isinstance(node.op.op if isinstance(node.op, Seeded) else node.op, Eager)


def _implementation_of(node: Node) -> Implementation:
    eager = node.op.op if isinstance(node.op, Seeded) else node.op
    assert isinstance(eager, Eager)
    return eager.implementation


def on_tape(node: Node) -> list[Value]:
    """What an eager node's implementation says it saves, and the tape, whose size is all that it saves besides."""
    given = node.operands[isinstance(node.op, Seeded) :]
    saves, (*results, tape) = _implementation_of(node).saves, node.results
    operands = [value for index, value in enumerate(given) if saves.operand(index)]
    return [tape, *operands, *(value for index, value in enumerate(results) if saves.result(index))]


def shares_memory(node: Node) -> bool:
    """Whether the results lie in the first operand's memory."""
    in_place = getattr(node.op, "in_place", False) or torch_private.mutates(node.op)
    arrives_in_place = node.op is wait and node.operands[0].bytes > 0
    return in_place or is_view(node) or arrives_in_place


class Ownership:
    """Says which values nothing else can see, so that they may be overwritten or given away."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Value]) -> None:
        self._made = {result for node in nodes for result in node.results}
        self._uses = Counter([*(operand for node in nodes for operand in node.operands), *outputs])

    def is_exclusive(self, value: Value) -> bool:
        node = value.node
        if not node or value not in self._made or self._uses[value] != 1 or is_eager(node):
            return False
        if node.op is differentiate:
            return (taped := node.operands[0].node) is not None and _implementation_of(taped).owns_gradients
        if is_view(node):
            return node.op is not aten.expand.default and not node.packed and self.is_exclusive(node.operands[0])
        return True


def liveness(
    nodes: Sequence[Node], outputs: Iterable[Value], spent: Iterable[Value] = ()
) -> tuple[list[int], dict[Value, int]]:
    """The bytes that the nodes' results hold while each node runs, and the last use of each that owns memory.

    `spent` are inputs that nothing else holds. Their bytes are taken off after their last use.
    """
    roots = {value: [value] for value in spent}
    last_use: dict[Value, int] = {}
    born: list[list[Value]] = []
    for position, node in enumerate(nodes):
        read = [root for operand in node.operands for root in roots.get(operand, ())]
        deferred = _implementation_of(node).deferred if is_eager(node) else ()
        fresh = [] if shares_memory(node) else [x for index, x in enumerate(node.results) if index not in deferred]
        if node.op is wait and not fresh:  # the buffers that were sent are let go
            roots.update(dict.fromkeys(node.results, roots[node.operands[0]][:1]))
        elif shares_memory(node):
            roots.update(dict.fromkeys(node.results, roots.get(node.operands[0], [])))
        else:
            roots.update({result: [result] for result in fresh})
            if isinstance(node.op, Start):  # a handle holds on to what it was given
                is_packed = len(node.operands) > 1 or node.op.kind == "all_reduce"
                roots[node.results[-1]] = [*reversed(fresh), *([] if is_packed else read)]
            elif is_eager(node):
                roots[node.results[-1]] = [root for value in on_tape(node) for root in roots.get(value, ())]
        born.append(fresh)
        last_use.update(dict.fromkeys([*fresh, *read], position))
    last_use.update({root: len(nodes) for output in outputs for root in roots.get(output, ())})

    freed = [0] * (len(nodes) + 1)
    for root, position in last_use.items():
        freed[position] += root.bytes
    alive, totals = 0, []
    for fresh, released in zip(born, freed, strict=False):
        totals.append(alive + sum(value.bytes for value in fresh))
        alive = totals[-1] - released
    return totals, last_use

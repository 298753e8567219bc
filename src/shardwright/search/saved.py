"""How many bytes each node keeps for backward, before anything is split."""

from collections import Counter
from typing import NamedTuple

from shardwright.graph.ir import Node, Value, is_view
from shardwright.graph.model import block_of, fork, parameter
from shardwright.lowering.local import local_code
from shardwright.rules.strategy import whole_share
from shardwright.search.propagation import Propagation


class Kept(NamedTuple):
    bytes: tuple[float, ...]  # that are split as each operand and result is
    in_block: bool
    leaving_bytes: int


class Saved:
    def __init__(self, propagation: Propagation) -> None:
        traced = {}
        reads: dict[Node, tuple[list[int], int]] = {}
        for node in propagation.prepared.planned:
            rule = propagation.rules_of(node)[0]
            if rule not in traced:
                traced[rule] = _trace(node, propagation)
            reads[node] = traced[rule]
        # Q, K and V keep one input between them.
        keepers = Counter(_owner(_tensors(node)[index]) for node, (indices, _) in reads.items() for index in indices)
        self._reads, self._weights = reads, propagation.weights
        leaving = propagation.graph.leaving_blocks()

        def kept(value: Value) -> float:
            return 0.0 if value in propagation.weights else value.bytes / keepers[_owner(value)]

        def by_tensor(node: Node, indices: list[int], inner: int) -> tuple[float, ...]:
            found = [kept(value) if index in indices else 0.0 for index, value in enumerate(_tensors(node))]
            found[len(node.operands)] += inner
            return tuple(found)

        self._kept = {
            node: Kept(
                by_tensor(node, indices, inner),
                node.op is not parameter and bool(block_of(node.module)),
                sum(result.bytes for result in node.results if result in leaving),
            )
            for node, (indices, inner) in reads.items()
        }

    def of(self, node: Node) -> Kept:
        return self._kept[node]

    def whole(self, node: Node) -> tuple[list[Value], int]:
        """Where nothing is resharded: the activations whose memory it keeps, and the bytes of what else it does."""
        indices, inner = self._reads[node]
        kept = (_tensors(node)[index] for index in indices)
        return [origin(value) for value in kept if value not in self._weights], inner


def origin(value: Value) -> Value:
    while (value := _owner(value)).node and value.node.op is fork:
        value = value.node.operands[0]
    return value


def _tensors(node: Node) -> tuple[Value, ...]:
    return *node.operands, *node.results


def _owner(value: Value) -> Value:
    """The value whose memory this one shows all of."""
    while value.node and is_view(value.node) and value.node.operands[0].bytes == value.bytes:
        value = value.node.operands[0]
    return value


def _trace(node: Node, propagation: Propagation) -> tuple[list[int], int]:
    """The operands and results that backward reads, itself or through a view, and the bytes of what else it keeps."""
    if node.op is parameter or not any(result.requires_grad for result in node.results):
        return [], 0
    rule = propagation.rules_of(node)[0]
    share, saves = whole_share(node, rule), rule.implementation.saves
    if rule.eager:
        results = [len(node.operands) + index for index in range(len(node.results)) if saves.result(index)]
        return [*filter(saves.operand, range(len(node.operands))), *results], saves.more(share)
    code = local_code(share)
    results = [len(node.operands) + index for index, value in enumerate(code.results) if value in code.kept]
    return [*code.reads, *results], sum(value.bytes for value in code.kept if value not in code.results)

"""Save fewer activations: backward makes the elementwise ones again, which costs little once Inductor fuses them."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Value, is_elementwise, is_view


def remakeable(forward: Iterable[Node], backward: Sequence[Node], saved: Iterable[Value]) -> dict[Value, Node]:
    """The values that follow cheaply from others that are saved, each with its node."""
    at_hand, recipes, compared = set(saved), dict[Value, Node](), _compared(backward)
    for node in forward:
        if _is_cheap(node) and at_hand.issuperset(node.operands) and compared.isdisjoint(node.results):
            at_hand.update(node.results)
            recipes.update(dict.fromkeys(node.results, node))
    return recipes


def with_remade(backward: Iterable[Node], recipes: Mapping[Value, Node]) -> list[Node]:
    """Each value is made just before its first reader."""
    ordered: dict[Node, None] = {}
    for reader in backward:
        waiting = [reader]
        while waiting:
            missing = [recipes[v] for v in waiting[-1].operands if v in recipes and recipes[v] not in ordered]
            if missing:
                waiting += missing
            else:
                ordered[waiting.pop()] = None
    return list(ordered)


def _compared(backward: Sequence[Node]) -> set[Value]:
    """A maximum's gradient goes to the elements that equal it, and a remade one may be rounded differently."""
    compared: set[Value] = set()
    for node in reversed(backward):
        if node.result.dtype == torch.bool or (_is_cheap(node) and not compared.isdisjoint(node.results)):
            compared.update(node.operands)
    return compared


def _is_cheap(node: Node) -> bool:
    """Random operators are wrapped with their seeds, and have no tags."""
    return is_elementwise(node) or is_view(node) or node.op is torch_private.fused_rms_norm

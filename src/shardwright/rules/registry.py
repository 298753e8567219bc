"""The tables of rules and of rewrites."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Op
from shardwright.ops.isolation import Isolated
from shardwright.rules.rule import Rule, all_whole, elementwise

RuleMaker = Callable[[Node], Rule | Sequence[Rule]]
Function = TypeVar("Function", bound=Callable[..., Any])

NO_RULE = "no rule"  # the name of the one that stands in
KNOWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "shardwright")
RULES: dict[Op, RuleMaker] = {}
REWRITES: dict[Op, Op] = {}


def _registrar(table: dict[Op, Any], ops: Sequence[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update({overload: function for op in ops for overload in torch_private.overloads(op)})
        return function

    return register


def rule(*ops: Any) -> Callable[[Function], Function]:
    """Register a function from a node to its rule, or to one rule for each implementation."""
    return _registrar(RULES, ops)


def rewrite(*ops: Any) -> Callable[[Function], Function]:
    """Register an equivalent of an operator that shards better. It may decline by returning NotImplemented."""
    return _registrar(REWRITES, ops)


def _itself(op: Op) -> Op:
    return op.op if type(op) is Isolated else op


def has_rule(op: Op) -> bool:
    return _itself(op) in RULES or torch.Tag.pointwise in getattr(_itself(op), "tags", ())


def rules_for(node: Node) -> Sequence[Rule]:
    made = RULES.get(_itself(node.op), _pointwise)(node) if has_rule(node.op) else []
    return [made] if isinstance(made, Rule) else made or [_fallback(node)]


def _pointwise(node: Node) -> Rule:
    """The tag says nothing of a custom operator's backward, which may clip."""
    is_known = getattr(node.op, "namespace", None) in KNOWN_NAMESPACES
    return elementwise(node) if is_known else elementwise(node).implemented(backward="opaque")


def _fallback(node: Node) -> Rule:
    """It runs just as PyTorch would run it."""
    return all_whole(node).but(name=NO_RULE).implemented(backward="opaque")


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(_itself(node.op), "tags", ()) or (
        node.op in RULES and torch_private.schema(node.op) is None and bool(node.get("dropout"))
    )

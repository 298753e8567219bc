"""Rules that users write for operators of their own."""

import math
import re
from typing import Any

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Node, Value
from shardwright.rules.experts import GROUPED_PRODUCTS
from shardwright.rules.registry import KNOWN_NAMESPACES, REWRITES, RULES
from shardwright.rules.rule import Rule, labelled

_REGISTERED: set[Any] = set()


def is_foreign(op: Any) -> bool:
    """Whether it is a custom operator, of which no more is known than a user's rule."""
    if op.namespace in KNOWN_NAMESPACES:
        return False
    return op in _REGISTERED or not (op in RULES or op in REWRITES or op.name() in GROUPED_PRODUCTS)


def register_rule(op: Any, factors: str) -> None:
    """Say how an operator may be split, like an einsum: `"b s k, n k -> b s n"`.

    Each tensor argument and result has a name for each dimension. The operator must work on any shard of a name, and
    a result that lacks the name must be the sum of the shards' results. `_` is a dimension that stays whole, and
    `...` stands for any number of dimensions.
    """
    overloads = torch_private.overloads(op)
    if not all(torch_private.schema(overload) for overload in overloads):
        raise ShardwrightError(
            f"register_rule needs a PyTorch operator, and {op!r} is not one. Wrap it with torch.library.custom_op."
        )
    if not isinstance(factors, str) or not re.fullmatch(r"(\w|\.\.\.|[\s,])*->(\w|\.\.\.|[\s,])*", factors):
        raise ShardwrightError(f"The rule {factors!r} is malformed. Write it like 'b s k, n k -> b s n'.")
    operands, results = ([term.split() for term in side.split(",")] for side in factors.split("->"))
    given = {name for term in operands for name in term}
    for term in (*operands, *results):
        for name in set(term) - {"_"}:
            if term.count(name) > 1 or name not in given:
                fault = "twice in one tensor" if name in given else "in a result and in no argument"
                raise ShardwrightError(f"The rule {factors!r} has {name!r} {fault}. Use _ for a whole dimension.")

    def make(node: Node) -> Rule:
        where = f"The rule {factors!r} doesn't fit {node.op} in {node.module or 'the model'}"
        rule = Rule(_dims(operands, node.operands, where), _dims(results, list(node.results), where))
        for places in rule.places:
            for name, place in places.items():
                if place.size != rule.sizes[name]:
                    raise ShardwrightError(f"{where}: {name!r} is both {rule.sizes[name]} and {place.size} long.")
        contracts = len(operands) > 1 and any(name not in rule.places[-1] for name in rule.sizes)
        return rule.but(flops=2 * math.prod(rule.sizes.values()) if contracts else 0).implemented(backward="opaque")

    for overload in overloads:
        RULES[overload] = make
        REWRITES.pop(overload, None)
        _REGISTERED.add(overload)


def _dims(terms: list[list[str]], values: list[Value], where: str) -> list[Any]:
    if len(terms) != len(values):
        raise ShardwrightError(f"{where}: it has {len(terms)} terms for {len(values)} tensors. Give each tensor one.")
    dims = []
    for term, value in zip(terms, values, strict=True):
        hidden = [f"...{back}" for back in range(value.ndim - len(term) + 1, 0, -1)]
        names = [n for name in term for n in (hidden if name == "..." else [None if name == "_" else name])]
        if len(names) != value.ndim:
            raise ShardwrightError(f"{where}: {' '.join(term)!r} is for a tensor of shape {list(value.shape)}.")
        dims.append(labelled(value, names))
    return dims

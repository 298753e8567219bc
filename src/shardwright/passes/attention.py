"""Undo what models do to attention under export: repeating K and V, and building an S x S mask."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.evaluate import evaluate
from shardwright.graph.ir import CAST, Node, Op, Value, inline, made_by, needed, op_name
from shardwright.graph.model import Graph
from shardwright.layout.layout import Shape
from shardwright.rules.attention import attention
from shardwright.rules.registry import has_rule, is_random
from shardwright.symbols import example

aten = torch.ops.aten
MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt", "eq": "eq", "ne": "ne"}
CONJUNCTIONS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default, aten.mul.Tensor)


def recover_attention(graph: Graph) -> None:
    varying = graph.dependents({*graph.inputs.values(), *graph.buffers.values(), *graph.parameters.values()})
    masks: dict[tuple[Value, int, int], dict[str, Any] | None] = {}
    for node in list(graph.nodes):
        if node.op is not attention:
            continue
        (q, k, v), options = node.args, dict(node.kwargs)
        keys, values = (_unrepeated(_source(x, CAST) or x) for x in (k, v))  # autocast comes after the repeating
        if keys.shape[1] == values.shape[1] != k.shape[1]:
            k, v = _cast_for(graph, node, keys, k.dtype), _cast_for(graph, node, values, v.dtype)
        if options["bias"] is not None:
            mask = options["bias"], q.shape[2], k.shape[2]
            if mask not in masks:
                masks[mask] = _as_terms(graph, varying, *mask)
            options = options | (masks[mask] or {}) | ({"causal": True} if options["causal"] else {})
        node.set_arguments((q, k, v), options)


def _cast_for(graph: Graph, reader: Node, x: Value, dtype: torch.dtype) -> Value:
    if x.dtype == dtype:
        return x
    node = Node(CAST, (x,), {"dtype": dtype}, [Value(x.shape, dtype, x.requires_grad)], reader.module)
    graph.nodes.insert(graph.nodes.index(reader), node)
    return node.result


def _source(value: Value | None, op: Any) -> Value | None:
    return node.operands[0] if (node := made_by(value, op)) else None


def _unrepeated(x: Value) -> Value:
    """See through [B, kv, S, D] -> [B, kv, 1, S, D] -> [B, kv, repeat, S, D] -> [B, kv * repeat, S, D]."""
    spread = _source(x, aten.reshape.default)
    narrow = _source(spread, aten.expand.default)
    grouped = _source(narrow, aten.reshape.default)
    if not (spread and narrow and grouped and grouped.ndim == 4):
        return x
    batch, heads, *rest = grouped.shape
    repeat = x.shape[1] // heads
    expected = [(batch, heads, 1, *rest), (batch, heads, repeat, *rest), (batch, heads * repeat, *rest)]
    return grouped if [narrow.shape, spread.shape, x.shape] == expected else x


def _conjuncts(mask: Value, view: Shape) -> list[tuple[Value, Shape]]:
    """The terms whose conjunction the mask is. Each has a view in four dimensions, which differs by ones alone."""
    node = mask.node
    if node and node.op is aten.reshape.default and _long(node.operands[0].shape) == _long(mask.shape):
        return _conjuncts(node.operands[0], view)
    if node and node.op in (aten.expand.default, *CONJUNCTIONS) and len(node.operands) == (node.op in CONJUNCTIONS) + 1:
        return [term for x in node.operands for term in _conjuncts(x, _operand_view(x, mask, view))]
    return [(mask, view)]


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _operand_view(operand: Value, result: Value, view: Shape) -> Shape:
    sizes = (1,) * (result.ndim - operand.ndim) + operand.shape
    remaining = (size for size, broadcast in zip(sizes, result.shape, strict=True) if broadcast != 1)
    return tuple(1 if size == 1 else next(remaining) for size in view)


def _viewed(graph: Graph, varying: set[Value], value: Value, view: Shape) -> Value:
    if value.shape == view:
        return value
    node = Node(
        aten.reshape.default, (value, view), {}, [Value(view, value.dtype)], value.node.module if value.node else ""
    )
    graph.nodes.insert(graph.nodes.index(value.node) + 1 if value.node else 0, node)
    varying.update(node.results if value in varying else ())
    return node.result


def _is_lower_triangle(term: Value) -> bool:
    source = _source(term, aten.tril.default)
    ones = (
        source and source.node and (source.node.op is aten.ones.default or source.node.get("fill_value") in (1, True))
    )
    return bool(ones and term.node and term.node["diagonal"] == 0)


def _as_terms(graph: Graph, varying: set[Value], mask: Value, queries: int, length: int) -> dict[str, Any] | None:
    """The mask as a conjunction of hidden keys and comparisons between a query's number and a key's, if it is one."""
    if mask.dtype != torch.bool:
        return None

    def holds(fact: Op, *values: Value) -> bool:
        most = (example(mask.shape[0]) + 1) * max(example(queries), example(length))
        are_small = all(example(math.prod(value.shape)) <= most for value in values)
        return are_small and varying.isdisjoint(values) and _assume(graph, fact, values)

    terms: dict[str, Any] = {"bias": None, "keys": None, "rows": (), "cols": (), "relations": ()}
    for term, view in _conjuncts(mask, mask.shape):
        if view[2:] == term.shape[-2:] == (queries, length) and _is_lower_triangle(term):
            terms["causal"] = True
            continue
        if holds(aten.all.default, term):
            continue
        if view[1:] == (1, 1, length) and terms["keys"] is None and term.dtype == torch.bool:
            terms["keys"] = _viewed(graph, varying, term, view)
            continue
        if not term.node or op_name(term.node.op) not in MIRRORED or len(term.node.operands) != 2:
            return None
        row, col = (_viewed(graph, varying, x, _operand_view(x, term, view)) for x in term.node.operands)
        relation = op_name(term.node.op)
        if row.shape[1:] != (1, queries, 1):
            row, col, relation = col, row, MIRRORED[relation]
        if (row.shape[1:], col.shape[1:]) != ((1, queries, 1), (1, 1, length)):
            return None
        if relation == "ge" and holds(_are_positions, row, col):
            terms["causal"] = True
        elif not (relation == "eq" and holds(_all_equal, row, col)):
            for key, item in (("rows", row), ("cols", col), ("relations", relation)):
                terms[key] += (item,)
    return terms


def _are_positions(*vectors: Tensor) -> bool:
    return all(bool((x.flatten(2) == torch.arange(math.prod(x.shape[2:]))).all()) for x in vectors)


def _all_equal(row: Tensor, col: Tensor) -> bool:
    return bool(row.min() == row.max() == col.min() == col.max())


def _assume(graph: Graph, fact: Op, values: tuple[Value, ...]) -> bool:
    """Whether a fact holds of values that depend on no input and aren't random. If so, the graph notes it."""
    nodes = needed(graph.nodes, values)
    if any(is_random(node) or not has_rule(node.op) or not torch_private.schema(node.op) for node in nodes):
        return False
    nodes.append(Node(fact, values, {}, [Value((), torch.bool)]))
    if not evaluate(nodes, graph.constants):
        return False
    graph.assumptions.append(inline(nodes, {constant: constant for constant in graph.constants}, ""))
    return True

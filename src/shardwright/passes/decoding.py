"""Rewrites for a graph that runs once for each token, on one device, while no weight changes.

They leave operators that have no rules, so they come after all others.
"""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Node, Op, Value, made_by, users
from shardwright.graph.model import Graph, parameter
from shardwright.ops.caches import additive, append, attend
from shardwright.ops.fused import stock_operands
from shardwright.ops.isolation import Isolated
from shardwright.rules.attention import attention
from shardwright.rules.experts import GROUPED_PRODUCTS
from shardwright.rules.registry import rules_for
from shardwright.symbols import as_key, example, symbolic_in

aten = torch.ops.aten
LINEAR, RESHAPE = aten.linear.default, aten.reshape.default
IN_PLACE = {aten.index_copy.default: aten.index_copy_.default, aten.index_put.default: aten.index_put_.default}


def _made(nodes: list[Node], op: Op, shape: tuple[int, ...], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Value:
    nodes.append(Node(op, args, kwargs, [Value(shape, dtype)]))
    return nodes[-1].result


def invariants(graph: Graph) -> set[Value]:
    """What is the same for all tokens. A buffer may change between them."""
    found = set(graph.constants)
    for node in graph.nodes:
        has_symbols = symbolic_in((node.args, tuple(node.kwargs.values())))
        if node.op is parameter or (found.issuperset(node.operands) and not has_symbols):
            found.update(node.results)
    return found


def restore_kernels(graph: Graph) -> None:
    """The model's own grouped product, as ours would wait for the device, and dense operands for others' code."""
    nodes = list[Node]()
    for node in graph.nodes:
        name = getattr(node.op, "name", str)()
        is_foreign = not name.startswith("aten::") and node.op not in (parameter, attention)
        if name in GROUPED_PRODUCTS:
            rows = _made(nodes, aten.contiguous.default, node.args[0].shape, node.args[0].dtype, node.args[0])
            node.op = torch_private.grouped_mm if name.startswith("shardwright::") else node.op
            node.set_arguments((rows, *node.args[1:]), node.kwargs)
        elif is_foreign and type(node.op) is not Isolated and rules_for(node.with_numbers(example))[0].opaque:
            copies = [_made(nodes, aten.contiguous.default, x.shape, x.dtype, x) for x in node.operands]
            node.set_arguments(*node.arguments_with(copies))
        nodes.append(node)
    graph.nodes = nodes


def merge_adapters(graph: Graph) -> None:
    """`x W' + s (x A') B'` is `x (W + s B A)'`. In 16 bits that would round most of the update away."""
    fixed, readers, nodes = invariants(graph), users(graph.nodes), list[Node]()
    for node in graph.nodes:
        nodes.append(node)
        if node.op is not aten.add.Tensor or len(node.operands) != 2 or node["alpha"] != 1:
            continue
        base, update = node.operands
        biased, scaled = made_by(base, aten.add.Tensor), made_by(update, aten.mul.Tensor)
        main = made_by(biased.args[0] if biased else base, LINEAR)
        up = made_by(scaled.args[0] if scaled else update, LINEAR)
        down = up and made_by(up.args[0], LINEAR)
        if not (main and up and down and main.args[0] is down.args[0]) or node.result.dtype.itemsize < 4:
            continue
        (x, weight), b, a, scale = main.operands, up.args[1], down.args[1], scaled.args[1] if scaled else 1
        is_usual = type(scale) in (int, float) and {weight, a, b} <= fixed and weight.shape == (b.shape[0], a.shape[-1])
        if is_usual and len(readers[main.result]) == 1 and weight.dtype == node.result.dtype:
            nodes.pop()
            merged = _made(nodes, aten.addmm.default, weight.shape, weight.dtype, weight, b, a, alpha=scale)
            product = _made(nodes, LINEAR, main.result.shape, weight.dtype, x, merged)
            last, args = (biased, (product, *biased.args[1:])) if biased else (main, (x, merged))
            nodes.append(Node(last.op, args, last.kwargs, node.results))
    graph.nodes = nodes


def join_projections(graph: Graph) -> None:
    """Products of one value become one, as each costs a call and small ones don't fill a device."""
    fixed, siblings = invariants(graph), dict[Value, list[Node]]()
    for node in graph.nodes:
        if node.op is LINEAR and node.args[0] not in fixed and node.args[1] in fixed and node.args[1].ndim == 2:
            siblings.setdefault(node.args[0], []).append(node)
    nodes = [node for node in graph.nodes if node.result in fixed]
    for node in (node for node in graph.nodes if node.result not in fixed):
        group = siblings.get(node.args[0], []) if node.op is LINEAR else []
        if len(group) < 2 or node not in group:
            nodes.append(node)
        elif node is group[0]:
            (x, first), weights = node.operands, tuple(each.args[1] for each in group)
            sizes = tuple(weight.shape[0] for weight in weights)
            joined = _made(nodes, aten.cat.default, (sum(sizes), first.shape[1]), first.dtype, weights)
            product = _made(nodes, LINEAR, (*x.shape[:-1], sum(sizes)), first.dtype, x, joined)
            results = [each.result for each in group]
            nodes.append(Node(aten.split_with_sizes.default, (product, sizes, -1), {}, results, packed=True))
    graph.nodes = nodes


def append_in_place(graph: Graph, replaced: set[Value]) -> None:
    """For the inputs whose holders get another tensor in their place, and for caches of a fixed size."""
    waiting, readers = replaced - set(graph.updated()), users(graph.nodes)
    for old, new in zip(graph.updated(), graph.updates.values(), strict=True):
        is_alone = new.node and readers.get(old) == [new.node] and old in graph.inputs.values()
        if new.node and is_alone and new.node.op in IN_PLACE and new.node.args[0] is old and old not in graph.outputs:
            new.node.op = IN_PLACE[new.node.op]
    for node in graph.nodes:
        if node.op is aten.cat.default and len(node.operands) == 2 and (old := node.operands[0]) in waiting:
            new, dim = node.operands[1], node["dim"] % node.result.ndim
            if (old.dtype, old.ndim) == (new.dtype, new.ndim):
                waiting.remove(old)
                node.op = append
                node.set_arguments((old, new, dim), {})


def attend_directly(graph: Graph) -> None:
    """Layers share one bias, which no host reads. A token's heads become queries of the keys that they share."""
    nodes, biases = list[Node](), dict[Hashable, Value]()
    for node in graph.nodes:
        if node.op is not attention:
            nodes.append(node)
            continue
        (q, k, v), made, bias = node.args, functools.partial(_made, nodes), None
        if terms := tuple(node.operands[3:]):
            if (key := (terms, node["relations"], q.dtype)) not in biases:
                shape = tuple(next((x.shape[d] for x in terms if as_key(x.shape[d]) != 1), 1) for d in range(4))
                sides, options = (*node["rows"], *node["cols"]), {"relations": node["relations"], "dtype": q.dtype}
                biases[key] = made(additive, shape, q.dtype, node["bias"], node["keys"], *sides, **options)
            bias = biases[key]
        if node["causal"] or as_key(q.shape[2]) != 1:
            nodes.append(Node(_attend_many, (q, k, v, bias, node["causal"], node["scale"]), {}, node.results))
            continue
        stacked = q.shape[0], k.shape[1], q.shape[1] // k.shape[1]
        if bias and bias.shape[1] != 1:
            shape = bias.shape[0], *stacked[1:], bias.shape[3]
            bias = made(RESHAPE, shape, bias.dtype, bias, shape)
        queries = made(RESHAPE, (*stacked, q.shape[3]), q.dtype, q, (*stacked, q.shape[3]))
        result = made(attend, (*stacked, v.shape[3]), q.dtype, queries, k, v, bias, node["scale"])
        nodes.append(Node(RESHAPE, (result, node.result.shape), {}, node.results))
    graph.nodes = nodes


def _attend_many(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    if causal and bias is not None:
        is_later = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu_(1)
        bias, causal = torch.where(is_later, -torch.inf, bias), False
    q, k, v, bias = stock_operands(q, k, v, bias, causal, 0.0)
    return F.scaled_dot_product_attention(q, k, v, bias, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])

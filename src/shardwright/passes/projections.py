"""Turn a fused projection with sections of unequal size into one projection for each.

Equal sections are a factor, and need nothing. Unequal ones, such as Q with fewer heads of K and V, have no layout that
gives each rank its heads of all three.
"""

import itertools

import torch

from shardwright.graph.ir import Node, Value, users
from shardwright.graph.model import Graph

aten = torch.ops.aten


def separate_projections(graph: Graph) -> None:
    readers, kept = users(graph.nodes), {*graph.outputs, *graph.updates.values()}
    replaced: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op is not aten.linear.default or node.operands[1].ndim != 2 or node.result in kept:
            continue
        fused, bias = _with_bias(node.result, readers)
        sections = [_sections(reader, fused) for reader in readers.get(fused, [])]
        if all(sections) and len({len(span) for cut in sections for _, span in cut}) > 1 and fused not in kept:
            for reader, cut in zip(readers[fused], sections, strict=True):
                replaced[reader] = [new for result, span in cut for new in _project(node, bias, span, result)]
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]


def _with_bias(product: Value, readers: dict[Value, list[Node]]) -> tuple[Value, Value | None]:
    add, *others = readers[product]
    if not others and add.op is aten.add.Tensor and add["alpha"] == 1 and add["self"] is product:
        bias = add["other"]
        if isinstance(bias, Value) and (bias.shape, bias.dtype) == (product.shape[-1:], product.dtype):
            return add.result, bias
    return product, None


def _sections(reader: Node, fused: Value) -> list[tuple[Value, range]]:
    if reader.op is aten.slice.Tensor and reader["dim"] == fused.ndim - 1 and reader["step"] == 1:
        return [(reader.result, range(reader["start"], reader["end"]))]
    if reader.op is aten.split_with_sizes.default and reader["dim"] in (-1, fused.ndim - 1):
        bounds = itertools.pairwise(itertools.accumulate(reader["split_sizes"], initial=0))
        return [(result, range(*span)) for result, span in zip(reader.results, bounds, strict=True)]
    return []


def _project(product: Node, bias: Value | None, span: range, result: Value) -> list[Node]:
    def section(value: Value) -> Node:
        piece = Value((len(span), *value.shape[1:]), value.dtype)
        return Node(aten.slice.Tensor, (value, 0, span.start, span.stop), {}, [piece], product.module)

    weight, unbiased = section(product.operands[1]), Value.like(result) if bias else result
    nodes = [weight, Node(aten.linear.default, (product.operands[0], weight.result), {}, [unbiased], product.module)]
    if bias:
        offset = section(bias)
        nodes += [offset, Node(aten.add.Tensor, (unbiased, offset.result), {}, [result], product.module)]
    return nodes

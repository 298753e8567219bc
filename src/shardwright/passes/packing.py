"""Run a region on a list of tokens: one row of them, gathered where values enter it and spread where they leave."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.graph.evaluate import evaluate
from shardwright.graph.ir import Node, Op, Value, needed
from shardwright.layout.layout import Shape
from shardwright.ops.token_map import TokenMap, token_map
from shardwright.passes.tokens import Dims, Region
from shardwright.rules.attention import attention
from shardwright.symbols import Numbers

aten = torch.ops.aten


def mapper(region: Region) -> Callable[[Mapping[Value, Tensor], Numbers], tuple[TokenMap, int]]:
    """From a call's sources, to its map and the number of tokens that attention shows. It waits for the device once."""
    contents = region.contents or []

    def make(read: Tensor | None, shown: Tensor, *values: Tensor) -> tuple[TokenMap, int]:
        tokens = shown.shape
        parts = [
            _tokens_first(x, dims).reshape(*tokens, -1).double() for x, (_, dims) in zip(values, contents, strict=True)
        ]
        flags = np.ones(tokens, bool) if read is None else read.numpy()
        together = torch.cat(parts, 2).numpy() if parts else None
        return token_map(flags, shown.numpy(), region.is_causal, together), int(shown.sum())

    last = Node(make, (region.read, region.shown, *(value for value, _ in contents)), {}, [Value((), torch.int64)])
    nodes = needed([*region.graph.nodes, *region.flags.nodes, last], last.results)
    sources = list(dict.fromkeys(value for node in nodes for value in node.operands if not value.node))
    return lambda given, numbers: evaluate(nodes, {value: given[value].cpu() for value in sources}, numbers)


def _tokens_first(x: Tensor, dims: Dims) -> Tensor:
    return x.permute(_order(x.ndim, dims))


def _order(ndim: int, dims: Dims) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*(dim for dim in dims if dim is not None), *range(ndim))))


def pack(region: Region, count: int) -> list[Value]:
    """Changes the graph. Returns its new inputs, which are the parts of a TokenMap of `count` tokens."""
    graph, packer = region.graph, _Packer(region, count)
    for node in graph.nodes:
        packer.add(node)
    graph.nodes = packer.nodes
    graph.inputs |= {value.name: value for value in packer.map}
    graph.drop_dead_nodes()
    return packer.map


class _Packer:
    def __init__(self, region: Region, count: int) -> None:
        self._region, self._count, self.nodes = region, count, list[Node]()
        shapes = (count,), (count,), (1, 1, 1, count), (math.prod(region.tokens),)
        self.map = [
            Value(s, torch.int64, name=f"token map: {n}") for s, n in zip(shapes, TokenMap._fields, strict=True)
        ]
        self._places, self._columns, self._ends, self._slots = self.map
        self._packed: dict[tuple[Value, Dims], Value] = {}

    def add(self, node: Node) -> None:
        if not (own := self._region.nodes.get(node)):
            self.nodes.append(node)
            return
        operands = [self._entered(x, own[i]) if i in own else x for i, x in enumerate(node.operands)]
        wholes = [(x, own[index]) for index, x in enumerate(node.results, len(operands))]
        results = [Value(self._shape(x, dims), x.dtype, x.requires_grad) for x, dims in wholes]
        args, kwargs = node.arguments_with(operands)
        if node.op in (aten.reshape.default, aten.expand.default):
            args = args[0], results[0].shape
        kwargs |= {"ends": self._ends} if node.op is attention else {}
        self.nodes.append(Node(node.op, args, kwargs, results, node.module, node.packed))
        for (whole, dims), result in zip(wholes, results, strict=True):
            self._packed[whole, dims] = result
            self._gather(result, dims, self._slots, whole, node.module)  # which is dead unless something reads it

    def _entered(self, x: Value, dims: Dims) -> Value:
        if (x, dims) not in self._packed:
            result = self._packed[x, dims] = Value(self._shape(x, dims), x.dtype, x.requires_grad)
            index = self._columns if dims.rows is None else self._places
            self._gather(x, dims, index, result, x.node.module if x.node else "")
        return self._packed[x, dims]

    def _shape(self, x: Value, dims: Dims) -> Shape:
        return tuple(self._count if d == dims.positions else 1 if d == dims.rows else n for d, n in enumerate(x.shape))

    def _gather(self, x: Value, dims: Dims, index: Value, result: Value, module: str) -> None:
        """Its transpose is a sum, so the gradients of a prefix's copies add up."""
        order, count = _order(x.ndim, dims), len(set(dims) - {None})
        before, after = (tuple(each.shape[dim] for dim in order) for each in (x, result))
        flat, rest = (math.prod(before[:count]), *before[count:]), before[count:]
        is_in_order = order == tuple(range(x.ndim))
        steps: list[tuple[Op, Shape, Any]] = [
            *[(aten.permute.default, before, (order,))] * (not is_in_order),
            *[(aten.reshape.default, flat, (flat,))] * (count > 1),
            (aten.index_select.default, (*index.shape, *rest), (0, index)),
            *[(aten.reshape.default, after, (after,))] * (count > 1),
            *[(aten.permute.default, result.shape, (tuple(map(order.index, range(x.ndim))),))] * (not is_in_order),
        ]
        for step in steps:
            op, shape, args = step
            made = result if step is steps[-1] else Value(shape, x.dtype, x.requires_grad)
            self.nodes.append(Node(op, (x, *args), {}, [made], module))
            x = made

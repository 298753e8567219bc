"""Run a region on a list of tokens: one row of them, gathered where values enter it and spread where they leave."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.graph.evaluate import evaluate
from shardwright.graph.ir import Node, Op, Value, needed
from shardwright.graph.model import Graph
from shardwright.layout.layout import Shape
from shardwright.ops.token_map import TokenMap, token_map
from shardwright.passes.tokens import Dims, Region, Tensors, may_gain
from shardwright.rules.attention import attention
from shardwright.symbols import Numbers, example

aten = torch.ops.aten


def mapper(region: Region) -> Callable[[Mapping[Value, Tensor], Numbers], tuple[TokenMap, int]]:
    """From a call's sources, to its map and the number of tokens that attention shows. It waits for the device."""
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


def density(graph: Graph, given: Mapping[Value, Tensor]) -> float:
    """The share of the arithmetic that the map of a call with these sources leaves, to the nearest twentieth."""
    if not may_gain(graph) or any(given[x].is_meta for x in graph.callers_tensors()):
        return 1.0
    if not (region := Region(graph)).share:
        return 1.0
    found, _ = mapper(region)(given, example)
    return max(1, round(20 * (1 - region.share * (1 - len(found.places) / len(found.slots))))) / 20


def _tokens_first(x: Tensor, dims: Dims) -> Tensor:
    return x.permute(_order(x.ndim, dims))


def _order(ndim: int, dims: Dims) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*(dim for dim in dims if dim is not None), *range(ndim))))


def pack(region: Region, count: int, keys: int) -> "Packer":
    """Changes the graph, whose new inputs are the parts of a TokenMap of `count` tokens. `ends` has `keys`."""
    packer = Packer(region, count, keys)
    packer.rewrite(region.graph)
    region.graph.inputs |= {value.name: value for value in packer.map}
    return packer


class Relisting:
    """Gives some nodes another list of `count` tokens. A subclass says how values get into it, and out."""

    def __init__(self, nodes: Mapping[Node, Tensors], count: int) -> None:
        self._given, self.count, self.nodes = nodes, count, list[Node]()
        self._listed: dict[tuple[Value, Dims], Value] = {}
        self.dims: dict[Value, Dims] = {}  # of the values that have the new list
        self.made: dict[Node, Tensors] = {}  # and the nodes

    def enter(self, x: Value, dims: Dims, result: Value, module: str) -> None:
        raise NotImplementedError

    def leave(self, x: Value, dims: Dims, result: Value, module: str) -> None:
        raise NotImplementedError

    def attending(self, args: tuple[Any, ...], kwargs: dict[str, Any], module: str) -> Any:
        """Attention's arguments, on the new list."""
        raise NotImplementedError

    def rewrite(self, graph: Graph) -> None:
        for node in graph.nodes:
            if own := self._given.get(node):
                self._add(node, own)
            else:
                self.nodes.append(node)
        graph.nodes = self.nodes
        graph.drop_dead_nodes()

    def shape(self, x: Value, dims: Dims, count: int) -> Shape:
        return tuple(count if d == dims.positions else 1 if d == dims.rows else n for d, n in enumerate(x.shape))

    def _add(self, node: Node, own: Tensors) -> None:
        operands = [self._entered(x, own[i]) if i in own else x for i, x in enumerate(node.operands)]
        wholes = [(x, own[index]) for index, x in enumerate(node.results, len(operands))]
        results = [self._new(*whole) for whole in wholes]
        args, kwargs = node.arguments_with(operands)
        if node.op in (aten.reshape.default, aten.expand.default):
            args = args[0], results[0].shape
        if node.op is attention:
            args, kwargs = self.attending(args, kwargs, node.module)
        self.nodes.append(new := Node(node.op, args, kwargs, results, node.module, node.packed))
        self.made[new] = {i: self.dims[x] for i, x in enumerate((*new.operands, *results)) if x in self.dims}
        for (whole, dims), result in zip(wholes, results, strict=True):
            self.leave(result, dims, whole, node.module)  # which is dead unless something reads it

    def _entered(self, x: Value, dims: Dims) -> Value:
        if (x, dims) not in self._listed:
            self.enter(x, dims, self._new(x, dims), x.node.module if x.node else "")
        return self._listed[x, dims]

    def _new(self, x: Value, dims: Dims) -> Value:
        result = self._listed[x, dims] = Value(self.shape(x, dims, self.count), x.dtype, x.requires_grad)
        self.dims[result] = dims
        return result


class Packer(Relisting):
    def __init__(self, region: Region, count: int, keys: int) -> None:
        super().__init__(region.nodes, count)
        shapes = (count,), (count,), (1, 1, 1, keys), (math.prod(region.tokens),)
        self.map = [
            Value(s, torch.int64, name=f"token map: {n}") for s, n in zip(shapes, TokenMap._fields, strict=True)
        ]
        self._places, self._columns, self._ends, self._slots = self.map

    def enter(self, x: Value, dims: Dims, result: Value, module: str) -> None:
        self._gather(x, dims, self._columns if dims.rows is None else self._places, result, module)

    def leave(self, x: Value, dims: Dims, result: Value, module: str) -> None:
        self._gather(x, dims, self._slots, result, module)

    def attending(self, args: tuple[Any, ...], kwargs: dict[str, Any], module: str) -> Any:
        return args, kwargs | {"ends": self._ends}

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

"""Stretches of a graph whose shapes depend on data, such as `x[mask].sum()`. Each becomes one replicated operator."""

from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Node, Op, Value
from shardwright.symbols import symbolic_in, with_numbers

Binding = tuple[Any, int, int | None]  # a symbol, the result that gives its value, and the dimension if it is a size


class DynamicRegions:
    def __init__(self) -> None:
        self._bindings: dict[Node, list[Binding]] = {}  # of the nodes whose results depend on data, in order
        self._makers: dict[Any, Node] = {}  # of each symbol

    def is_dynamic(self, value: Value) -> bool:
        return value.node in self._bindings

    def touches(self, node: Node) -> bool:
        return bool(self._bindings) and bool(self._sources(node))

    def absorb(self, node: Node, number: Any) -> Node | None:
        """The node itself; or the region that it ends, as its shape is known again; or None if it is inside one."""
        sizes = [(n, i, dim) for i, result in enumerate(node.results) for dim, n in enumerate(result.shape)]
        unknown = [entry for entry in [*sizes, (number, 0, None)] if torch_private.is_from_data(entry[0])]
        if not unknown:
            return self._region(node) if self.touches(node) else node
        if torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ()):
            # Two regions that share the draw would each make their own.
            raise Unsupported("it draws random numbers in a shape that depends on data", node.module)
        self._bindings[node] = []
        for size, index, dim in unknown:
            expression = torch_private.expression_as_made(size)
            for symbol in expression.free_symbols - self._makers.keys():
                if expression == symbol or (dim is None and len(expression.free_symbols) == 1):
                    self._makers[symbol] = node
                    self._bindings[node].append((symbol, index, dim))
        return None

    def _sources(self, node: Node) -> list[Node]:
        sources = [value.node for value in node.operands if value.node and value.node in self._bindings]
        for number in filter(torch_private.is_from_data, _numbers(node)):
            sources += [
                self._makers[s] for s in torch_private.expression_as_made(number).free_symbols & set(self._makers)
            ]
        return sources

    def _region(self, end: Node) -> Node:
        inside, frontier = set[Node](), self._sources(end)
        while frontier:
            if (node := frontier.pop()) not in inside:
                inside.add(node)
                frontier += self._sources(node)
        steps = [*((node, bound) for node, bound in self._bindings.items() if node in inside), (end, [])]
        for number in (number for node, _ in steps for number in _numbers(node)):
            if not torch_private.expression_as_made(number).free_symbols <= self._makers.keys():
                raise Unsupported("it mixes a size that depends on data with others", end.module)
        operands = list(dict.fromkeys(v for node, _ in steps for v in node.operands if v.node not in inside))
        return Node(_interpreter(steps, operands), operands, {}, end.results, end.module, end.packed)


def _numbers(node: Node) -> list[Any]:
    return symbolic_in((node.args, tuple(node.kwargs.values())))


def _interpreter(steps: list[tuple[Node, list[Binding]]], operands: list[Value]) -> Op:
    def data_dependent(*tensors: Tensor) -> Any:
        values, known = dict[Value, Any](zip(operands, tensors, strict=True)), dict[Any, Any]()
        for node, bindings in steps:
            args, kwargs = node.arguments(values.__getitem__)
            args, options = with_numbers((args, tuple(kwargs.items())), lambda n: torch_private.number_at(n, known))
            args, kwargs = torch_private.tree_map_only(torch.device, lambda _: tensors[0].device, (args, dict(options)))
            returned = node.op(*args, **kwargs)
            results = returned if node.packed else [returned]
            values.update(zip(node.results, results, strict=True))
            known.update({s: results[i] + 0 if dim is None else results[i].shape[dim] for s, i, dim in bindings})
        return returned

    return data_dependent

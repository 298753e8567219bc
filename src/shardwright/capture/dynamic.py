"""Stretches of a graph whose shapes depend on data, such as `x[mask].sum()`. Each becomes one replicated operator."""

from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Node, Op, Value, users
from shardwright.rules.selections import Code, data_dependent
from shardwright.symbols import symbolic_in, with_numbers

aten = torch.ops.aten
Binding = tuple[Any, int, int | None]  # a symbol, the result that gives its value, and the dimension if it is a size
LIKE_A_TYPE = (
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
)  # they read no more of their tensor


class DynamicRegions:
    def __init__(self, nodes: list[Node]) -> None:
        """`nodes` is the graph so far."""
        self._nodes, self._ends = nodes, dict[Node, list[Node]]()  # of each region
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
        if not unknown and node.op in LIKE_A_TYPE:
            node.set_arguments((Value((), node.result.dtype), *node.args[1:]), node.kwargs)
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

    def _inside(self, ends: list[Node]) -> set[Node]:
        inside, frontier = set[Node](), [source for end in ends for source in self._sources(end)]
        while frontier:
            if (node := frontier.pop()) not in inside:
                inside.add(node)
                frontier += self._sources(node)
        return inside

    def _region(self, end: Node) -> Node:
        """It takes the last region in, if the two have work in common and nothing has read that one yet."""
        ends, last = [end], next(reversed(self._ends), None)
        if last and not self._inside(self._ends[last]).isdisjoint(self._inside(ends)):
            later = (*self._nodes[self._nodes.index(last) :], *self._inside(ends), end)
            if not any(value.node is last for node in later for value in node.operands):
                self._nodes.remove(last)
                ends = [*self._ends.pop(last), end]
        inside = self._inside(ends)
        steps = [*((node, bound) for node, bound in self._bindings.items() if node in inside), *((x, []) for x in ends)]
        for number in (number for node, _ in steps for number in _numbers(node)):
            if not torch_private.expression_as_made(number).free_symbols <= self._makers.keys():
                raise Unsupported("it mixes a size that depends on data with others", end.module)
        readers = {v: found for v, found in users(node for node, _ in steps).items() if v.node not in inside}
        operands, results = list(readers), [result for each in ends for result in each.results]
        masks = {
            i: operands.index(mask) for i, x in enumerate(operands) if (mask := _only_mask(x, readers[x])) in readers
        }
        code = Code(_interpreter(steps, operands, results), masks)
        self._ends[region := Node(data_dependent, operands, {"code": code}, results, end.module, packed=True)] = ends
        return region


def _only_mask(x: Value, readers: list[Node]) -> Any:
    """That selects all that is read of it."""
    indices: list[Any] = [
        node.args[1] if node.op is aten.index.Tensor and node.args[0] is x else () for node in readers
    ]
    first, *others = indices
    is_mask = len(first) == 1 and first[0] and first[0].dtype == torch.bool
    return first[0] if is_mask and all(other == first for other in others) else None


def _numbers(node: Node) -> list[Any]:
    return symbolic_in((node.args, tuple(node.kwargs.values())))


def _interpreter(steps: list[tuple[Node, list[Binding]]], operands: list[Value], outputs: list[Value]) -> Op:
    def run(*tensors: Tensor) -> Any:
        values, known = dict[Value, Any](zip(operands, tensors, strict=True)), dict[Any, Any]()
        for node, bindings in steps:
            args, kwargs = node.arguments(values.__getitem__)
            args, options = with_numbers((args, tuple(kwargs.items())), lambda n: torch_private.number_at(n, known))
            args, kwargs = torch_private.tree_map_only(torch.device, lambda _: tensors[0].device, (args, dict(options)))
            returned = node.op(*args, **kwargs)
            results = returned if node.packed else [returned]
            values.update(zip(node.results, results, strict=True))
            known.update({s: results[i] + 0 if dim is None else results[i].shape[dim] for s, i, dim in bindings})
        return [values[output] for output in outputs]

    return run

"""Recover a mixture of experts from how it is run: sort by expert, two grouped products, unsort, and a weighted sum.

Between the sort and the unsort each row depends only on its token and its expert, which no single operator shows.
"""

from typing import Any, NamedTuple

import torch

from shardwright.graph.ir import CAST, Node, Value, is_elementwise, made_by
from shardwright.graph.model import Graph
from shardwright.ops.experts import Activation, Slot
from shardwright.rules.experts import GROUPED_PRODUCTS, mixture
from shardwright.rules.registry import is_random
from shardwright.symbols import symbolic_in

aten = torch.ops.aten
RESHAPE = aten.reshape.default
DIVISIONS = (aten.floor_divide.default, aten.floor_divide.Scalar)


class _Unlike(Exception):
    """The graph does something else here, and stays as it is."""


class Layer(NamedTuple):
    rows: Value
    table: Value
    bias: Value | None
    transposed: bool


def recover_experts(graph: Graph) -> None:
    replaced: dict[Node, list[Node]] = {}
    has_products = any(map(_is_grouped, graph.nodes))
    for node in graph.nodes if has_products else ():
        if node.op is aten.sum.dim_IntList and node.operands[0].ndim == 3 and node["dim"] in ((1,), (-2,)):
            try:
                replaced[node] = _mixture(node)
            except _Unlike:
                continue
    graph.nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]


def _expect(condition: object) -> None:
    if not condition:
        raise _Unlike


def _expected(value: Any, *ops: Any) -> Node:
    _expect(made_by(value, *ops))
    return value.node


def _under(value: Value, op: Any) -> Value:
    while value.node and value.node.op is op:
        value = value.node.operands[0]
    return value


def _is_grouped(node: Node | None) -> bool:
    name = getattr(node and node.op, "name", str)
    return node is not None and callable(name) and name() in GROUPED_PRODUCTS


def _looked_up(value: Value) -> tuple[Value, Value]:
    """The table and the index of `table[index]`."""
    node = _expected(value, aten.index.Tensor, aten.index_select.default)
    is_by_row = node["dim"] == 0 if node.op is aten.index_select.default else len(node["indices"]) == 1
    _expect(is_by_row and node.operands[1].ndim == 1 and node.operands[1].dtype == torch.int64)
    return node.operands[0], node.operands[1]


def _scaled(value: Value) -> tuple[Value, Value]:
    """Rows, and the column that multiplies them, without its reshapes."""
    operands = _expected(value, aten.mul.Tensor).operands
    _expect(len(operands) == 2)
    rows, column = operands if operands[0].shape == value.shape else operands[::-1]
    _expect(rows.shape == value.shape and column.shape == (*value.shape[:-1], 1))
    return rows, _under(column, RESHAPE)


def _unsorted(value: Value) -> tuple[Value, Node]:
    """The sorted rows of which this is the first order, and the sort."""
    if made_by(value, aten.index_copy.default):
        copy = _expected(value, aten.index_copy.default)
        _expect(copy["dim"] == 0)
        rows, order = copy["source"], copy["index"]
    else:
        rows, inverse = _looked_up(value)
        maker = _expected(inverse, aten.index_put.default, aten.argsort.default)
        order = maker.operands[0 if maker.op is aten.argsort.default else 1]
        counting = made_by(maker.get("values"), aten.arange.default) and not maker["accumulate"]
        _expect(not maker["descending"] if maker.op is aten.argsort.default else counting)
    sort = _expected(order, aten.sort.default, aten.sort.stable)
    _expect(order is sort.results[1] and order.ndim == 1 and not sort["descending"] and rows.shape == value.shape)
    return rows, sort


def _layer(value: Value, sort: Node) -> Layer:
    """A grouped product whose groups are the sorted experts, and any bias that is looked up by them."""
    bias = None
    if made_by(value, aten.add.Tensor):
        add = _expected(value, aten.add.Tensor)
        _expect(len(add.operands) == 2 and add["alpha"] == 1)
        value, (bias, index) = add.operands[0], _looked_up(add.operands[1])
        _expect(index is sort.results[0] and bias.dtype == value.dtype and bias.shape[1:] == value.shape[1:])
    _expect(_is_grouped(value.node) and value.node and [v.ndim for v in value.node.operands] == [2, 3, 1])
    rows, table, ends = value.node.operands  # type: ignore[union-attr]
    counts = _expected(_under(_expected(_under(ends, CAST), aten.cumsum.default).operands[0], CAST), aten.histc.default)
    experts = table.shape[0]
    _expect((counts["bins"], counts["min"], counts["max"]) == (experts, 0, experts - 1) and value.dtype == table.dtype)
    _expect(_under(counts.operands[0], CAST) in (sort.results[0], sort.operands[0]))
    _expect(bias is None or bias.shape[0] == experts)
    if table.node and table.node.op is aten.permute.default and table.node["dims"] == (0, 2, 1):
        return Layer(rows, table.node.operands[0], bias, True)
    return Layer(rows, table, bias, False)


def _section(value: Value) -> tuple[Value, int, int, bool]:
    """The tensor of which this is one of equal sections: which one, of how many, and whether they interleave."""
    if not made_by(value, aten.split_with_sizes.default, aten.slice.Tensor):
        return value, 0, 1, False
    node = _expected(value, aten.split_with_sizes.default, aten.slice.Tensor)
    _expect(value.ndim == 2)
    whole, width = node.operands[0], value.shape[1]
    _expect(node["dim"] in (1, -1) and width and whole.shape[1] % width == 0)
    count = whole.shape[1] // width
    if node.op is aten.split_with_sizes.default:
        _expect(len(set(node["split_sizes"])) == 1)
        return whole, node.results.index(value), count, False
    if node["step"] == 1:
        _expect(node["start"] % width == 0)
        return whole, node["start"] // width, count, False
    _expect(node["step"] == count and node["start"] < count)
    return whole, node["start"], count, True


def _activation(active: Value) -> tuple[Value, Activation]:
    """The first layer's result, and what is done to it."""
    steps: dict[Node, None] = {}
    sections: dict[Value, tuple[Value, int, int, bool]] = {}

    def visit(value: Value) -> None:
        node = value.node
        is_layer = made_by(value, aten.add.Tensor) and _is_grouped(node.operands[0].node)  # type: ignore[union-attr]
        if node is None or is_layer or not is_elementwise(node):
            sections[value] = _section(value)
        elif node not in steps:
            has_numbers_only = not symbolic_in(tuple(arg for arg in node.args if not isinstance(arg, Value)))
            _expect(has_numbers_only and not node.packed and not is_random(node) and "device" not in node.kwargs)
            _expect([arg for arg in node.args if isinstance(arg, Value)] == node.operands)
            for operand in node.operands:
                visit(operand)
            steps[node] = None

    visit(active)
    (hidden, count, interleaved), *others = {(whole, n, mixed) for whole, _, n, mixed in sections.values()}
    _expect(not others and (steps or count == 1))
    slots = {value: Slot(index) for value, (_, index, _, _) in sections.items()}
    slots |= {node.result: Slot(count + index) for index, node in enumerate(steps)}
    calls = tuple((node.op, node.arguments(slots.__getitem__)[0], tuple(node.kwargs.items())) for node in steps)
    return hidden, Activation(count, interleaved, calls)


def _mixture(total: Node) -> list[Node]:
    weighted, nodes = total.operands[0], []
    count, top, _ = weighted.shape
    _expect(not total["keepdim"] and total.result.dtype == weighted.dtype)
    if made_by(weighted, RESHAPE):  # the gates were applied while the rows were sorted
        scaled, sort = _unsorted(_under(weighted, RESHAPE))
        rows, column = _scaled(scaled)
        gates, order = _looked_up(column)
        _expect(order is sort.results[1])
    else:
        unsorted, gates = _scaled(weighted)
        rows, sort = _unsorted(_under(unsorted, RESHAPE))
    second = _layer(rows, sort)
    hidden, activation = _activation(second.rows)
    first = _layer(hidden, sort)
    x, token = _looked_up(first.rows.node.operands[0] if made_by(first.rows, CAST) else first.rows)  # type: ignore[union-attr]
    division = _expected(token, *DIVISIONS) if token is not sort.results[1] else None
    _expect(division.args == (sort.results[1], top) if division else top == 1)
    chosen, gates = _under(sort.operands[0], RESHAPE), _under(gates, RESHAPE)
    _expect(x.shape[0] == count and rows.shape == (count * top, weighted.shape[2]))
    _expect(chosen.dtype == torch.int64 and gates.dtype.is_floating_point and first.table.dtype == second.table.dtype)

    def made(op: Any, value: Value, like: Value, *args: Any, **options: Any) -> Value:
        if (value.shape, value.dtype) != (like.shape, like.dtype):
            nodes.append(Node(op, (value, *args), options, [like], total.module))
            return like
        return value

    x = made(CAST, x, Value(x.shape, first.table.dtype), dtype=first.table.dtype)
    chosen, gates = (made(RESHAPE, v, Value((count, top), v.dtype), (count, top)) for v in (chosen, gates))
    args = first.table, x, second.table, chosen, gates, first.bias, second.bias
    options = {"activation": activation, "transposed": (first.transposed, second.transposed)}
    return [*nodes, Node(mixture, args, options, total.results, total.module)]

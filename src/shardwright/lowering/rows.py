"""Products over some of their rows. The shapes that their steps are given are those of all rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Op, Value
from shardwright.layout.layout import Shape
from shardwright.lowering.local import LocalCode
from shardwright.ops.host import on_host, places

aten = torch.ops.aten
MOST_LIVE = 0.85  # of the rows, beyond which copying them costs more than the others' arithmetic


def live_rows(flags: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor | None]:
    """For each of the flags, or nothing if nearly all are set. The `others` share its one wait for the device."""
    copies = zip(on_host(*flags, *others), flags, strict=False)
    return [places(copy, x.device) if copy.sum() < MOST_LIVE * copy.size else None for copy, x in copies]


def probed_rows(grad: Tensor, real: Tensor, real_rows: Tensor | None) -> list[Tensor | None]:
    """Those with a gradient, alone and with the real tokens. Only a padded batch is worth a wait for the device."""
    if real_rows is None:
        return [None, None]
    counted = grad.any(-1)
    return live_rows([counted, counted | real], [])


def at_least_one(rows: Tensor | None) -> Tensor | None:
    return rows if rows is None or len(rows) else rows.new_zeros(1)


def take_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x.flatten(0, -2) if rows is None else x.flatten(0, -2).index_select(0, rows)


def put_rows(x: Tensor, rows: Tensor | None, shape: Shape, repeats: bool = False) -> Tensor:
    """The other rows are zeros, or if it `repeats`, the first again."""
    if rows is None:
        return x.view(shape)
    whole = x[0].expand(shape).clone(memory_format=torch.contiguous_format) if repeats else x.new_zeros(shape)
    whole.view(-1, shape[-1]).index_copy_(0, rows, x)
    return whole


class _Product:
    def __init__(self, code: LocalCode, node: Node) -> None:
        self.x, self.weight = code.operands
        self.is_linear, self.steps = node.op is aten.linear.default, list[Node]()

    def call(self, op: Op, shape: Shape, *args: Any, dtype: torch.dtype | None = None) -> Value:
        self.steps.append(Node(op, args, {}, [Value(shape, dtype or self.x.dtype)]))
        return self.steps[-1].result

    def taken(self, value: Value, rows: Value) -> Value:
        return self.call(take_rows, (math.prod(value.shape[:-1]), value.shape[-1]), value, rows)

    def turned(self, matrix: Value) -> Value:
        return self.call(aten.t.default, matrix.shape[::-1], matrix)

    def times(self, left: Value, right: Value) -> Value:
        return self.call(aten.mm.default, (left.shape[0], right.shape[1]), left, right)


def _multiplies(steps: list[Node]) -> bool:
    """The code for an empty shard doesn't."""
    return any(step.op is aten.mm.default for step in steps)


def forward_over(rows: Value, code: LocalCode, node: Node) -> LocalCode:
    """The others get a real row's result. Later operators might turn zeros into NaN, which no mask would hide."""
    if code.kept or not _multiplies(code.forward):
        return code
    product, shape = _Product(code, node), code.results[0].shape
    rows = product.call(at_least_one, rows.shape, rows, dtype=rows.dtype)
    weight = product.turned(product.weight) if product.is_linear else product.weight
    result = product.call(put_rows, shape, product.times(product.taken(product.x, rows), weight), rows, shape, True)
    return replace(code, forward=product.steps, results=[result])


def backward_over(rows: Value, code: LocalCode, node: Node) -> LocalCode:
    if not (seed := code.seeds[0]) or not _multiplies(code.backward):
        return code
    product, (x, weight) = _Product(code, node), code.operands
    grad, inputs = product.taken(seed, rows), product.taken(x, rows)
    of_x = product.times(grad, weight if product.is_linear else product.turned(weight))
    left, right = (grad, inputs) if product.is_linear else (inputs, grad)
    made = product.call(put_rows, x.shape, of_x, rows, x.shape), product.times(product.turned(left), right)
    gradients = [new if old else None for new, old in zip(made, code.gradients, strict=True)]
    return replace(code, backward=product.steps, gradients=gradients)

"""Products over some of their rows. The shapes that their steps are given are those of all rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardwright.graph.ir import Node, Steps, Value, as_rows
from shardwright.layout.layout import Shape
from shardwright.lowering.local import LocalCode
from shardwright.ops.host import on_host, places
from shardwright.ops.travel import journey_of

aten = torch.ops.aten
MOST_LIVE = 0.85  # of the rows, beyond which copying them costs more than the others' arithmetic


def live_rows(flags: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor | None]:
    """For each of the flags, or nothing if nearly all are set. The `others` share its one wait for the device."""
    copies = zip(on_host(*flags, *others), flags, strict=False)
    return [_if_few(copy, x.device) for copy, x in copies]


def _if_few(flags: np.ndarray, device: torch.device) -> Tensor | None:
    return places(flags, device) if flags.sum() < MOST_LIVE * flags.size else None


def probed_rows(grad: Tensor, real: Tensor, real_rows: Tensor | None) -> list[Tensor | None]:
    """Those with a gradient, alone and with the real tokens. Only a padded batch is worth a wait for the device."""
    if real_rows is None:
        return [None, None]
    counted = grad.any(-1)
    return live_rows([counted, counted | real], [])


def probed_list(grad: Tensor, ends: Tensor, *tickets: Tensor) -> list[Tensor | None]:
    """Of a list of causal trees: the tokens with a gradient, alone and with their ancestors."""
    counted, limits = (x.ravel() for x in on_host(grad.any(-1), ends))
    by_key = np.zeros(len(limits), int)
    by_key[limits > 0] = counted
    upto = np.append(0, by_key.cumsum())
    seen = (upto[np.abs(limits).astype(int)] > upto[:-1])[limits > 0]
    for ticket in tickets:  # whose descendants may have a gradient elsewhere
        seen |= journey_of(ticket).lent()
    return [_if_few(flags, grad.device) for flags in (counted, seen)]


def take_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x.flatten(0, -2) if rows is None else x.flatten(0, -2).index_select(0, rows)


def put_rows(x: Tensor, rows: Tensor | None, shape: Shape) -> Tensor:
    """Among zeros."""
    return x.view(shape) if rows is None else _among(x.new_zeros(shape), x, rows)


def put_results(x: Tensor, rows: Tensor | None, shape: Shape) -> Tensor:
    """Among stand-ins, which only total operators read. They vary, as a norm in 16 bits may lose its epsilon."""
    if rows is None:
        return x.view(shape)
    filler = torch.linspace(0.25, 0.75, shape[-1], dtype=x.dtype, device=x.device)
    return _among(x.new_empty(shape).copy_(filler), x, rows)


def _among(whole: Tensor, x: Tensor, rows: Tensor) -> Tensor:
    whole.view(-1, whole.shape[-1]).index_copy_(0, rows, x)
    return whole


class _Product(Steps):
    def taken(self, value: Value, rows: Value) -> Value:
        return self.one(as_rows(value), take_rows, value, rows)

    def turned(self, matrix: Value) -> Value:
        return self.one(Value(matrix.shape[::-1], matrix.dtype), aten.t.default, matrix)

    def times(self, left: Value, right: Value) -> Value:
        return self.one(Value((left.shape[0], right.shape[1]), left.dtype), aten.mm.default, left, right)


def _multiplies(steps: list[Node]) -> bool:
    """The code for an empty shard doesn't."""
    return any(step.op is aten.mm.default for step in steps)


def forward_over(rows: Value, code: LocalCode, node: Node) -> LocalCode:
    if code.kept or not _multiplies(code.forward):  # these steps would not make what backward keeps
        return code
    product, (x, weight), (whole,) = _Product(), code.operands, code.results
    weight = product.turned(weight) if node.op is aten.linear.default else weight
    result = product.one(whole, put_results, product.times(product.taken(x, rows), weight), rows, whole.shape)
    return replace(code, forward=product.nodes, results=[result])


def backward_over(rows: Value, code: LocalCode, node: Node) -> LocalCode:
    if not (seed := code.seeds[0]) or not _multiplies(code.backward):
        return code
    product, (x, weight), is_linear = _Product(), code.operands, node.op is aten.linear.default
    grad, inputs = product.taken(seed, rows), product.taken(x, rows)
    of_x = product.times(grad, weight if is_linear else product.turned(weight))
    left, right = (grad, inputs) if is_linear else (inputs, grad)
    made = product.one(x, put_rows, of_x, rows, x.shape), product.times(product.turned(left), right)
    gradients = [new if old else None for new, old in zip(made, code.gradients, strict=True)]
    return replace(code, backward=product.nodes, gradients=gradients)

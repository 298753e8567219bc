"""Tokens that no loss depends on, such as padding, have no gradient. Backward's products leave them out.

Forward computes them all the same, as the logits at those places may yet be read.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Op, Value
from shardwright.graph.model import is_loss
from shardwright.layout.layout import REPLICATED, Layout, Shape, Split
from shardwright.lowering.local import LocalCode
from shardwright.lowering.solution import Solution
from shardwright.ops.host import on_host, places
from shardwright.rules.attention import attention
from shardwright.rules.losses import head_loss
from shardwright.rules.registry import rules_for

aten = torch.ops.aten
MOST_LIVE = 0.85  # of the rows, beyond which copying them costs more than the others' arithmetic


class Live(NamedTuple):
    """A value's gradient is zero at the tokens for which none of the masks is true."""

    tokens: Shape
    dims: tuple[int, ...]  # of the value, that the tokens lie along
    masks: frozenset[Value]


class Padding:
    """Holds while gradients come from losses alone."""

    def __init__(self, solution: Solution) -> None:
        self._solution, self._made = solution, dict[Any, Value]()
        self.products: dict[Node, tuple[Value, Layout]] = {}  # for each, a flag for every row, and how it is split
        if not any(node.op is attention and node["keys"] for node in solution.strategies):
            return
        found: dict[Value, Live | None] = {output: None for output in solution.graph.outputs if is_loss(output)}
        for node, strategy in reversed(solution.strategies.items()):
            for (index, operand), result in itertools.product(enumerate(node.operands), node.results):
                if operand.requires_grad and result in found:
                    own = None if strategy.rule.opaque else self._of_operand(node, index, result, found[result])
                    found[operand] = _either(own, found[operand]) if operand in found else own
            live = found.get(node.result)
            is_product = node.op in (aten.linear.default, aten.matmul.default) and not strategy.rule.eager
            if live and is_product and node.operands[1].ndim == 2 and live.dims == tuple(range(node.result.ndim - 1)):
                made = strategy.results[0]
                layout: Layout = tuple(p if isinstance(p, Split) and p.dim in live.dims else REPLICATED for p in made)
                self.products[node] = self._flags(live, node.result.shape[:-1]), layout

    def _of_operand(self, node: Node, index: int, result: Value, live: Live | None) -> Live | None:
        operand, planned = node.operands[index], self._solution.strategies
        if node.op is head_loss and not index and not result.ndim and (target := node["target"]).node not in planned:
            counted = self._made_by(aten.ne.Scalar, target.shape, target, node["ignored"])
            return Live(target.shape, tuple(range(target.ndim)), frozenset([counted]))
        if node.op is attention and index in (1, 2):
            tokens, keys = operand.shape[:3:2], node["keys"]
            if not keys or keys.node in planned or keys.shape[::3] != tokens:
                return None
            return Live(tokens, (0, 2), frozenset([self._made_by(aten.reshape.default, tokens, keys, tokens)]))
        if not live:
            return None
        if node.op is aten.reshape.default:
            count = live.tokens[0] * live.tokens[-1] if len(live.tokens) == 2 else None
            is_leading = live.dims == tuple(range(len(live.dims)))
            if is_leading and operand.shape[: len(live.tokens)] == live.tokens:
                return live._replace(dims=tuple(range(len(live.tokens))))
            return live._replace(dims=(0,)) if is_leading and operand.shape[:1] == (count,) else None
        # Along a factor that can be split without any exchange, the elements don't meet.
        rule = rules_for(node)[0]
        factors = [rule.results[node.results.index(result)][dim] for dim in live.dims]
        if any(len(dim) != 1 or not dim[0].names or dim not in rule.operands[index] for dim in factors):
            return None
        names = {name for (factor,) in factors for name in factor.names}
        is_shifted = node.op is not attention and bool(names & (rule.combined | rule.contiguous))
        return None if is_shifted else live._replace(dims=tuple(map(list(rule.operands[index]).index, factors)))

    def _flags(self, live: Live, rows: Shape) -> Value:
        first, *others = sorted(live.masks, key=list(self._made.values()).index)
        for other in others:
            first = self._made_by(aten.logical_or.default, live.tokens, first, other)
        return self._made_by(aten.reshape.default, rows, first, rows)

    def _made_by(self, op: Op, shape: Shape, *args: Any) -> Value:
        key = op, *(arg if isinstance(arg, Value) else str(arg) for arg in args)
        if key not in self._made:
            self._made[key] = Node(op, args, {}, [Value(shape, torch.bool)]).result
        return self._made[key]


def _either(one: Live | None, other: Live | None) -> Live | None:
    return one._replace(masks=one.masks | other.masks) if one and other and one[:2] == other[:2] else None


def live_rows(flags: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor | None]:
    """For each of the flags, or nothing if nearly all are set. The `others` share its one wait for the device."""
    copies = zip(on_host(*flags, *others), flags, strict=False)
    return [places(copy, x.device) if copy.sum() < MOST_LIVE * copy.size else None for copy, x in copies]


def take_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x.flatten(0, -2) if rows is None else x.flatten(0, -2).index_select(0, rows)


def put_rows(x: Tensor, rows: Tensor | None, shape: Shape) -> Tensor:
    if rows is None:
        return x.view(shape)
    whole = x.new_zeros(shape)
    whole.view(-1, shape[-1]).index_copy_(0, rows, x)
    return whole


def over_rows(code: LocalCode, node: Node, rows: Value) -> LocalCode:
    """A product's backward over some rows. The shapes that it gives its steps are those of all rows."""
    (x, weight), (seed,), steps = code.operands, code.seeds, list[Node]()
    if not seed or not any(step.op is aten.mm.default for step in code.backward):  # as for an empty shard
        return code

    def call(op: Op, shape: Shape, *args: Any) -> Value:
        steps.append(Node(op, args, {}, [Value(shape, x.dtype)]))
        return steps[-1].result

    def turned(matrix: Value) -> Value:
        return call(aten.t.default, matrix.shape[::-1], matrix)

    count, is_linear = math.prod(x.shape[:-1]), node.op is aten.linear.default
    grad, inputs = (call(take_rows, (count, value.shape[-1]), value, rows) for value in (seed, x))
    of_x = call(aten.mm.default, inputs.shape, grad, weight if is_linear else turned(weight))
    left, right = (grad, inputs) if is_linear else (inputs, grad)
    made = call(put_rows, x.shape, of_x, rows, x.shape), call(aten.mm.default, weight.shape, turned(left), right)
    gradients = [new if old else None for new, old in zip(made, code.gradients, strict=True)]
    return replace(code, backward=steps, gradients=gradients)

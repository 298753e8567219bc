"""Tokens that no loss depends on, such as padding, have no gradient. Backward's products leave them out.

Forward computes them all the same, as the logits at those places may yet be read.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Op, Value
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, Shape, Split, data_layout
from shardwright.lowering.local import LocalCode
from shardwright.lowering.solution import Solution
from shardwright.ops.host import on_host, places
from shardwright.rules.attention import attention
from shardwright.rules.losses import head_loss
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Strategy
from shardwright.symbols import as_key

aten = torch.ops.aten
MOST_LIVE = 0.85  # of the rows, beyond which copying them costs more than the others' arithmetic


class Live(NamedTuple):
    """A value's gradient is zero at the tokens for which none of the masks is true."""

    tokens: Shape
    dims: tuple[int, ...]  # of the value, that the tokens lie along
    masks: frozenset[Value]


class Padding:
    """Holds while gradients come from these outputs alone.

    The graph can't tell which tokens a loss outside it counts, or one that is opaque. Then the last value with a vector
    for each token may be `probed`: backward looks for the zeros in its gradient.
    """

    def __init__(self, solution: Solution, outputs: Iterable[Value], may_probe: bool = False) -> None:
        self._solution, self._made = solution, dict[Any, Value]()
        self.products: dict[Node, tuple[Live, Layout]] = {}  # with how their rows are split
        self.probed: Value | None = None
        self._shown: dict[Hashable, Live] = {}  # for each shape of tokens, those that some attention's mask shows
        for shown in filter(None, map(self._keys_of, solution.strategies)):
            masks = self._shown.get(key := as_key(shown.tokens), shown).masks
            self._shown[key] = shown._replace(masks=masks | shown.masks)
        if not any(node.op is attention and node["keys"] for node in solution.strategies):
            return
        found: dict[Value, Live | None] = dict.fromkeys(outputs)
        for node, strategy in reversed(solution.strategies.items()):
            if may_probe and node.result in found and self._can_probe(node.result):
                may_probe = False
                if not found[node.result]:
                    self.probed = node.result
                    found[node.result] = Live(node.result.shape[:2], (0, 1), frozenset([node.result]))
            for (index, operand), result in itertools.product(enumerate(node.operands), node.results):
                if operand.requires_grad and result in found:
                    own = None if strategy.rule.opaque else self._of_operand(node, index, result, found[result])
                    found[operand] = _either(own, found[operand]) if operand in found else own
            live = found.get(node.result)
            if live and _is_product(node, strategy) and live.dims == tuple(range(node.result.ndim - 1)):
                self.products[node] = live, _of_rows(strategy.results[0], live.dims)

    def flags(self, live: Live, rows: Shape) -> Value:
        first, *others = sorted(live.masks, key=list(self._made.values()).index)
        for other in others:
            first = self._made_by(aten.logical_or.default, live.tokens, first, other)
        return self._made_by(aten.reshape.default, rows, first, rows)

    def real_tokens(self) -> dict[Hashable, Value]:
        """For each shape of tokens. They are copies, so that the user may change a mask before backward."""
        flags = {key: self.flags(live, live.tokens) for key, live in self._shown.items()}
        return {key: self._made_by(aten.ne.Scalar, value.shape, value, 0) for key, value in flags.items()}

    def after_probe(self) -> dict[Node, bool]:
        """The products whose rows the probe tells, and whether they need the real tokens too."""
        if not (probed := self.probed):
            return {}
        layout = data_layout(self._solution.layout(probed))
        told = {probed, *self._shown[as_key(probed.shape[:2])].masks}  # not the labels of a loss beside it
        masks = {node: live.masks for node, (live, split) in self.products.items() if split == layout}
        return {node: len(own) > 1 for node, own in masks.items() if probed in own and own <= told}

    def _can_probe(self, value: Value) -> bool:
        """A rank must have its tokens' whole gradients, or a term that no activation's gradient is ever added to."""
        if value.ndim != 3 or as_key(value.shape[:2]) not in self._shown:
            return False
        layout = self._solution.layout(value)
        axes = zip(layout, _of_rows(layout, (0, 1)), self._apart, strict=True)
        is_whole = all(own == of_rows or is_apart for own, of_rows, is_apart in axes)
        return is_whole and data_layout(layout) in self._usual_rows

    @functools.cached_property
    def _usual_rows(self) -> list[Layout]:
        """How most products split their tokens."""
        layouts = (s.results[0] for node, s in self._solution.strategies.items() if _is_product(node, s))
        return [layout for layout, _ in Counter(_of_rows(layout, (0, 1)) for layout in layouts).most_common(1)]

    @functools.cached_property
    def _apart(self) -> list[bool]:
        """For each axis, whether its ranks have calls of their own."""
        solution, weights = self._solution, self._solution.graph.weights()
        activations = (v for node in solution.strategies for v in node.results if v.requires_grad and v not in weights)
        return [set(axis) == {PARTIAL_GRAD} for axis in zip(*set(map(solution.layout, activations)), strict=True)]

    def _keys_of(self, node: Node) -> Live | None:
        keys = node["keys"] if node.op is attention else None
        if not keys or keys.node in self._solution.strategies:
            return None
        if keys.shape[::3] != (tokens := node.operands[1].shape[:3:2]):
            return None
        return Live(tokens, (0, 2), frozenset([self._made_by(aten.reshape.default, tokens, keys, tokens)]))

    def _of_operand(self, node: Node, index: int, result: Value, live: Live | None) -> Live | None:
        operand, planned = node.operands[index], self._solution.strategies
        if node.op is head_loss and not index and not result.ndim and (target := node["target"]).node not in planned:
            counted = self._made_by(aten.ne.Scalar, target.shape, target, node["ignored"])
            return Live(target.shape, tuple(range(target.ndim)), frozenset([counted]))
        if node.op is attention and index in (1, 2):
            return self._keys_of(node)
        if not live:
            return None
        if node.op is aten.reshape.default:
            count = live.tokens[0] * live.tokens[-1] if len(live.tokens) == 2 else None
            is_leading = live.dims == tuple(range(len(live.dims)))
            if is_leading and operand.shape[: len(live.tokens)] == live.tokens:
                return live._replace(dims=tuple(range(len(live.tokens))))
            return live._replace(dims=(0,)) if is_leading and operand.shape[:1] == (count,) else None
        # Along a factor that can be split without any exchange, the elements don't meet.
        rule = rules_for(node)[0] if planned[node].rule.name else planned[node].rule
        factors = [rule.results[node.results.index(result)][dim] for dim in live.dims]
        if any(len(dim) != 1 or not dim[0].names or dim not in rule.operands[index] for dim in factors):
            return None
        names = {name for (factor,) in factors for name in factor.names}
        is_shifted = node.op is not attention and bool(names & (rule.combined | rule.contiguous))
        return None if is_shifted else live._replace(dims=tuple(map(list(rule.operands[index]).index, factors)))

    def _made_by(self, op: Op, shape: Shape, *args: Any) -> Value:
        key = op, *(arg if isinstance(arg, Value) else str(arg) for arg in args)
        if key not in self._made:
            self._made[key] = Node(op, args, {}, [Value(shape, torch.bool)]).result
        return self._made[key]


def _is_product(node: Node, strategy: Strategy) -> bool:
    is_traced = node.op in (aten.linear.default, aten.matmul.default) and not strategy.rule.eager
    return is_traced and node.operands[1].ndim == 2


def _of_rows(layout: Layout, dims: tuple[int, ...]) -> Layout:
    return tuple(p if isinstance(p, Split) and p.dim in dims else REPLICATED for p in layout)


def _either(one: Live | None, other: Live | None) -> Live | None:
    return one._replace(masks=one.masks | other.masks) if one and other and one[:2] == other[:2] else None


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

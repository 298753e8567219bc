"""Which tokens some outputs depend on. Padding is seldom among them, and products leave the others out."""

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Hashable
from typing import NamedTuple

import torch

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import is_loss
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, Shape, Split, data_layout
from shardwright.lowering.domains import is_total
from shardwright.lowering.flags import Flags
from shardwright.lowering.solution import Solution
from shardwright.rules.attention import attention
from shardwright.rules.dealing import dealt, restored
from shardwright.rules.losses import head_loss
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Strategy
from shardwright.symbols import as_key

aten = torch.ops.aten


class Live(NamedTuple):
    """A value is of no account at the tokens for which none of the masks is true."""

    tokens: Shape
    dims: tuple[int, ...]  # of the value, that the tokens lie along
    masks: frozenset[Value]


class Padding:
    """Follows the gradients that come from these outputs alone. `by_value` also follows what has no gradient.

    The graph can't tell which tokens a loss outside it counts, or one that is opaque. Then the last value with a vector
    for each token may be `probed`: backward looks for the zeros in its gradient.
    """

    def __init__(
        self,
        solution: Solution,
        outputs: Collection[Value],
        flags: Flags,
        may_probe: bool = False,
        by_value: bool = False,
    ) -> None:
        self._solution, self._flags = solution, flags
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
                if not found[node.result] or not all(map(is_loss, outputs)):
                    self.probed = node.result
                    found[node.result] = Live(node.result.shape[:2], (0, 1), frozenset([node.result]))
            for (index, operand), result in itertools.product(enumerate(node.operands), node.results):
                if (by_value or operand.requires_grad) and result in found:
                    needs_all = strategy.rule.opaque or (by_value and not is_total(node, index))
                    own = None if needs_all else self._of_operand(node, index, result, found[result])
                    found[operand] = _either(own, found[operand]) if operand in found else own
            live = found.get(node.result)
            if live and _is_product(node, strategy) and live.dims == tuple(range(node.result.ndim - 1)):
                self.products[node] = live, _of_rows(strategy.results[0], live.dims)

    def uses(self) -> dict[Node, tuple[Value, Layout]]:
        """For each product, a flag for each of its rows, and how those are split."""
        products = self.products.items()
        return {n: (self._flags.any_of(live.masks, n.result.shape[:-1]), split) for n, (live, split) in products}

    def real_tokens(self) -> dict[Hashable, Value]:
        """For each shape of tokens. They are copies, so that the user may change a mask before backward."""
        flags = {key: self._flags.any_of(live.masks, live.tokens) for key, live in self._shown.items()}
        return {key: self._flags.by(aten.ne.Scalar, value.shape, value, 0) for key, value in flags.items()}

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
        if value.ndim != 3 or as_key(value.shape[:2]) not in self._shown or value in self._after_restoring:
            return False
        layout = self._solution.layout(value)
        axes = zip(layout, _of_rows(layout, (0, 1)), self._apart, strict=True)
        is_whole = all(own == of_rows or is_apart for own, of_rows, is_apart in axes)
        return is_whole and data_layout(layout) in self._usual_rows

    @functools.cached_property
    def _after_restoring(self) -> set[Value]:
        """Their rows are in another order than the products'."""
        graph = self._solution.graph
        return graph.dependents({node.result for node in graph.nodes if node.op is restored})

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
        return Live(tokens, (0, 2), frozenset([self._flags.by(aten.reshape.default, tokens, keys, tokens)]))

    def _of_operand(self, node: Node, index: int, result: Value, live: Live | None) -> Live | None:
        operand, planned = node.operands[index], self._solution.strategies
        if node.op is head_loss and not index and not result.ndim and (target := node["target"]).node not in planned:
            counted = self._flags.by(aten.ne.Scalar, target.shape, target, node["ignored"])
            return Live(target.shape, tuple(range(target.ndim)), frozenset([counted]))
        if node.op is attention and index in (1, 2):
            return self._keys_of(node)
        if not live:
            return self._pooled(node, index)
        if node.op is restored and node["dim"] in live.dims:
            return None if index else self._dealt(live, node)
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
        is_shifted = node.op is not attention and bool(names & rule.entangled)
        return None if is_shifted else live._replace(dims=tuple(map(list(rule.operands[index]).index, factors)))

    def _dealt(self, live: Live, restoring: Node) -> Live:
        """The same tokens, in the order that the rows had before they were restored."""
        x, order, dim, *rows = restoring.args
        flags = self._flags.any_of(live.masks, tuple(x.shape[dim] for dim in live.dims))
        flags = self._flags.by(dealt, flags.shape, flags, order, live.dims.index(dim), *rows)
        return live._replace(masks=frozenset([self._flags.any_of([flags], live.tokens)]))

    def _pooled(self, node: Node, index: int) -> Live | None:
        """The tokens that an operator picks, or gives a weight, where no parameter has a say in that."""
        x, others = node.operands[index], [*node.operands[:index], *node.operands[index + 1 :]]
        shown = self._shown.get(as_key(tokens := x.shape[:2])) if x.ndim == 3 else None
        if not shown or any(other.node in self._solution.strategies for other in others):
            return None
        if node.op is aten.mul.Tensor and [as_key(other.shape[:-1]) for other in others] == [as_key(tokens)]:
            counts = self._flags.by(aten.ne.Scalar, others[0].shape, others[0], 0)
            return Live(tokens, (0, 1), frozenset([self._flags.by(aten.any.dim, tokens, counts, 2)]))
        if not index and _picks_tokens(node):
            return Live(tokens, (0, 1), frozenset([self._flags.picked(node, self._flags.any_of(shown.masks, tokens))]))
        return None


def _is_product(node: Node, strategy: Strategy) -> bool:
    is_traced = node.op in (aten.linear.default, aten.matmul.default) and not strategy.rule.eager
    return is_traced and node.operands[1].ndim == 2


def _picks_tokens(node: Node) -> bool:
    if node.op is aten.select.int:
        return node["dim"] % 3 < 2
    return node.op is aten.index.Tensor and len(node["indices"]) <= 2


def _of_rows(layout: Layout, dims: tuple[int, ...]) -> Layout:
    return tuple(p if isinstance(p, Split) and p.dim in dims else REPLICATED for p in layout)


def _either(one: Live | None, other: Live | None) -> Live | None:
    return one._replace(masks=one.masks | other.masks) if one and other and one[:2] == other[:2] else None

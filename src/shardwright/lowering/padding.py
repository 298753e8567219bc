"""The rows that each product of a plan must work on, for some outputs or for their gradients."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable

import torch

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import is_loss
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, Split, data_layout
from shardwright.lowering.solution import Solution
from shardwright.ops.travel import travel
from shardwright.passes.domains import is_total
from shardwright.passes.flags import Flags, unshaped
from shardwright.passes.needs import Need, Needs
from shardwright.rules.attention import attention
from shardwright.rules.balancing import reordered, restored
from shardwright.rules.strategy import Strategy
from shardwright.symbols import as_key

aten = torch.ops.aten


class Padding(Needs):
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
        planned = {result for node in solution.strategies for result in node.results}
        super().__init__(outputs, planned, flags, is_total if by_value else None)
        self._solution = solution
        self.products: dict[Node, tuple[frozenset[Value], Layout]] = {}  # with how their rows are split
        self.probed: Value | None = None
        self._shown: dict[Hashable, set[Value]] = {}  # for each shape of tokens, those that some attention's mask shows
        layers = [node for node in solution.strategies if node.op is attention and not node["ends"]]
        for shown in filter(None, map(self.keys_of, layers)):
            self._shown.setdefault(as_key(shown.shape), set()).add(shown)
        # On a list, attention shows what the probed tokens see, which the probe finds too.
        self._seen = (
            Value(trees[0].result.shape[::2], torch.bool) if may_probe and (trees := _trees(solution)) else None
        )
        self._shown |= {as_key(self._seen.shape): {self._seen}} if self._seen else {}
        has_gain = self._seen or any(node["keys"] for node in layers)
        for node, strategy in reversed(solution.strategies.items()) if has_gain else ():
            if may_probe and node.result in self.found and self._can_probe(node.result):
                may_probe = False
                if not self.found[node.result] or not all(map(is_loss, outputs)):
                    self.probed, self._probe = node.result, Value(node.result.shape[:2], torch.bool)
                    self.found[node.result] = self._leading(self._probe, node.result)
            self.follow(node)
            need = self.found.get(node.result)
            if need and _is_product(node, strategy) and all(as_key(x.shape[-1]) == 1 for x in need):
                self.products[node] = need, _of_rows(strategy.results[0], tuple(range(node.result.ndim - 1)))

    def uses(self) -> dict[Node, tuple[Value, Layout]]:
        """For each product, a flag for each of its rows, and how those are split."""
        flags, found = self._flags, {}
        for node, (need, split) in self.products.items():
            rows = node.result.shape[:-1]
            found[node] = flags.any_of({flags.reshaped(x, x.shape[:-1]) for x in need}, rows), split
        return found

    def real_tokens(self) -> dict[Hashable, Value]:
        """For each shape of tokens. They are copies, so that the user may change a mask before backward."""
        return {key: self._flags.any_of(some, next(iter(some)).shape) for key, some in self._shown.items()}

    def after_probe(self) -> dict[Node, bool]:
        """The products whose rows the probe tells, and whether they need the real tokens too."""
        if not (probed := self.probed):
            return {}
        layout = data_layout(self._solution.layout(probed))
        told = {self._probe, *map(unshaped, self._shown[as_key(probed.shape[:2])])}  # not a loss's labels beside it
        masks = {node: set(map(unshaped, need)) for node, (need, split) in self.products.items() if split == layout}
        probes = {self._probe, self._seen}
        return {node: own != {self._probe} for node, own in masks.items() if own & probes and own <= told}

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

    def _of_operand(self, node: Node, index: int, result: Value) -> Need:
        need = self.found[result]
        if self._seen and need and (node.op is attention or (node.op is travel and node["leg"] == "context")):
            if not index:
                return need
            is_probed = self.probed and set(map(unshaped, need)) <= {self._probe, self._seen}
            return frozenset([self._flags.reshaped(self._seen, (1, 1, self._seen.shape[1], 1))]) if is_probed else None
        if node.op is not restored or not need:
            return super()._of_operand(node, index, result)
        _, order, dim, *rows = node.args  # the same tokens, in the order that they had before
        return frozenset(
            x if as_key(x.shape[dim]) == 1 else self._flags.by(reordered, x.shape, x, order, dim, *rows) for x in need
        )


def _trees(solution: Solution) -> list[Node]:
    """The graph's attention, if backward is to probe the list that all of it runs on."""
    layers = [node for node in solution.strategies if node.op is attention]
    return layers if solution.graph.probes and all(node["ends"] and node["causal"] for node in layers) else []


def list_of(solution: Solution) -> list[Value]:
    """What `probed_list` takes beside the gradient, or nothing."""
    tickets = {node["ticket"] for node in solution.graph.nodes if node.op is travel}
    return [trees[0]["ends"], *tickets] if (trees := _trees(solution)) else []


def _is_product(node: Node, strategy: Strategy) -> bool:
    is_traced = node.op in (aten.linear.default, aten.matmul.default) and not strategy.rule.eager
    return is_traced and node.operands[1].ndim == 2


def _of_rows(layout: Layout, dims: tuple[int, ...]) -> Layout:
    return tuple(p if isinstance(p, Split) and p.dim in dims else REPLICATED for p in layout)

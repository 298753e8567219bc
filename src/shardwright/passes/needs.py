"""Which tokens of each value some outputs depend on. Padding is seldom among them."""

import itertools
import math
from collections.abc import Callable, Container, Iterable

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Op, Value
from shardwright.graph.model import Graph
from shardwright.layout.layout import Shape
from shardwright.passes.flags import Flags
from shardwright.rules.attention import attention
from shardwright.rules.losses import cross_entropy, head_loss
from shardwright.rules.registry import has_rule, is_random, rules_for
from shardwright.rules.selections import read_under
from shardwright.symbols import as_key, simplified

aten = torch.ops.aten
# A value is of no account where none of these flags is set. They broadcast to it, and don't vary with its features.
Need = frozenset[Value] | None  # or all of it is needed
# For an operator and one of its operands: which other is its mask, and how that compares with 0 where the first counts.
MASKED: dict[tuple[Op, int], tuple[int, Op]] = {
    (aten.mul.Tensor, 0): (1, aten.ne.Scalar),
    (aten.mul.Tensor, 1): (0, aten.ne.Scalar),
    (aten.masked_fill.Scalar, 0): (1, aten.eq.Scalar),
    (aten.where.self, 1): (0, aten.ne.Scalar),
    (aten.where.self, 2): (0, aten.eq.Scalar),
}


def unknown_in_advance(graph: Graph) -> set[Value]:
    """All but the values that follow from the call's inputs by PyTorch's own operators."""
    closed = (n for n in graph.nodes if is_random(n) or not has_rule(n.op) or not torch_private.schema(n.op))
    trained = (value for value in graph.inputs.values() if value.requires_grad)
    return graph.dependents({*trained, *(result for node in closed for result in node.results)})


class Needs:
    """It is told of the nodes from the last to the first.

    With `takes_stand_ins` it follows values, and an operand that takes none is needed whole. Or else gradients.
    """

    def __init__(
        self,
        outputs: Iterable[Value],
        unknown: Container[Value],
        flags: Flags,
        takes_stand_ins: Callable[[Node, int], bool] | None = None,
    ) -> None:
        self.found: dict[Value, Need] = dict.fromkeys(outputs)
        self._unknown, self._flags, self._takes_stand_ins = unknown, flags, takes_stand_ins

    def follow(self, node: Node) -> None:
        for index, operand in enumerate(node.operands):
            if operand in self._unknown and (self._takes_stand_ins or operand.requires_grad):
                for own in self.by_reader(node, index):
                    earlier = self.found.get(operand, own)
                    self.found[operand] = own | earlier if own and earlier else None

    def by_reader(self, node: Node, index: int) -> list[Need]:
        """Of an operand, for each of the node's results that is needed."""
        results = [result for result in node.results if result in self.found]
        if (mask := read_under(node, index)) and mask not in self._unknown:
            return [self._leading(self._nonzero(mask), node.operands[index]) for _ in results]
        if self._takes_stand_ins and not self._takes_stand_ins(node, index):
            return [None for _ in results]
        return [self._of_operand(node, index, result) for result in results]

    def keys_of(self, node: Node) -> Value | None:
        """For each token, whether attention's mask shows it."""
        keys = node["keys"] if node.op is attention else None
        if not keys or keys in self._unknown or keys.shape[::3] != (tokens := node.operands[1].shape[:3:2]):
            return None
        return self._flags.reshaped(self._nonzero(keys), tokens)

    def _of_operand(self, node: Node, index: int, result: Value) -> Need:
        operand, need = node.operands[index], self.found[result]
        if node.op in (head_loss, cross_entropy) and not index and result is node.result:
            target = node["target"]
            if target not in self._unknown:
                return self._leading(self._flags.by(aten.ne.Scalar, target.shape, target, node["ignored"]), operand)
        if node.op is attention and index in (1, 2):
            keys = self.keys_of(node)
            return frozenset([self._flags.reshaped(keys, (keys.shape[0], 1, keys.shape[1], 1))]) if keys else None
        # Flags for whole rows, as a classifier's labels give, say less than the tokens that are pooled.
        is_by_row = operand.ndim == 3 and all(as_key(size) == 1 for flags in need or () for size in flags.shape[1:])
        if (not need or is_by_row) and (chosen := self._weighted(node, index) or self._picked(node, index)):
            return self._leading(chosen, operand)
        if not need:
            return None
        moved = [self._through(node, index, result, flags) for flags in need]
        return frozenset(filter(None, moved)) if all(moved) else None

    def _through(self, node: Node, index: int, result: Value, flags: Value) -> Value | None:
        """The same tokens among an operand's. Along a factor that can be split without an exchange, none meet."""
        operand, dims = node.operands[index], [dim for dim, size in enumerate(flags.shape) if as_key(size) != 1]
        if node.op is aten.slice.Tensor and node["dim"] in dims and node["step"] == 1:
            return self._among_others(flags, node)
        rule = rules_for(node)[0]
        factors = [rule.results[node.results.index(result)][dim] for dim in dims]
        names = {name for dim in factors for factor in dim for name in factor.names}
        is_shifted = rule.opaque or (node.op is not attention and bool(names & rule.entangled))
        if is_shifted or any(len(dim) != 1 or not dim[0].names or dim not in rule.operands[index] for dim in factors):
            return (
                self._regrouped(flags, operand.shape, result.shape, dims) if node.op is aten.reshape.default else None
            )
        places = [list(rule.operands[index]).index(dim) for dim in factors]
        shape = tuple(size if dim in places else 1 for dim, size in enumerate(operand.shape))
        return self._flags.reshaped(flags, shape) if places == sorted(places) else None

    def _regrouped(self, flags: Value, before: Shape, after: Shape, dims: list[int]) -> Value | None:
        """As rows and positions are flattened into tokens, or the reverse."""
        for old, new in itertools.product((1, 2), range(max(dims, default=0) + 1, 3)):
            if old <= len(before) and as_key(simplified(math.prod(before[:old]) - math.prod(after[:new]))) == 0:
                spread = self._flags.expanded(flags, (*after[:new], *flags.shape[new:]))
                return self._flags.reshaped(spread, (*before[:old], *[1] * (len(before) - old)))
        return None

    def _weighted(self, node: Node, index: int) -> Value | None:
        """The tokens that a mask lets through, or gives a weight."""
        x, flags = node.operands[index], self._flags
        if (node.op, index) not in MASKED or len(node.operands) < 2:
            return None
        place, test = MASKED[node.op, index]
        mask = node.operands[place]
        if (
            mask in self._unknown
            or x.ndim not in (2, 3)
            or mask.ndim != x.ndim
            or as_key(mask.shape[:2]) != as_key(x.shape[:2])
        ):
            return None
        counts = flags.by(test, mask.shape, mask, 0)
        return flags.by(aten.any.dim, mask.shape[:2], counts, 2) if x.ndim == 3 else counts

    def _picked(self, node: Node, index: int) -> Value | None:
        """Those that an index or a slice takes."""
        x, flags = node.operands[index], self._flags
        if index or x.ndim != 3 or any(other in self._unknown for other in node.operands[1:]):
            return None
        if node.op is aten.slice.Tensor and node["dim"] < 2 and node["step"] == 1 and 2 * node.result.bytes <= x.bytes:
            return self._among_others(flags.filled(node.result.shape[:2], True), node)
        if node.op is aten.select.int and node["dim"] % 3 < 2:
            scatter, where = aten.select_scatter.default, (node["dim"] % 3, node["index"])
            return flags.by(scatter, x.shape[:2], *self._unset_and_set(node), *where)
        if node.op is aten.index.Tensor and len(node["indices"]) <= 2:
            unset, chosen = self._unset_and_set(node)
            return flags.by(aten.index_put.default, x.shape[:2], unset, node["indices"], chosen)
        return None

    def _unset_and_set(self, pick: Node) -> tuple[Value, Value]:
        return self._flags.filled(pick.operands[0].shape[:2], False), self._flags.filled(pick.result.shape[:-1], True)

    def _among_others(self, flags: Value, cut: Node) -> Value:
        dim, extent = cut["dim"], cut.operands[0].shape[cut["dim"]]
        margins = *(0, 0) * (flags.ndim - 1 - dim), cut["start"], simplified(extent - cut["end"])
        shape = *flags.shape[:dim], extent, *flags.shape[dim + 1 :]
        return self._flags.by(aten.constant_pad_nd.default, shape, flags, margins)

    def _nonzero(self, mask: Value) -> Value:
        return self._flags.by(aten.ne.Scalar, mask.shape, mask, 0)

    def _leading(self, flags: Value, value: Value) -> Need:
        """From flags for its first dimensions."""
        return frozenset([self._flags.reshaped(flags, (*flags.shape, *[1] * (value.ndim - flags.ndim)))])

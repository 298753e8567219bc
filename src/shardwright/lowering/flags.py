"""Flags for tokens, as nodes outside the graph. They need no parameter, so each rank makes the part that it wants."""

from collections.abc import Collection
from typing import Any

import torch

from shardwright.graph.ir import Node, Op, Value, values_in
from shardwright.layout.layout import Shape

aten = torch.ops.aten


class Flags:
    """Equal ones are one value, which a step makes once."""

    def __init__(self) -> None:
        self._made: dict[Any, Value] = {}

    def by(self, op: Op, shape: Shape, *args: Any) -> Value:
        key = op, *(arg if values_in((arg,)) else str(arg) for arg in args)
        if key not in self._made:
            self._made[key] = Node(op, args, {}, [Value(shape, torch.bool)]).result
        return self._made[key]

    def any_of(self, masks: Collection[Value], shape: Shape) -> Value:
        first, *others = sorted(masks, key=list(self._made.values()).index)
        for other in others:
            first = self.by(aten.logical_or.default, first.shape, first, other)
        return self.by(aten.reshape.default, shape, first, shape)

    def picked(self, pick: Node, like: Value) -> Value:
        """All are false, but for those that the operator reads, which are flipped and put back."""
        is_select, shape = pick.op is aten.select.int, pick.result.shape[:-1]
        where = (pick["dim"] % 3, pick["index"]) if is_select else (pick["indices"],)
        false = self.by(aten.logical_xor.default, like.shape, like, like)
        true = self.by(aten.logical_not.default, shape, self.by(pick.op, shape, false, *where))
        if is_select:
            return self.by(aten.select_scatter.default, like.shape, false, true, *where)
        return self.by(aten.index_put.default, like.shape, false, *where, true)

"""Flags for some of a value's elements, as nodes outside the graph. They need no parameter."""

from collections.abc import Collection
from typing import Any

import torch

from shardwright.graph.ir import DEVICE, Node, Op, Value, values_in
from shardwright.layout.layout import Shape
from shardwright.symbols import as_key

aten = torch.ops.aten


class Flags:
    """Equal ones are one value, which a step makes once."""

    def __init__(self) -> None:
        self._made: dict[Any, Value] = {}

    @property
    def nodes(self) -> list[Node]:
        """In an order in which they can run."""
        return [value.node for value in self._made.values() if value.node]

    def by(self, op: Op, shape: Shape, *args: Any, **kwargs: Any) -> Value:
        key = op, *(arg if values_in((arg,)) else str(arg) for arg in args)
        if key not in self._made:
            self._made[key] = Node(op, args, kwargs, [Value(shape, torch.bool)]).result
        return self._made[key]

    def filled(self, shape: Shape, flag: bool) -> Value:
        return self.by(aten.full.default, shape, shape, flag, dtype=torch.bool, device=DEVICE)

    def reshaped(self, flags: Value, shape: Shape) -> Value:
        flags = unshaped(flags)
        return flags if as_key(flags.shape) == as_key(shape) else self.by(aten.reshape.default, shape, flags, shape)

    def expanded(self, flags: Value, shape: Shape) -> Value:
        return flags if as_key(flags.shape) == as_key(shape) else self.by(aten.expand.default, shape, flags, shape)

    def any_of(self, some: Collection[Value], shape: Shape) -> Value:
        """Each broadcasts to the shape."""
        first, *others = (self.expanded(x, shape) for x in sorted(some, key=list(self._made.values()).index))
        for other in others:
            first = self.by(aten.logical_or.default, shape, first, other)
        return first


def unshaped(flags: Value) -> Value:
    return flags.node.operands[0] if flags.node and flags.node.op is aten.reshape.default else flags

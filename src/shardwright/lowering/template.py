"""Programs as plain data, so that those for several sizes can be compared and merged, and filled in at another."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardwright.comm.routes import Route
from shardwright.graph.ir import Node, Op, Value, map_values
from shardwright.layout.layout import Shape, Split
from shardwright.layout.reshard import Step
from shardwright.lowering.instructions import Eager, Seeded, Start
from shardwright.lowering.laws import Number, Undetermined
from shardwright.lowering.program import Program
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Share, Strategy


class Spec(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    requires_grad: bool


def form(program: Program) -> int:
    """Equal for programs that differ only in their integers. Sizes of 0 and 1 count, as kernels treat them apart."""
    numbers: dict[Value, int] = {}

    def masked(data: Any) -> Hashable:
        if type(data) is Value:
            return numbers.setdefault(data, len(numbers)), data.dtype, tuple([min(size, 2) for size in data.shape])
        if type(data) is Split:
            return data.dim, data.size in program.solution.mesh.shape  # whether it divides evenly
        if isinstance(data, tuple):
            return tuple([masked(item) for item in data])
        return int if type(data) is int else repr(data) if type(data) in (float, complex, bool) else data

    checks = [node for nodes in program.solution.graph.assumptions for node in nodes]
    nodes = [*program.as_made(None), *program.as_made(program.differentiable), *checks]
    calls = ((described(node.op), node.args, tuple(node.kwargs.items()), node.results) for node in nodes)
    return hash(masked((*calls, *program.placements)))


def merged(samples: Sequence[Any]) -> Any:
    """The first sample's data, with a Number wherever the samples have different integers."""
    first = samples[0]
    if type(first) is int and len(set(samples)) > 1:
        return Number(tuple(samples))
    return _like(first, map(merged, zip(*samples, strict=True))) if isinstance(first, tuple) else first


def filled(data: Any, value: Callable[[Number], Any]) -> Any:
    if type(data) is Number:
        return value(data)
    return _like(data, (filled(item, value) for item in data)) if isinstance(data, tuple) else data


def numbers_in(data: Any) -> list[Number]:
    found: list[Number] = []
    filled(data, found.append)
    return found


def _like(model: tuple[Any, ...], items: Iterator[Any]) -> tuple[Any, ...]:
    return tuple(items) if type(model) is tuple else type(model)(*items)


def described(op: Op) -> Any:
    """All that an instruction knows of sizes."""
    if isinstance(op, Seeded):
        return repr(op.key), described(op.op)
    if isinstance(op, Start):
        return op.kind, op.group.axes, op.moves
    if isinstance(op, Eager):
        node, strategy = op.share.node, op.share.strategy
        call = node.args, tuple(node.kwargs.items()), node.results
        specs = map_values(call, lambda value: Spec(value.shape, value.dtype, value.requires_grad))
        return node.op, strategy.rule.name, specs, (strategy.choices, strategy.operands, strategy.results)
    return op


def rebuilt(op: Op, description: Any, route: Callable[[Shape, Step], Route]) -> Op:
    """An instruction like `op`, for other sizes."""
    if isinstance(op, Seeded):
        return Seeded(rebuilt(op.op, description[1], route), op.key)
    if isinstance(op, Start):
        return Start(op.kind, op.group, description[2], route, op.module, op.for_weights)
    assert isinstance(op, Eager)
    share, (operator, name, specs, layouts) = op.share, description
    args, kwargs, results = _as_values(specs)
    node = Node(operator, args, dict(kwargs), results, share.node.module, share.node.packed)
    rule = next((rule for rule in rules_for(node) if rule.name == name), None)
    if rule is None:
        raise Undetermined
    return Eager(Share(node, Strategy(rule, *layouts), share.mesh, share.here, share.groups))


def _as_values(data: Any) -> Any:
    if type(data) is Spec:
        return Value(*data)
    return tuple(map(_as_values, data)) if type(data) is tuple else data

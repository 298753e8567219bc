"""Reshapes, transposes, and cutting or joining along a dimension."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Op, Value
from shardwright.rules.elementwise import with_local_size
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Dims, Factor, Rule, dim_names, elementwise, from_labels, labelled, named
from shardwright.rules.strategy import Share
from shardwright.symbols import cached, common_divisor

aten = torch.ops.aten


def _as_reshape(op: Op) -> Op:
    """One operator for them all. Unlike a view, it works on any strides."""

    def reshaped(x: Tensor, *args: Any) -> Any:
        shape = op(torch.empty_like(x), *args).shape
        if shape == x.shape:
            return x
        return NotImplemented if op is aten.reshape.default and args[0] == shape else aten.reshape.default(x, shape)

    return reshaped


for _op in (
    *(aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.flatten.using_ints, aten.unflatten.int),
):
    rewrite(_op)(_as_reshape(_op))


@rule(aten.reshape.default)
def reshape(node: Node) -> Rule | list[Rule]:
    if 0 in node.result.shape:
        return []
    before, after = common_factors(node.operands[0].shape, node.result.shape)
    return Rule([before], [after]).implemented(lambda share, x, shape: x.reshape(share.result_shapes[0]))


@cached
def common_factors(*shapes: Sequence[int]) -> list[Dims]:
    """Write two shapes with the same factors, as far as their boundaries divide each other."""
    bounds = [[math.prod(shape[:dim]) for dim in range(len(shape) + 1)] for shape in shapes]
    everywhere = sorted({*bounds[0], *bounds[1]})
    shared = [bound for bound in everywhere if all(bound % b == 0 or b % bound == 0 for b in everywhere)]
    # Where two boundaries cross, as in [6, 4] and [4, 6], what lies outside their common divisor still lines up.
    crossed = [bound for bound in everywhere if bound not in shared]
    shared += [
        common_divisor(*(b for b in crossed if b > bound)) for bound in shared if any(b > bound for b in crossed)
    ]
    marks = sorted({*everywhere, *shared})
    spans = {(a, b) for a, b in pairwise(marks) if a in shared and b in shared}

    def dim(start: int, stop: int) -> tuple[Factor, ...]:
        inner = sorted({start, stop, *(mark for mark in shared if start < mark < stop)})
        pairs = pairwise(inner)
        return tuple(named(f"d{marks.index(a)}" if (a, b) in spans else None, b // a) for a, b in pairs)

    return [tuple(dim(start, stop) for start, stop in pairwise(ends)) for ends in bounds]


@rewrite(aten.transpose.int)
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rewrite(aten.t)
def t(x: Tensor) -> Tensor:
    return transpose(x, 0, -1)


@rule(aten.permute)
def permute(node: Node) -> Rule:
    names = dim_names(node.result.ndim)
    return from_labels(node, [names], [names[dim] for dim in node["dims"]])


@rewrite(aten.expand)
def expand_only_if_needed(x: Tensor, size: Sequence[int], **kwargs: Any) -> Any:
    return x if x.expand(size).shape == x.shape else NotImplemented


@rule(aten.expand)
def expand(node: Node) -> Rule:
    return elementwise(node).implemented(with_local_size)


@rewrite(aten.repeat)
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape), strict=True))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([times * size for times, size in pairs])


def _in_units(node: Node, dim: int, unit: int) -> Rule:
    """Whole units are cut or joined along `dim`, so the inside of a unit may be split, as in a fused projection."""

    def dims(value: Value) -> Dims:
        plain = labelled(value, dim_names(value.ndim))
        return (*plain[:dim], (named(None, value.shape[dim] // unit), named("unit", unit)), *plain[dim + 1 :])

    return Rule([dims(value) for value in node.operands], [dims(value) for value in node.results])


@rewrite(aten.slice.Tensor)
def slice_with_plain_bounds(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    extent = x.shape[dim]

    def clamped(bound: int) -> int:
        return max(bound + extent, 0) if bound < 0 else min(bound, extent)

    first, stop = clamped(start or 0), extent if end is None else clamped(end)
    if (first, stop) == (0, extent) and (step == 1 or extent < 2):
        return x
    plain = (dim % x.ndim, first, max(first, stop))
    return NotImplemented if (dim, start, end) == plain else aten.slice.Tensor(x, *plain, step)


@rule(aten.slice.Tensor)
def slice_(node: Node) -> Rule:
    dim, start, end, extent = node["dim"], node["start"], node["end"], node.operands[0].shape[node["dim"]]
    if node["step"] != 1 or start == end:
        return elementwise(node, whole=[dim])

    def local(share: Share, x: Tensor, *bounds: int) -> Tensor:
        part = x.shape[dim] // (extent // unit)
        return aten.slice.Tensor(x, dim, start // unit * part, end // unit * part)

    unit = common_divisor(start, end, extent)
    return _in_units(node, dim, unit).implemented(local)


@rewrite(aten.split.Tensor, aten.unsafe_split.Tensor)
def split(x: Tensor, size: int, dim: int = 0) -> Any:
    whole = int((x.shape[dim] - 1) // size) if x.shape[dim] else 0
    return x.split_with_sizes([*[size] * whole, x.shape[dim] - whole * size], dim)


@rule(aten.split_with_sizes)
def split_with_sizes(node: Node) -> Rule:
    dim = node["dim"] % node.result.ndim

    def local(share: Share, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return x.split_with_sizes([shape[dim] for shape in share.result_shapes], dim)

    return _in_units(node, dim, common_divisor(*node["split_sizes"]) or 1).implemented(local)


@rewrite(aten.cat.default)
def cat_without_empties(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dtype = torch.cat(list(tensors), dim).dtype
    kept = [tensor.to(dtype) for tensor in tensors if tensor.numel()]
    if len(kept) == 1:
        return kept[0]
    return torch.cat(kept, dim) if 0 < len(kept) < len(tensors) else NotImplemented


@rule(aten.cat.default)
def cat(node: Node) -> Rule | list[Rule]:
    if 0 in node.result.shape:
        return []
    dim = node["dim"] % node.result.ndim
    return _in_units(node, dim, common_divisor(*(operand.shape[dim] for operand in node.operands)))


@rule(aten.stack.default)
def stack(node: Node) -> Rule:
    names = dim_names(node.result.ndim, whole=[node["dim"]])
    return from_labels(node, [[name for name in names if name]] * len(node.operands), names)


@rule(aten.select.int, aten.unbind.int)
def drop_dim(node: Node) -> Rule:
    names = dim_names(node.operands[0].ndim, whole=[node["dim"]])
    return from_labels(node, [names], [name for name in names if name])


@rule(aten.select_scatter)
def select_scatter(node: Node) -> Rule:
    names = dim_names(node.result.ndim, whole=[node["dim"]])
    return from_labels(node, [names, [name for name in names if name]], names)


@rule(aten.flip, aten.roll, aten.rot90)
def reorder(node: Node) -> Rule:
    return elementwise(node, whole=node["dims"] or range(node.result.ndim))


@rule(aten.tril, aten.triu)
def triangle(node: Node) -> Rule:
    return elementwise(node, whole=[-2, -1])


@rule(aten.diagonal.default)
def diagonal(node: Node) -> Rule:
    names = dim_names(node.operands[0].ndim, whole=[node["dim1"], node["dim2"]])
    return from_labels(node, [names], [*(name for name in names if name), None])


@rule(aten.diag_embed)
def diag_embed(node: Node) -> Rule:
    names = dim_names(node.result.ndim, whole=[node["dim1"], node["dim2"]])
    return from_labels(node, [[*(name for name in names if name), None]], names)


@rule(aten.unfold)
def unfold(node: Node) -> Rule:
    names = dim_names(node.operands[0].ndim, whole=[node["dimension"]])
    return from_labels(node, [names], [*names, None])


@rule(aten.view_as_real)
def view_as_real(node: Node) -> Rule:
    names = dim_names(node.operands[0].ndim)
    return from_labels(node, [names], [*names, None]).implemented(backward="autograd")


@rule(aten.view_as_complex)
def view_as_complex(node: Node) -> Rule:
    names = dim_names(node.result.ndim)
    pairs = from_labels(node, [[*names, None]], names)
    return pairs.implemented(lambda share, x: torch.view_as_complex(x.contiguous()), "autograd")

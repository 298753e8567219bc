"""The 2.5D product: SUMMA on each depth layer, and a sum over depth for whatever is a weight."""

import itertools
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops import differentiable
from shardwright.ops.public.agreement import as_group, check_choice, describe, require_same, share
from shardwright.ops.public.autocast import autocast_operand
from shardwright.ops.summa import Form, summa

_CALL = "matmul_2p5d"
_AXES = ("depth", "row", "col")

Shapes = dict[tuple[int, ...], list[list[int]]]  # of a and b, by depth, row and col


def matmul_2p5d(a: Tensor, b: Tensor, device_mesh: DeviceMesh, form: Form = "AB") -> Tensor:
    """This rank's block of a @ b ("AB"), a @ b.T ("ABT") or a.T @ b ("ATB").

    An activation [M, ..., features] has M split over depth and row, and its features over col. A weight [K, N] has K
    split over row and N over col, and is the same on every depth layer. K and N are split by torch.chunk's rule.
    `b` is a weight, except in "ATB", whose result is one. That result and a weight's gradient are summed over depth.
    """
    names = getattr(device_mesh, "mesh_dim_names", None) or ()
    if not set(_AXES) <= set(names):
        raise ShardwrightError(
            f"{_CALL} needs a DeviceMesh with dimensions named depth, row and col, but this one has {names}. "
            "For 2D, give depth a size of 1."
        )
    depth, row, col = (as_group(device_mesh.get_group(axis)) for axis in _AXES)
    a, b = autocast_operand(a), autocast_operand(b)

    # One axis at a time, since a group for the whole grid could be made only with the help of ranks outside it.
    known: list[Any] = [[form, describe(a, 0, -1), describe(b, 0, -1), a.shape, b.shape]]
    for group in (col, row, depth):
        known = list(itertools.chain(*share(group, a.device, known)))
    require_same(_CALL, [dict(zip(("`form`", "`a`", "`b`"), rank, strict=False)) for rank in known])
    _check_kinds(a, b, form)
    places = itertools.product(range(depth.size), range(row.size), range(col.size))
    sizes = _weight_shape(dict(zip(places, (rank[3:] for rank in known), strict=True)), form, row.size, col.size)

    if form == "ATB":
        return differentiable.all_reduce(summa(a, b, form, row, col, sizes), depth, "same")
    return summa(a, differentiable.sum_gradient(b, depth), form, row, col, sizes)


def _check_kinds(a: Tensor, b: Tensor, form: Form) -> None:
    check_choice(_CALL, "form", form, ("AB", "ABT", "ATB"))
    if a.dim() < 2 or b.dim() != (a.dim() if form == "ATB" else 2) or a.dtype != b.dtype:
        raise ShardwrightError(
            f"{_CALL}: a is {describe(a)} and b is {describe(b)}. Form {form} takes an activation of at least two "
            f"dimensions and {'another like it' if form == 'ATB' else 'a matrix'}, of one dtype."
        )


def _weight_shape(shapes: Shapes, form: Form, rows: int, cols: int) -> tuple[int, int]:
    """The whole weight's K and N, read from the first layer's blocks, if all blocks agree with them."""
    a_features, n = (sum(shapes[0, 0, col][operand][-1] for col in range(cols)) for operand in (0, 1))
    k = a_features if form == "ATB" else sum(shapes[0, row, 0][1][0] for row in range(rows))
    for (depth, row, col), actual in shapes.items():
        leading = shapes[depth, row, 0][0][:-1]
        x, y = ([*leading, chunk_sizes(features, cols)[col]] for features in (k, n))
        weight = [chunk_sizes(k, rows)[row], y[-1]]
        expected = {"AB": [x, weight], "ABT": [y, weight], "ATB": [x, y]}[form]
        if actual != expected:
            raise ShardwrightError(
                f"{_CALL}: at depth {depth}, row {row}, col {col}, a and b have shapes {actual[0]} and {actual[1]}, "
                f"but form {form} with a whole weight of [{k}, {n}] needs {expected[0]} and {expected[1]}. "
                "Split K and N as torch.chunk does, and give the ranks of a row the same rows of the activation."
            )
    return k, n

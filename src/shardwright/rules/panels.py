"""Implementations of a product with a matrix that send it in panels, each under the last one's arithmetic."""

import math
from typing import Literal

from torch import Tensor

from shardwright.graph.ir import Node
from shardwright.ops.panels import Panels, gather_then_multiply, multiply_then_scatter
from shardwright.ops.summa import summa, summa_traffic
from shardwright.rules.implementation import Exchanges, Saves
from shardwright.rules.rule import Dims, Factor, Rule
from shardwright.rules.strategy import Share

PANEL_WORK = 1.1  # an estimate: a product in pieces reads its weight once for each, and copies them together


def panel_rules(node: Node, plain: Rule, transposed: bool) -> list[Rule]:
    """For `x @ weight`, or if `transposed`, `x @ weight.T`."""
    x, weight = node.operands
    if x.ndim < 2 or weight.ndim != 2 or min(weight.shape) < 2 or 0 in x.shape or all(n == 1 for n in x.shape[:-1]):
        return []
    around_ring = [_around_ring(node, plain, transposed, gathers) for gathers in (True, False)]
    return [_summa(node, plain, transposed), *around_ring] if x.shape[0] > 1 else around_ring


def _renamed(dims: Dims, names: dict[str, tuple[str, ...]]) -> Dims:
    return tuple((Factor(names.get(factor.names[0], factor.names), factor.size),) for (factor,) in dims)


def _saves(node: Node) -> Saves:
    """Each operand, if the other needs a gradient."""
    return Saves([index for index in (0, 1) if node.operands[1 - index].requires_grad], ())


def _summa(node: Node, plain: Rule, transposed: bool) -> Rule:
    """Activations are split [row, ..., col] and the weight [row, col]. A depth axis is one more split of the rows."""
    x, weight = node.operands
    form: Literal["AB", "ABT"] = "ABT" if transposed else "AB"
    sizes = weight.shape[0], weight.shape[1]
    activation = {"m0": ("m0", "row"), "k": ("col",), "n": ("col",)}
    blocks = ((Factor(("row",), sizes[0]),), (Factor(("col",), sizes[1]),))

    def local(share: Share, x: Tensor, weight: Tensor, bias: None = None) -> Tensor:
        return summa(x, weight, form, share.group("row"), share.group("col"), sizes)

    def exchanges(share: Share) -> Exchanges:
        rows, needs_grad = math.prod(share.operand_shapes[0][:-1]), (x.requires_grad, weight.requires_grad)
        return summa_traffic(rows, form, x.dtype.itemsize, share.group("row"), share.group("col"), sizes, needs_grad)

    return Rule(
        [_renamed(plain.operands[0], activation), blocks],
        [_renamed(plain.results[0], activation)],
        name="summa",
        flops=plain.flops,
        roles={"row": "grid row", "col": "grid column"},
        contiguous=frozenset({"row", "col"}),
        admits=lambda axes: len(axes["row"]) == len(axes["col"]) == 1,
    ).implemented(local, "autograd", saves=_saves(node), exchanges=exchanges, pipelined=True)


def _around_ring(node: Node, plain: Rule, transposed: bool, gathers: bool) -> Rule:
    """One axis splits the weight as tensor parallelism does, and the rows on the side where that leaves them whole.

    If it `gathers`, the axis splits the rows of `x` and the output features. Otherwise it splits the contraction and
    the rows of the result. Other axes may split only the other dimensions of the rows, which keeps the choices few.
    """
    x, weight = node.operands
    dim = max(dim for dim in range(x.ndim - 1) if x.shape[dim] > 1)
    by_rows = {f"m{dim}": ("panels",), "k": (), "n": ()}
    by_features = {f"m{dim}": (), "k": (), "n": (), "n" if gathers else "k": ("panels",)}

    def panels(share: Share) -> Panels:
        return Panels(share.group("panels"), dim, share.sizes("panels", x.shape[dim]))

    def local(share: Share, x: Tensor, weight: Tensor, bias: None = None) -> Tensor:
        multiply = gather_then_multiply if gathers else multiply_then_scatter
        return multiply(x, weight.T if transposed else weight, panels(share))

    def exchanges(share: Share) -> Exchanges:
        shape = share.operand_shapes[0] if gathers else share.result_shapes[0]
        gather, scatter = panels(share).traffic(shape, x.dtype.itemsize)
        if gathers:
            return gather, scatter * x.requires_grad + gather * weight.requires_grad
        return scatter, gather * node.result.requires_grad

    return Rule(
        [_renamed(plain.operands[0], by_rows if gathers else by_features), _renamed(plain.operands[1], by_features)],
        [_renamed(plain.results[0], by_features if gathers else by_rows)],
        name="gather in panels" if gathers else "scatter in panels",
        flops=plain.flops * PANEL_WORK,
        roles={"panels": "panels"},
        contiguous=frozenset({"panels"}),
        admits=lambda axes: len(axes["panels"]) == 1,
    ).implemented(local, "autograd", saves=_saves(node), exchanges=exchanges, pipelined=True)

"""Matrix products, all read as einsums. A bias is taken out, so that it is added once, after any reduction."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node
from shardwright.rules.panels import panel_rules
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Rule, from_labels, trailing

aten = torch.ops.aten


def product(node: Node, operands: Sequence[Sequence[str | None]], result: Sequence[str | None]) -> Rule:
    factors = from_labels(node, operands, result)
    return factors.but(flops=2 * math.prod(factors.sizes.values()) if len(operands) > 1 else 0)


def rows(count: int) -> list[str]:
    return [f"m{dim}" for dim in range(count)]


@rewrite(aten.linear)
def linear_then_bias(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return NotImplemented if bias is None else aten.linear.default(x, weight) + bias


def _then_add(multiply: Any) -> Any:
    def added(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        scaled = multiply(a, b) if alpha == 1 else multiply(a, b) * alpha
        return scaled if beta == 0 else torch.add(scaled, bias, alpha=beta)

    return added


rewrite(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)(_then_add(torch.matmul))
rewrite(aten.addbmm.default)(_then_add(lambda a, b: torch.einsum("bik,bkj->ij", a, b)))
rewrite(aten.addr.default)(_then_add(lambda a, b: a[:, None] * b))


@rewrite(aten.vdot.default)
def real_vdot(a: Tensor, b: Tensor) -> Any:
    return NotImplemented if a.is_complex() else torch.dot(a, b)


@rewrite(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = torch.einsum("...nj,...j->...n", torch.einsum("...i,nij->...nj", a, weight), b)
    return result if bias is None else result + bias


@rule(aten.linear.default)
def linear(node: Node) -> list[Rule]:
    x, weight = node.operands
    leading, n = rows(x.ndim - 1), ["n"] * (weight.ndim - 1)
    plain = product(node, [[*leading, "k"], [*n, "k"]], [*leading, *n])
    return [plain, *panel_rules(node, plain, transposed=True)]


@rule(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(node: Node) -> list[Rule]:
    a, b = node.operands
    *batch, m = rows(max(a.ndim, b.ndim, 2) - 1)
    left, right = trailing([*batch, m, "k"], a), trailing([*batch, "k", "n"], b) if b.ndim > 1 else ["k"]
    plain = product(node, [left, right], [*batch, *[m] * (a.ndim > 1), *["n"] * (b.ndim > 1)])
    return [plain, *panel_rules(node, plain, transposed=False)]


@rule(aten.einsum)
def einsum(node: Node) -> Rule:
    given, arrow, wanted = node["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, node.operands, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def labels(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(rows(max(hidden))[max(hidden) - count :] if dots else []), *after]

    diagonals = {letter for term in terms for letter in term if letter.isalpha() and term.count(letter) > 1}
    operands = [labels(term, count) for term, count in zip(terms, hidden, strict=True)]
    return product(node, operands, labels(wanted, max(hidden))).keep_whole(*diagonals)

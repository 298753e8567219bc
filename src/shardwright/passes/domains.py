"""Which operators are total: finite, with finite derivatives, for any moderate operand.

Only those may be given a stand-in for a skipped token. No mask hides a NaN, and neither does a gradient of zero.
"""

import enum
from typing import Any

from shardwright.graph.ir import Node, Value, is_view, op_name

KEEP_SIGN = {"fork", "_to_copy", "clone", "sum", "mean", "amax", "sqrt", "rsqrt", "reordered", "restored"}
NEVER_NEGATIVE = {"abs", "relu", "sigmoid", "softplus", "softmax", "linalg_vector_norm", "var", "std"}
TOTAL = {
    *(KEEP_SIGN - {"sqrt", "rsqrt"}),
    *NEVER_NEGATIVE,
    *("add", "sub", "rsub", "mul", "neg", "lerp", "addcmul", "where", "masked_fill", "maximum", "minimum"),
    *("clamp", "clamp_min", "clamp_max", "eq", "ne", "lt", "le", "gt", "ge", "argmax", "max", "min", "amin"),
    *("gelu", "silu", "mish", "tanh", "erf", "sin", "cos", "glu", "leaky_relu", "hardtanh", "hardswish", "log_sigmoid"),
    *("native_dropout", "layer_norm", "rms_norm", "var_mean", "_softmax", "log_softmax", "_log_softmax", "logsumexp"),
    *("cat", "stack", "index", "index_select", "gather", "flip", "roll", "cumsum", "slice_scatter", "select_scatter"),
    *("linear", "matmul", "bmm", "mm", "einsum", "attention", "cross_entropy", "head_loss"),
}
TOTAL_IF_POSITIVE = {"div", "reciprocal", "sqrt", "rsqrt", "log", "log1p", "pow"}
DEPTH = 16  # of a proof


class Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


def is_total(node: Node, index: int) -> bool:
    """In one of its operands."""
    name, operand = op_name(node.op), node.operands[index]
    if name in TOTAL or is_view(node):
        return True
    if name in ("div", "pow") and operand is not node.args[1] and (name == "div" or _is_power(node.args[1], 1)):
        return True
    return name in TOTAL_IF_POSITIVE and _sign(operand, DEPTH) is Sign.POSITIVE


def _is_power(exponent: Any, multiple: int) -> bool:
    return type(exponent) in (int, float) and exponent > 0 and exponent % multiple == 0


def _sign(x: Any, depth: int) -> Sign:
    if type(x) is not Value:
        return Sign((x >= 0) + (x > 0)) if type(x) in (int, float) else Sign.ANY
    if not (node := x.node) or not node.args or not depth:
        return Sign.ANY
    name, first, second = op_name(node.op), node.args[0], next(iter(node.args[1:]), None)
    if name in KEEP_SIGN or is_view(node):
        return _sign(first, depth - 1)
    if name in ("clamp", "clamp_min") and node.get("max") is None:
        return _sign(node["min"], depth - 1)
    if name == "add" and node.get("alpha", 1) == 1:
        signs = _sign(first, depth - 1), _sign(second, depth - 1)
        return max(signs) if min(signs) else Sign.ANY
    is_square = (name == "pow" and _is_power(second, 2)) or (name == "mul" and first is second)
    return Sign.NOT_NEGATIVE if is_square or name in NEVER_NEGATIVE else Sign.ANY

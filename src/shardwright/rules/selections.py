"""Others' code that runs on the rows which a mask selects, so that its sizes depend on data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from shardwright.graph.ir import Node, Op, Value
from shardwright.ops.host import on_host, places
from shardwright.rules.registry import rule
from shardwright.rules.rule import Rule, labelled

# For autograd functions that treat rows one by one: which arguments of apply have the rows first, as all results do.
ROW_WISE_FUNCTIONS: dict[type, tuple[int, ...]] = {}


@dataclass(frozen=True, eq=False)
class Code:
    run: Op = field(repr=False)
    masks: Mapping[int, int]  # for the operands that it reads only under a mask, which operand that is


def data_dependent(*operands: Tensor, code: Code) -> Any:
    """It has no rule, so every rank runs all of it."""
    return code.run(*operands)


def on_flagged_rows(*operands: Tensor, code: Code) -> list[Tensor]:
    """The last operand has a flag for each row. The results are zero in the other rows."""
    *tensors, flags = operands
    (host,) = on_host(flags)
    if host.all():
        return code.run(*tensors)
    rows = places(host, flags.device) if host.any() else flags.new_zeros(1).long()  # it may not take an empty batch
    results = code.run(*(x.index_select(0, rows) if index in code.masks else x for index, x in enumerate(tensors)))
    return [x.new_zeros(len(flags), *x.shape[1:]).index_copy(0, rows, x) for x in results]


@rule(on_flagged_rows)
def by_rows(node: Node) -> Rule:
    def dims(value: Value, has_rows: bool = True) -> Any:
        return labelled(value, ["rows" if has_rows and not dim else None for dim in range(value.ndim)])

    flags = len(node.operands) - 1
    operands = [dims(x, index in node.kwargs["code"].masks or index == flags) for index, x in enumerate(node.operands)]
    return Rule(operands, list(map(dims, node.results))).implemented(backward="opaque", read_on_host=[flags])


def read_under(node: Node, index: int) -> Value | None:
    """The mask for its first dimensions, outside which a node doesn't read one of its operands."""
    masks = node.kwargs["code"].masks if node.op in (data_dependent, on_flagged_rows) else {}
    return node.operands[masks[index]] if index in masks else None

"""Keep rows packed from one product to the next, so that the elementwise operators between leave padding out too.

As in `rows.py`, a packed value has the shape of all rows. So this is only for operators that run one by one.
"""

from typing import Any

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Routine, Value, as_rows, is_elementwise
from shardwright.lowering.rows import put_results, put_rows, take_rows
from shardwright.symbols import as_key

aten = torch.ops.aten
PUTS = (put_rows, put_results)


def with_packed_rows(routine: Routine) -> Routine:
    packer, wanted = _Packer(), _rows_read(routine)
    for node in routine.nodes:
        packer.rewrite(node, wanted.get(node.result))
    read = {*routine.outputs, *(operand for node in packer.nodes for operand in node.operands)}
    return routine._replace(nodes=[node for node in packer.nodes if node.op not in PUTS or node.result in read])


def _rows_read(routine: Routine) -> dict[Value, Value | None]:
    """For each value, the rows to which all its readers keep, if they do."""
    wanted: dict[Value, Value | None] = dict.fromkeys(routine.outputs)
    for node in reversed(routine.nodes):
        rows = node.args[1] if node.op is take_rows else wanted.get(node.result)
        for operand in node.operands:
            keeps_to_them = node.op is take_rows or (rows and _is_by_element(node))
            wanted[operand] = rows if keeps_to_them and wanted.get(operand, rows) is rows else None
    return wanted


def _is_by_element(node: Node) -> bool:
    """Whether it is elementwise, and each operand has either all the rows or one for them all."""
    is_pointwise = is_elementwise(node) or node.op is aten.alias.default
    if not is_pointwise or len(node.results) > 1 or torch_private.mutates(node.op) or node.kwargs.get("memory_format"):
        return False
    return all(x.ndim < 2 or as_key(x.shape[:-1]) == as_key(node.result.shape[:-1]) for x in node.operands)


class _Packer:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._packed: dict[tuple[Value, Value], Value] = {}  # by the whole value and the rows
        self._among_zeros: dict[Value, tuple[Any, ...]] = {}  # the rows and the shape that `put_rows` was given

    def rewrite(self, node: Node, wanted: Value | None) -> None:
        if node.op is take_rows:
            self.nodes.append(node.calling(aten.alias.default, (self._taken(node.args[0], node.args[1], node),), {}))
        elif wanted and any((x, wanted) in self._packed for x in node.operands) and _is_by_element(node):
            self._packed[node.result, wanted] = self._over(wanted, node)  # all its readers will take this
        elif self._adds_zeros(node):
            rows, shape = self._among_zeros[node.args[0]]
            self.rewrite(node.calling(put_rows, (self._over(rows, node), rows, shape), {}), None)
        else:
            self.nodes.append(node)
            if node.op in PUTS:
                self._packed[node.result, node.args[1]] = node.args[0]
            if node.op is put_rows:
                self._among_zeros[node.result] = node.args[1:]

    def _adds_zeros(self, node: Node) -> bool:
        """Whether it adds two terms that are zero outside the same rows."""
        if node.op is not aten.add.Tensor or not all(x in self._among_zeros for x in node.args):
            return False
        return len({as_key(self._among_zeros[x]) for x in node.args}) == 1

    def _over(self, rows: Value, node: Node) -> Value:
        args, kwargs = node.arguments(lambda x: self._taken(x, rows, node) if x.ndim > 1 else x)
        self.nodes.append(Node(node.op, args, kwargs, [as_rows(node.result)], node.module))
        return self.nodes[-1].result

    def _taken(self, value: Value, rows: Value, reader: Node) -> Value:
        if (value, rows) not in self._packed:
            self.nodes.append(Node(take_rows, (value, rows), {}, [as_rows(value)], reader.module))
            self._packed[value, rows] = self.nodes[-1].result
        return self._packed[value, rows]

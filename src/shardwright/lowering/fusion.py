"""Hand the stretches between collectives to Inductor. The schedule stays as it is, and equal layers compile once."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from shardwright import torch_private
from shardwright.graph.ir import Node, Routine, Value, signature
from shardwright.graph.model import block_of
from shardwright.lowering.codegen import to_fx
from shardwright.lowering.products import onednn_mm, with_onednn
from shardwright.lowering.reuse import reuse_buffers

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, onednn_mm)


class Fuser:
    def __init__(self, device: torch.device, onednn: bool = False) -> None:
        self.device, self.onednn = device, onednn
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def fuse(self, routine: Routine) -> Routine:
        if self.onednn:
            routine = routine._replace(nodes=list(map(with_onednn, routine.nodes)))
        pieces = list(_pieces(routine.nodes))
        last_reader = {value: index for index, piece in enumerate(pieces) for node in piece for value in node.operands}
        last_reader |= dict.fromkeys(routine.outputs, len(pieces))
        nodes, in_place = [], dict(zip(routine.nodes, reuse_buffers(routine).nodes, strict=True))
        for index, piece in enumerate(pieces):
            if not _has_something_to_fuse(piece):
                nodes += [in_place[node] for node in piece]
                continue
            made = dict.fromkeys(result for node in piece for result in node.results)
            inputs = list(dict.fromkeys(value for node in piece for value in node.operands if value not in made))
            outputs = [value for value in made if last_reader.get(value, 0) > index]
            fused = Node(self._compile(Routine(inputs, piece, outputs)), inputs, {}, (), piece[0].module, packed=True)
            fused.results = tuple(outputs)  # which go on naming their own nodes, for the routines that share them
            nodes.append(fused)
        return routine._replace(nodes=nodes)

    def _compile(self, piece: Routine) -> Callable[..., Any]:
        values = [*piece.inputs, *(result for node in piece.nodes for result in node.results)]
        number: dict[Value, int] = {value: index for index, value in enumerate(values)}
        wiring = tuple((signature(node), *map(number.get, node.operands)) for node in piece.nodes)
        key = wiring, tuple(map(number.get, piece.outputs))
        if key not in self._compiled:
            compiled = torch.compile(to_fx(piece, self.device).forward)  # and once more if its sizes vary

            def fused(*tensors: torch.Tensor) -> Any:
                return compiled(*tensors)

            self._compiled[key] = fused
        return self._compiled[key]


def _pieces(nodes: list[Node]) -> Iterator[list[Node]]:
    """Runs of PyTorch's operators within one block, and each other node alone."""

    def run_of(node: Node) -> object:
        return block_of(node.module) if torch_private.schema(node.op) else node

    return (list(run) for _, run in itertools.groupby(nodes, run_of))


def _has_something_to_fuse(piece: list[Node]) -> bool:
    return sum(not getattr(node.op, "is_view", False) and node.op not in PRODUCTS for node in piece) > 1

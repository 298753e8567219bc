"""Hand each group of operators between products to Inductor. Equal groups compile once."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.backend.codegen import to_fx
from shardwright.backend.grouping import kernels
from shardwright.backend.onednn import Order, with_onednn
from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import Node, Routine, Value, is_view, root_of, signature
from shardwright.symbols import as_key, symbolic_in

LEAST_SHARE = 0.02  # of the time between products. A group takes seconds to compile, which smaller ones never repay
# Otherwise each process times a reduction's variants, and replicas that pick different ones round differently.
OPTIONS: dict[str, Any] = {"deterministic": True}


class Fuser:
    def __init__(self, device: torch.device, onednn: tuple[Order, ...] = ()) -> None:
        self.device, self.onednn = device, onednn
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def fuse(self, routine: Routine, seconds: Mapping[Value, float]) -> Routine:
        """`seconds` has the predicted time of each operator between products, over the whole step, by its result."""
        pieces = _pieces(routine)
        ordered = [node for piece in pieces for node in piece.nodes]
        in_place = dict(zip(ordered, reuse_buffers(routine._replace(nodes=ordered)).nodes, strict=True))
        nodes = []
        for piece, is_worth in zip(pieces, _worth_compiling(pieces, seconds), strict=True):
            nodes += [self._fused(piece)] if is_worth else [in_place[node] for node in piece.nodes]
        return routine._replace(nodes=[with_onednn(node, self.onednn) for node in nodes])

    def _fused(self, piece: Routine) -> Node:
        if (key := _key(piece)) not in self._compiled:
            takes_numbers = any(value.node and value.node.op is operator.getitem for value in piece.inputs)
            compiled = torch.compile(to_fx(piece, self.device).forward, dynamic=takes_numbers or None, options=OPTIONS)
            varying = [(i, dim) for i, v in enumerate(piece.inputs) for dim, n in enumerate(v.shape) if symbolic_in(n)]
            roots = list(map(root_of, piece.outputs))

            def fused(*inputs: Any) -> list[Tensor]:
                for index, dim in varying:
                    torch_private.mark_varying(inputs[index], dim)
                return _unaliased(compiled(*inputs), roots, inputs)

            self._compiled[key] = fused
        node = Node(self._compiled[key], piece.inputs, {}, (), piece.nodes[-1].module, packed=True)
        node.results = tuple(piece.outputs)  # which go on naming their own nodes, for the routines that share them
        return node


def _unaliased(outputs: Sequence[Tensor], roots: list[Value], inputs: Sequence[Any]) -> list[Tensor]:
    """Inductor gives `x` itself for `x + zeros`, and a later operator may write over what it takes to be new."""
    owners: dict[int, Value | None] = {x.untyped_storage().data_ptr(): None for x in inputs if isinstance(x, Tensor)}
    return [
        x if owners.setdefault(x.untyped_storage().data_ptr(), root) is root else x.clone()
        for x, root in zip(outputs, roots, strict=True)
    ]


def _pieces(routine: Routine) -> list[Routine]:
    pieces, read_later = [], set(routine.outputs)
    for nodes in reversed(list(kernels(routine.nodes))):
        made = dict.fromkeys(result for node in nodes for result in node.results)
        inputs = list(dict.fromkeys(value for node in nodes for value in node.operands if value not in made))
        pieces.append(Routine(inputs, nodes, [value for value in made if value in read_later]))
        read_later.update(inputs)
    return pieces[::-1]


def _worth_compiling(pieces: list[Routine], seconds: Mapping[Value, float]) -> list[bool]:
    """By the busiest rank's predicted times, so that ragged shards don't make replicas round differently."""
    kinds = [tuple(node.op for node in piece.nodes if not is_view(node)) for piece in pieces]
    totals = defaultdict[Hashable, float](float)
    for kind, piece in zip(kinds, pieces, strict=True):
        totals[kind] += sum(seconds.get(node.result, 0.0) for node in piece.nodes)
    least = LEAST_SHARE * sum(seconds.values())
    return [(len(kind) > 1 or any(map(torch_private.is_composite, kind))) and totals[kind] >= least for kind in kinds]


def _key(piece: Routine) -> Hashable:
    values = [*piece.inputs, *(result for node in piece.nodes for result in node.results)]
    number: dict[Value, int] = {value: index for index, value in enumerate(values)}
    wiring = tuple((signature(node), *(number[value] for value in node.operands)) for node in piece.nodes)
    return as_key(wiring), tuple(number[value] for value in piece.outputs)

"""A rank's programs, printed with local shapes, named collectives and each line's module."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from shardwright.backend.codegen import to_fx
from shardwright.comm.pending import Traffic
from shardwright.formatting import size
from shardwright.graph.ir import DEVICE, Node, Routine, Value, op_name, wait
from shardwright.graph.model import pattern
from shardwright.layout.layout import Held, Split, as_pin, local_shape
from shardwright.layout.mesh import checked_rank, coordinates
from shardwright.lowering.instructions import Start
from shardwright.lowering.program import Program
from shardwright.report.names import condensed, grouped
from shardwright.report.text import table
from shardwright.search.summary import Summary

COMMENT_COLUMN = 76
ARRIVED = {"all_gather": "gathered", "all_reduce": "summed", "reduce_scatter": "scattered"}
SHORT_TYPES = {"bfloat": "bf", "float": "f", "int": "i", "complex": "c"}


def readable(program: Program) -> fx.GraphModule:
    """The forward as an fx module that prints as a listing."""
    routine = program.forward(program.usual)
    routine = routine._replace(outputs=routine.outputs[: len(program.solution.graph.outputs)])
    notes = {
        node: ", ".join(_sent(node, traffic) for traffic in task.traffic)
        for task in program.tasks
        for node in task.nodes
    }
    module, text = to_fx(routine, DEVICE), "\n".join(_lines(routine, notes))
    for node in module.graph.nodes:
        if "value" in node.meta:
            node.meta["val"] = node.meta["value"].meta()
    # Every GraphModule has a class of its own.
    type(module).__str__ = lambda self: text  # type: ignore[method-assign]
    return module


def _lines(routine: Routine, notes: Mapping[Node, str]) -> Iterator[str]:
    used = {*routine.outputs, *(operand for node in routine.nodes for operand in node.operands)}
    names, counts = {value: value.name or f"constant{i}" for i, value in enumerate(routine.inputs)}, Counter[str]()

    def typed(value: Value) -> str:
        if value.name in ("pending", "seed"):
            return names[value]
        return f"{names[value]}: {_short(value.dtype)}{list(value.shape)}"

    def shown(argument: Any) -> str:
        if isinstance(argument, tuple):
            return f"[{', '.join(map(shown, argument))}]"
        return names[argument] if isinstance(argument, Value) else repr(argument).removeprefix("torch.")

    yield "def forward("
    yield from (f"    {typed(value)}," for value in routine.inputs if value in used)
    yield "):"
    for node in routine.nodes:
        results = [result for result in node.results if result.name not in ("tape", "staging")]
        for result in results:
            stem = result.name or _stem(node)
            counts[stem] += 1
            names[result] = f"{stem}{counts[stem]}"
        options = {key: value for key, value in node.kwargs.items() if key not in ("device", "pin_memory")}
        arguments = [*map(shown, node.args), *(f"{key}={shown(value)}" for key, value in options.items())]
        arguments += [f"axes={node.op.group.axes}"] if isinstance(node.op, Start) else []
        comment = "; ".join(filter(None, [node.module, notes.get(node)]))
        call = f"    {', '.join(map(typed, results))} = {op_name(node.op)}({', '.join(arguments)})"
        yield f"{call:{COMMENT_COLUMN}}  # {comment}" if comment else call
    yield f"    return {', '.join(names[value] for value in routine.outputs)}"


def _sent(node: Node, traffic: Traffic) -> str:
    """A start names its own collective. Other operators, such as ring attention, have theirs inside."""
    what = "sends" if isinstance(node.op, Start) else f"{traffic.kind} over {traffic.group} sends"
    return f"{what} {size(traffic.bytes)}"


def _stem(node: Node) -> str:
    start = node.operands[0].node if node.op is wait else None
    if start and isinstance(start.op, Start):
        return ARRIVED.get(start.op.kind, "exchanged")
    return op_name(node.op).strip("_")


def _short(dtype: torch.dtype) -> str:
    return re.sub("|".join(SHORT_TYPES), lambda word: SHORT_TYPES[word[0]], str(dtype).removeprefix("torch."))


class Startup(dict[str, tuple[str, ...]]):
    """For each parameter, the axes that replicate it. Printed, or through `program`, what the ranks do about that."""

    def __init__(self, summary: Summary) -> None:
        self._summary, names = summary, summary.mesh.names
        super().__init__(
            (name, tuple(axis for axis, x in zip(names, placed.layout, strict=True) if not isinstance(x, Split | Held)))
            for name, placed in summary.parameters.items()
        )

    def program(self, rank: int) -> str:
        """Rank 0 sends each shard to the first rank that holds it, which broadcasts it to the replicas."""
        mesh = self._summary.mesh
        here, rows = coordinates(mesh, checked_rank(rank, mesh)), []
        for name, (shape, layout) in self._summary.parameters.items():
            copies = [axis for axis in self[name] if mesh.shape[mesh.names.index(axis)] > 1]
            cuts = [axis for axis in mesh.names if axis not in self[name]]
            is_first = not any(here[mesh.names.index(axis)] for axis in copies)
            steps = [f"scatter over {'+'.join(cuts)}"] * (bool(cuts) and is_first)
            steps += [f"broadcast over {'+'.join(copies)}"] * bool(copies)
            local = list(local_shape(shape, layout, mesh, here))
            cells = str(local), repr(as_pin(len(shape), layout, mesh)), ", ".join(steps) or "keep"
            rows.append(((pattern(name), *cells), name))
        lines = [(*condensed(names, self), *cells) for (_, *cells), names in grouped(rows).items()]
        header = ("parameter", "local shape", "pin", "what the rank takes part in")
        return "\n".join([f"Startup of rank {rank} of {mesh}, from rank 0's weights", *table([header, *lines])])

    def __str__(self) -> str:
        return self.program(0)

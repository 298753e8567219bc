"""A whole model as a graph, and what its values depend on."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from shardwright.graph.ir import Node, Value, needed, op_name
from shardwright.symbols import Numbers, with_numbers

INDEX = re.compile(r"(?<![^.])\d+(?![^.:])")  # a member's number, in a module's name or a label


def parameter(stored: torch.dtype | None = None) -> torch.Tensor:
    """The operator of a parameter, whose strategy is how it is stored, or of an input that needs a gradient."""
    raise AssertionError("parameters are inputs of a rank's program")


def fork(x: torch.Tensor) -> torch.Tensor:
    """The identity. It gives a value one layout that all its users start from, or that a pin or an output needs."""
    return x


@dataclass
class Graph:
    parameters: dict[str, Value] = field(default_factory=dict)  # tied names share a value
    buffers: dict[str, Value] = field(default_factory=dict)
    constants: dict[Value, torch.Tensor] = field(default_factory=dict)
    inputs: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    updates: dict[str, Value] = field(default_factory=dict)  # the buffers' new values
    module_outputs: dict[str, list[list[Value]]] = field(default_factory=dict)  # for each call of each module
    channels_last: set[str] = field(default_factory=set)  # the parameters that had them so
    pinned: set[Value] = field(default_factory=set)  # that the user has said a layout for, and so must stay
    is_local: bool = False  # other ranks run other calls beside this one
    keeps_tokens: bool = False  # and none of them may compute a part of it
    density: float = 1.0  # the share of the example's work that its token map leaves
    probes: bool = False  # backward looks for the tokens of its list that have no gradient
    # For logits that a group of ranks leaves unmade: their place among the outputs, and that of their head's operand.
    handed_over: dict[int, int] = field(default_factory=dict)
    # Once tokens are packed, outputs are copies. For each, the places of those that it was made from before.
    made_from: dict[int, list[int]] | None = None
    splits_outputs: bool = True  # or all are whole, as a submodule's are, which the model's own code goes on to use
    # Facts that capture relied on and that may fail at other sizes. The last node of each returns whether it holds.
    assumptions: list[list[Node]] = field(default_factory=list)
    # The modules that can't be captured, each with the reason. A graph with any serves only to plan the weights.
    plain: dict[str, str] = field(default_factory=dict)

    def stays_split(self, output: Value) -> bool:
        """Beside a loss, outputs such as logits are seldom read, and too large to gather for nothing."""
        is_handed_over = any(self.outputs[place] is output for pair in self.handed_over.items() for place in pair)
        return is_handed_over or (self.splits_outputs and output.ndim > 0 and any(map(is_loss, self.outputs)))

    def outputs_before(self, is_deferred: Callable[[Value], object]) -> dict[int, list[int]]:
        """For each output that is made from others, their places. A deferred one stands before all its node's."""
        found: dict[int, list[int]] = {}
        for index, source in enumerate(self.outputs):
            while source.node and source.node.op is fork:
                source = source.node.operands[0]
            later = self.dependents(set(source.node.results) if source.node and is_deferred(source) else {source})
            for other in (other for other, value in enumerate(self.outputs) if other != index and value in later):
                found.setdefault(other, []).append(index)
        return found

    def differentiable(self) -> tuple[int, ...]:
        """The places of the outputs that may get gradients."""
        return tuple(index for index, output in enumerate(self.outputs) if output.requires_grad)

    def rows(self) -> int:
        """The batch is the first dimension of the inputs, by majority."""
        counts = Counter(value.shape[0] for value in self.inputs.values() if value.ndim)
        return max(counts, key=counts.__getitem__, default=1)

    def sources(self) -> list[Value]:
        """What a rank's forward is given, in order."""
        return [
            *dict.fromkeys(self.parameters.values()),
            *self.buffers.values(),
            *self.constants,
            *self.inputs.values(),
        ]

    def callers_tensors(self) -> list[Value]:
        """Those that the caller may hold too, and that an output may show."""
        return [*self.buffers.values(), *self.inputs.values()]

    def updated(self) -> list[Value]:
        """The sources that get new contents."""
        return [(self.buffers | self.inputs)[name] for name in self.updates]

    def with_numbers(self, numbers: Numbers) -> "Graph":
        """A copy, with other numbers in place of its symbols."""
        copies: dict[Value, Value] = {}

        def value(old: Value) -> Value:
            if old not in copies:
                copies[old] = Value(with_numbers(old.shape, numbers), old.dtype, old.requires_grad, old.name)
            return copies[old]

        def named(values: dict[str, Value]) -> dict[str, Value]:
            return {name: value(old) for name, old in values.items()}

        return replace(
            self,
            nodes=[node.with_numbers(numbers, value) for node in self.nodes],
            constants={value(old): tensor for old, tensor in self.constants.items()},
            outputs=list(map(value, self.outputs)),
            module_outputs={
                name: [[copies[v] for v in values if v in copies] for values in calls]
                for name, calls in self.module_outputs.items()
            },
            assumptions=[],
            pinned=set(),
            **{key: named(getattr(self, key)) for key in ("parameters", "buffers", "inputs", "updates")},  # type: ignore[arg-type]
        )

    def dependents(self, sources: set[Value]) -> set[Value]:
        reached = set(sources)
        for node in self.nodes:
            if not reached.isdisjoint(node.operands):
                reached.update(node.results)
        return reached

    def visible(self) -> set[Value]:
        """What the script can read or pin, and so a pass must keep."""
        pinnable = (value for calls in self.module_outputs.values() for values in calls for value in values)
        return {*self.outputs, *self.updates.values(), *pinnable}

    def weights(self) -> set[Value]:
        """The parameters, and what is computed from them without any input."""
        return self.dependents(set(self.parameters.values())) - self.dependents(set(self.inputs.values()))

    def leaving_blocks(self) -> set[Value]:
        """The values that are read outside the block that made them."""
        return {
            operand
            for node in self.nodes
            for operand in node.operands
            if operand.node and block_of(operand.node.module) != block_of(node.module)
        }

    def replace(self, same: Mapping[Value, Value]) -> None:
        """Nodes and pins read each value's equal in its place."""
        for node in self.nodes:
            if not same.keys().isdisjoint(node.operands):
                node.set_arguments(*node.arguments(lambda value: same.get(value, value)))
        for calls in self.module_outputs.values() if same else ():
            calls[:] = [[same.get(value, value) for value in values] for values in calls]

    def drop_dead_nodes(self) -> None:
        self.nodes = needed(self.nodes, [*self.outputs, *self.updates.values(), *self.parameters.values()])

    def propagate_requires_grad(self) -> None:
        for node in self.nodes:
            if node.op is not parameter:
                flows = node.op is not torch.ops.aten.detach.default and any(v.requires_grad for v in node.operands)
                for result in node.results:
                    result.requires_grad = flows and (result.dtype.is_floating_point or result.dtype.is_complex)

    def labels(self) -> dict[Node, str]:
        """A name for each node that is the same for any batch, such as `layers.0.up: linear`."""
        counts: dict[str, int] = {}
        labels = {}
        for node in self.nodes:
            label = f"{node.module}: {op_name(node.op)}"
            counts[label] = counts.get(label, 0) + 1
            labels[node] = label if counts[label] == 1 else f"{label} {counts[label]}"
        return labels


def as_stored(value: Value) -> Value:
    """Under mixed precision a parameter, and so its gradient, is kept in a wider type than it is used in."""
    dtype = value.node["stored"] if value.node and value.node.op is parameter else None
    return value if dtype in (None, value.dtype) else Value(value.shape, dtype, value.requires_grad, value.name)


def is_loss(output: Value) -> bool:
    return output.ndim == 0 and output.dtype.is_floating_point


@functools.cache
def block_of(module: str) -> str:
    """The outermost numbered module that holds this one, such as `layers.3`, or nothing."""
    index = INDEX.search(module)
    return module[: index.end()] if index else ""


def pattern(name: str) -> str:
    """The glob that covers this name in every repeated block."""
    return INDEX.sub("*", name)

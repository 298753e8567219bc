"""Logits that a group of ranks leaves unmade. The rank whose call it is gets what it takes to make them alone."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Value
from shardwright.layout.layout import canonical, data_layout
from shardwright.ops.deferred import Deferred
from shardwright.ops.head import Step, logits_of
from shardwright.passes.heads import head_of, stored_operands
from shardwright.runtime.executable import Executable
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.pipeline import Pipeline
from shardwright.symbols import with_numbers
from shardwright.tensors.shards import Sharding

Weight = tuple[str, torch.dtype]  # a parameter's name, and the type that it is used in
Wholes = Mapping[Weight, Tensor]


class Head(NamedTuple):
    logits: Sharding
    dtype: torch.dtype
    hidden: Sharding
    weights: list[Weight]
    steps: tuple[Step, ...]


class Handover:
    def __init__(self, sharded: ShardedModel, executable: Executable | Pipeline, names: Mapping[Value, str]) -> None:
        graph, self._device = executable.graph, sharded.world.device

        def sharding(value: Value) -> Sharding:
            shape, layout = with_numbers((value.shape, executable.output_layout(value)), executable.numbers)
            layout = data_layout(layout)
            return sharded.sharding(shape, canonical(layout, sharded.mesh) or layout)

        self._heads: dict[int, Head] = {}  # by the logits' place. Their operands are the last outputs, in this order
        for place, hidden in graph.handed_over.items():
            logits, node = graph.outputs[place], head_of(graph.outputs[place])
            assert node
            weights = [(names[stored], used.dtype) for stored, used in stored_operands(node)]
            steps, operand = with_numbers(node["steps"], executable.numbers), sharding(graph.outputs[hidden])
            self._heads[place] = Head(sharding(logits), logits.dtype, operand, weights, steps)
        self.weights = [weight for head in self._heads.values() for weight in head.weights]

    def outputs(self, parts: Sequence[Tensor], wholes: Wholes | None) -> list[Tensor]:
        """With the group's ranks. Only the call's own has `wholes`, and another's logits are never read."""
        count = len(parts) - len(self._heads)
        outputs = list(parts[:count])
        for (place, head), part in zip(self._heads.items(), parts[count:], strict=True):
            hidden = head.hidden.join(part)
            operands = [hidden, *map(wholes.__getitem__, head.weights)] if wholes else []
            make = functools.partial(logits_of, head.steps, *operands)
            outputs[place] = Deferred(head.logits.shape, head.dtype, self._device, make)
        return outputs

    def gradients(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of the program's own outputs."""
        parts = [*grads, *[None] * len(self._heads)]
        for place, head in self._heads.items():
            if (grad := grads[place]) is not None:
                parts[place] = head.logits.cut(grad, head.dtype, self._device)
        return parts


def gathered(weights: Iterable[Weight], sharded: ShardedModel) -> Wholes:
    """With all ranks. They stay as they are now, whatever an optimizer does. Outputs that are held share equal ones."""
    found: dict[Weight, Any] = {}
    for name, dtype in dict.fromkeys(weights):
        parameter, earlier = sharded.parameters[name], sharded.heads.get((name, dtype))
        whole = parameter.sharding.join(torch_private.local_tensor(parameter).detach().to(dtype))
        is_new = earlier is None or not torch.equal(earlier, whole)
        found[name, dtype] = torch_private.snapshot(whole) if is_new else earlier
    sharded.heads.update(found)
    return found

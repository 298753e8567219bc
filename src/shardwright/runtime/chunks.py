"""A chunk of a pipeline as functions: its forward, and a backward for inputs and then for weights."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.backend.remaking import with_remade
from shardwright.graph.ir import Node, Routine, Value
from shardwright.lowering.accumulation import Sum
from shardwright.lowering.program import Outputs
from shardwright.pipeline.zero_bubble import split_backward
from shardwright.runtime.executable import Executable, Function


class Backward(NamedTuple):
    first: Function
    second: Function
    weights: list[Value]  # whose sums it is given
    flowing: list[Value]  # the other sources, whose gradients the first part returns


class Chunk(Executable):
    sums: dict[Value, torch.dtype]  # for each weight among its sources
    zero_bubble: bool

    def __init__(self, *args: Any, sums: dict[Value, torch.dtype], zero_bubble: bool) -> None:
        super().__init__(*args)
        self.sums, self.zero_bubble, self._parts = sums, zero_bubble, dict[Outputs, Backward]()

    def begin_backward(
        self, saved: dict[Value, Any], grads: Sequence[Tensor | None], total: Callable[[Value], Sum]
    ) -> tuple[dict[Value, Tensor], Callable[[], object]]:
        """The gradients of its inputs, and the rest of the work. `total` gives the sum that a weight's is added to."""
        outputs = self.reached(grads)
        if outputs not in self._parts:
            self._parts[outputs] = self._split(outputs)
        first, second, weights, flowing = self._parts[outputs]
        inputs = [*saved.values(), *(grads[index] for index in outputs), *map(total, weights), *self._sizes]
        saved.clear()
        results = first(inputs)
        held = [*results[len(flowing) :], *self._sizes]
        return dict(zip(flowing, results, strict=False)), lambda: second(held)

    def _split(self, outputs: Outputs) -> Backward:
        phase = self.phase(outputs)
        with self._symbols.reasoning():
            first, second, gradients, sums, _ = split_backward(self.program, phase, self.sums, self.zero_bubble)
            first, second = (with_remade(part, self._recipes) for part in (first, second))
            given, held = [*self.saved, *phase.routine.inputs[len(phase.saved) :], *sums.values()], _reads(second)
            begin = self._function(Routine(given, first, [*gradients.values(), *held]), outputs)
            return Backward(begin, self._function(Routine(held, second, []), outputs), list(sums), list(gradients))


def _reads(nodes: list[Node]) -> list[Value]:
    made = {result for node in nodes for result in node.results}
    return list(dict.fromkeys(value for node in nodes for value in node.operands if value not in made))

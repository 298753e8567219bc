"""What a rank holds from one step to the next, and what the optimizer's step takes."""

import math
from collections.abc import Container, Mapping, Sequence

from shardwright.cost.update import ACCESSES, MOMENTS, STATE_COPIES, piece_bytes, temporary_bytes
from shardwright.graph.ir import Value
from shardwright.graph.model import as_stored
from shardwright.layout.layout import local_shape
from shardwright.layout.mesh import coordinates
from shardwright.lowering.policy import GRADIENTS, PARAMETERS, STATE, Offload
from shardwright.lowering.solution import Solution
from shardwright.passes.heads import head_of

OTHERS, EARLIER, GATHERED_WEIGHTS = "buffers and inputs", "earlier gradients", "gathered weights"
RESTING = (PARAMETERS, STATE, OTHERS)


def state_sizes(weights: int, trained: int) -> dict[str, int]:
    """By kind, from the bytes of all weights and of those that get gradients."""
    return {PARAMETERS: weights, STATE: MOMENTS * trained, GRADIENTS: trained}


def on_device(sizes: Mapping[str, int], offload: Offload) -> dict[str, int]:
    return {kind: count * (kind not in offload.kinds) for kind, count in sizes.items()}


class State:
    def __init__(self, solution: Solution, weights: Sequence[Value], reached: Container[Value]) -> None:
        """Of the first rank with these weights. The `reached` get gradients, as any may in plain Python."""
        graph, prices, self._offload = solution.graph, solution.prices, solution.policy.offload
        here = coordinates(solution.mesh, 0)
        items = {v: math.prod(local_shape(v.shape, solution.layout(v), solution.mesh, here)) for v in set(weights)}
        self.shards = {value: count * as_stored(value).dtype.itemsize for value, count in items.items()}
        self._trained = [self.shards[v] for v in weights if v in reached or (graph.plain and v.requires_grad)]
        self.sizes = state_sizes(sum(self.shards[value] for value in weights), sum(self._trained))

        self.resting = on_device(self.sizes, self._offload)
        self.gradients = self.resting.pop(GRADIENTS)
        self.resting[OTHERS] = sum(value.bytes for value in {*graph.sources()} - {*graph.parameters.values()})
        heads = (head_of(graph.outputs[place]) for place in graph.handed_over if solution.calls > 1)
        # A loop holds the last call's output while it makes the next.
        self.resting[OTHERS] += 2 * sum(value.bytes for head in heads if head for value in head.operands)
        if solution.accumulates:
            self.resting[EARLIER] = self.gradients

        copying = self._copying(solution) * sum(self.shards[value] for value in weights if value.requires_grad)
        self.update_seconds = copying + sum(prices.update(v, items[v] * v.dtype.itemsize) for v in weights)

    def while_updating(self) -> dict[str, int]:
        pieces = STATE_COPIES * piece_bytes(self._trained) * bool(self._offload.disk)
        resting = {kind: self.resting[kind] for kind in RESTING}
        return resting | {GRADIENTS: self.gradients, "optimizer temporaries": temporary_bytes(self._trained) + pieces}

    def _copying(self, solution: Solution) -> float:
        """Seconds for each byte of weights. What is offloaded moves once, and a host's link goes both ways at once."""
        disk, bandwidth = self._offload.disk, solution.prices.cluster.copy_bandwidth
        return sum(
            (sum if kind in disk else max)(copies) / bandwidth(kind in disk)
            for kind, copies in zip((STATE, GRADIENTS, PARAMETERS), ACCESSES, strict=True)
            if kind in self._offload.kinds
        )

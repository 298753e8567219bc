"""Which weights, or gradients, travel together."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from shardwright.graph.ir import Value
from shardwright.layout.layout import largest_share
from shardwright.layout.reshard import Step
from shardwright.lowering.solution import Solution

Item = TypeVar("Item")
NEGLIGIBLE = 2**-12  # of a device's memory, which is not worth more collectives to save


class Buckets(Generic[Item]):
    """Small tensors share a collective's latency. Large ones go alone, which saves copying them."""

    def __init__(self, solution: Solution) -> None:
        self.solution = solution
        self._open: dict[Hashable, tuple[list[Item], float]] = {}

    def add(self, item: Item, value: Value, steps: Sequence[Step], kind: Hashable = None) -> list[Item]:
        """Returns the bucket that this item has filled, if any. Only those of one `kind` share one."""
        first = next((step for step in steps if step.communicates), None)
        if first is None:
            return [item]
        size = value.bytes * max(largest_share(layout, self.solution.mesh) for layout in (first.source, first.target))
        full = self.solution.prices.bucket_bytes(first)
        if self.solution.policy.regather:
            full = min(full, max(self.solution.layer_bytes / 2, NEGLIGIBLE * self.solution.prices.device.memory))
        if size >= full / 2:
            return [item]
        key = kind, value.dtype, tuple((step.kind, step.axes) for step in steps)
        items, total = self._open.pop(key, ([], 0.0))
        if total + size < full:
            self._open[key] = [*items, item], total + size
            return []
        return [*items, item]

    def rest(self) -> list[list[Item]]:
        return [items for items, _ in self._open.values()]

"""A capture's twin, which runs on the distinct tokens that matter. Their number is one more of its variables."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.capture import Call, Capture, Variables
from shardwright.capture.state import Slot
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import Value
from shardwright.passes import BEFORE_SEARCH, run_passes
from shardwright.passes.packing import mapper, pack
from shardwright.passes.tokens import Region
from shardwright.symbols import Number

WORTH = 0.9  # of a call's arithmetic, that the list may leave for a second program to pay
SOME_COUNT = 1009  # of tokens, as the example until a call has one


class WithCount(NamedTuple):
    """The twin's variables."""

    inner: Variables
    latest: dict[int, Tensor]  # map

    def values(self, call: Call) -> tuple[Number, ...]:
        return *self.inner.values(call), len(self.latest[0])


class Packing:
    @no_garbage_collection()
    def __init__(self, capture: Capture) -> None:
        self._capture, self._latest = capture, dict[int, Tensor]()
        self._twin: Capture | None = None
        self._symbols, numbers = capture.symbols.moved(capture.symbols.examples, SOME_COUNT)
        with self._symbols.reasoning():
            graph = capture.graph.with_numbers(numbers)
            run_passes(graph, BEFORE_SEARCH)
            self._region = Region(graph)
            self._map = mapper(self._region) if self._region.share else None
        self._holds, self._numbers = self._symbols.test(), self._symbols.evaluator()
        pairs = zip(capture.graph.sources(), graph.sources(), strict=True)
        self._slots = {new: capture.slots[old] for old, new in pairs if old in capture.slots}
        self._unpacked = [value for value in self._slots if not value.node], list(graph.inputs.values())

    def twin(self, call: Call, device: torch.device) -> Capture | None:
        """Set up for this call, if that pays."""
        values = self._capture.variables.values(call)
        if not self._map or not self._holds((*values, SOME_COUNT)):
            return None
        held, inputs = self._unpacked
        given: dict[Value, Any] = {value: self._slots[value].get() for value in held}
        found, shown = self._map(
            given | dict(zip(inputs, call.tensors, strict=True)), self._numbers((*values, SOME_COUNT))
        )
        count, whole = len(found.places), len(found.slots)
        if self._region.read:  # one program then serves all calls, as a list of every token costs little
            pays = shown < whole or count < WORTH * whole or self._twin is not None
        else:  # the capture's own backward leaves padding out
            pays = (1 + 2 * call.grad_enabled) * count < WORTH * (whole + 2 * call.grad_enabled * shown)
        if not pays or count < 2:
            return None
        self._twin = self._twin or self._packed()
        with torch.inference_mode(False):
            parts = [torch.from_numpy(part).to(device, non_blocking=True) for part in found]
        self._latest.update(enumerate((*parts[:2], parts[2].view(1, 1, 1, -1), parts[3])))
        return self._twin if self._twin.holds_at((*values, count)) else None

    @no_garbage_collection()
    def _packed(self) -> Capture:
        capture, graph = self._capture, self._region.graph
        with self._symbols.reasoning():
            parts = pack(self._region, self._symbols.variables[-1])
        twins = dict(zip(capture.graph.sources(), graph.sources(), strict=False))
        return replace(
            capture,
            graph=graph,
            slots=self._slots | {value: Slot(self._latest, index) for index, value in enumerate(parts)},
            assigned=[twins[value] for value in capture.assigned],
            variables=WithCount(capture.variables, self._latest),  # type: ignore[arg-type]
            symbols=self._symbols,
        )

"""A capture's twin, which runs on the distinct tokens that matter. Their number is one more of its variables."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.capture import Call, Capture, Variables
from shardwright.comm.group import Group
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import Value
from shardwright.ops.shares import LEAST_KEPT, at_home
from shardwright.ops.token_map import TokenMap
from shardwright.ops.travel import Journey
from shardwright.passes import BEFORE_SEARCH, run_passes
from shardwright.passes.packing import mapper, pack
from shardwright.passes.tokens import Region
from shardwright.passes.travel import Traveller, let_travel
from shardwright.ranks.control import digest
from shardwright.rules.registry import is_random, rules_for
from shardwright.symbols import Number

WORTH = 0.9  # of a call's arithmetic, that the list may leave for a second program to pay
SOME_COUNTS = 1009, 1013, 1019  # as examples: the tokens that a rank has, those that it computes, and their keys


class WithCounts(NamedTuple):
    """The twin's variables."""

    inner: Variables

    def values(self, call: Call) -> tuple[Number, ...]:
        return *self.inner.values(call), *call.token_counts


class Listed(NamedTuple):
    map: TokenMap
    shown: int  # of the tokens in the rows, by attention's mask


def _may_be_deferred(value: Value) -> bool:
    node = value.node
    return bool(node and any(node.results.index(value) in rule.implementation.deferred for rule in rules_for(node)))


class Packing:
    @no_garbage_collection()
    def __init__(self, capture: Capture, travels: bool = False) -> None:
        """If it `travels`, a rank may compute other ranks' tokens."""
        # A call that is made again from the same seed must draw the same numbers, whatever its mode.
        self._capture, self._travels, self._draws = capture, travels, any(map(is_random, capture.graph.nodes))
        self._some_counts = SOME_COUNTS[: 3 if travels else 1]
        self._symbols, numbers = capture.symbols.moved(capture.symbols.examples, *self._some_counts)
        with self._symbols.reasoning():
            graph = capture.graph.with_numbers(numbers)
            run_passes(graph, BEFORE_SEARCH)
            self._region = region = Region(graph)
            self._map = mapper(region) if (region.attention and not self._draws if travels else region.share) else None
        self._holds, self._numbers = self._symbols.test(), self._symbols.evaluator()
        pairs = zip(capture.graph.sources(), graph.sources(), strict=True)
        self._slots = {new: capture.slots[old] for old, new in pairs if old in capture.slots}
        self._unpacked = [value for value in self._slots if not value.node], list(graph.inputs.values())
        self.is_causal, self._is_used = region.is_causal, False
        self._probes, self._rows_counted = False, list[Tensor]()  # by the last backward
        self.traveller: Traveller | None = None
        self._twin = self._packed() if travels and self._map else None
        self.likeness = digest((self.traveller and self.traveller.likeness, capture.read_by_functions))

    def listed(self, call: Call) -> Listed | None:
        values = *self._capture.variables.values(call), *self._some_counts
        if not self._map or not self._holds(values):
            return None
        held, inputs = self._unpacked
        given: dict[Value, Any] = {value: self._slots[value].get() for value in held}
        found = Listed(*self._map(given | dict(zip(inputs, call.tensors, strict=True)), self._numbers(values)))
        return found if len(found.map.places) >= LEAST_KEPT else None

    def pays(self, listed: Listed, has_backward: bool) -> bool:
        count, shown, whole = len(listed.map.places), listed.shown, len(listed.map.slots)
        has_backward |= self._draws
        if (
            self._is_used and not self._draws and (self._travels or self._region.read)
        ):  # a list of every token costs little
            return True
        if self._region.read:
            return shown < whole or count < WORTH * whole
        # The capture's own backward leaves padding out.
        return (1 + 2 * has_backward) * count < WORTH * (whole + 2 * has_backward * shown)

    def twin(self, call: Call, found: TokenMap, journey: Journey | None, device: torch.device) -> Capture | None:
        """Gives the call its map. Without a journey, its tokens stay."""
        self._twin, self._is_used = self._twin or self._packed(), True
        if self._travels:
            journey = journey or Journey(Group((), 1, 0), [found.ends], at_home([found.ends]))
            found = found._replace(ends=journey.ends)
        with torch.inference_mode(False):
            joined = torch.from_numpy(np.concatenate(found)).to(device, non_blocking=True)  # one copy for all
            parts = list(joined.split_with_sizes(list(map(len, found))))
            parts[2:3] = [parts[2].view(1, 1, 1, -1)]
            call.token_map = [*parts, journey.ticket(device)] if journey else parts
        call.token_counts = len(found.places), *(journey.sizes if journey else ())
        if self._rows_counted:  # the map has just waited for the device
            self._probes = not self._rows_counted.pop().all()
        twin = self._probing if self._probes else self._twin
        return twin if twin.holds_at(twin.variables.values(call)) else None

    def note_gradients(self, grads: Sequence[Tensor | None]) -> None:
        """Looking for tokens without one costs each backward a wait, so it begins once a whole row has had none."""
        by_row = [grad for grad in grads if grad is not None and grad.ndim and grad.numel()]
        if by_row and self.is_causal and not self._probes:
            self._rows_counted = [(grad := min(by_row, key=Tensor.numel)).reshape(len(grad), -1).any(1)]

    @functools.cached_property
    def _probing(self) -> Capture:
        assert self._twin
        return replace(self._twin, graph=replace(self._twin.graph, probes=True))

    @no_garbage_collection()
    def _packed(self) -> Capture:
        capture, graph = self._capture, self._region.graph
        count, *others = counts = self._symbols.variables[-len(self._some_counts) :]
        with self._symbols.reasoning():
            graph.made_from = graph.outputs_before(_may_be_deferred)
            packer = pack(self._region, count, counts[-1])
            self.traveller = let_travel(graph, packer, *others) if self._travels else None
        twins = dict(zip(capture.graph.sources(), graph.sources(), strict=False))
        return replace(
            capture,
            graph=graph,
            slots=self._slots,
            assigned=[twins[value] for value in capture.assigned],
            variables=WithCounts(capture.variables),  # type: ignore[arg-type]
            symbols=self._symbols,
        )

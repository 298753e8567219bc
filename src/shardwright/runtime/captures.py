"""The captures of one kind of call, and which of its numbers have been seen to vary."""

import functools
import logging
import math
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture import Call, Capture, Target, Variables, capture_call
from shardwright.layout.layout import Shape
from shardwright.ops.travel import Journey
from shardwright.passes.tokens import may_gain, tokens_of
from shardwright.ranks.world import World
from shardwright.runtime.binding import Binding
from shardwright.runtime.packing import Listed, Packing
from shardwright.symbols import Number, with_numbers

log = logging.getLogger("shardwright")
KEPT = 64  # captures, and sizes of each
STRIKES = 2  # captures in a row that needed a number's value, after which it is no variable
PATIENCE = 16  # captures in a row, after which the user is told
REFUSALS = 3  # in a row, after which capture is tried ever less often


@dataclass(eq=False)
class Known:
    capture: Capture
    origin: int  # numbers the captures that the ranks have made together
    others: list[Any]  # the call's sizes and numbers that are no variables
    form: Hashable = None
    bindings: dict[tuple[Number, ...], Binding] = field(default_factory=dict)  # by the variables' values
    packing: Packing | None = None
    twins: dict[Capture, "Known"] = field(default_factory=dict)
    packed_by: Packing | None = None  # if it is a twin that runs on a list
    _versions: list[tuple[weakref.ref[Tensor], int]] = field(default_factory=list)  # of the buffers, after a call

    @property
    def changes_state(self) -> bool:
        return bool(self.capture.graph.updates or self.capture.settings)

    def buffers(self) -> dict[str, Tensor]:
        return {value.name: self.capture.slots[value].get() for value in self.capture.buffers_read}

    def note_buffers(self) -> None:
        self._versions = [(weakref.ref(x), torch_private.version(x)) for x in self.buffers().values()]

    def buffers_were_changed(self) -> bool:
        """By other code, which may have done it differently on each rank."""
        now = self.buffers().values()
        return len(now) != len(self._versions) or any(
            old() is not x or version != torch_private.version(x)
            for (old, version), x in zip(self._versions, now, strict=True)
        )

    def serves(self, call: Call) -> bool:
        capture = self.capture
        if capture.variables.others(call) != self.others or not capture.guards.hold():
            return False
        return (values := capture.variables.values(call)) in self.bindings or capture.holds_at(values)

    def all_bindings(self) -> list[Binding]:
        return [*self.bindings.values(), *(binding for twin in self.twins.values() for binding in twin.all_bindings())]

    def tokens(self, call: Call) -> int:
        """In the call's rows, if it has attention."""
        numbers = self.capture.numbers(self.capture.variables.values(call))
        return math.prod(with_numbers(self._tokens, numbers)) if self._tokens else 0

    @functools.cached_property
    def _tokens(self) -> Shape | None:
        with self.capture.symbols.reasoning():
            return tokens_of(self.capture.graph)

    @functools.cached_property
    def travelling(self) -> Packing:
        return Packing(self.capture, travels=True)

    @functools.cached_property
    def at_home(self) -> "Known":
        """Its twin, for which the experts come to the tokens."""
        return self._twin(replace(self.capture, graph=replace(self.capture.graph, keeps_tokens=True)), self.packed_by)

    def listed(self, call: Call) -> Listed | None:
        return self.packing.listed(call) if self.packing else None

    def for_tokens(self, call: Call, listed: Listed | None, journey: Journey | None, device: torch.device) -> "Known":
        """Its twin, if tokens travel, or the call has enough padding or equal prefixes."""
        if not (self.packing and listed and (journey or self.packing.pays(listed, call.grad_enabled))):
            return self
        twin = self.packing.twin(call, listed.map, journey, device)
        return self._twin(twin, self.packing) if twin else self

    def note_gradients(self, grads: Sequence[Tensor | None]) -> None:
        if self.packed_by:
            self.packed_by.note_gradients(grads)

    def _twin(self, capture: Capture, packed_by: Packing | None) -> "Known":
        if capture not in self.twins:
            self.twins[capture] = Known(capture, self.origin, self.others, packed_by=packed_by)
        return self.twins[capture]

    def keep(self, values: tuple[Number, ...], binding: Binding) -> None:
        self.bindings[values] = binding
        if len(self.bindings) > KEPT:
            del self.bindings[next(iter(self.bindings))]


class Captures:
    def __init__(self, world: World, target: Target, packs: bool, varying: Iterable[tuple[int, int]]) -> None:
        """It `packs` tokens where the plan can run on a list of them. It expects some inputs' dimensions to vary."""
        self._world, self._target, self._packs = world, target, packs
        self._known: list[Known] = []
        self._last: tuple[list[tuple[int, ...]], list[Number]] | None = None
        self._varying = Variables(tuple(varying))
        self._strikes = Counter[Hashable]()
        self._misses = self._refusals = 0

    @property
    def was_refused(self) -> bool:
        return bool(self._known and self._known[-1].capture.graph.plain)

    def find(self, call: Call) -> Known | None:
        """Asks no other rank."""
        found = next((known for known in reversed(self._known) if known.serves(call)), None)
        if found and not found.capture.graph.plain:
            self._misses = self._refusals = 0
        return found

    def behind(self, binding: Binding, call: Call) -> Capture | None:
        """The binding's capture, if it still is the model's for this call."""
        bound = (known for known in self._known if binding in known.all_bindings())
        return next((known.capture for known in bound if known.serves(call)), None)

    def add(self, call: Call, capture: Capture, origin: int) -> Known:
        known = Known(capture, origin, capture.variables.others(call))
        known.packing = Packing(capture) if self._packs and may_gain(capture.graph) else None
        capture.guards.renew()
        self._known, self._last = [*self._known[1 - KEPT :], known], (call.shapes, call.numbers)
        return known

    def make(self, call: Call, origin: int) -> Known | None:
        """With all ranks. Gives nothing where capture has failed so often that it is not worth a try."""
        self._misses, self._refusals = max(self._world.gather((self._misses + 1, self._refusals)))
        if self._refusals >= REFUSALS and self._misses.bit_count() > 1:
            return None
        variables, struck = self._variables(call), list[Hashable]()
        while True:
            capture = self._world.together(lambda: capture_call(self._target, call, variables))  # noqa: B023
            if any(self._world.gather(bool(capture.looping))):
                self._target = self._target._replace(looping=self._target.looping | capture.looping)
                continue
            names = variables.names()
            needed = range(len(names)) if capture.graph.plain else capture.symbols.fixed()
            if not (fixed := [names[index] for index in set().union(*self._world.gather(needed))]):
                break
            variables, struck = variables.without(fixed), struck + fixed
        if any(self._world.gather(bool(capture.graph.plain))):
            capture.graph.plain = capture.graph.plain or {self._target.path: "another rank can't capture it"}
            self._refusals += 1
        else:
            self._strikes = Counter({k: n for k, n in self._strikes.items() if k not in names}) + Counter(struck)
            self._warn(any(self._strikes[name] == STRIKES for name in struck))
        return self.add(call, capture, origin)

    def _variables(self, call: Call) -> Variables:
        """Whatever has ever differed from one capture to the next."""
        if self._last:
            (shapes, numbers), (dims, arguments, slots) = self._last, self._varying
            sizes = ((i, d, n) for i, shape in enumerate(call.shapes) for d, n in enumerate(shape))
            changed = self._known[-1].capture.guards.changed_numbers()
            self._varying = Variables(
                tuple(sorted({*dims, *((i, d) for i, d, n in sizes if n != shapes[i][d])})),
                tuple(sorted({*arguments, *(i for i, n in enumerate(call.numbers) if n != numbers[i])})),
                tuple({slot.identity: slot for slot in (*slots, *changed)}.values()),
            )
        hopeless = [name for name in self._varying.names() if self._strikes[name] >= STRIKES]
        variables = self._varying.without(hopeless).possible(call)
        # A number that a rank keeps for itself, such as its own count of steps, is no variable of them all.
        everyones = self._world.gather((variables.dims, variables.arguments, variables.values(call)))
        if any(theirs != everyones[0] for theirs in everyones):
            return variables._replace(slots=()) if len({theirs[:2] for theirs in everyones}) == 1 else Variables()
        return variables

    def _warn(self, is_hopeless: bool) -> None:
        if self._world.is_first and (is_hopeless or self._misses == PATIENCE):
            cause = (
                "it needs one of its sizes or numbers as a plain value, as len() and range() do. Keep to a few values"
                if is_hopeless
                else "something that it reads keeps changing, or it branches on a size. Pass what changes as a tensor"
            )
            log.warning("%s is captured again and again, because %s.", self._target.path or "The model", cause)

"""Which initialisers gave a tensor on `meta` its values, or why that can't be known.

Such a tensor keeps no trace of its values but a count of the writes to it. That count misses writes through `.data`,
initialisers that return at once on `meta`, and a new tensor in the old one's place, so those are sought in the code.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from shardwright.capture.state import tensor_slots
from shardwright.checkpoint.builders import BUILDERS, Step
from shardwright.checkpoint.construction import STANDARD, Line, Reader, initialisers
from shardwright.checkpoint.statements import SETTERS

UNCOUNTED = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
HARMLESS = {"requires_grad_", "share_memory_"}
EVERYTHING = {"parameters", "named_parameters", "modules", "named_modules", "children", "named_children", "apply"}
EVERY_BUFFER = {"buffers", "named_buffers", "state_dict"}
COPYING = {"deepcopy", "_get_clones"}
ADDING = {"append", "insert", "extend", *SETTERS}
EMPTY = {"empty", "empty_like", "new_empty", "Tensor", "FloatTensor"}
RANDOM = {"rand", "randn", "randint", "randperm", "normal", "rand_like", "randn_like", "normal_", "uniform_"}
CONSTANT = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1, "full": None, "full_like": None, "tensor": None}
# Minus the depth of a module, as inner ones are built first, and a line of its constructor.
Moment = tuple[float, float]
START, END = (-math.inf, 0), (math.inf, 0)


class Place(NamedTuple):
    """One of a tensor's names, and the modules on the way to it."""

    parts: list[str]
    inwards: list[nn.Module]
    since: Moment = START  # when it was tied to the tensor

    @staticmethod
    def of(model: nn.Module, name: str) -> "Place":
        parts = name.split(".")
        return Place(parts, [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))])

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.slot)

    @property
    def slot(self) -> tuple[nn.Module, str]:
        return self.inwards[-1], self.parts[-1]


class Call(NamedTuple):
    step: Step
    depth: int  # of the module whose constructor makes it
    moment: Moment = END
    is_certain: bool = True


class History:
    def __init__(self, model: nn.Module) -> None:
        self._reader = Reader(model)
        names = [name.split(".") for slots in tensor_slots(model) for name in slots]
        self._leaves = {parts[-1] for parts in names}
        self._modules = {part for parts in names for part in parts[:-1] if not part.isdecimal()}
        self._suspects: dict[type | None, list[Line]] = {}

    def calls(self, places: list[Place]) -> list[Call]:
        """Of the initialisers that the constructors apply to the tensor that was made at the first place, in order."""
        place, *others = places
        calls = self._calls(place)
        if not others:
            return calls
        for other in others:  # a constructor that has tied it meets it under each name
            later = (call for call in self._calls(other) if call.moment > other.since)
            calls += [call for call in later if call.step.owner in place.inwards and call not in calls]
        order = {module: index for index, module in enumerate(_children_first(place.inwards[0]))}
        return sorted(calls, key=lambda call: (call.moment, *(order[module] for module in call.step.arguments)))

    def _calls(self, place: Place) -> list[Call]:
        calls: list[Call] = []
        for depth, module in reversed(list(enumerate(place.inwards))):
            own, is_assigned = list[Call](), False
            for index, line in enumerate(self._constructor(module)):
                steps: list[Step] = []
                if line.assigns(place.parts[depth]):
                    may_stay = is_assigned and line.is_conditional  # as when this is another branch
                    own, is_assigned = [call._replace(is_certain=False) for call in own if may_stay], True
                elif line.initialiser and line.initialiser in initialisers(type(module)):
                    steps = _steps(place.inwards[depth:], line.initialiser)
                elif line.initialiser:
                    builders = (builder for builder in BUILDERS if line.initialiser in builder.finishers)
                    done = [call.step for call in calls + own]
                    steps = [
                        step for each in builders for step in each.steps(place.inwards[depth:]) if step not in done
                    ]
                own += [
                    Call(step, depth, (-depth, index), line.is_trusted or not line.is_conditional) for step in steps
                ]
            calls += own
        return calls

    def spare_calls(self, place: Place) -> list[Call]:
        """Of the standard initialisers that are defined, for a tensor that the constructors leave without values."""
        return [
            Call(step, depth)
            for depth, module in reversed(list(enumerate(place.inwards)))
            for method in initialisers(type(module))
            if method in STANDARD
            for step in _steps(place.inwards[depth:], method)
        ]

    def filling(self, place: Place) -> list[Call]:
        """If the tensor is made as ones or as zeros, whichever branch its constructor takes."""
        module, name = place.slot
        lines = [x for x in self._constructor(module) if x.is_own and x.statement.target == ("self", name)]
        kinds = {None if line.is_trusted else line.statement.constant for line in lines} - {"None"}
        steps = [Step(module, name, (), False, CONSTANT[kind]) for kind in ("ones", "zeros") if kinds == {kind}]
        return [Call(step, len(place.inwards) - 1, START) for step in steps]

    def tied_at(self, place: Place) -> Moment:
        """START if the tensor may have been made there."""
        for depth, module in reversed(list(enumerate(place.inwards))):
            name, lines = ".".join(place.parts[depth:]), list(enumerate(self._constructor(module)))
            for builder in (each for each in BUILDERS if name in each.tied_later(module)):
                return -depth, next((i for i, line in lines if line.initialiser in builder.finishers), math.inf)
            for index in (i for i, line in lines if self._ties(line, place)):
                return -depth, index
        return END if any(self._ties(line, place) for line in self._changes(None)) else START

    def copier(self, place: Place) -> tuple[int, Line] | None:
        """The outermost constructor that copies modules, and its depth. The script's is -1."""
        scopes = enumerate(map(self._changes, (None, *map(type, place.inwards[:-1]))), -1)
        copying = ((depth, line) for depth, lines in scopes for line in lines if _copies(line))
        return next(copying, None)

    def unseen_write(self, place: Place, depth: int | None = None, only_by_name: bool = False) -> Line | None:
        """Code that may have set the tensor without being counted: the script, or a constructor outside `depth`."""
        for line in self._lines(place, depth):
            if _writes_uncounted(line) and self._may_mean(line, place, only_by_name):
                return line
            if self._stores(line, place) and not _is_tie(line) and not _makes_empty(line):
                return line
        return None

    def any_write(self, place: Place, depth: int | None = None) -> Line | None:
        """For a tensor that has lost its count, as a copy has."""
        known = self._leaves | self._modules | EVERYTHING | EVERY_BUFFER
        for line in self._lines(place, depth):
            writes = _in_place(line) and line.names & known and self._may_mean(line, place, False)
            if writes or (_loads(line) and type(place.inwards[-1]).__name__ in line.names):
                return line
        return None

    def attaching(self, place: Place, depth: int, moment: Moment = END) -> Line | None:
        """Code that may have put the tensor's module under the one at `depth`, after that moment of its constructor."""
        earlier = {id(line) for i, line in enumerate(self._constructor(place.inwards[depth])) if (-depth, i) < moment}
        kinds = {type(module).__name__ for module in place.inwards[depth + 1 :]}
        for line in (line for line in self._lines(place, depth + 1) if kinds & line.reached):
            statement = line.statement
            adds = statement.updates or not statement.names.isdisjoint(ADDING)
            is_late = not (line.is_own and id(line) in earlier)
            for index in range(depth, len(place.parts) - 1):
                if type(place.inwards[index + 1]).__name__ in line.reached and (
                    self._targets(line, place.parts[: index + 1])
                    or (adds and is_late and index > depth and _names_item(line, place.parts[: index + 1]))
                ):
                    return line
        return None

    def contradiction(self, place: Place, read: Callable[[], Tensor]) -> Line | None:
        """The statement that makes the tensor, unless an initialiser that no constructor calls gives the same."""
        module = place.inwards[-1]
        making = [line for line in self._constructor(module) if line.assigns(place.parts[-1])]
        # Another branch may assign None.
        making = [line for line in making if not line.is_trusted and line.reached & {"torch", "Parameter", *EMPTY}]
        return next((line for line in making if not _makes_empty(line) and not _agrees(line, place, read())), None)

    def _constructor(self, module: nn.Module) -> list[Line]:
        return self._reader.constructor(type(module))

    def _lines(self, place: Place, depth: int | None = None) -> Iterator[Line]:
        """Those that change anything, in the script and in the constructors outside `depth`."""
        kinds = (*map(type, reversed(place.inwards[:depth])), None)
        return (line for kind in kinds for line in self._changes(kind) if not line.is_trusted)

    def _changes(self, kind: type | None) -> list[Line]:
        if kind not in self._suspects:
            lines = self._reader.constructor(kind) if kind else self._reader.script
            self._suspects[kind] = [line for line in lines if _may_change(line)]
        return self._suspects[kind]

    def _may_mean(self, line: Line, place: Place, only_by_name: bool) -> bool:
        modules, leaves = line.names & self._modules, line.names & self._leaves
        if not isinstance(place.tensor, nn.Parameter):
            return place.parts[-1] in leaves or bool(line.names & EVERY_BUFFER)
        if line.names & EVERYTHING:
            return not only_by_name or not leaves or place.parts[-1] in leaves
        if only_by_name:
            return not line.names.isdisjoint(place.parts[-3:-1])
        return (not modules or not modules.isdisjoint(place.parts)) and (not leaves or place.parts[-1] in leaves)

    def _stores(self, line: Line, place: Place) -> bool:
        is_tensor = _is_tie(line) or "Parameter" in line.reached or not isinstance(place.tensor, nn.Parameter)
        is_remade = line.is_own and line.statement.target == ("self", place.parts[-1]) and line.statement.has_arithmetic
        return (is_tensor and self._targets(line, place.parts)) or (is_remade and not line.assigns(place.parts[-1]))

    def _ties(self, line: Line, place: Place) -> bool:
        return not line.is_trusted and _is_tie(line) and self._stores(line, place)

    def _targets(self, line: Line, parts: list[str]) -> bool:
        """Whether it may assign to that path from outside the constructor of the module that has the attribute."""
        *path, receiver, attribute = line.statement.target
        if attribute != parts[-1] or (receiver == "self" and line.is_own):
            return False
        is_named = receiver in self._modules and (bool(path) or _is_tie(line))  # a variable may have any name
        return not is_named or [receiver] == parts[-2:-1]


def _steps(inwards: list[nn.Module], method: str) -> list[Step]:
    if initialisers(type(inwards[0]))[method]:
        return [Step(inwards[0], method, (module,)) for module in reversed(inwards)]
    return [Step(inwards[0], method)]


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _names_item(line: Line, parts: list[str]) -> bool:
    return parts[-1] in line.names or (parts[-1].isdecimal() and parts[-2] in line.names)


def _may_change(line: Line) -> bool:
    statement = line.statement
    return bool(statement.target[-1] or statement.names & (ADDING | COPYING) or _loads(line) or _in_place(line))


def _loads(line: Line) -> bool:
    return not line.statement.names.isdisjoint({"from_pretrained", "_weight"})


def _in_place(line: Line) -> bool:
    named = line.meant - HARMLESS
    return line.statement.updates or any(name.endswith("_") and name.strip("_") == name[:-1] != "" for name in named)


def _writes_uncounted(line: Line) -> bool:
    statement = line.statement
    if line.meant & UNCOUNTED:
        return True
    receiver, attribute = statement.target[-2:]
    assigns = attribute == "data" and receiver != "self"
    if assigns or (statement.reads_data and statement.updates):  # as is done to any object that has `data`
        return (
            bool(line.names & {"torch", "weight", "bias", *EVERYTHING}) or receiver in ("weight", "bias") or line.is_own
        )
    return statement.reads_data and _in_place(line)


def _is_tie(line: Line) -> bool:
    """It assigns a tensor that exists already."""
    statement = line.statement
    return statement.names.isdisjoint({"Parameter", "torch"}) and not statement.has_arithmetic and not statement.calls


def _copies(line: Line) -> bool:
    """Anything but a configuration."""
    names = [chain[-1].lower() for chain in line.statement.chains] + [""]
    return any(name in COPYING and "config" not in next and "cfg" not in next for name, next in pairwise(names))


def _makes_empty(line: Line) -> bool:
    return bool(line.reached & EMPTY) and line.reached.isdisjoint({*RANDOM, *CONSTANT}) and not _in_place(line)


def _agrees(line: Line, place: Place, value: Tensor) -> bool:
    module, tensor = place.inwards[-1], place.tensor
    if line.reached & RANDOM:
        return False
    kinds, first = line.statement.names & set(CONSTANT), value.flatten()[:1]
    is_constant = bool((value == first).all())
    if not isinstance(tensor, nn.Parameter) and not is_constant:
        operations = {chain[-1] for chain in line.statement.chains} & set(dir(value)) - {"device", "dtype", "to"}
        return not kinds or bool(operations) or line.statement.has_arithmetic or "tensor" in kinds
    numbers: set[float | None] = {CONSTANT[kind] for kind in kinds}
    if None in numbers or (1 in numbers and line.statement.has_arithmetic):
        settings = (number for number in vars(module).values() if type(number) is float)
        numbers = {*line.statement.numbers, *settings}
    is_named = any(x is not None and math.isclose(x, y, rel_tol=1e-2) for x in numbers for y in first.tolist())
    return is_constant and (is_named or not (kinds or isinstance(tensor, nn.Parameter)))

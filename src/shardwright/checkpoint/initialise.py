"""Values for tensors that were built on `meta`: those that building on the CPU gives, or a refusal."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.capture.state import named_tensors
from shardwright.checkpoint.builders import BUILDERS, Builder
from shardwright.checkpoint.deferred import Deferring
from shardwright.checkpoint.history import START, Call, History, Place
from shardwright.checkpoint.replay import Replay, Values, is_complete, like
from shardwright.checkpoint.stored import Stored
from shardwright.errors import ShardwrightError
from shardwright.torch_private import version


def initial_values(
    model: nn.Module, names: list[str], seed: int, stored: Mapping[str, list[Stored]] = {}
) -> Iterator[tuple[str, Any]]:
    """Things to slice, each until the next is asked for, and the same on every rank. The model is left as it was."""
    start = _Start(model, names, seed, stored)
    for name in names:
        with start.opened(name) as whole:
            yield name, whole


class _Unset(NamedTuple):
    name: str
    places: list[Place]  # in a blank copy of the model, with the one where it was made first
    writes: int
    may_have_lost_count: bool


class _Start:
    def __init__(self, model: nn.Module, names: list[str], seed: int, stored: Mapping[str, list[Stored]]) -> None:
        self._model, self._stored, self._tensors = model, stored, named_tensors(model)
        self._first = {id(tensor): name for name, tensor in reversed(self._tensors.items())}
        self._copies = {name: x for builder in BUILDERS for name, x in builder.copies(model).items()}
        self._adapters = {name: x for builder in BUILDERS for x in builder.adapters(model) for name in x.names}
        blanks = {id(tensor): like(tensor, "meta") for tensor in self._tensors.values()}
        scratch, places = _unwrapped(copy.deepcopy(model, dict(blanks))), dict[int, list[Place]]()
        for name, blank in named_tensors(scratch).items():
            places.setdefault(id(blank), []).append(Place.of(scratch, name))
        self._places = {name: places.get(id(blanks[id(self._tensors[name])]), []) for name in names}
        self._history = History(model)
        self._replay = Replay((place for each in self._places.values() for place in each), seed)
        self._twin, self._adapter = functools.cache(self._made_twin), functools.lru_cache(2)(self._made_adapter)
        self._was_moved = not any(version(p) for p in model.parameters() if p.is_meta)

    @contextlib.contextmanager
    def opened(self, name: str) -> Iterator[Any]:
        name = self._first[id(self._tensors[name])]
        if name in self._stored:
            with self._stored[name][0].opened() as whole:
                yield whole
        elif not self._tensors[name].is_meta:
            yield self._tensors[name].detach()
        elif name in self._copies:
            self._check_added(name, lambda: 0)
            with self.opened(self._copies[name]) as whole:
                yield whole
        elif name in self._adapters:
            made = functools.partial(self._adapter, self._adapters[name].names[0])
            value = made("cpu")[name]
            self._check_added(name, lambda: version(made("meta")[name]))
            yield value.detach()
        else:
            unset = self._unset(name)
            rebuilt = self._from_constructor(unset)
            yield self._from_initialisers(unset) if rebuilt is None else rebuilt

    def _unset(self, name: str) -> _Unset:
        places, tensor = self._places[name], self._tensors[name]
        if not places:
            raise _refusal(name, "the library that added it can't start it alone", "")
        if places[1:]:
            places = sorted((x._replace(since=self._history.tied_at(x)) for x in places), key=lambda x: x.since)
        if len({type(place.inwards[-1]) for place in places if place.since == START}) != 1:
            fix = "Tie it in __init__ as self.head.weight = self.embed.weight does"
            raise _refusal(name, "it isn't clear which of the modules that share it made it", fix)
        # Moving a model to meta makes its tensors anew, and so does casting a buffer.
        is_new = not version(tensor) and (self._was_moved or not isinstance(tensor, nn.Parameter))
        return _Unset(name, places, version(tensor), is_new)

    # What a library has added to a finished model

    def _made_adapter(self, first: str, device: str) -> Mapping[str, Tensor]:
        def read(name: str) -> Tensor:
            if device == "meta":
                return like(self._tensors[name], device).detach()
            with self.opened(name) as whole:
                return whole[...].to(device, self._tensors[name].dtype, copy=True)

        with self._replay.drawing(device, first):
            return self._adapters[first].make(read)

    def _check_added(self, name: str, writes: Callable[[], int]) -> None:
        if line := self._history.unseen_write(Place.of(self._model, name), only_by_name=True):
            raise _unseen(name, line.where)
        if version(self._tensors[name]) and version(self._tensors[name]) != writes():
            raise _refusal(name, "it was written after it was added to the model", "Write it after parallelize")

    # Constructors that can run again

    def _made_twin(self, builder: Builder, module: nn.Module, path: str, device: str) -> Callable[[str], Any]:
        """What gives each of its tensors by name, or on the CPU their values."""
        deferring, construct = Deferring(), builder.constructor(module)
        assert construct is not None
        try:
            with self._replay.drawing(device, path):
                tensors = named_tensors(construct() if device == "meta" else deferring.run(construct))
        except Exception:  # it needs more than its configuration, so its code is judged as any other
            tensors = {}
        return lambda name: (
            deferring.result(tensors[name]) if name in tensors and device == "cpu" else tensors.get(name)
        )

    def _twins(self, place: Place, trusted: bool) -> Iterator[tuple[int, int, Callable[[], Values | None]]]:
        """For each module around a tensor whose twin has it too: the depth, the twin's writes, and its values."""
        for depth, module in enumerate(place.inwards):
            path, name = ".".join(place.parts[:depth]), ".".join(place.parts[depth:])
            for builder in (each for each in BUILDERS if bool(each.trusted) == trusted and each.constructor(module)):
                twin = functools.partial(self._twin, builder, module, path)
                if (tensor := twin("meta")(name)) is not None and tensor.shape == place.tensor.shape:
                    yield depth, version(tensor), functools.partial(lambda f, key: f("cpu")(key), twin, name)

    def _from_constructor(self, unset: _Unset) -> Values | None:
        """Unless something outside the constructor may have changed the tensor."""
        place, history = unset.places[0], self._history
        for depth, writes, values in self._twins(place, trusted=False):
            copier = history.copier(place)
            is_lost = unset.may_have_lost_count and not (copier and copier[0] < depth)
            if (
                (unset.writes == writes or (is_lost and not history.any_write(place, depth)))
                and all(call.depth >= depth for call in history.calls(unset.places))
                and not (history.unseen_write(place, depth) or history.attaching(place, depth))
                and (value := values()) is not None
                and is_complete(value, value)
            ):
                return value
        return None

    # Initialisers

    def _from_initialisers(self, unset: _Unset) -> Values:
        name, places, history = unset.name, unset.places, self._history
        if line := next(filter(None, map(history.unseen_write, places)), None):
            raise _unseen(name, line.where)
        calls = self._taken(unset, history.calls(places))
        if calls and (line := history.attaching(places[0], calls[-1].depth, calls[-1].moment)):
            owner = type(calls[-1].step.owner).__name__
            raise _refusal(name, f"{line.where} may have added its module after {owner} had initialised its own", "")
        is_counted, is_lost, stack = self._is_counted(unset, calls), unset.may_have_lost_count, None
        if not is_counted and (copier := history.copier(places[0])):
            stack, line = copier
            later = [call for call in calls if call.depth <= stack]
            is_lost = self._is_counted(unset, later)
            if not line.is_trusted:  # so only what was done to the copies is known
                if is_lost and (value := self._replay.values(places, later)) is not None:
                    return value
                cause = f"it may be a copy made by {line.where}, which keeps no trace of its values"
                raise _refusal(name, cause, "Build each module by a call of its own")
        if (value := self._replay.values(places, calls, stack)) is None:
            spare = history.spare_calls(places[0])
            if (value := self._from_spare(unset, spare)) is not None:
                is_counted = is_counted or self._is_counted(unset, spare)
            else:
                value = self._from_statement(unset, calls, stack)
                is_counted = is_counted and not (is_lost or history.copier(places[0]))  # a lost count is 0 too
        if Place.of(places[0].inwards[0], ".".join(places[0].parts)).slot != places[0].slot:
            raise _refusal(name, "an initialiser builds its module anew", "Build modules in __init__ itself")
        if not is_counted and ((line := history.any_write(places[0])) or not is_lost):
            kinds = " or ".join(dict.fromkeys(f"{type(each).__name__}.__init__" for each in places[0].inwards[::-1]))
            raise _unseen(name, line.where if line else f"{kinds}, or code that ran later,")
        return value

    def _taken(self, unset: _Unset, calls: list[Call]) -> list[Call]:
        """Without those under an `if`, where the count shows that they were left out."""
        certain, places, replay = [call for call in calls if call.is_certain], unset.places, self._replay
        if certain == calls or replay.writes(places, certain) != unset.writes:
            return calls
        if (without := replay.values(places, certain)) is None:
            return calls
        if replay.writes(places, calls) == unset.writes:
            value = replay.values(places, calls)
            if value is None or not torch.equal(value[...], without[...]):
                kind = type(next(places[0].inwards[call.depth] for call in calls if not call.is_certain)).__name__
                cause = f"{kind}.__init__ initialises it only under a condition, which may not have held"
                raise _refusal(unset.name, cause, "Move the condition into the initialiser")
        return certain

    def _from_spare(self, unset: _Unset, calls: list[Call]) -> Values | None:
        """Initialisers that no constructor calls may stand in for the statement that makes a tensor."""
        if (value := self._replay.values(unset.places, calls)) is None:
            return None
        if line := self._history.contradiction(unset.places[0], lambda: value[...]):
            cause = f"{line.where} may give it other values than the initialiser does, which no constructor calls"
            raise _refusal(unset.name, cause, "Call that at the end of __init__")
        return value

    def _from_statement(self, unset: _Unset, calls: list[Call], stack: int | None) -> Values:
        if (value := self._replay.values(unset.places, self._history.filling(unset.places[0]) + calls, stack)) is None:
            kind = type(unset.places[0].inwards[-1]).__name__
            fix = f"Set it in a reset_parameters method that {kind}.__init__ calls"
            raise _refusal(unset.name, "no weights or initialiser give it values", fix)
        return value

    def _is_counted(self, unset: _Unset, calls: list[Call]) -> bool:
        """Whether the calls account for all the writes to the tensor, or a trusted constructor does."""
        twins = self._twins(unset.places[0], trusted=True)
        own = (writes for depth, writes, _ in twins if all(call.depth >= depth for call in calls))
        return self._replay.writes(unset.places, calls) == unset.writes or unset.writes in own


def _refusal(name: str, cause: str, fix: str) -> ShardwrightError:
    fixes = f"{fix}, pass weights= that hold it, or build that" if fix else "Build that"
    return ShardwrightError(f"{name} is on the meta device, and {cause}. {fixes} module on the CPU.")


def _unseen(name: str, where: str) -> ShardwrightError:
    fix = "Set them in a reset_parameters method that the constructor calls, or after parallelize"
    return _refusal(name, f"{where} may give it values that can't be repeated", fix)


def _unwrapped(module: nn.Module) -> nn.Module:
    """As it was when its constructors ran."""
    for builder in BUILDERS:
        if (inner := builder.wrapped(module)) is not None:
            return _unwrapped(inner)
    for name, child in list(module.named_children()):
        if (inner := _unwrapped(child)) is not child:
            setattr(module, name, inner)
    return module

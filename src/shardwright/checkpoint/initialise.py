"""Values for tensors that were built on `meta`: those that building on the CPU gives, one module at a time."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import named_buffers, plain_tensors
from shardwright.checkpoint.builders import BUILDERS, Adapter, Builder, Step
from shardwright.checkpoint.construction import Line
from shardwright.checkpoint.deferred import Deferred, Deferring
from shardwright.checkpoint.history import Call, History, Place
from shardwright.checkpoint.stored import Stored
from shardwright.errors import ShardwrightError, refusing

Values = Tensor | Deferred
ELSEWHERE = "pass weights= that hold it, or build that module on the CPU"


def initial_values(
    model: nn.Module, names: list[str], seed: int, stored: Mapping[str, list[Stored]] = {}
) -> Iterator[tuple[str, Any]]:
    """Things to slice, each until the next is asked for, and the same on every rank. The model is left as it was."""
    start = _Start(model, names, seed, stored)
    for name in names:
        with start.opened(name) as whole:
            yield name, whole


class _Start:
    def __init__(self, model: nn.Module, names: list[str], seed: int, stored: Mapping[str, list[Stored]]) -> None:
        self._model, self._seed, self._stored, self._tensors = model, seed, stored, _tensors(model)
        self._first = {id(tensor): name for name, tensor in reversed(self._tensors.items())}
        self._copies = {name: x for builder in BUILDERS for name, x in builder.copies(model).items()}
        self._adapters = {name: x for builder in BUILDERS for x in builder.adapters(model) for name in x.names}
        blanks = {id(tensor): _like(tensor, "meta") for tensor in self._tensors.values()}
        scratch = _unwrapped(copy.deepcopy(model, dict(blanks)))
        places: dict[int, list[Place]] = {}
        for name, blank in _tensors(scratch).items():
            places.setdefault(id(blank), []).append(Place.of(scratch, name))
        self._places = {name: places.get(id(blanks[id(self._tensors[name])]), []) for name in names}
        self._unset = {(place.inwards[-1], place.parts[-1]) for each in self._places.values() for place in each}
        self._history = History(model)
        self._fill = functools.lru_cache(1)(self._filled)
        self._count = functools.cache(self._counts_of)
        self._twin = functools.cache(self._twin_of)
        self._adapter = functools.lru_cache(1)(self._adapter_of)
        parameters = [p for p in model.parameters() if p.is_meta]
        self._was_moved = not any(map(torch_private.version, parameters))  # moving to meta loses every count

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
            adapter = self._adapters[name]
            value = self._adapter(adapter.names[0])[name]
            self._check_added(name, lambda: torch_private.version(self._made(adapter, "meta")[name]))
            yield value.detach()
        else:
            yield self._built(name)

    # Adapters

    def _check_added(self, name: str, count: Callable[[], int]) -> None:
        place, observed = Place.of(self._model, name), torch_private.version(self._tensors[name])
        if line := self._history.unseen_write(place, only_by_name=True):
            raise _unseen(name, line)
        if observed and observed != count():
            raise ShardwrightError(
                f"{name} is on the meta device, and was written after it was added to the model, which can't be "
                f"repeated. Write it after parallelize, {ELSEWHERE}."
            )

    def _adapter_of(self, first: str) -> Mapping[str, Tensor]:
        return self._made(self._adapters[first], "cpu")

    def _made(self, adapter: Adapter, device: str) -> Mapping[str, Tensor]:
        def read(name: str) -> Tensor:
            if device == "meta":
                return _like(self._tensors[name], device)
            with self.opened(name) as whole:
                return whole[...].to(device, self._tensors[name].dtype, copy=True)

        with self._drawing(device, adapter.names[0]):
            return adapter.make(read)

    # Constructors that can run again

    def _twin_of(self, builder: Builder, module: nn.Module, path: str, device: str) -> dict[str, Any]:
        """By name, the values of its tensors on the CPU, or on `meta` the tensors."""
        deferring, construct = Deferring(), builder.constructor(module)
        assert construct is not None
        try:
            with self._drawing(device, path):
                tensors = _tensors(construct() if device == "meta" else deferring.run(construct))
        except Exception:  # it needs more than its configuration, so its code is judged as any other
            return {}
        return {name: x if device == "meta" else functools.partial(deferring.result, x) for name, x in tensors.items()}

    def _twins(self, place: Place, trusted: bool) -> Iterator[tuple[int, Callable[[str], Any]]]:
        """For the modules around a tensor whose twins have it too: the depth, and what gives the twin's on a device."""
        for depth, module in enumerate(place.inwards):
            path, name = ".".join(place.parts[:depth]), ".".join(place.parts[depth:])
            for builder in BUILDERS:
                if bool(builder.trusted) == trusted and builder.constructor(module):
                    twin = functools.partial(self._twin, builder, module, path)
                    if name in twin("meta") and twin("meta")[name].shape == place.tensor.shape:
                        yield depth, functools.partial(lambda twin, name, device: twin(device).get(name), twin, name)

    def _rebuilt(self, place: Place, observed: int) -> Values | None:
        for depth, twin in self._twins(place, trusted=False):
            outside = [call for call in self._history.calls(place) if call.depth < depth]
            copier = self._history.copier(place)
            is_lost = not observed and (self._was_moved or not isinstance(place.tensor, nn.Parameter))
            is_same = observed == torch_private.version(twin("meta")) or (
                is_lost and not self._history.any_write(place, depth) and not (copier and copier[0] < depth)
            )
            is_doubtful = outside or self._history.unseen_write(place, depth) or self._history.attaching(place, depth)
            if is_same and not is_doubtful and twin("cpu"):
                value = twin("cpu")()
                return value if _is_complete(value, value) else None
        return None

    # Initialisers

    def _built(self, name: str) -> Values:
        places, observed = self._places[name], torch_private.version(self._tensors[name])
        if not places:
            raise ShardwrightError(
                f"{name} is on the meta device, and its start is unknown. Build the model on the CPU."
            )
        origins = self._history.origins(places) if places[1:] else places
        if not origins or len({type(place.inwards[-1]) for place in origins}) > 1:
            raise ShardwrightError(
                f"{name} is on the meta device and is tied, and it isn't clear which of its modules made it. Tie it by "
                f"a plain assignment in __init__, as in self.head.weight = self.embed.weight, {ELSEWHERE}."
            )
        place = origins[0]
        if (value := self._rebuilt(place, observed)) is not None:
            return value
        for each in places:
            if line := self._history.unseen_write(each):
                raise _unseen(name, line)
        calls, clones = self._calls(place, places), self._history.copier(place)
        if calls and (line := self._history.attaching(place, calls[-1].depth)):
            raise ShardwrightError(
                f"{name} is on the meta device, and {line.where} may have added its module after "
                f"{type(calls[-1].step.owner).__name__} had initialised its own. Build that module on the CPU."
            )
        calls = self._taken(name, place, places, calls)
        is_counted = self._is_counted(place, calls, observed)
        if not is_counted and clones and not clones[1].is_trusted:  # only what was done to the copies is known
            calls = [call for call in calls if call.depth <= clones[0]]
            if not self._is_counted(place, calls, observed) or (value := self._run(place, places, calls)) is None:
                raise ShardwrightError(
                    f"{name} is on the meta device, and may be a copy made by {clones[1].where}, which keeps no trace "
                    f"of its values there. Build each layer by a call of its own, {ELSEWHERE}."
                )
            return value
        shared = clones[0] if clones and clones[1].is_trusted and not is_counted else None
        if (value := self._run(place, places, calls, shared)) is None:
            spare = self._history.spare_calls(place)
            value = self._checked_spare(name, place, self._run(place, places, spare))
            is_counted = is_counted or self._is_counted(place, spare, observed)
        if not is_counted:
            self._check_uncounted(name, place, calls, observed, shared)
        return value

    def _calls(self, place: Place, places: list[Place]) -> list[Call]:
        """A constructor that has tied a tensor meets it under each of its names, unless the library ties it last."""
        calls = self._history.calls(place)
        if self._history.is_tied_later(places):
            return calls
        for other in (other for other in places if other is not place):
            shared = [call for call in self._history.calls(other) if call.step.owner in place.inwards]
            calls += [call for call in shared if call not in calls]
        order = (
            {id(module): index for index, module in enumerate(_children_first(place.inwards[0]))} if places[1:] else {}
        )
        return sorted(calls, key=lambda call: (-call.depth, *(order.get(id(x), 0) for x in call.step.arguments)))

    def _taken(self, name: str, place: Place, places: list[Place], calls: list[Call]) -> list[Call]:
        """Without those under an `if`, where the count shows that they were left out."""
        certain, observed = [call for call in calls if call.is_certain], torch_private.version(self._tensors[name])
        if certain == calls or self._writes(place, certain) != observed:
            return calls
        if (without := self._run(place, places, certain)) is None:
            return calls
        if self._writes(place, calls) == observed and not _is_equal(without, self._run(place, places, calls)):
            kind = type(next(place.inwards[call.depth] for call in calls if not call.is_certain)).__name__
            raise ShardwrightError(
                f"{name} is on the meta device, and {kind}.__init__ initialises it only under a condition, which may "
                f"not have held. Move the condition into the initialiser, {ELSEWHERE}."
            )
        return certain

    def _checked_spare(self, name: str, place: Place, value: Values | None) -> Values:
        kind = type(place.inwards[-1]).__name__
        if value is None:
            raise ShardwrightError(
                f"{name} is on the meta device, and no weights or initialiser give it values. Set it in a "
                f"reset_parameters method that {kind}.__init__ calls, or build it on the CPU."
            )
        if line := self._history.contradiction(place, lambda: value[...]):
            raise ShardwrightError(
                f"{name} is on the meta device. {line.where} gives it values, and the initialiser that would stand in "
                f"for it, which no constructor calls, may give others. Call it at the end of __init__, {ELSEWHERE}."
            )
        return value

    def _check_uncounted(self, name: str, place: Place, calls: list[Call], observed: int, shared: int | None) -> None:
        """A copy, a cast buffer and a model that was moved have lost their counts, which says nothing against them."""
        if shared is not None:
            is_lost = self._is_counted(place, [call for call in calls if call.depth <= shared], observed)
        else:
            is_lost = not observed and (self._was_moved or not isinstance(place.tensor, nn.Parameter))
        line = self._history.any_write(place)
        if is_lost and not line:
            return
        kinds = " or ".join(dict.fromkeys(f"{type(module).__name__}.__init__" for module in place.inwards[::-1]))
        raise _unseen(name, line.where if line else f"{kinds}, or code that ran later,")

    def _is_counted(self, place: Place, calls: list[Call], observed: int) -> bool:
        """Whether the calls account for all the writes to the tensor, or a trusted constructor does."""
        if self._writes(place, calls) == observed:
            return True
        own = (twin for depth, twin in self._twins(place, trusted=True) if all(c.depth >= depth for c in calls))
        return any(observed == torch_private.version(twin("meta")) for twin in own)

    def _writes(self, place: Place, calls: list[Call]) -> int:
        count = 0
        for step in (call.step for call in calls if call.step.runs_on_meta):
            is_new, writes = self._count(step).get((id(place.inwards[-1]), place.parts[-1]), (False, 0))
            count = writes + (0 if is_new else count)
        return count

    def _counts_of(self, step: Step) -> dict[tuple[int, str], tuple[bool, int]]:
        """For each tensor, whether the step puts a new one in its place, and how often it writes it on `meta`."""
        slots = {
            (id(module), name): (module, tensor, torch_private.version(tensor))
            for module in (step.arguments or (step.owner,))[0].modules()
            for name, tensor in _own_tensors(module).items()
        }
        with self._drawing("meta", ""), _explaining(step):
            step()
        counts = {}
        for (key, name), (module, tensor, before) in slots.items():
            now = getattr(module, name)
            counts[key, name] = now is not tensor, torch_private.version(now) - (before if now is tensor else 0)
            setattr(module, name, tensor)
        return counts

    def _run(self, place: Place, places: list[Place], calls: list[Call], shared: int | None = None) -> Values | None:
        """Integers have no NaN to show what no initialiser writes, so they are filled twice."""
        path = place.parts[:-1]
        # Below a module that copies its layers, they have all drawn the same numbers.
        paths = [
            path if shared is None or depth <= shared else path[: shared + 1] + path[shared + 2 :]
            for _, depth, _ in calls
        ]
        steps = tuple((call.step, f"{paths[index]}{index}") for index, call in enumerate(calls))
        tied = tuple((each.inwards[-1], each.parts[-1], place.parts[-1]) for each in places if each is not place)
        fill, name = functools.partial(self._fill, place.inwards[-1], tied, steps), place.parts[-1]
        first = fill(0)[name]
        return first if _is_complete(first, first if place.tensor.is_floating_point() else fill(1)[name]) else None

    def _filled(
        self,
        module: nn.Module,
        tied: tuple[tuple[nn.Module, str, str], ...],
        steps: tuple[tuple[Step, str], ...],
        marker: int,
    ) -> dict[str, Values]:
        """Only this module's tensors are real, so the initialisers of the enclosing ones cost nothing for the others."""
        blanks = {name: x for name, x in _own_tensors(module).items() if (module, name) in self._unset}
        slots = [*((module, name, name) for name in blanks), *tied]
        with self._drawing("cpu", ""):
            reals = {name: _like(blank, "cpu") for name, blank in blanks.items()}
            deferring = Deferring(reals.values())
            for holder, attribute, name in slots:
                setattr(
                    holder, attribute, reals[name] if reals[name].is_floating_point() else reals[name].fill_(marker)
                )
            for step, key in steps:
                torch.default_generator.manual_seed(self._seed_of(key))
                with _explaining(step):
                    deferring.run(step)
            values = {name: deferring.result(getattr(module, name)) for name in blanks}
            for holder, attribute, name in slots:
                setattr(holder, attribute, blanks[name])
        return values

    def _seed_of(self, key: str) -> int:
        return hash((self._seed, zlib.crc32(key.encode()))) % 2**63

    @contextlib.contextmanager
    def _drawing(self, device: str, key: str) -> Iterator[None]:
        # The context also forces its device on `out=`, which may be on meta.
        default = contextlib.nullcontext() if torch.get_default_device().type == device else torch.device(device)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), default:
            torch.default_generator.manual_seed(self._seed_of(key))
            yield


def _unseen(name: str, line: Line | str) -> ShardwrightError:
    return ShardwrightError(
        f"{name} is on the meta device, and {line.where if isinstance(line, Line) else line} may give it values that "
        "can't be repeated. Set them in a reset_parameters method that the constructor calls, set them after "
        f"parallelize, {ELSEWHERE}."
    )


def _explaining(step: Step) -> contextlib.AbstractContextManager[None]:
    return refusing(f"{type(step.owner).__name__}.{step.method} failed", "Build the model on the CPU.")


def _is_complete(value: Values, again: Values) -> bool:
    return isinstance(value, Deferred) or (not value.is_meta and torch.equal(value, again[...]))


def _is_equal(value: Values, other: Values | None) -> bool:
    return other is not None and torch.equal(value[...], other[...])


def _unwrapped(module: nn.Module) -> nn.Module:
    """As it was when its constructors ran."""
    for builder in BUILDERS:
        if (inner := builder.wrapped(module)) is not None:
            return _unwrapped(inner)
    for name, child in list(module.named_children()):
        if (inner := _unwrapped(child)) is not child:
            setattr(module, name, inner)
    return module


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict((*model.named_parameters(remove_duplicate=False), *named_buffers(model)))


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters, buffers = torch_private.own_tensors(module)
    return {name: x for name, x in (*parameters.items(), *buffers.items()) if x is not None} | plain_tensors(module)


def _like(tensor: Tensor, device: str) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty

"""All the Python state that a piece of code can have read: to undo what it wrote, and to know when it would differ.

The watch follows the code. It is told of each attribute that is read from a module, and of each function that starts,
whose instructions name the globals and the attributes that it may use. Whatever those lead to is noted before the code
gets to it, and what the code makes itself is never met.
"""

import array
import collections
import contextvars
import dis
import functools
import gc
import io
import operator
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView, MutableSequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd import Function

from shardwright import torch_private
from shardwright.capture.call import PLAIN, number_type
from shardwright.capture.outside import hides_state, package_of
from shardwright.capture.refusal import Unsupported
from shardwright.capture.stamps import Stamp
from shardwright.capture.state import MISSING, Slot, own_attributes

# Their state is their own business, though a mapping of theirs may hold the model's.
UNWATCHED = ({"torch", "sympy", "mpmath", "numpy", "shardwright"} | sys.stdlib_module_names) - {"collections", "os"}
STREAMS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)  # reading one changes it
CONTAINERS = (MutableSequence, set, types.CellType, contextvars.ContextVar, np.ndarray)
FROZEN = (
    tuple,
    frozenset,
    types.MethodType,
    types.MappingProxyType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    MappingView,
)
Memo = type(functools.cache(print))


@functools.cache
def is_watched(module: str | None) -> bool:
    return f"{module}.".startswith("torch.nn.") or package_of(module) not in UNWATCHED


@functools.cache
def names_in(code: types.CodeType) -> tuple[set[str], set[str], set[str]]:
    """The globals, the imports and the attributes that a function may use. A string may be meant for getattr."""
    used = [(i.opname, i.argval) for i in dis.get_instructions(code) if isinstance(i.argval, str)]
    return (
        {name for opname, name in used if opname.endswith(("_GLOBAL", "LOAD_NAME"))},
        {name for opname, name in used if opname == "IMPORT_NAME"},
        {name for opname, name in used if opname.endswith(("_ATTR", "_METHOD", "_CONST", "_FROM"))},
    )


@functools.cache
def _asks_for_types(code: types.CodeType) -> bool:
    """As `type(n) is int` does, which no symbol can answer as its number would."""
    loads = {
        (i.positions.lineno, i.argval) for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL" and i.positions
    }
    return any((line, "type") in loads for line, name in loads if name in ("int", "float"))


def _contents(thing: Any) -> list[Any]:
    """Of anything but a dictionary."""
    if isinstance(thing, np.ndarray):
        return [thing.shape, thing.tobytes()]
    if isinstance(thing, array.array | bytearray):
        return [bytes(thing)]
    if isinstance(thing, contextvars.ContextVar):
        return [thing.get(MISSING)]
    return [part for part in gc.get_referents(thing) if part is not type(thing)]


def _restorer(thing: Any) -> Callable[[], object]:
    if isinstance(thing, contextvars.ContextVar):
        return functools.partial(thing.set, thing.get(None))
    if isinstance(thing, types.CellType):
        return functools.partial(setattr, thing, "cell_contents", next(iter(_contents(thing)), None))
    if isinstance(thing, np.ndarray):
        return functools.partial(np.copyto, thing, thing.copy())
    if isinstance(thing, MutableSequence | set):
        items, refill = list(thing), thing.update if isinstance(thing, set) else thing.extend
        return lambda: (thing.clear(), refill(items))
    members = [m for cls in type(thing).__mro__ for m in vars(cls).values() if type(m) is types.MemberDescriptorType]
    kept = {member.__name__: getattr(thing, member.__name__) for member in members if hasattr(thing, member.__name__)}

    def restore() -> None:
        for name, value in kept.items():
            if getattr(thing, name, MISSING) is not value:
                setattr(thing, name, value)

    return restore


def same(old: Any, new: Any) -> bool:
    """Whether code could tell no difference."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if type(old) is functools.partial:
        return same(*((x.func, x.args, tuple(x.keywords.items())) for x in (old, new)))
    return isinstance(old, PLAIN) and (old == new if isinstance(old, bytes) else repr(old) == repr(new))


def as_looked_up(thing: Any) -> Any:
    """From torch 2.14, an alias of a function's `apply` is built in, and passes by the one that capture puts there."""
    owner = thing.__self__ if type(thing) is types.BuiltinMethodType and thing.__name__ == "apply" else None
    return owner.apply if isinstance(owner, type) and issubclass(owner, Function) else thing


class Watch:
    def __init__(self) -> None:
        self.slots: dict[tuple[int, Any], Slot] = {}  # that may have been read
        self.whole: list[dict[Any, Any]] = []  # tables of which all was
        self.containers: list[tuple[Any, list[Any], Callable[[], object]]] = []
        self.modules: dict[int, tuple[nn.Module, set[str]]] = {}  # with the names that were read
        self.met: dict[int, Any] = {}  # but for modules and tensors that were met only as a module's own
        self.memos: list[Any] = []
        self.integers: set[int] = set()  # any of which may be the id of something
        self.values: list[Any] = []  # the numbers, strings and the like
        self.asks_for_types = False
        self._copies: dict[int, tuple[dict[Any, Any], dict[Any, Any], str]] = {}  # of the tables, with their owners
        self._before: dict[tuple[int, Any], Any] = {}  # of slots in namespaces, where other code writes too
        self._aliases: list[tuple[Slot, Any]] = []  # the globals that stand replaced, as they were
        self._made: dict[int, nn.Module] = {}
        self._classes: dict[int, type] = {}
        self._codes: set[types.CodeType] = set()
        self._mentioned: set[str] = set()
        self._unmentioned = collections.defaultdict[str, list[Slot]](list)

    def start(self, frame: types.FrameType) -> None:
        if frame.f_code not in self._codes:
            self._codes.add(frame.f_code)
            self.asks_for_types |= _asks_for_types(frame.f_code)
            global_names, imports, attributes = names_in(frame.f_code)
            for name in global_names:
                self._read(Slot(frame.f_globals, name))
            for name in imports:
                self.meet(sys.modules.get(name))
            self._mention(attributes)

    def start_method(self, frame: types.FrameType) -> None:
        """Of the standard library, which is followed only into the objects that the model has led to."""
        if frame.f_code not in self._codes and id(frame.f_locals.get("self")) in self.met:
            self._codes.add(frame.f_code)
            self._mention(names_in(frame.f_code)[2])

    def read(self, module: nn.Module, name: str) -> None:
        table = object.__getattribute__(module, "__dict__")
        if "_modules" not in table or id(module) in self._made:  # as a slice of a ModuleList is
            self._made[id(module)] = module
            return
        if id(module) not in self.modules:
            self.modules[id(module)] = module, set()
            self.meet(type(module))
            self._keep(table, module)
            for own in (table[key] for key in ("_parameters", "_buffers", "_modules")):
                self.met[id(own)] = own
                self._note_all(own, module)
        if name not in (names := self.modules[id(module)][1]):
            names.add(name)
            self._mention([name])
            for key in table if name == "__dict__" else [name]:
                names.add(key)
                self.slots[id(table), key] = Slot(table, key)
                value = table.get(key)
                if not isinstance(value, Tensor):
                    self.meet(value.__func__ if is_method_of(value, module) else value)

    def guard(self, module: nn.Module, name: str) -> None:
        table = object.__getattribute__(module, "__dict__")
        if id(module) in self.modules and isinstance(table.get(name, MISSING), PLAIN):
            self.modules[id(module)][1].add(name)
            self.slots[id(table), name] = Slot(table, name)

    def meet(self, thing: Any) -> None:
        if type(thing) is int:
            self.integers.add(thing)
        if isinstance(thing, PLAIN):
            self.values += [thing] * (thing is not None)
            return
        if id(thing) in self.met:
            return
        self.met[id(thing)] = thing
        if isinstance(thing, Tensor | nn.Module | io.IOBase):
            return
        if isinstance(thing, STREAMS):
            raise Unsupported(f"it takes values from a {type(thing).__name__}")
        if isinstance(thing, type | types.ModuleType):
            self._meet_namespace(thing)
        elif isinstance(thing, types.FunctionType):
            if is_watched(thing.__globals__.get("__name__")):
                self._meet_all([thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing) or None])
            self._meet_all(value for value in vars(thing).values() if callable(value))  # such as what it wraps
        elif isinstance(thing, types.BuiltinFunctionType | weakref.ref):  # such as a dictionary's get
            self.meet(thing() if isinstance(thing, weakref.ref) else thing.__self__)
        elif isinstance(thing, Memo):  # which gives what its function would, so it is no state
            self.memos.append(thing)
            self.meet(thing.__wrapped__)
        elif not type(thing).__module__.startswith(("torch._", "shardwright.", "sympy.", "typing")):
            self._meet_instance(thing)

    def _meet_all(self, things: Iterable[Any]) -> None:
        for thing in things:
            self.meet(thing)

    def _meet_instance(self, thing: Any) -> None:
        self.meet(type(thing))
        attributes = None if isinstance(thing, types.MethodType) else getattr(thing, "__dict__", None)
        if type(attributes) is dict and (attributes or not isinstance(thing, dict)):
            self._note_all(attributes, thing)
            self._await_mention(attributes)
        if isinstance(thing, dict):
            self._note_all(thing, thing)
            self._meet_all([*dict.keys(thing), *dict.values(thing)])
        elif isinstance(thing, FROZEN):
            self._meet_all(_contents(thing))
        elif not isinstance(thing, CONTAINERS) and hides_state(thing):
            raise Unsupported(f"it reads a {type(thing).__name__}, whose changes can't be seen")
        elif isinstance(thing, CONTAINERS) or (is_watched(type(thing).__module__) and hasattr(thing, "__slots__")):
            self.containers.append((thing, _contents(thing), _restorer(thing)))
            self._meet_all(_contents(thing))

    def _meet_namespace(self, space: type | types.ModuleType) -> None:
        if isinstance(space, types.ModuleType):
            if is_watched(vars(space).get("__name__")):
                self._await_mention(vars(space))
        elif is_watched(space.__module__) and space is not nn.Module:  # which capture patches
            (table,) = gc.get_referents(vars(space))  # the dictionary behind the proxy
            self._classes[id(table)] = space
            # A setting may be added later, or be read by a name that is computed.
            self.whole.append(table)
            for name in [name for name, value in table.items() if isinstance(value, PLAIN) and name[0] != "_"]:
                self._read(Slot(table, name))
            self._await_mention(table)
            self._meet_all(space.__bases__)

    def _await_mention(self, table: dict[str, Any]) -> None:
        for name in list(table):
            if name in self._mentioned:
                self._read(Slot(table, name))
            else:
                self._unmentioned[name].append(Slot(table, name))

    def _mention(self, names: Iterable[str]) -> None:
        for name in names:
            self._mentioned.add(name)
            for slot in self._unmentioned.pop(name, ()):
                self._read(slot)

    def _read(self, slot: Slot) -> None:
        is_global = "__builtins__" in slot.table
        if is_global and (alias := slot.get()) is not as_looked_up(alias):
            self._aliases.append((slot, alias))
            slot.table[slot.key] = as_looked_up(alias)
        if slot.identity not in self.slots:
            self.slots[slot.identity], self._before[slot.identity] = slot, slot.get()
        self.meet(slot.get())

    def _keep(self, table: dict[Any, Any], owner: Any) -> None:
        self._copies.setdefault(id(table), (table, dict(dict.items(table)), type(owner).__name__))

    def _note_all(self, table: dict[Any, Any], owner: Any) -> None:
        self._keep(table, owner)
        self.whole.append(table)
        self.slots.update({(id(table), key): Slot(table, key) for key in dict.keys(table)})

    def writes(self) -> list[tuple[Slot | None, str]]:
        """Each slot that has changed, or None for a container, and its name for the user."""
        found: list[tuple[Slot | None, str]] = []
        for table, before, owner in self._copies.values():
            if len(table) != len(before) or not all(map(operator.is_, dict.values(table), before.values())):
                keys = [k for k in before | table if not same(before.get(k, MISSING), dict.get(table, k, MISSING))]
                found += [(Slot(table, key), _named(key, owner)) for key in keys]
        for identity, old in self._before.items():
            if not same(old, self.slots[identity].get()):
                found.append((self.slots[identity], identity[1]))
        return found + [(None, f"a {type(x).__name__}") for x, old, _ in self.containers if _has_changed(x, old)]

    def is_a_classes(self, slot: Slot) -> bool:
        return id(slot.table) in self._classes

    def undo(self) -> None:
        for slot, _ in self.writes():
            if slot:
                table, key = slot
                old = self._copies[id(table)][1].get(key, MISSING) if id(table) in self._copies else None
                old = self._before.get(slot.identity, old)
                if cls := self._classes.get(id(table)):
                    delattr(cls, key) if old is MISSING else setattr(cls, key, old)
                elif old is MISSING:
                    table.pop(key, None)
                else:
                    table[key] = old
        for thing, old, restore in self.containers:
            if _has_changed(thing, old):
                restore()
        for slot, alias in self._aliases:
            slot.table[slot.key] = alias

    def forget(self, is_stand_in: Callable[[Any], bool]) -> None:
        """Empty the caches that have kept a stand-in."""
        for memo in self.memos:
            if any(map(is_stand_in, torch_private.tree_flatten(gc.get_referents(memo))[0])):
                memo.cache_clear()


def _named(key: Any, owner: str) -> str:
    return f"{key} of its {owner}" if isinstance(key, str) else f"an entry, such as a hook, of its {owner}"


def is_method_of(value: Any, module: nn.Module) -> bool:
    return type(value) is types.MethodType and value.__self__ is module


def likeness(x: Tensor) -> tuple[Any, ...]:
    own = own_attributes(x).items() if vars(x) else ()
    attributes = [(name, repr(v) if isinstance(v, PLAIN) else id(v)) for name, v in own] if own else None
    return x.shape, x.dtype, x.requires_grad, attributes


def _has_changed(thing: Any, old: list[Any]) -> bool:
    new = _contents(thing)
    return len(old) != len(new) or not (all(map(operator.is_, old, new)) or all(map(same, old, new)))


class Guards:
    """Tell whether all that a watch has noted is as it was."""

    def __init__(self, watch: Watch, free: Collection[Slot] = (), buffers: Collection[Slot] = ()) -> None:
        """`free` slots may hold any number of their type, and `buffers` any tensor like their own."""
        loose = {slot.identity for slot in (*free, *buffers)}
        self._slots = [slot for identity, slot in watch.slots.items() if identity not in loose]
        self._tables, self._keys = [slot.table for slot in self._slots], [slot.key for slot in self._slots]
        self._whole, self._loose = watch.whole, [*free, *buffers]
        self._containers: list[tuple[Any, list[Any]]] = [(thing, []) for thing, _, _ in watch.containers]
        self._met = [thing for thing in watch.met.values() if isinstance(thing, Tensor)]
        self.reached = set(watch.met)  # ids, which mean nothing once their objects may have died

    def renew(self) -> "Guards":
        """Take all as it is now. Until then, the guards keep nothing alive."""
        self._values, self._lengths = self._now(), list(map(len, self._whole))
        self._containers = [(thing, _contents(thing)) for thing, _ in self._containers]
        real = (x for x in (*self._values, *self._met) if type(x) is not torch_private.FakeTensor)
        self._tensors = list({id(x): x for x in real if isinstance(x, Tensor)}.values())
        self._likenesses, self._kinds = self._describe(self._tensors), self._describe(map(Slot.get, self._loose))
        cells = [thing for thing, old in self._containers if type(thing) is types.CellType and old]
        self._unstamped = [
            (thing, old) for thing, old in self._containers if not (type(thing) is types.CellType and old)
        ]
        self._stamp = Stamp([*self._tables, *self._whole], cells, self._tensors)
        return self

    def hold(self) -> bool:
        if not self._stamp.is_intact():
            if self._others_differ() or self._changed_slots():
                return False
            if all(map(operator.is_, self._values, self._now())):  # what is only equal may yet change inside
                self._stamp.press()
        has_changed = any(_has_changed(*container) for container in self._unstamped)
        return not has_changed and self._describe(map(Slot.get, self._loose)) == self._kinds

    def changed_numbers(self) -> list[Slot]:
        """The slots that hold another number of the same type."""
        changed = (pair for pair in self._changed_slots() if number_type(pair[1]))
        return [slot for slot, old in changed if number_type(slot.get()) is number_type(old)]

    def _now(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._keys, [MISSING] * len(self._keys)))

    def _changed_slots(self) -> list[tuple[Slot, Any]]:
        now = self._now()
        if all(map(operator.is_, self._values, now)):
            return []
        return [
            (slot, old) for slot, old, new in zip(self._slots, self._values, now, strict=True) if not same(old, new)
        ]

    def _others_differ(self) -> bool:
        return (
            list(map(len, self._whole)) != self._lengths
            or any(_has_changed(*container) for container in self._containers)
            or self._describe(self._tensors) != self._likenesses
        )

    def _describe(self, things: Iterable[Any]) -> list[Any]:
        return [likeness(x) if isinstance(x, Tensor) else number_type(x) for x in things]

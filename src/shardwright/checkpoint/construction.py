"""Read the code that built a model: which initialisers a constructor calls, and what else it and the script did."""

import contextlib
import functools
import inspect
import math
import re
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from shardwright.capture.outside import package_of
from shardwright.checkpoint.builders import BUILDERS
from shardwright.checkpoint.statements import Chain, Statement, statements

STANDARD = ("reset_parameters", "_reset_parameters", "_init_weights")
CUSTOMARY = ("init_weights", "initialize_weights", "_initialize_weights")  # a library may mean something else by them


class Line(NamedTuple):
    """A statement that may have run."""

    statement: Statement
    functions: tuple[str, ...]  # its own last, after those that led to it
    names: frozenset[str]  # its own, and those of the calls that led to it
    reached: set[str]  # its own, and those of the functions that it calls
    meant: set[str]  # the last name of each of its chains, and the real names of the functions among them
    is_own: bool  # `self` is the module that is being constructed
    is_trusted: bool
    initialiser: str = ""  # one that it calls and that can be called again
    is_conditional: bool = False

    @property
    def where(self) -> str:
        first, last = self.functions[0], self.functions[-1]
        return first if last.startswith(first) else f"{first}, through {last},"

    def assigns(self, attribute: str) -> bool:
        """To the module that is being constructed, and not from the value that was there."""
        is_new = all(chain[:2] != ("self", attribute) for chain in self.statement.chains)
        targets = ("self", attribute), ("self", re.sub(r"\d+$", "#", attribute))
        return self.is_own and self.statement.target in targets and is_new


class Reader:
    def __init__(self, model: nn.Module) -> None:
        self._kinds = list(dict.fromkeys(type(module) for module in model.modules()))
        self._constructors: dict[type, list[Line]] = {}

    def constructor(self, kind: type) -> list[Line]:
        """In the order in which they run, if each class first calls its base's."""
        if kind not in self._constructors:
            functions = [_function(vars(base).get("__init__")) for base in kind.__mro__[::-1] if base is not nn.Module]
            self._constructors[kind] = [line for f in functions if f for line in self._function(f, kind, set(), set())]
        return self._constructors[kind]

    @functools.cached_property
    def script(self) -> list[Line]:
        """What the functions that are now running have done so far."""
        frames, frame = [], inspect.currentframe()
        while frame := frame and frame.f_back:
            frames.append(frame)
        packages = {package_of(kind.__module__) for kind in self._kinds} - _trusted() | {"__main__"}
        lines, seen = list[Line](), {frame.f_code for frame in frames}
        for frame in frames:
            package = package_of(frame.f_globals.get("__name__"))
            if package in packages or not (_is_installed(frame.f_code) or package in _trusted()):
                scope = {**frame.f_globals, **frame.f_locals}
                lines += self._code(frame.f_code, scope, None, set(), seen, end=frame.f_lasti)
        return lines

    def _function(self, function: Any, kind: type | None, context: set[str], seen: set[Any]) -> list[Line]:
        code, defaults = function.__code__, function.__defaults__ or ()
        arguments = zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
        scope = {**function.__globals__, **dict(arguments), **(function.__kwdefaults__ or {})}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is still empty
                scope[name] = cell.cell_contents
        is_method = (
            kind and code.co_argcount and not isinstance(inspect.getattr_static(kind, code.co_name, 0), staticmethod)
        )
        return self._code(code, scope, kind, context, seen, code.co_varnames[0] if is_method else "self")

    def _code(
        self,
        code: types.CodeType,
        scope: Mapping[str, Any],
        kind: type | None,
        context: set[str],
        seen: set[Any],
        me: str = "self",
        end: float = math.inf,
    ) -> list[Line]:
        """`kind` is the class of `self`, in a constructor and the methods that it calls."""
        package, lines = package_of(scope.get("__name__")), list[Line]()
        for statement in (statement for statement in statements(code, me) if statement.start <= end):
            names, inner = context | statement.names, list[Line]()
            initialiser, read = _initialiser(statement, kind) if kind else "", seen if context else set(seen)
            meant = {chain[-1] for chain in statement.chains}
            for nested in statement.inner:
                inner += self._code(nested, scope, kind, names, read, me)
            for chain in (chain for chain in statement.chains if chain[-1] != "__init__"):
                is_method = kind is not None and chain[0] == "self" and len(chain) == 2
                if kind and is_method and chain[1] == initialiser and initialiser in initialisers(kind):
                    continue
                for function in self._meanings(chain, scope, kind if is_method else None):
                    meant.add(function.__name__)
                    theirs = package_of(function.__module__)
                    is_near = theirs == package or not _is_installed(function.__code__)
                    # A helper is read once for each statement that leads to it, which says what it is given.
                    if is_near and theirs not in _trusted() and function.__code__ not in read:
                        read.add(function.__code__)
                        inner += self._function(function, kind if is_method else None, names, read)
            reached = statement.names.union(*(line.statement.names for line in inner))
            here = ("the script" if code.co_name == "<module>" else code.co_qualname,)
            own = Line(statement, (), frozenset(names), reached, meant, bool(kind), package in _trusted(), initialiser)
            for line in (*inner, own):
                is_conditional = line.is_conditional or statement.is_conditional
                lines.append(line._replace(functions=here + line.functions, is_conditional=is_conditional))
        return lines

    def _meanings(self, chain: Chain, scope: Mapping[str, Any], kind: type | None) -> Iterator[Any]:
        """The functions that it may stand for. A method of an unknown object may be that of any of the modules."""
        thing, attributes = (kind, chain[1:]) if kind else (scope.get(chain[0]), chain[1:])
        for attribute in attributes:
            thing = inspect.getattr_static(thing, attribute, None) if thing is not None else None
        things = [thing]
        if thing is None and attributes and not kind:
            things = [inspect.getattr_static(each, chain[-1], None) for each in self._kinds]
        return filter(None, dict.fromkeys(map(_function, things)))


def initialisers(kind: type) -> dict[str, bool]:
    """Those that the class has, and whether each takes a module."""
    theirs = {name for base in kind.__mro__ if package_of(base.__module__) in _trusted() for name in vars(base)}
    counts = {name: _arguments(kind, name) for name in (*STANDARD, *(x for x in CUSTOMARY if x not in theirs))}
    return {name: count == 1 for name, count in counts.items() if count == 0 or (count == 1 and "weights" in name)}


def _initialiser(statement: Statement, kind: type) -> str:
    match statement.chains[-2:]:
        case [("self", "apply"), ("self", method)] if initialisers(kind).get(method):
            return method
        case [*_, ("self", method)] if statement.calls and not statement.passes_arguments:
            finishers = (name for builder in BUILDERS for name in builder.finishers)
            return method if initialisers(kind).get(method) is False or method in finishers else ""
    return ""


@functools.cache
def _arguments(kind: type, method: str) -> int | None:
    """How many a call needs."""
    if not callable(function := getattr(kind, method, None)):
        return None
    parameters = inspect.signature(function).parameters.values()
    needed = sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    return needed - isinstance(inspect.getattr_static(kind, method), types.FunctionType)


def _function(thing: Any) -> Any:
    if isinstance(thing, functools.partial):
        return _function(thing.func)
    if isinstance(thing, types.MethodType | staticmethod | classmethod):
        return _function(thing.__func__)
    if not isinstance(thing, types.FunctionType):
        return None
    return _function(vars(thing).get("__wrapped__")) or thing


def _trusted() -> set[str]:
    return {"torch", "shardwright", *(builder.trusted for builder in BUILDERS)}


def _is_installed(code: types.CodeType) -> bool:
    return code.co_filename.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    return "<frozen", sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()

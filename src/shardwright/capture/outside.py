"""State that no guard can see: what an extension keeps inside an object, and what lies outside the process."""

import functools
import struct
import sys
import threading
import types
from typing import Any

POINTER = struct.calcsize("P")
SYSTEM = {"time", "posix", "nt", "io", "_io", "_socket", "select", "resource", "mmap", "_multiprocessing", "_sqlite3"}
CLOCKS = {"now", "today", "utcnow"}  # of datetime's classes
STATELESS = {"torch", "numpy", *sys.stdlib_module_names} - SYSTEM  # whose functions read only their arguments
BOOKKEEPING = {"logging", "warnings", "importlib", "inspect", "linecache", "traceback"}  # no result depends on them
METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType)
HARMLESS = (type(threading.Lock()), type(threading.RLock()), threading.local, BaseException)


def hides_state(thing: Any) -> bool:
    """Whether it has memory that Python can't list, and that may change. What hashes by value can't change."""
    kind: Any = type(thing)
    if not _has_own_memory(kind) or isinstance(thing, HARMLESS) or package_of(kind.__module__) == "torch":
        return False
    if callable(thing) or hasattr(kind, "__get__"):
        return False
    try:
        return hash(thing) == object.__hash__(thing)
    except (TypeError, ValueError):
        return True


@functools.cache
def _has_own_memory(kind: type) -> bool:
    members = (x for cls in kind.__mro__ if "__slots__" in vars(cls) for x in vars(cls).values())
    slots = sum(type(x) is types.MemberDescriptorType for x in members)
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + POINTER * pointers


def reads_outside(function: Any) -> bool:
    """Of a function written in C."""
    owner = function.__self__
    return _reads_outside(function.__module__, owner if isinstance(owner, type) else type(owner), function.__name__)


@functools.lru_cache(maxsize=4096)
def _reads_outside(module: str | None, owner: type, name: str) -> bool:
    definers = (cls.__module__ for cls in owner.__mro__ if type(vars(cls).get(name)) in METHODS)
    module = module or next(definers, "builtins")
    return name in CLOCKS if module == "datetime" else package_of(module) not in STATELESS and name != "fspath"


def is_bookkeeping(frame: types.FrameType | None) -> bool:
    """Whether the model has called this code by way of a logger, an import or the like."""
    while frame and (package := package_of(frame.f_globals.get("__name__"))) != "shardwright":
        if package in BOOKKEEPING:
            return True
        frame = frame.f_back
    return False


def package_of(module: object) -> str:
    return str(module).partition(".")[0]

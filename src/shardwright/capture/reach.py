"""What some Python objects lead to, without running any of their code."""

import gc
import itertools
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

from shardwright.capture.watch import is_watched

MOST_OBJECTS, MOST_ITEMS = 20_000, 200  # in all and in one container


def reachable(things: Iterable[object]) -> list[object]:
    """Nearest first, and only so many, as a data set may hold millions of rows."""
    found = list(things)
    seen = set(map(id, found))
    for thing in itertools.islice(found, MOST_OBJECTS):  # which grows
        new = {id(part): part for part in _parts(thing) if id(part) not in seen}
        seen.update(new)
        found += new.values()
    return found


def _parts(thing: Any) -> Iterable[object]:
    if isinstance(thing, types.FunctionType):
        named = map(thing.__globals__.get, thing.__code__.co_names)  # attributes too, as telling them apart is slow
        own = thing.__closure__, thing.__defaults__, thing.__kwdefaults__
        return (*named, *own) if is_watched(thing.__module__) else ()
    if isinstance(thing, type):
        return (*vars(thing).values(), *thing.__bases__) if is_watched(thing.__module__) else ()
    if isinstance(thing, list | tuple | dict):
        return itertools.islice(thing.values() if isinstance(thing, dict) else thing, MOST_ITEMS)
    return () if isinstance(thing, types.ModuleType | nn.Module) else gc.get_referents(thing)

"""Whether all ranks have come to the same place, asked in a way that a rank can give up."""

import inspect
import itertools
import time
import traceback
import weakref
import zlib
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_first_open: "weakref.WeakKeyDictionary[Any, dict[str, int]]" = weakref.WeakKeyDictionary()  # by default group


def calling_lines() -> list[tuple[str, int]]:
    """Of the caller's callers."""
    return [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(inspect.currentframe())][2:]


def all_are_here(device_mesh: DeviceMesh, subject: object, seconds: float) -> bool:
    """True on all of the mesh's ranks if each asks about the subject while the others wait."""
    if not dist.is_initialized():
        return False
    ranks, store = device_mesh.mesh.flatten().tolist(), dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    place = f"shardwright/roll call/{zlib.crc32(repr((ranks, subject)).encode())}"
    first_open = _first_open.setdefault(dist.group.WORLD, {})
    # A roll has one verdict: the first that is written, by the last rank to come or by one that gives up.
    roll = next(n for n in itertools.count(first_open.get(place, 0)) if not store.check([f"{place}/{n}/verdict"]))
    first_open[place], verdict, deadline = roll + 1, f"{place}/{roll}/verdict", time.monotonic() + seconds
    is_complete = store.add(f"{place}/{roll}", 1) == len(ranks)
    while not is_complete and not store.check([verdict]) and time.monotonic() < deadline:
        time.sleep(0.001)
    return store.compare_set(verdict, "", "all" if is_complete else "some") == b"all"

"""Whether all ranks have come to the same place, asked in a way that a rank can give up."""

import itertools
import time
import traceback
import zlib

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_first_open: dict[str, int] = {}


def all_are_here(device_mesh: DeviceMesh, subject: object, seconds: float) -> bool:
    """True on all of the mesh's ranks if each asks about the subject, from the same lines, while the others wait."""
    if not dist.is_initialized():
        return False
    ranks, store = device_mesh.mesh.flatten().tolist(), dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    place = f"shardwright/roll call/{zlib.crc32(repr((ranks, subject, lines)).encode())}"
    # A roll has one verdict: the first that is written, by the last rank to come or by one that gives up.
    roll = next(n for n in itertools.count(_first_open.get(place, 0)) if not store.check([f"{place}/{n}/verdict"]))
    _first_open[place], verdict, deadline = roll + 1, f"{place}/{roll}/verdict", time.monotonic() + seconds
    is_complete = store.add(f"{place}/{roll}", 1) == len(ranks)
    while not is_complete and not store.check([verdict]) and time.monotonic() < deadline:
        time.sleep(0.001)
    return store.compare_set(verdict, "", "all" if is_complete else "some") == b"all"

"""Keep gloo's threads from interrupting a CPU rank that has no core to spare for them.

As batch threads they keep their share of a core, but a message's arrival no longer takes it from a product.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

GLOOS_THREADS = (b"gloo_tcp_loop\n", b"pt_gloo_runloop\n")
THIS_THREAD = 0


@contextlib.contextmanager
def gloo_in_background(device: torch.device) -> Iterator[None]:
    """For gloo's threads so far, and those started within. These inherit the policy, as they get their names later."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and device.type == "cpu":
            for path in Path("/proc/self/task").glob("*/comm"):
                with contextlib.suppress(OSError):  # the thread has ended
                    if path.read_bytes() in GLOOS_THREADS:
                        _change_policy(int(path.parent.name), os.SCHED_OTHER, os.SCHED_BATCH)
            if _change_policy(THIS_THREAD, os.SCHED_OTHER, os.SCHED_BATCH):
                stack.callback(_change_policy, THIS_THREAD, os.SCHED_BATCH, os.SCHED_OTHER)
        yield


def _change_policy(thread: int, old: int, new: int) -> bool:
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(thread) == old:
            os.sched_setscheduler(thread, new, os.sched_param(0))
            return True
    return False

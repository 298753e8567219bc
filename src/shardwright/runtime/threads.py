"""Keep gloo's threads from interrupting a CPU rank that has no core to spare for them."""

import contextlib
import os
import sys
from pathlib import Path


def stop_gloo_preempting() -> None:
    """As batch threads they keep their share of a core, but a message's arrival no longer takes it from a product."""
    if sys.platform != "linux":
        return
    for path in Path("/proc/self/task").glob("*/comm"):
        thread = int(path.parent.name)
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if b"gloo" in path.read_bytes() and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))

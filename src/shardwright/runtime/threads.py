"""Keep gloo's threads from interrupting a CPU rank that has no core to spare for them."""

import contextlib
import os
import sys
from pathlib import Path

import torch

GLOOS_THREADS = (b"gloo_tcp_loop\n", b"pt_gloo_runloop\n")


def stop_gloo_preempting(device: torch.device) -> None:
    """As batch threads they keep their share of a core, but a message's arrival no longer takes it from a product."""
    if sys.platform != "linux" or device.type != "cpu":
        return
    for path in Path("/proc/self/task").glob("*/comm"):
        thread = int(path.parent.name)
        with contextlib.suppress(OSError):  # the thread has ended, or a sandbox forbids it
            if path.read_bytes() in GLOOS_THREADS and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))

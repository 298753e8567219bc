import contextlib
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import shardwright as sw
from shardwright.ranks.threads import gloo_in_background
from shardwright.ranks.world import World

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")


@contextlib.contextmanager
def as_outside_tests():
    """Whose threads all start as batch threads."""

    def set_all(policy):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))

    set_all(os.SCHED_OTHER)
    try:
        yield
    finally:
        set_all(os.SCHED_BATCH)


@as_outside_tests()
def policies():
    own_name = Path("/proc/self/comm")
    before = own_name.read_text().strip()
    own_name.write_text("gloo_train.py")
    World().device_mesh(sw.Mesh(outer=2, inner=1))
    own_name.write_text(before)
    threads = [path.parent for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(thread.name)) for thread in threads}


def test_gloos_threads_are_batch_threads_and_the_ranks_own_is_not(ranks):
    assert ranks(2).run(policies) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2


@as_outside_tests()
def test_a_new_thread_needs_no_name_and_a_failure_restores_the_ranks_own_policy():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(os.sched_getscheduler(0)))

    def start_and_fail():
        with gloo_in_background(torch.device("cpu")):
            thread.start()
            raise TimeoutError

    with pytest.raises(TimeoutError):
        start_and_fail()
    thread.join()
    assert (seen, os.sched_getscheduler(0)) == ([os.SCHED_BATCH], os.SCHED_OTHER)

import os
import sys
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.runtime.world import World


def policies():
    own_name = Path("/proc/self/comm")
    before = own_name.read_text().strip()
    own_name.write_text("gloo_train.py")
    World().device_mesh(sw.Mesh(outer=2, inner=1))
    own_name.write_text(before)
    threads = [path.parent for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
    return os.sched_getscheduler(0), {os.sched_getscheduler(int(thread.name)) for thread in threads}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_gloos_threads_are_batch_threads_and_the_ranks_own_is_not(ranks):
    assert ranks(2).run(policies) == [(os.SCHED_OTHER, {os.SCHED_BATCH})] * 2

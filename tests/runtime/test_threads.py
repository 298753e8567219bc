import os
import sys

import pytest

from shardwright.runtime.world import World


def policies():
    World()
    return os.sched_getscheduler(0), [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_gloos_threads_are_batch_threads_and_the_ranks_own_is_not(ranks):
    for own, every in ranks(2).run(policies):
        assert own == os.SCHED_OTHER
        assert os.SCHED_BATCH in every

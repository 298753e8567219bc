import os
import platform
import subprocess
import sys

import pytest

from shardwright.ranks import heap

SCRIPT = f"""
import resource, runpy
runpy.run_path({heap.__file__!r})["keep_freed_memory"]()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(b"x" * (64 << 20))
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("tuning", [{}, {"MALLOC_MMAP_MAX_": "65536"}])
def test_freed_memory_is_reused_unless_the_user_tunes_the_allocator(tuning):
    environment = {name: value for name, value in os.environ.items() if "malloc" not in (name + value).lower()}
    faults = int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment | tuning))
    assert (faults > 16) == bool(tuning)

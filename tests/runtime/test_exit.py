import subprocess
import sys

import pytest

# The busy loop holds the GIL until Python exits, so gloo's threads are still waiting for it then.
SCRIPT = """
import sys, time, torch, torch.distributed as dist
from shardwright.runtime.world import World
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
world = World()
sys.setswitchinterval(100)
for _ in range(3):
    dist.all_reduce(torch.ones(1 << 22), async_op=True)
end = time.monotonic() + 0.3
while time.monotonic() < end:
    pass
"""


@pytest.mark.slow
def test_a_rank_exits_cleanly_while_gloo_still_holds_tensors():
    assert subprocess.run([sys.executable, "-c", SCRIPT], check=False).returncode == 0

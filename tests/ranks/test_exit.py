import os
import socket
import subprocess
import sys

import pytest

# The busy loop holds the GIL until Python exits, so gloo's threads are still waiting for it then.
SCRIPT = """
import sys, time, torch, torch.distributed as dist
from shardwright.ranks.world import World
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


RAISING = """
from shardwright.ranks.world import World
world = World(timeout=120)
if world.rank:
    raise KeyError("no such column")
world.gather(0)
"""


def on_two_ranks(script):
    """Their exit statuses, and what they wrote to stderr."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", script], env=os.environ | job | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        errors = [rank.communicate(timeout=100)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return [rank.returncode for rank in ranks], errors


@pytest.mark.slow
def test_a_rank_that_raises_between_steps_exits_and_tells_the_other_why():
    statuses, errors = on_two_ranks(RAISING)
    assert statuses == [1, 1]
    assert b"ShardwrightError: Rank 1 stopped with KeyError('no such column')" in errors[0]


ENDING_ALONE = """
import time, torch, torch.distributed as dist, shardwright as sw
from shardwright.ranks import roll_call
from tests.support.compare import compute_bound
roll_call.SILENT_SECONDS = 1.5
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
expected, cluster = model(x).detach(), compute_bound(2)
model = sw.parallelize(model, (x,), batch="local", recipe={"fsdp": "dp"}, cluster=cluster)
if dist.get_rank() == 1:  # and the first has the store
    time.sleep(3)
    torch.testing.assert_close(model.eval()(x).cpu(), expected)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_rank_that_has_ended_stays_while_another_works():
    statuses, errors = on_two_ranks(ENDING_ALONE)
    assert statuses == [0, 0], errors

"""Run the same check, `check(group, *args)`, on simulated or on real ranks."""

import pytest
import torch.distributed as dist

from shardwright import Mesh, ShardwrightError
from shardwright.layout.mesh import chunk_sizes
from tests.support.simulated import simulate


def simulated(size, check, *args, native=False):
    return simulate(Mesh(sp=size), lambda rank, group_of: check(group_of(("sp",)), *args), native=native)


def on_world(check, *args):
    """For `ranks(n).run`."""
    return check(dist.group.WORLD, *args)


def refused_on_every_rank(size, call, message):
    def run(group):
        with pytest.raises(ShardwrightError, match=message):
            call(group)

    simulated(size, run)


def place(group):
    """The index and the size of either kind of group."""
    return (group.rank(), group.size()) if isinstance(group, dist.ProcessGroup) else (group.index, group.size)


def shard(x, dim, group, sizes=None):
    index, size = place(group)
    return x.split(sizes or chunk_sizes(x.shape[dim], size), dim)[index]

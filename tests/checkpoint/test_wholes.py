"""Whole tensors for another library's files."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.checkpoint.wholes import fetched, gathered
from shardwright.runtime.entry import sharded_of
from tests.runtime.small import FSDP, assert_same, net, parallel
from tests.support.compare import compute_bound


def held_bytes():
    """That the kernel can't drop."""
    return int(re.findall(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def save_a_large_model(folder):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(32)))
    sw.parallelize(model, (torch.ones(2, 512),), cluster=compute_bound(2), **FSDP)
    state, before = model.state_dict(), held_bytes()
    wholes = gathered(state, folder / "new", sharded_of(model).world, dist.get_rank() == 0)
    alone = wholes if dist.get_rank() else fetched(state, folder)
    dist.barrier()
    share = (held_bytes() - before) / sum(x.nbytes for x in state.values())
    assert share < 0.5 and not list(folder.iterdir()), share
    if dist.get_rank() == 0:  # and not memory that the allocator happened to have free
        maps = [
            line.split()[0].split("-")
            for line in Path("/proc/self/maps").read_text().splitlines()
            if str(folder) in line
        ]
        assert all(
            any(int(a, 16) <= x.data_ptr() < int(b, 16) for a, b in maps) for x in (*wholes.values(), *alone.values())
        )
    expected = sw.full_state_dict(model)
    if dist.get_rank() == 0:
        assert_same([wholes, alone], [expected, expected], 0)
        assert type(wholes) is type(state) and wholes._metadata == state._metadata


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_them_in_its_memory(ranks, tmp_path):
    ranks(2).run(save_a_large_model, tmp_path)


def save_views_alone(folder):
    def views(weight):
        return [weight.T, weight.chunk(3)[1], weight[:, 2:]]

    weight = (model := nn.Linear(8, 12)).weight.detach().clone()
    sw.parallelize(model, (torch.ones(2, 8),), batch="local", **FSDP)
    if dist.get_rank() == 0:
        assert_same(fetched(views(model.weight.detach()), folder), views(weight), 0)
    dist.barrier()


def test_one_rank_saves_a_view_and_not_its_base(ranks, tmp_path):
    ranks(2).run(save_views_alone, tmp_path)


def fill_the_disk(folder):
    model = parallel(net(), **FSDP)
    world, keep = sharded_of(model).world, dist.get_rank() == 0
    with (
        mock.patch("tempfile.TemporaryFile", side_effect=OSError("disk full")),
        pytest.raises(sw.ShardwrightError, match="disk full"),
    ):
        gathered(model.state_dict(), folder, world, keep)
    assert_same(dict(gathered(model.state_dict(), folder, world, True)), dict(net().state_dict()), 0)


def test_a_full_disk_is_raised_on_every_rank_and_the_job_goes_on(ranks, tmp_path):
    ranks(2).run(fill_the_disk, tmp_path)

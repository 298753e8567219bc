import pytest
from torch import fx

import shardwright as sw
from tests.search.networks import MLP, SMALL, Stack, built, planned

PINS = {"*up.weight": ("tp", None), "x": ("dp", None, None)}


def test_a_program_shows_local_shapes_collectives_and_modules():
    plan = planned(*built(MLP, SMALL._replace(width=7)), sw.Mesh(dp=2, tp=2), pins=PINS, search=False)
    first, last = plan.program(0), plan.program(3)
    assert isinstance(first, fx.GraphModule)
    assert "up.weight: f64[4, 16]" in str(first)
    assert "up.weight: f64[3, 16]" in str(last)
    (line,) = [line for line in str(first).splitlines() if "start_all_reduce" in line]
    assert "axes=('tp',)" in line
    assert line.endswith("# down; sends 1.5 KiB")
    assert {"norm", "up", "down"} <= {line.rpartition("# ")[2] for line in str(first).splitlines()}


@pytest.mark.parametrize("rank", [-1, 2, "0"])
def test_a_rank_outside_the_mesh_is_refused(rank):
    plan = planned(*built(MLP), sw.Mesh(tp=2), search=False)
    for program in (plan.program, plan.startup.program):
        with pytest.raises(sw.ShardwrightError, match="Pass a number from 0 to 1"):
            program(rank)


def test_startup_prints_each_repeated_block_once():
    startup = planned(*built(Stack, depth=3), sw.Mesh(dp=2, tp=2), pins=PINS, search=False).startup
    first, last = (
        [" ".join(line.split()) for line in text.splitlines()] for text in (str(startup), startup.program(3))
    )
    assert len(first) == 2 + 6
    assert "layers.*.up.weight [12, 16] ('tp', None) scatter over tp, broadcast over dp" in first
    assert "layers.*.up.weight [12, 16] ('tp', None) broadcast over dp" in last
    assert "layers.*.down.bias [16] (None,) broadcast over dp+tp" in last

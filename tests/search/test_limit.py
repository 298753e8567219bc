import pytest
import torch

import shardwright as sw
from shardwright.cost.specs import Device, Link
from tests.lowering.test_memory import stack
from tests.search.networks import SMALL, Stack, built, planned


def plan(rows, hosts=2, **options):
    with torch.device("meta"):
        model, x = stack(4, 4096).float(), torch.empty(rows, 1024, 4096)
    return sw.plan(model, (x,), cluster=sw.Cluster.preset("h100", hosts=hosts), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "memory"), [(4, None), (64, None), (64, "5GiB")])
def test_the_search_is_never_worse_than_a_recipe_that_fits(rows, memory):
    found, compared = plan(rows, memory=memory), 0
    recipes = [({style: "dp"}, sw.Mesh(dp=16)) for style in ("data", "fsdp")]
    recipes += [
        ({style: "dp", "tensor": "tp"}, sw.Mesh(dp=16 // n, tp=n)) for style in ("data", "fsdp") for n in (2, 8)
    ]
    for recipe, mesh in recipes:
        try:
            written = plan(rows, memory=memory, recipe=recipe, mesh=mesh)
        except sw.ShardwrightError as error:
            assert "No plan fits" in str(error)
            continue
        compared += 1
        assert found.step_seconds <= written.step_seconds * (1 + 1e-9), (recipe, mesh)
    assert compared >= 2


@pytest.mark.slow
def test_meshes_of_three_axes_are_tried_across_hosts(caplog):
    with caplog.at_level("DEBUG", "shardwright"):
        plan(2, hosts=4)
    assert "Mesh(x=2, y=2, z=8)" in caplog.text


@pytest.mark.parametrize(("launch", "shards_bias"), [(1e-9, True), (5e-6, False)])
def test_a_weight_is_sharded_only_if_its_update_takes_longer_than_packing_it(launch, shards_bias):
    cluster = sw.Cluster(1, 2, Device(1e11, 1 << 40, 5e9, launch), Link(3e9, 5e-4, overlap=0))
    model, batch = built(Stack, SMALL._replace(hidden=256, width=256, length=1024), depth=2)
    found = planned(model, batch, sw.Mesh(dp=2), cluster=cluster, pins={"x": ("dp", None, None)}, search=True)
    assert "dp" in found.sharding("layers.1.up.weight")
    assert ("dp" in found.sharding("layers.1.up.bias")) == shards_bias

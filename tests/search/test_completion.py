"""With the search off, pins spread as far as they must and no further."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.comm.pending import recording
from tests.search.networks import FULL, MLP, Attention, Decoder, built, issued, planned, predicted, traffic
from tests.support.compare import assert_parallel_matches, assert_simulated_matches

COLUMN, ROW = ("mp", None), (None, "mp")
MLP_PINS = {"*up.weight": COLUMN, "*down.weight": ROW}
ATTENTION_PINS = {"*[qkv].weight": COLUMN, "*out.weight": ROW}
PINS = {MLP: MLP_PINS, Attention: ATTENTION_PINS, Decoder: MLP_PINS | ATTENTION_PINS | {"words.weight": COLUMN}}
SPLIT = {
    **{f"{name}.weight": COLUMN for name in ("up", "q", "k", "v", "words")},
    **{f"{name}.weight": ROW for name in ("down", "out")},
    **{f"{name}.bias": ("mp",) for name in ("up", "q", "k", "v")},
}
SUMS = {MLP: (1, 1), Attention: (1, 0), Decoder: (3, 2)}  # over mp, in forward and in backward
MESHES = [sw.Mesh(dp=4), sw.Mesh(mp=4), sw.Mesh(dp=2, mp=4)]


def pins_for(kind, batch, mesh):
    rows = {name: ("dp", *[None] * (x.ndim - 1)) for name, x in batch.items()}
    return (rows if "dp" in mesh.names else {}) | (PINS[kind] if "mp" in mesh.names else {})


def full_size_plan(kind, mesh, pinned=True):
    with torch.device("meta"):
        model, batch = built(kind, FULL)
    pins, cluster = pins_for(kind, batch, mesh) if pinned else {}, sw.Cluster.preset("h100")
    cluster = sw.Cluster(1, mesh.size, cluster.device, cluster.link)
    return model, planned(model, batch, mesh, cluster=cluster, pins=pins, search=False)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", MESHES, ids=str)
@pytest.mark.parametrize("kind", PINS)
def test_structure(kind, mesh):
    model, plan = full_size_plan(kind, mesh)
    has_dp, has_mp = "dp" in mesh.names, "mp" in mesh.names
    for name, parameter in model.named_parameters():
        split = SPLIT.get(".".join(name.split(".")[-2:])) if has_mp else None
        assert plan.sharding(name) == (split or (None,) * parameter.ndim), name
        assert plan.startup[name] == ("dp",) * has_dp + ("mp",) * (has_mp and not split), name
    forward, backward = SUMS[kind] if has_mp else (0, 0)
    assert traffic(plan, "forward") == [("all_reduce", ("mp",))] * forward + [("all_gather", ("dp",))] * has_dp
    assert [c for c in traffic(plan, "backward") if c != ("all_reduce", ("dp",))] == [
        ("all_reduce", ("mp",))
    ] * backward


@pytest.mark.parametrize(("kind", "bias"), [(MLP, "down.bias"), (Attention, "out.bias")])
def test_the_bias_is_added_after_the_sum(kind, bias):
    body = str(full_size_plan(kind, sw.Mesh(mp=4))[1].program(1)).partition("):")[2]
    assert body.index("start_all_reduce") < body.index("wait(") < body.index(bias)


def test_heads_are_split():
    plan = full_size_plan(Attention, sw.Mesh(dp=2, mp=4))[1]
    softmax = next(node for node in plan.program(5).graph.nodes if "softmax" in node.name)
    assert softmax.meta["val"].shape == (2, 4, 512, 512)


@pytest.mark.parametrize("kind", PINS)
def test_with_nothing_pinned_the_program_is_the_original(kind):
    def operators(mesh):
        plan = full_size_plan(kind, mesh, pinned=False)[1]
        assert plan.collectives == []
        return str(plan.program(mesh.size - 1))

    assert operators(sw.Mesh(dp=2, mp=4)) == operators(sw.Mesh(one=1))


def compare_on_ranks(kind, mesh):
    model, batch = built(kind)
    model = assert_parallel_matches(model, kwargs=batch, mesh=mesh, pins=pins_for(kind, batch, mesh), search=False)
    return issued(model, batch), predicted(model.plan)


@pytest.mark.parametrize("kind", PINS)
@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_numbers_and_collectives_on_real_ranks(ranks, kind, mesh):
    for real, plan in ranks(mesh.size).run(compare_on_ranks, kind, mesh):
        assert real == plan != []


def start_with_different_weights(mesh):
    model, batch = built(MLP)
    first = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.distributed.get_rank()
    plan = planned(model, batch, mesh, pins=pins_for(MLP, batch, mesh), search=False)
    with recording() as sent:
        model = sw.parallelize(model, kwargs=batch, plan=plan)
    torch.testing.assert_close(sw.full_state_dict(model), first, atol=0, rtol=0)
    return [t.group.axes for t in sent if t.kind == "broadcast"], list(plan.startup.values())


def test_startup_broadcasts_over_exactly_the_axes_that_replicate(ranks):
    for broadcasts, startup in ranks(4).run(start_with_different_weights, sw.Mesh(dp=2, mp=2)):
        assert broadcasts == startup == [("dp", "mp"), ("dp", "mp"), ("dp",), ("dp",), ("dp",), ("dp", "mp")]


def test_a_pin_on_an_output_spreads_backwards_to_the_weight_and_bias():
    model, batch = built(MLP)
    plan = planned(model, batch, sw.Mesh(mp=2), pins={"up": (None, None, "mp")}, search=False)
    assert [plan.sharding(name) for name in ("up.weight", "up.bias", "down.weight")] == [COLUMN, ("mp",), ROW]
    assert plan.sharding("norm.weight") == plan.sharding("down.bias") == (None,)


def test_one_pin_spreads_through_reshapes_and_transposes():
    model, batch = built(Attention)
    plan = planned(model, batch, sw.Mesh(mp=2), pins={"out.weight": ROW}, search=False)
    assert {name: plan.sharding(name) for name in plan.startup} == {n: SPLIT.get(n, (None,)) for n in plan.startup}
    assert traffic(plan, "forward") == [("all_reduce", ("mp",))]


def test_a_pin_reaches_a_shared_weight():
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12)).double()
    model[1].weight = model[0].weight
    batch, options = {"input": torch.randint(12, (2, 3))}, {"pins": {"0.weight": COLUMN}, "search": False}
    plan = planned(model, batch, sw.Mesh(mp=2), **options)
    assert (plan.sharding("1.weight"), plan.sharding("1.bias")) == (COLUMN, ("mp",))
    assert_simulated_matches(model, kwargs=batch, mesh=sw.Mesh(mp=2), **options)


def test_conflicting_pins_cost_a_reshard_that_the_plan_shows():
    model, batch = built(MLP)
    options = {"pins": {"up": ("mp", None, None), "down": (None, "mp", None)}, "search": False}
    plan = planned(model, batch, sw.Mesh(mp=2), **options)
    assert ("all_to_all", ("mp",)) in traffic(plan, "forward")
    assert "all_to_all" in plan.explain()
    assert_simulated_matches(model, kwargs=batch, mesh=sw.Mesh(mp=2), **options)


def test_an_axis_that_no_pin_names_stays_idle():
    model, batch = built(MLP)
    plan = planned(model, batch, sw.Mesh(dp=2, mp=2), pins=MLP_PINS, search=False)
    assert {c.axes for c in plan.collectives} == {("mp",)}
    assert plan.sharding("x") == (None, None, None)

import random

import pytest
import torch
from torch import nn

import shardwright as sw
from tests.search.networks import MLP, built, planned, traffic
from tests.support.compare import assert_simulated_matches, compute_bound

MESH = sw.Mesh(dp=2, tp=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pins",
    [
        {"up.weight": (None, "tp"), "down.weight": ("dp", "tp")},
        {"up.weight": (("tp", "dp"), None), "up.bias": (None,)},
        {"x": (None, "dp", "tp"), "norm.weight": ("dp",)},
    ],
    ids=str,
)
def test_pins_constrain_the_search(pins):
    model, batch = built(MLP)
    plan = planned(model, batch, MESH, pins=pins)
    assert {name: plan.sharding(name) for name in pins} == pins
    assert_simulated_matches(model, kwargs=batch, mesh=MESH, pins=pins)


def test_a_pin_outranks_a_recipe():
    plan = planned(*built(MLP), sw.Mesh(dp=2), recipe={"fsdp": "dp"}, pins={"up.weight": (None, None)})
    assert plan.sharding("up.weight") == (None, None)
    assert "dp" in plan.sharding("down.weight")


def test_a_weight_pinned_on_the_batch_axis_is_gathered():
    plan = planned(*built(MLP), sw.Mesh(dp=2), recipe={"data": "dp"}, pins={"up.weight": ("dp", None)})
    assert ("reduce_scatter", ("dp",)) in traffic(plan, "backward")


def test_pins_name_the_axes_when_no_mesh_is_given():
    model, batch = built(MLP)
    plan = sw.plan(model, kwargs=batch, cluster=compute_bound(4), pins={"up.weight": ("tp", None)})
    assert (plan.mesh, plan.sharding("up.weight")) == (sw.Mesh(tp=4), ("tp", None))


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"up.wieght": ("tp", None)}, r"matches no .* Did you mean 'up.weight'"),
        ({"*.wieght": ("tp", None)}, r"Did you mean '\*.weight'"),
        ({"up.weight": ("tp",)}, r"1 entries for the shape \[24, 16\]"),
        ({"up": ("tp", None)}, r"2 entries for the shape \[4, 6, 24\]"),
        ({"up.weight": ("tq", None)}, r"axis 'tq', which Mesh\(dp=2, tp=2\) lacks"),
        ({"up.weight": ("tp", "tp")}, "names the axis 'tp' twice"),
        ({"up.weight": (("tp", "tp"), None)}, "names the axis 'tp' twice"),
        ({"up.weight": "tp"}, "Give a tuple"),
        ({"up.weight": (0, None)}, "where an axis belongs"),
        ({"up.weight": ("tp", None), "u*.weight": (None, "tp")}, "disagrees with the pin 'up.weight'"),
        ([("up.weight", ("tp", None))], "Map names to layouts"),
    ],
)
def test_bad_pins_are_refused(pins, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(*built(MLP), MESH, pins=pins)


def test_pins_on_one_output_must_agree():
    model, pins = nn.Sequential(nn.Sequential(nn.Linear(8, 8))), {"0": ("dp", None), "0.0": ("tp", None)}
    with pytest.raises(sw.ShardwrightError, match="the same tensor"):
        planned(model, {"input": torch.ones(4, 8)}, MESH, pins=pins)


def test_pins_on_tied_weights_must_agree():
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    model[1].weight = model[0].weight
    with pytest.raises(sw.ShardwrightError, match=r"'1.weight' disagrees with the pin '0.weight'"):
        planned(
            model, {"input": torch.randint(12, (2, 3))}, MESH, pins={"0.weight": ("tp", None), "1.weight": (None, "tp")}
        )


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.discarded, self.idle = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x, unread):
        self.discarded(x)
        return self.used(x) * self.scale


@pytest.mark.parametrize(
    ("name", "pin", "message"),
    [
        ("unread", ("dp", None), "nothing reads"),
        ("discarded", ("dp", None, None), "matches no|nothing reads"),
        ("idle", ("dp", None), "matches no"),
        ("scale", ("dp",), "buffer"),
        ("x", (None, "dp", None), r"splits dimension 1 of \[4, 1, 4\]"),
    ],
)
def test_a_pin_that_could_have_no_effect_is_refused(name, pin, message):
    batch = {"x": torch.randn(4, 1, 4), "unread": torch.randn(4, 4)}
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(Forgetful(), batch, MESH, pins={name: pin})


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def attend(x, heads):
    x = x.unflatten(-1, (heads, -1)).transpose(1, 2)
    return nn.functional.scaled_dot_product_attention(x, x.cos(), x.sin(), is_causal=True).transpose(1, 2).flatten(2)


def random_layer(draw, shape):
    """A layer for inputs of this shape, and the shape of its result."""
    rows, length, width = shape
    wider, heads = draw.choice([4, 6, 7, 12]), draw.choice([n for n in range(1, width + 1) if width % n == 0])
    shared = nn.Linear(width, width)
    return draw.choice(
        [
            *[(nn.Linear(width, wider), (rows, length, wider))] * 3,
            (nn.LayerNorm(width), shape),
            (nn.Softmax(draw.randrange(3)), shape),
            (nn.Conv1d(length, wider, 3, padding=1), (rows, wider, width)),
            (Residual(nn.Linear(width, wider), nn.Tanh(), nn.Linear(wider, width)), shape),
            (Residual(shared, nn.SiLU(), shared), shape),
            (nn.Sequential(nn.Linear(width, 2 * wider), nn.GLU()), (rows, length, wider)),
            (Apply(lambda x: x.transpose(1, 2)), (rows, width, length)),
            (Apply(lambda x: x.reshape(length, rows, width)), (length, rows, width)),
            (Apply(lambda x: x.reshape(rows, length * heads, -1)), (rows, length * heads, width // heads)),
            (Apply(lambda x: x - x.mean(0) + x.cumsum(1)), shape),
            (Apply(lambda x: torch.cat([x, x.sin()], -1)), (rows, length, 2 * width)),
            (Apply(lambda x: x @ x.mT / width), (rows, length, length)),
            (Apply(lambda x: attend(x, heads)), shape),
        ]
    )


def random_pin(draw, shape, mesh):
    dims = {axis: draw.choice([None, *(d for d, size in enumerate(shape) if size > 1)]) for axis in mesh.names}
    return tuple(tuple(axis for axis in mesh.names if dims[axis] == dim) or None for dim in range(len(shape)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_meshes_and_pins_match_the_whole(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = tuple(draw.choice([2, 3, 4, 5, 6, 8]) for _ in range(3))
    x = torch.randn(shape, dtype=torch.float64, requires_grad=draw.random() < 0.5)
    model, shapes = nn.Sequential(nn.Linear(shape[-1], shape[-1])), {"input": shape, "0": shape}
    for index in range(1, draw.randint(3, 6)):
        layer, shape = random_layer(draw, shape)
        model.append(nn.Sequential(layer, nn.Tanh()))
        shapes[str(index)] = shape
    shapes |= {name: parameter.shape for name, parameter in model.named_parameters()}
    sizes = draw.choice([(2,), (3,), (4,), (2, 2), (2, 3), (3, 2), (2, 1, 2), (2, 2, 2)])
    mesh = sw.Mesh(**dict(zip("abc", sizes, strict=False)))
    pins = {name: random_pin(draw, shapes[name], mesh) for name in draw.sample(sorted(shapes), draw.randint(1, 4))}
    search = draw.random() < 0.5 and mesh.size < 8  # a search on three axes takes seconds
    assert_simulated_matches(model.double(), (x,), mesh=mesh, pins=pins, search=search)

"""One-dimensional tensor parallelism with its gathers and reduce-scatters cut into panels."""

import dataclasses

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.cost.specs import Device, Link
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Cut, make_strategy
from tests.lowering.blocks import activations, products, randomised
from tests.support.compare import assert_parallel_matches, assert_solution_matches, solution_for

pytestmark = pytest.mark.slow
PANELS = {"up": "gather in panels", "down": "scatter in panels"}


class Mlp(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(hidden), nn.Linear(hidden, width), nn.Linear(width, hidden)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Matrices(Mlp):
    def forward(self, x):
        return (x @ self.down.weight).tanh() @ self.up.weight


def in_panels(solution, *other_axes):
    """The same plan, with its first product gathering and its second scattering on the last axis."""
    nodes = [node for node, strategy in solution.strategies.items() if strategy.rule.flops]
    forced = {}
    for node, name in zip(nodes, PANELS.values(), strict=True):
        (rule,) = (rule for rule in rules_for(node) if rule.name == name)
        forced[node] = make_strategy(node, rule, (*other_axes, Cut("panels")), solution.mesh)
    return dataclasses.replace(solution, strategies=solution.strategies | forced)


@pytest.mark.parametrize(
    ("kind", "shape", "mesh"),
    [(Mlp, (3, 7, 5), sw.Mesh(dp=2, tp=3)), (Matrices, (9, 5), sw.Mesh(tp=2)), (Mlp, (1, 3, 5), sw.Mesh(tp=5))],
    ids=["beside a data axis", "weights as [K, N]", "empty panels"],
)
def test_panels_match(kind, shape, mesh):
    model, x = randomised(kind(5, 7)), activations(*shape)
    solution = in_panels(solution_for(model, (x,), mesh=mesh), *[Cut("m0")] * (len(mesh.shape) - 1))
    assert_solution_matches(solution, model, (x,))


@pytest.mark.parametrize(
    ("link", "pays"),
    [(Link(3e11, 2e-6), True), (Link(3e11, 2e-6, overlap=0.0), False), (Link(3e13, 1e-7), False)],
    ids=["a link as slow as the products", "no overlap", "nothing to hide"],
)
def test_panels_are_chosen_only_where_the_overlap_pays(link, pays):
    cluster = sw.Cluster(1, 8, Device(7e14, 1 << 40, 3e12), link)
    with torch.device("meta"):
        model, x = nn.Sequential(*(Mlp(8192, 32768) for _ in range(3))), torch.empty(1, 8192, 8192)
    chosen = products(solution_for(model, (x,), mesh=sw.Mesh(tp=8), recipe={"tensor": "tp"}, cluster=cluster))
    assert {name: chosen[f"1.{name}"] for name in PANELS} == (PANELS if pays else dict.fromkeys(PANELS, ""))


def implementations_on_real_ranks():
    cluster = sw.Cluster(1, 4, Device(1e8, 1 << 40, 1e11), Link(5e6, 1e-8))
    model = randomised(nn.Sequential(*(Mlp(64, 256) for _ in range(2))))
    options = {"mesh": sw.Mesh(tp=4), "recipe": {"tensor": "tp"}, "cluster": cluster}
    plan = assert_parallel_matches(model, (activations(2, 61, 64).detach(),), **options).plan
    return {plan.strategies(name)[0].name for name in ("0.down", "1.up")}


def test_panels_match_on_real_ranks(ranks):
    for names in ranks(4).run(implementations_on_real_ranks):
        assert all("in panels" in name for name in names) and len(names) == 2, names

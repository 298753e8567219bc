"""The known strategies of a matrix product come out of its rule, and each computes the right numbers."""

import functools

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.cost.specs import Device, Link
from tests.search.networks import MLP, built, issued, planned, predicted
from tests.support.compare import assert_parallel_matches

# The axes on m, k and n of x[m,k] . w[k,n]. The result is summed over k's, dx over n's and dw over m's.
KNOWN = {
    "S0S1 = S0R x RS1": ("a", "", "b"),
    "S0R = S0S1 x S1R": ("a", "b", ""),
    "RS1 = RS0 x S0S1": ("", "a", "b"),
    "RR = RS0 x S0R": ("", "a", ""),
    "RS0 = RR x RS0": ("", "", "a"),
    "S01R = S01R x RR": ("ab", "", ""),
    "RR = RS01 x S01R": ("", "ab", ""),
    "RS01 = RR x RS01": ("", "", "ab"),
}
FLOPS = 1e4  # so slow that nothing else counts
SWAP = str.maketrans("ab", "ba")


class Product(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(s, dtype=torch.float64)) for s in (shape, shape[-1:]))

    def forward(self, x):
        return x @ self.weight + self.bias


def entry(axes):
    return axes if len(axes) == 1 else tuple(sorted(axes)) or None


def product(*leading, batch=()):
    torch.manual_seed(0)
    x = torch.randn(*leading, 16, dtype=torch.float64, requires_grad=True)
    return nn.Sequential(Product(*batch, 16, 24)), {"input": x}


@functools.cache
def offered(leading, mesh, batch=()):
    cluster = sw.Cluster(1, mesh.size, Device(FLOPS, 1 << 40, 1e11), Link(1e11, 1e-8))
    return planned(*product(*leading, batch=batch), mesh, cluster=cluster, search=False).strategies("0")


@pytest.mark.parametrize("mesh", [sw.Mesh(a=2, b=4), sw.Mesh(a=2, c=2, b=2)], ids=str)
@pytest.mark.parametrize("leading", [(8,), (8, 3), (8, 3, 5)], ids=str)
def test_every_known_strategy_is_offered(leading, mesh):
    found = {s.layouts: s for s in offered(leading, mesh) if "(" not in s.name}
    rest, alone = (None,) * (len(leading) - 1), max(s.compute for s in found.values())
    for axes in KNOWN.values():
        for m, k, n in (axes, [names.translate(SWAP) for names in axes]):
            strategy = found[(entry(m), *rest, entry(k)), (entry(k), entry(n)), (entry(m), *rest, entry(n))]
            assert strategy.forward_sums == tuple(sorted(k))
            assert strategy.backward_sums == (tuple(sorted(n)), tuple(sorted(m)))
            assert strategy.communication > 0
            ranks = torch.tensor([mesh.shape[mesh.names.index(axis)] for axis in m + k + n]).prod().item()
            assert strategy.compute == pytest.approx(alone / ranks, rel=0.05)


def test_the_names_are_the_usual_ones_and_backward_is_counted():
    strategies = {s.name: s for s in offered((8,), sw.Mesh(a=2, b=4))}
    assert strategies.keys() >= KNOWN.keys()
    assert strategies["RR = RR x RR"].compute == pytest.approx(3 * 2 * 8 * 16 * 24 / FLOPS, rel=0.05)
    assert strategies["S0S1 = S0R x RS1"].memory == 8 * (4 * 16 + 16 * 6 + 4 * 6)


def test_a_batched_product_splits_the_batch_and_one_more():
    found = {s.layouts[:2] for s in offered((8, 4), sw.Mesh(a=2, b=4), batch=(8,))}
    assert ((("a", "b"), None, None),) * 2 in found
    for b, other in ("ab", "ba"):
        for i, k, j in [(None, None, None), (other, None, None), (None, other, None), (None, None, other)]:
            assert ((b, i, k), (b, k, j)) in found


def run_strategy(mesh, m, k, n):
    model, batch = product(8, 3)
    pins = {"input": (entry(m), None, entry(k)), "0.weight": (entry(k), entry(n))}
    model = assert_parallel_matches(model, kwargs=batch, mesh=mesh, pins=pins, search=False)
    assert model.plan.strategies("0")[0].layouts[:2] == tuple(pins.values())
    assert issued(model, batch) == predicted(model.plan)
    sums = [c for c in model.plan.collectives if c.kind in ("all_reduce", "reduce_scatter")]
    return [{axis for c in sums if c.phase == phase for axis in c.axes} for phase in ("forward", "backward")]


@pytest.mark.parametrize(
    ("mesh", "axes"),
    [
        *((sw.Mesh(a=4), axes) for axes in [("a", "", ""), ("", "a", ""), ("", "", "a")]),
        *((sw.Mesh(a=2, b=2), axes) for axes in KNOWN.values()),
        *((sw.Mesh(b=2, a=2), axes) for axes in KNOWN.values()),
        *((sw.Mesh(a=2, b=2, c=2), axes) for axes in [("a", "b", "c"), ("c", "", "ab")]),
    ],
    ids=str,
)
def test_each_strategy_on_real_ranks(ranks, mesh, axes):
    m, k, n = axes
    assert ranks(mesh.size).run(run_strategy, mesh, m, k, n) == [[set(k), set(m + n)]] * mesh.size


def test_the_winner_comes_first_and_pins_rule_out_others():
    model, batch = built(MLP)
    strategies = planned(model, batch, sw.Mesh(tp=2), recipe={"tensor": "tp"}).strategies("up")
    assert [s.chosen for s in strategies] == [True] + [False] * (len(strategies) - 1)
    assert strategies[0].layouts[1] == ("tp", None)
    assert all(s.allowed == (s.layouts[1] == ("tp", None)) for s in strategies)


def test_an_unknown_module_is_refused():
    with pytest.raises(sw.ShardwrightError, match="Did you mean 'down'"):
        planned(*built(MLP), sw.Mesh(tp=2)).strategies("dwn")

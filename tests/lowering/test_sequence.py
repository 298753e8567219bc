"""Sequence parallelism from the compiler, on a block written by hand."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.cost.specs import Device, Link
from shardwright.lowering.backward import Backward
from tests.lowering.blocks import Block, HandNorm, activations, attentions, collectives, matches
from tests.support.compare import assert_solution_matches, solution_for

pytestmark = pytest.mark.slow
LENGTH = 11
PADDING = torch.arange(LENGTH) < torch.tensor([[LENGTH], [6]])
DOCUMENTS = (torch.arange(LENGTH) >= torch.tensor([[3], [9]])).long()
CHOSEN = {"ulysses": ("", "heads"), "ring": ("ring", "queries")}
VARIANTS = {
    "causal, LayerNorm per head": ({"causal": True, "norm": nn.LayerNorm}, {}),
    "cross, norm across heads": ({"qk_norm": "across"}, {"context": activations(2, 5, 16)}),
    "joint, LayerNorm across heads": ({"qk_norm": "across", "norm": nn.LayerNorm}, {"text": activations(2, 3, 16)}),
    "padded": ({"qk_norm": None}, {"padding": PADDING}),
    "packed in a window": ({"causal": True, "window": 4, "norm": HandNorm}, {"documents": DOCUMENTS}),
}


@pytest.mark.parametrize("style", CHOSEN)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_attention_matches(style, variant):
    config, kwargs = VARIANTS[variant]
    solution = matches(Block(**config), activations(2, LENGTH, 16), kwargs, mesh=sw.Mesh(sp=3), recipe={style: "sp"})
    assert attentions(solution) == [CHOSEN[style]]


@pytest.mark.parametrize(("style", "chosen"), [("ulysses", ("", "heads")), ("ring", ("", "queries"))])
def test_a_dense_bias_is_honoured_and_gets_its_gradient(style, chosen):
    kwargs = {"bias": activations(1, 4, LENGTH, LENGTH)}
    solution = matches(Block(), activations(2, LENGTH, 16), kwargs, mesh=sw.Mesh(sp=2), recipe={style: "sp"})
    assert attentions(solution) == [chosen]


@pytest.mark.parametrize("style", CHOSEN)
@pytest.mark.parametrize(("length", "heads", "kv_heads", "ranks"), [(7, 6, 2, 4), (3, 3, 1, 5)])
def test_nothing_needs_to_divide(style, length, heads, kv_heads, ranks):
    model, x = Block(heads, kv_heads, causal=True), activations(1, length, 4 * heads)
    ((name, factor),) = attentions(matches(model, x, mesh=sw.Mesh(sp=ranks), recipe={style: "sp"}))
    assert (name.startswith("ring"), factor) == (style == "ring", CHOSEN[style][1])


@pytest.mark.parametrize(
    ("recipe", "chosen"),
    [
        ({"ring": "a", "ulysses": "b"}, ("ring", "queries", "heads")),
        ({"fsdp": ("a", "b"), "ulysses": "b"}, ("", "batch", "heads")),
        ({"fsdp": "a", "ring": "a", "data": "b"}, ("ring", "queries", "batch")),
        ({"ulysses": "a", "tensor": "b"}, ("", "heads", "heads")),
        ({"ring": "a", "tensor": "b"}, ("ring", "queries", "heads")),
    ],
    ids=lambda value: "+".join(value),
)
def test_styles_combine(recipe, chosen):
    model, x = Block(causal=True), activations(2, LENGTH, 16)
    solution = matches(model, x, {"padding": PADDING}, mesh=sw.Mesh(a=2, b=2), recipe=recipe)
    assert attentions(solution) == [chosen]


def test_a_bias_beside_a_frozen_weight_is_trained(monkeypatch):
    model = Block()
    for projection in (model.q, model.k, model.v, model.out):
        projection.weight.requires_grad_(False)
    x = activations(2, LENGTH, 16).detach()
    solution = matches(model, x, mesh=sw.Mesh(sp=2), recipe={"ulysses": "sp"})

    # The published mistake: a bias gets a gradient only if its weight does.
    contribute = Backward._contribute
    monkeypatch.setattr(
        Backward, "_contribute", lambda self, v, *rest: v.name == "v.bias" or contribute(self, v, *rest)
    )
    with pytest.raises(AssertionError, match=r"whether v\.bias has a gradient"):
        assert_solution_matches(solution, model, (x,))


def planned(length, heads, kv_heads, causal=True, **options):
    with torch.device("meta"):
        return solution_for(Block(heads, kv_heads, 64, causal=causal), (torch.empty(1, length, 64 * heads),), **options)


@pytest.mark.parametrize("kv_heads", [8, 4])
def test_ulysses_sends_what_the_formula_says_and_grouped_heads_travel_unrepeated(kv_heads):
    tokens, ranks = 1024, 4
    sent = collectives(planned(tokens, 8, kv_heads, mesh=sw.Mesh(sp=ranks), recipe={"ulysses": "sp"}))
    elements = (2 * 8 + 2 * kv_heads) * 64 * tokens // ranks * (ranks - 1) // ranks
    for phase in ("forward", "backward"):
        exchanges = [c.bytes for c in sent if (c.phase, c.kind) == (phase, "all_to_all")]
        assert (len(exchanges), sum(exchanges)) == (4, 4 * elements)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "overlap", "chosen"),
    [(8, 8, 0.0, ("", "heads")), (3, 3, 1.0, ("ring", "queries")), (9, 1, 0.0, ("", "queries"))],
    ids=["ulysses", "ring where heads don't divide", "gathered K and V where they are small"],
)
def test_the_planner_chooses_by_cost(heads, kv_heads, overlap, chosen):
    cluster = sw.Cluster(1, 8, Device(1e14, 1 << 40, 1e12), Link(2e10, 1e-5, overlap))
    causal = chosen != ("", "queries")  # only the ring balances causal queries
    assert attentions(planned(32768, heads, kv_heads, causal, mesh=sw.Mesh(x=8), cluster=cluster)) == [chosen]

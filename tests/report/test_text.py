import pytest
from torch import nn

import shardwright as sw
from shardwright.formatting import duration, size
from shardwright.report.names import condensed, merged
from tests.search.networks import MLP, Stack, built, planned
from tests.support.models import CASES

MESH, RECIPE = sw.Mesh(dp=2, tp=2), {"fsdp": "dp", "tensor": "tp"}


def assert_fits_a_screen(text):
    assert len(text.splitlines()) <= 64
    assert max(map(len, text.splitlines())) <= 110


@pytest.mark.slow
def test_explain_does_not_grow_with_depth():
    shallow, deep = (planned(*built(Stack, depth=depth), MESH, recipe=RECIPE).explain() for depth in (3, 24))
    assert_fits_a_screen(deep)
    assert shallow.split("\n\n")[1:3] == deep.split("\n\n")[1:3]
    assert "rows over tp, columns over dp, as a pin ('tp', 'dp')\n    layers.*.up.weight\n" in deep
    assert all(kind in deep for kind in ("parameters", "optimizer state", "all_gather", "reduce_scatter"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whisper", "wan"])
def test_explain_fits_a_screen_for_models_of_many_parts(name):
    assert_fits_a_screen(planned(CASES[name].build(), CASES[name].batch(), MESH, recipe=RECIPE).explain())


def test_explain_gives_each_modules_bytes_and_time():
    plan = planned(*built(MLP), sw.Mesh(tp=2), pins={"up.weight": ("tp", None)}, search=False)
    total = plan.collectives[0]
    row = f"forward all_reduce tp 1 {size(4 * 6 * 16 * 8)} {duration(total.seconds)} down"
    assert row in [" ".join(line.split()) for line in plan.explain().splitlines()]


def test_explain_says_what_stayed_replicated_and_why():
    model, batch = built(MLP)
    model = nn.Sequential(model, nn.Tanh(), nn.Softmax(-1), nn.Linear(16, 4).double())
    plan = planned(model, {"input": batch["x"]}, sw.Mesh(tp=2), pins={"0.up.weight": ("tp", None)}, search=False)
    assert plan.explain().endswith("Runs replicated\n  no pin reaches it\n    3")
    assert str(plan).endswith("no pin reaches it\n    3")


def test_strategies_print_as_a_table_and_stay_a_list():
    strategies = planned(*built(MLP), sw.Mesh(tp=2), recipe={"tensor": "tp"}).strategies("up")
    title, legend, header, *rows = str(strategies).splitlines()
    assert isinstance(strategies, list)
    assert "linear in up" in title
    assert "S0 is split over tp" in legend
    assert header.split() == ["compute", "sums", "reshard", "total", "MiB"]
    assert [row.strip()[: len(s.name)] for row, s in zip(rows, strategies, strict=True)] == [s.name for s in strategies]
    assert rows[0].endswith("chosen")
    assert rows[-1].endswith("ruled out")


@pytest.mark.parametrize(
    ("indices", "shown"),
    [(range(12), "*"), ([3], "3"), ([0, 1, 2, 7], "{0..2,7}"), (range(0, 12, 2), "{0,2,~,10}")],
)
def test_blocks_that_differ_are_named(indices, shown):
    every = [f"layers.{index}.net.0.w" for index in range(12)]
    assert condensed([every[index] for index in indices], every) == [f"layers.{shown}.net.0.w"]


def test_names_merge_only_as_far_as_they_fit():
    names = [f"{side}.{part}.weight" for side in ("encoder", "decoder") for part in "qk"] + ["weight"]
    assert merged(names, 80) == ["{encoder,decoder}.{q,k}.weight", "weight"]
    assert merged(names, 25) == ["encoder.{q,k}.weight", "decoder.{q,k}.weight", "weight"]


def test_units_never_use_exponents():
    assert [size(n) for n in (0, 999, 999.9 * 1024, 2**52)] == ["0 B", "999 B", "0.976 MiB", "4,096 TiB"]
    assert [duration(s) for s in (1e-12, 999.9e-6, 0.9999, 12345)] == ["0 us", "1 ms", "1 s", "12,345 s"]

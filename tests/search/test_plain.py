"""Graphs that hold only the parameters, because the model runs as plain Python, or only one submodule."""

import pytest

import shardwright as sw
from shardwright.capture import Call, capture
from shardwright.graph.model import Graph, parameter
from shardwright.planning.planner import make_request, solve
from shardwright.search.forks import prepare
from tests.search.networks import Stack, built
from tests.support.compare import compute_bound

MESH = sw.Mesh(dp=2, tp=2)
REASON = "it branches on <b>data</b>"


def plan_of_parameters(**options):
    model, batch = built(Stack, depth=2)
    whole = capture(model, Call(model.forward, (), batch))
    graph = Graph(whole.parameters, nodes=[n for n in whole.nodes if n.op is parameter], plain={"layers.1": REASON})
    request = make_request(model, {"mesh": MESH, "cluster": compute_bound(4)} | options)
    summary, outcome = solve(prepare(graph, request), request)
    return sw.Plan(summary, lambda: outcome), summary


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({}, {"dp", "tp"}),
        ({"mesh": None}, {"x"}),
        ({"recipe": {"tensor": "tp"}, "recompute": "full"}, {"dp", "tp"}),
        ({"recipe": {"data": "dp", "tensor": "tp"}}, {"tp"}),
        ({"recipe": {"fsdp": "dp", "ring": "tp"}}, {"dp"}),
        ({"recipe": {"2.5d": ("dp", "tp")}}, {"dp", "tp"}),
        ({"pins": {"*.up.weight": (None, "dp")}, "search": False}, {"dp"}),
    ],
)
def test_parameters_are_stored_and_a_submodule_follows(options, axes, tmp_path):
    plan, summary = plan_of_parameters(**options)
    pin = plan.sharding("layers.0.up.weight")
    assert {axis for entry in pin if entry for axis in ([entry] if isinstance(entry, str) else entry)} == axes
    assert summary.figures.memory["optimizer state"] == 2 * summary.figures.memory["parameters"]
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json").explain() == plan.explain()

    model, batch = built(Stack, depth=1)
    request = summary.as_precedent()
    part, _ = solve(prepare(capture(model, Call(model.forward, (), batch)), request), request)
    assert part.parameters.items() < summary.parameters.items()


def test_the_plan_names_what_runs_as_plain_python(tmp_path):
    plan, summary = plan_of_parameters()
    summary.plain[""] = "met in a run"
    plan.html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    for shown in (str(plan), plan.explain(), page):
        assert all(part in shown for part in ("layers.1", "it branches on", "met in a run", "only approximate"))
    assert REASON not in page

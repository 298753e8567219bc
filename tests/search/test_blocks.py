"""Repeated blocks are searched once, and graphs that don't fold are searched within a budget."""

import io
import math
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.capture import Call, capture
from shardwright.graph.blocks import folded, runs
from shardwright.graph.ir import signature
from shardwright.planning.plan import summary_of
from shardwright.planning.planner import make_request
from shardwright.prediction.unfolding import simulate_folded
from shardwright.search import folding, limit, problem, progress
from shardwright.search.forks import prepare
from shardwright.search.search import build_problems, follow, search
from shardwright.search.tradeoffs import Tradeoffs
from tests.search.networks import FULL, MLP, SMALL, Attention, Stack, built, planned
from tests.support.compare import assert_solution_matches, compute_bound, solution_for

MESH = sw.Mesh(dp=2, tp=2)


class Alternating(nn.Module):
    """Two kinds of block take turns, all read one shared weight, and the loss reads all their results."""

    def __init__(self, depth=10, sizes=SMALL):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(sizes.hidden))
        self.layers = nn.ModuleList((Attention if index % 2 else MLP)(sizes) for index in range(depth))

    def forward(self, x):
        states = []
        for layer in self.layers:
            states.append(x := (x + layer(x * self.gain)).tanh())
        return torch.stack(states).square().mean()


class Unrolled(nn.Module):
    def __init__(self, sizes=SMALL):
        super().__init__()
        self.input, self.state = nn.Linear(sizes.hidden, sizes.hidden), nn.Linear(sizes.hidden, sizes.hidden)

    def forward(self, x):
        states = [torch.zeros_like(x[:, 0])]
        for step in x.unbind(1):
            states.append((self.input(step) + self.state(states[-1])).tanh())
        return torch.stack(states, 1).square().mean()


@pytest.fixture
def always_folding(monkeypatch):
    monkeypatch.setattr(folding, "MIN_NODES", 0)


def prepared_for(model, batch, **options):
    request = make_request(model, {"mesh": MESH, "cluster": compute_bound(4)} | options)
    return prepare(capture(model, Call(model.forward, (), batch)), request), request


def test_blocks_that_take_turns_fold_by_their_period():
    graph = prepared_for(*built(Alternating))[0].graph
    (run,) = runs(graph, signature)
    assert [period.names for period in run.periods] == [(f"layers.{i}", f"layers.{i + 1}") for i in (1, 3, 5, 7)]
    short, _ = folded(graph, [run])
    assert {name.split(".")[1] for name in short.parameters if name != "gain"} == set("012349")
    made = set(short.inputs.values())
    for node in short.nodes:
        assert made.issuperset(node.operands)
        made.update(node.results)


def test_a_folded_search_gives_the_whole_ones_plan(monkeypatch):
    model, batch = built(Alternating)
    whole = planned(model, batch, MESH, recipe={"fsdp": "dp"})
    monkeypatch.setattr(folding, "MIN_NODES", 0)
    plan = planned(model, batch, MESH, recipe={"fsdp": "dp"})
    assert plan.step_seconds == pytest.approx(whole.step_seconds, rel=0.01)
    assert [len(block.names) for block in summary_of(plan).blocks] == [5, 5]
    assert "5 x  layers.{0,2,~,8}" in plan.explain()


@pytest.mark.parametrize(("style", "recomputed"), [("data", 0), ("fsdp", 0), ("fsdp", 9), ("tensor", 16)])
def test_a_folded_graph_predicts_the_whole_ones_time_and_peak(always_folding, style, recomputed):
    with torch.device("meta"):
        model, batch = Stack(16, FULL), {"x": torch.empty(16, 2048, FULL.hidden)}
    options = {"mesh": sw.Mesh(x=8), "cluster": sw.Cluster.preset("h100"), "recipe": {style: "x"}}
    (found,) = build_problems(*prepared_for(model, batch, **options))
    names = [f"layers.{index}" for index in range(16)]
    estimate = Tradeoffs(found, names).fastest()
    estimate = estimate._replace(policy=estimate.policy._replace(recomputed=frozenset(names[:recomputed])))
    short, whole = limit.tried(estimate), limit.exactly(estimate)
    assert short.outcome is None
    assert (short.seconds, short.peak) == pytest.approx((whole.seconds, whole.peak), rel=0.05)


def test_a_plan_fits_even_if_the_folded_graph_misjudges_its_peak(always_folding, monkeypatch):
    def misjudged(*args):
        simulation = simulate_folded(*args)
        simulation.figures.memory.update({kind: int(0.8 * count) for kind, count in simulation.figures.memory.items()})
        return simulation

    model, batch = built(Stack, SMALL._replace(length=64), depth=10)
    options = {"mesh": sw.Mesh(x=2), "recipe": {"data": "x"}, "micro_batches": 1}
    memory = int(0.7 * planned(model, batch, **options).peak_bytes)
    monkeypatch.setattr(limit, "simulate_folded", misjudged)
    plan = planned(model, batch, memory=memory, **options)
    assert plan.peak_bytes <= memory
    assert 0 < len(summary_of(plan).policy.recomputed) < 10


def test_following_a_plan_decides_what_the_search_would_and_warns_of_the_limit(always_folding, caplog):
    model, batch = built(Stack, depth=10)
    memory = planned(model, batch, MESH, recipe={"fsdp": "dp"}).peak_bytes
    plan = planned(model, batch, MESH, recipe={"fsdp": "dp"}, memory=memory)
    prepared, request = prepared_for(model, {"x": batch["x"].repeat(4, 1, 1)}, plan=plan)
    figures = plan._summary.figures
    followed, forecast = follow(prepared, request, figures)
    assert forecast.room < 1 and not caplog.text
    assert "the limit is" in follow(prepared, replace(request, recompute="none"), figures)[1].refusal
    with pytest.raises(sw.ShardwrightError, match="Make the plan again for this batch"):
        search(prepared, request)
    small = replace(request.cluster, device=replace(request.cluster.device, memory=memory))
    request = replace(request, memory=None, cluster=small, recompute="none")
    assert follow(prepared, request, figures)[1].room == math.inf and "over the limit" in caplog.text
    searched = search(prepared, request).solution
    assert [s.choices for s in followed.strategies.values()] == [s.choices for s in searched.strategies.values()]


def test_a_graph_too_wide_for_the_budget_gets_a_right_plan_and_its_gap(monkeypatch, tmp_path):
    (model, batch), options = built(Unrolled), {"mesh": sw.Mesh(x=2), "recipe": {}}
    exact = planned(model, batch, **options)
    monkeypatch.setattr(problem, "ENTRIES", 300)
    plan = planned(model, batch, **options)
    assert summary_of(exact).gap == 0 < summary_of(plan).gap < 0.5
    assert plan.step_seconds <= 1.05 * exact.step_seconds
    assert "lower bound" in str(plan) and "lower bound" not in str(exact)
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json").explain() == plan.explain()
    assert_solution_matches(solution_for(model, kwargs=batch, **options), model, (), batch)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_search_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    planned(*built(MLP), sw.Mesh(x=2))
    shown = stream.getvalue()
    assert ("Pricing Mesh(x=2)" in shown and shown.endswith(progress.CLEAR)) if is_terminal else not shown

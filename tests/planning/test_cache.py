from unittest import mock

import pytest

import shardwright as sw
from shardwright.capture import Call, capture
from shardwright.planning import cache
from shardwright.planning.planner import make_request
from shardwright.search.forks import prepare
from tests.runtime.small import batch, net
from tests.support.compare import compute_bound


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "shardwright"


def solve(model=None, inputs=None, **options):
    """The plan, and whether it was searched for."""
    model = model or net()
    request = make_request(model, {"cluster": compute_bound(2)} | options)
    prepared = prepare(capture(model, Call(model.forward, (), inputs or batch())), request)
    with mock.patch.object(cache, "solve", wraps=cache.solve) as spy:
        summary, _ = cache.solve_or_recall(prepared, request)
    return summary, any(call.args[1].precedent is None for call in spy.call_args_list)


def test_a_second_run_gets_the_same_plan_without_a_search():
    first, searched = solve()
    assert searched and solve() == (first, False)


def test_another_model_batch_option_or_cluster_is_searched():
    solve()
    frozen = net()
    frozen.up.requires_grad_(False)
    changes = {"model": net(hidden=8)}, {"model": frozen}, {"inputs": batch(rows=6)}, {"recipe": {"data": "x"}}
    for change in (*changes, {"cluster": sw.Cluster.preset("h100")}):
        assert solve(**change)[1], change


@pytest.mark.parametrize(
    "damage", [lambda text: text[:100], lambda text: text.replace('"optimizer state": ', '"optimizer state": 1')]
)
def test_a_damaged_or_outdated_entry_is_replaced(folder, damage):
    first, _ = solve()
    [path] = folder.glob("plans/*")
    path.write_text(damage(path.read_text()))
    assert [solve(), solve()] == [(first, True), (first, False)]


def test_an_unwritable_cache_is_no_error(folder):
    folder.write_text("a file where the folder should be")
    assert solve()[1]

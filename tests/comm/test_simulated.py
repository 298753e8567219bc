"""The simulated ranks must catch what a backend would get wrong in silence, or hang on."""

import pytest
import torch

from shardwright import Mesh
from shardwright.comm import collectives
from tests.support.simulated import DeadlockError, simulate


def on_two(fn):
    return simulate(Mesh(x=2), lambda rank, group_of: fn(group_of(("x",))))


def test_groups_follow_the_mesh():
    def run(rank, group_of):
        return collectives.all_gather(group_of(("a", "c")), torch.tensor([rank]), 0, [1] * 4).wait().tolist()

    assert simulate(Mesh(a=2, b=2, c=2), run)[::2] == [[0, 1, 4, 5], [2, 3, 6, 7]] * 2


def test_a_buffer_holds_nan_until_it_is_waited_for():
    def run(group):
        x = torch.ones(2)
        (work,) = group.all_reduce(x, "sum")
        early = x.isnan().all()
        work.wait()
        return bool(early), x.tolist()

    assert on_two(run) == [(True, [2, 2])] * 2


def test_each_rank_has_its_own_random_state():
    def run(group):
        torch.manual_seed(0)
        collectives.all_reduce(group, torch.ones(1)).wait()
        return torch.rand(()).item()

    assert len(set(on_two(run))) == 1


def change_while_sending(group):
    x = torch.ones(2)
    arriving = collectives.shift(group, x, (2,))
    x += 1
    arriving.wait()


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda g: g.all_reduce(torch.ones(2, 2).T, "sum"), AssertionError, "strided"),
        (lambda g: collectives.all_reduce(g, torch.ones(1 + g.index)).wait(), AssertionError, "where rank 0 started"),
        (lambda g: collectives.reduce(g, torch.ones(1), g.index).wait(), AssertionError, "reduce to 1"),
        (lambda g: collectives.shift(g, torch.ones(1), (2,)).wait(), AssertionError, "where rank 0 started"),
        (lambda g: g.index or collectives.all_reduce(g, torch.ones(1)).wait(), DeadlockError, "rank 0 waits for"),
        (lambda g: collectives.all_reduce(g, torch.ones(1 // (1 - g.index))).wait(), ZeroDivisionError, "rank 1"),
        (lambda g: collectives.all_reduce(g, torch.ones(1)), AssertionError, "Never waited for"),
        (change_while_sending, AssertionError, "changed while in"),
    ],
)
def test_misuse_is_reported_at_once(fn, error, message):
    with pytest.raises(error, match=message):
        on_two(fn)

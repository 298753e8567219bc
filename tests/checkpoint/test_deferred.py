"""A rank initialises only its own part of a large tensor."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.checkpoint.construction import Reader
from shardwright.checkpoint.deferred import Deferred
from shardwright.checkpoint.initialise import initial_values
from tests.ops.timeline import Calls, aten
from tests.support.compare import compute_bound

SHAPE = (600, 1000)


@pytest.fixture(autouse=True)
def without_reading_the_tests(monkeypatch):
    """They name the initialisers, as a script that ran them itself would."""
    monkeypatch.setattr(Reader, "script", [])


def initialised(initialise, shape=SHAPE):
    class Layer(nn.Module):
        def reset_parameters(self):
            initialise(self.weight)

    layer = Layer()
    layer.weight = nn.Parameter(torch.empty(shape, device="meta"))
    return dict(initial_values(layer, ["weight"], seed=0))["weight"]


def drawn_twice_and_padded(weight):
    nn.init.kaiming_uniform_(weight)
    weight.data.normal_().mul_(0.5)
    weight[300].zero_()


@pytest.mark.parametrize("part", [(slice(250, 500), slice(None)), (slice(None), slice(768, 1000))])
def test_a_part_costs_its_own_cells_and_equals_that_part_of_the_whole(part):
    drawn = []
    with Calls(lambda op, args, *_: op in (aten.normal_, aten.uniform_) and drawn.append(args[0].numel())):
        weight = initialised(drawn_twice_and_padded)
        mine = weight[part]
    whole = weight[...]
    assert torch.equal(mine, whole[part]) and mine.numel() <= sum(drawn) <= 2.1 * mine.numel()
    assert whole.std() == pytest.approx(0.5, rel=0.01) and whole.any(1).logical_not().nonzero().tolist() == [[300]]
    assert not torch.equal(whole[:256, :256], whole[:256, 256:512])


INITIALISERS = {
    "boxes": (True, lambda w: (w.view(-1).fill_(2), w[100:300, 5].add_(1), w.T[:400].neg_(), w[-1].zero_())),
    "a stride": (False, lambda w: (w.fill_(2), w[::2].zero_(), w.add_(1))),
    "across rows": (False, lambda w: (w.fill_(2), w.view(-1)[990:2010].zero_())),
    "a read": (False, lambda w: w.fill_(2).div_(w.sum())),
    "a copy": (False, lambda w: (w.fill_(2), w.copy_(torch.arange(1000.0)))),
    "numpy": (False, lambda w: (w.fill_(2), w.detach().numpy()[3].fill(7))),
    "halves": (False, lambda w: (w[:300].fill_(1), w[300:].fill_(2))),
    "new data": (False, lambda w: setattr(w.fill_(2), "data", torch.eye(*SHAPE))),
    "own generator": (False, lambda w: w.normal_(generator=torch.Generator().manual_seed(1))),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_any_initialiser_gives_what_it_gives_a_plain_tensor(name):
    is_deferred, initialise = INITIALISERS[name]
    expected, actual = torch.empty(SHAPE), initialised(initialise)
    initialise(expected)
    assert isinstance(actual, Deferred) == is_deferred and torch.equal(actual[...], expected)


def test_a_large_tensor_that_is_written_in_part_is_refused():
    with pytest.raises(sw.ShardwrightError, match="weight is on the meta device"):
        initialised(lambda weight: weight[1:].normal_())


def weight_under(pin):
    torch.manual_seed(0)
    model, x = nn.Linear(300, 301, device="meta"), torch.ones(2, 300)
    options = {"mesh": sw.Mesh(x=2), "cluster": compute_bound(2), "pins": {"weight": pin}}
    return sw.full_state_dict(sw.parallelize(model, (x,), **options))["weight"]


def test_the_values_are_the_same_whatever_the_plan(ranks):
    by_rows, by_columns = (ranks(2).run(weight_under, pin)[0] for pin in (("x", None), (None, "x")))
    assert torch.equal(by_rows, by_columns) and by_rows.std() == pytest.approx(1 / 30, rel=0.02)

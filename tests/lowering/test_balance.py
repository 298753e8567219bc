"""Ranks get as many real tokens each, and the caller sees the rows in its own order."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.lowering.balance import balanced
from shardwright.rules.balancing import even_order
from tests.lowering.test_head import Shapes
from tests.lowering.test_padding import Layer, Padded
from tests.runtime.small import FSDP, GRID, assert_same, gradients, parallel
from tests.runtime.test_sizes import work
from tests.support.compare import solution_for, whole
from tests.support.models import CASES


def batch(ends=(8, 7, 6, 5, 2, 1, 2, 1), length=8):
    ids, labels = torch.randint(37, (2, len(ends), length), generator=torch.Generator().manual_seed(length))
    keys = torch.arange(length) < torch.tensor(ends)[:, None]
    return {"ids": ids, "keys": keys, "labels": labels.masked_fill(~keys, -100)}


def last_token(x, keys, labels):
    chosen = x[torch.arange(len(x)), keys.sum(1) - 1]
    return F.cross_entropy(chosen, labels[:, 0] % 8), chosen


def in_pairs(x, keys, labels):
    means = (x * keys[..., None]).sum(1) / keys.sum(1, keepdim=True)
    return F.cross_entropy(means @ means.t(), torch.arange(len(x))), means


ENDINGS = {
    "the hidden state": lambda x, keys, labels: (x,),
    "the sequence first": lambda x, keys, labels: (x.transpose(0, 1).flatten(0, 1).sin(),),
    "the last token": last_token,
    "the first token": lambda x, keys, labels: (x[:, 0].square().mean(), x[:, 0]),
    "all pairs of rows": in_pairs,
    "a weight for each place": lambda x, keys, labels: ((x.sum((1, 2)) * torch.arange(len(x))).sum(),),
    "a running sum of rows": lambda x, keys, labels: (x[:, 0].cumsum(0),),
    "many that mix rows": lambda x, keys, labels: (sum(x.roll(n, 0) * n for n in range(1, 6)),),
    "half the rows": lambda x, keys, labels: (x[: len(x) // 2, 0] - x[len(x) // 2 :, 0],),
}


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.places, self.ending = nn.Embedding(37, 8), nn.Embedding(16, 8), ending
        self.layers = nn.ModuleList(Layer(lambda x: x) for _ in range(2))
        self.register_buffer("seen", torch.zeros(8))
        self.double()

    def forward(self, ids, keys, labels):
        x = self.embed(ids) + self.places(keys.cumsum(1))
        for layer in self.layers:
            x = layer(x, keys)
        self.seen += x[:, 0].detach().sum(0)
        return ENDINGS[self.ending](x, keys, labels)


def model_for(name):
    return Padded() if name == "a language model" else Ending(name)


def is_dealt(model, inputs, **options):
    solution = solution_for(model, (), inputs, **{"mesh": sw.Mesh(dp=2)} | FSDP | options)
    return balanced(solution) is not solution


def compare(name, options):
    plain, inputs = model_for(name), batch()
    model = parallel(copy.deepcopy(plain), inputs, **options)
    for used in (slice(1), slice(None)):
        found = []
        for each in (model, plain):
            returned = each(**inputs)
            outputs = [whole(x) for x in (returned.values() if isinstance(returned, dict) else returned)][used]
            sum((x.flatten() * torch.arange(1, x.numel() + 1).cos()).sum() for x in outputs).backward()
            found.append((outputs, gradients(each), dict(each.named_buffers())))
        assert_same(*found)


@pytest.mark.parametrize("name", ["a language model", *ENDINGS])
def test_outputs_gradients_and_buffers_are_the_plain_ones(ranks, name):
    assert is_dealt(model_for(name), batch())
    ranks(2).run(compare, name, FSDP)


def test_rows_are_dealt_on_a_grid_and_in_recomputed_blocks(ranks):
    options = GRID | {"recompute": "full"}
    assert is_dealt(Padded(), batch(), **options)
    ranks(4).run(compare, "a language model", options)


def other_sizes():
    sizes = [(8, 9), (6, 12), (10, 14), (12, 13), (5, 7)]
    return work(Padded(), [batch(range(1, rows + 1), length) for rows, length in sizes], used=slice(2), **FSDP)


def test_one_program_deals_any_even_number_of_rows(ranks):
    assert ranks(2).run(other_sizes)[0] == ".c..p"


def flops_beyond_an_even_batchs(name):
    model, found = parallel(model_for(name), batch(), **FSDP), []
    for inputs in (batch((6, 6, 6, 6, 2, 2, 2, 2)), batch((4,) * 8)):
        returned = model(**inputs)
        loss = returned["loss"] if name == "a language model" else whole(returned[0])[inputs["keys"]].sum()
        with Shapes() as shapes:
            loss.backward()
        found.append(shapes.flops)
    return found[0] - found[1]


@pytest.mark.parametrize("name", ["a language model", "the hidden state"])
def test_a_rank_with_the_long_rows_does_no_more_in_the_layers(ranks, name):
    head = 4 * 8 * 37 * (name == "a language model")  # for each token, as it has the caller's order
    assert ranks(2).run(flops_beyond_an_even_batchs, name) == [8 * head, -8 * head]


def test_ranks_differ_by_no_more_tokens_than_two_rows_do():
    ends = torch.randint(1, 100, (48,), generator=torch.Generator().manual_seed(0)).sort().values
    order = even_order(torch.arange(100) < ends[:, None], 6)
    totals = ends[order].view(6, -1).sum(1)
    assert sorted(order.tolist()) == list(range(48))
    assert totals.max() - totals.min() <= ends.max() - ends.min()


@pytest.mark.parametrize("name", ["llama", "mixtral", "bert"])
def test_a_transformer_is_dealt_from_its_embeddings_on(name):
    model = CASES[name].build()
    model.config.use_cache = False
    assert is_dealt(model, CASES[name].batch(1, 8, 16))


class LongPrelude(Padded):
    def forward(self, ids, keys, labels):
        for _ in range(600):
            ids = 36 - ids
        return super().forward(ids, keys, labels)


def test_a_long_chain_without_parameters_is_dealt_from_its_start():
    assert "= sort(" in str(sw.plan(LongPrelude(), (), batch(), mesh=sw.Mesh(dp=2), **FSDP).program(0))


def test_rows_stay_where_dealing_would_not_pay():
    assert not is_dealt(Padded(), batch((8, 1)))
    assert not is_dealt(Padded(), batch((8, 7, 6, 2, 1)))
    assert not is_dealt(Padded(), batch(), recipe={"tensor": "dp"})
    assert not is_dealt(Padded("other rows"), batch())

"""Backward's products leave out the tokens that no loss depends on, and only those."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.lowering.padding import Padding
from shardwright.passes.flags import Flags
from tests.lowering.test_head import Shapes
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, gradients, parallel
from tests.support.compare import solution_for


class Layer(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.qkv, self.norm, self.up = nn.Linear(8, 24), nn.LayerNorm(8), nn.Linear(8, 12)
        self.down, self.mix = nn.Parameter(torch.randn(12, 8)), mix

    def forward(self, x, keys):
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        x = x + F.scaled_dot_product_attention(q, k, v, keys[:, None, None]).transpose(1, 2).flatten(2)
        return self.mix(x + (self.up(x).tanh().flatten(0, 1) @ self.down).view(x.shape))


MIXES = {  # each with the products that may still leave rows out
    "nothing": (lambda x: x, 6),
    "a shift": (lambda x: x + x.roll(1, 1), 0),
    "a running sum": (lambda x: x.cumsum(1), 0),
    "the rows' mean": (lambda x: x - x.mean(0), 0),
    "a padded slice": (lambda x: F.pad(x[:, 1:], (0, 0, 0, 1)), 0),
    "a flip": (lambda x: x.flip(1), 0),
    "other rows": (lambda x: x.transpose(0, 1).reshape(x.shape), 0),
}


class Padded(nn.Module):
    def __init__(self, mix="nothing"):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(37, 8), nn.Linear(8, 37)
        self.layers = nn.ModuleList(Layer(MIXES[mix][0]) for _ in range(2))
        self.double()

    def forward(self, ids, keys, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, keys)
        return {"loss": F.cross_entropy((logits := self.head(x)).flatten(0, 1), labels.flatten()), "logits": logits}


def batch(length=8, ends=(3, 8, 2, 5)):
    """One label is on padding, as the place before a row's first token has where the padding is on the left."""
    ids, labels = torch.randint(37, (2, 4, length), generator=torch.Generator().manual_seed(length))
    keys = torch.arange(length) < torch.tensor(ends)[:, None]
    labels[~keys], labels[:, 0], labels[0, -1] = -100, -100, 5
    return {"ids": ids, "keys": keys, "labels": labels}


LOSSES = {
    "the model's": lambda output, labels: output["loss"],
    "the script's": lambda output, labels: F.cross_entropy(output["logits"].flatten(0, 1), labels.flatten()),
    "on every token": lambda output, labels: output["loss"] + output["logits"].sin().sum(),
}


def compare(mix, options):
    plain = Padded(mix)
    model = parallel(copy.deepcopy(plain), batch(), **options)
    for inputs in (batch(), batch(11), batch(13, (13,) * 4))[: 3 if mix == "nothing" else 1]:
        for loss in LOSSES.values():
            for each in (model, plain):
                loss(each(**inputs), inputs["labels"]).backward()
            assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (3, FSDP),
        (2, TENSOR | {"recompute": "full"}),
        (4, GRID),
        (2, {"recipe": {"ulysses": "sp"}}),
        (2, FSDP | {"batch": "local"}),
        (2, {"recipe": {"pipeline": "pp"}, "micro_batches": 2}),
    ],
)
def test_the_gradients_are_the_plain_ones_under_any_plan(ranks, size, options):
    ranks(size).run(compare, "nothing", options)


@pytest.mark.parametrize("mix", MIXES)
def test_what_mixes_tokens_gives_padding_a_gradient(ranks, mix):
    solution = solution_for(Padded(mix), (), batch(), mesh=sw.Mesh(x=1))
    assert len(Padding(solution, solution.graph.outputs[:1], Flags()).products) == MIXES[mix][1]
    ranks(1).run(compare, mix, {})


class WithValues(Padded):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(8, 1).double()

    def forward(self, ids, keys, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, keys)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten()), self.value(x)


def compare_two_losses(options):
    plain, inputs = WithValues(), batch()
    model = parallel(copy.deepcopy(plain), inputs, **options)
    for each in (model, plain):
        loss, values = each(**inputs)
        (loss + values[inputs["keys"]].square().sum()).backward()
    assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("options", [FSDP | {"batch": "local"}, TENSOR])
def test_a_label_on_padding_counts_beside_a_loss_that_leaves_padding_out(ranks, options):
    ranks(2).run(compare_two_losses, options)


def backward_flops(loss, options):
    model, found = parallel(Padded(), batch(), **FSDP | options), []
    for inputs in (batch(8, (8,) * 4), batch(8, (3,) * 4)):
        result = LOSSES[loss](model(**inputs), inputs["labels"])
        with Shapes() as shapes:
            result.backward()
        found.append(shapes.flops)
    return found


@pytest.mark.parametrize(("loss", "options"), [("the model's", {}), ("the script's", {"batch": "local"})])
def test_backward_pays_for_real_tokens_alone(ranks, loss, options):
    full, padded = ranks(2).run(backward_flops, loss, options)[0]
    head = 4 * 32 * 37 * 8 * (loss == "the script's")  # which takes the logits' whole gradient
    assert padded - head < (full - head) * 13.5 / 32

"""A backward of the user's own need not be linear, so it must get the very gradient that it would get unsharded."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.runtime.small import FSDP, assert_same, gradients, parallel


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


class Binary(nn.ModuleList):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 6).double() for _ in range(2))

    def forward(self, x):
        for layer in self:
            x = F.linear(x, Binarised.apply(layer.weight), layer.bias)
        return x.square().mean()


def clipped(options):
    plain, rows = Binary(), torch.randn(2, 4, 6, dtype=torch.float64)
    is_local = options.get("batch") == "local"
    x = rows[dist.get_rank()] if is_local else rows.flatten(0, 1)
    model = parallel(copy.deepcopy(plain), {"x": x}, **options)
    for each in (model, plain):
        (each(x) / 4).backward()
    expected = gradients(plain)
    for grad in expected.values() if is_local else ():
        dist.all_reduce(grad.div_(2))
    assert_same(gradients(model), expected)
    if "pipeline" in options["recipe"]:
        with pytest.raises(sw.ShardwrightError, match="Binarised in the model needs the whole batch's gradient"):
            parallel(Binary(), {"x": x}, micro_batches=2, **options)


@pytest.mark.parametrize("options", [FSDP, FSDP | {"batch": "local"}, {"recipe": {"pipeline": "pp"}}])
def test_it_clips_what_it_would_unsharded(ranks, options):
    ranks(2).run(clipped, options)

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwright as sw
from tests.runtime.small import TENSOR, assert_same, batch, net
from tests.support.compare import compute_bound


@torch.library.custom_op("test_verify::running_sum", mutates_args=())
def running_sum(x: Tensor) -> Tensor:
    return x.cumsum(0)


@torch.library.custom_op("test_verify::running_gradient", mutates_args=())
def running_gradient(x: Tensor) -> Tensor:
    """Right on any shard, except in backward."""
    return x.clone()


for op in (running_sum, running_gradient):
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: grad.flip(0).cumsum(0).flip(0))


class Running(nn.Linear):
    def forward(self, x, in_forward):
        return (running_sum if in_forward else running_gradient)(super().forward(x))


def right_models():
    model = net(seed=dist.get_rank(), dropout=0.5).float()
    before = {name: x.clone() for name, x in model.state_dict().items()}
    assert 0 < sw.verify(model, kwargs=batch(), cluster=compute_bound(2), **TENSOR) < 1e-4
    assert_same(dict(model.state_dict()), before)
    assert model.training and not hasattr(model, "plan")
    assert sw.verify(net(), kwargs=batch(dist.get_rank()), batch="per-rank", cluster=compute_bound(2)) < 1e-9
    with pytest.raises(sw.ShardwrightError, match="Load its weights first"):
        sw.verify(net().to("meta"), kwargs=batch())


def test_a_right_model_passes_and_is_left_as_it_was(ranks):
    ranks(2).run(right_models)


def wrong_rules():
    torch.manual_seed(0)
    x, options = torch.randn(6, 4), {"cluster": compute_bound(2), "recipe": {"data": "dp"}}
    for op, first in ((running_sum, "the output"), (running_gradient, "the gradient of bias")):
        sw.register_rule(op, "_ n -> _ n")
        sw.verify(Running(4, 4), (x, op is running_sum), **options)
        sw.register_rule(op, "b n -> b n")
        with pytest.raises(sw.ShardwrightError, match=f"{first} differs from one device's"):
            sw.verify(Running(4, 4), (x, op is running_sum), **options)


def test_a_wrong_rule_is_caught(ranks):
    ranks(2).run(wrong_rules)

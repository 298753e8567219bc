"""The branches for CUDA and NCCL with real numbers, on two ranks with emulated GPUs."""

import copy

import pytest
import torch

import shardwright as sw
from shardwright.ops import head
from tests import test_gpu
from tests.lowering.test_head import Language, batch
from tests.ops.reference import MASK_NAMES
from tests.runtime.small import FSDP, TENSOR
from tests.support import emulated_gpu
from tests.support.compare import compute_bound, whole

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not emulated_gpu.IS_POSSIBLE, reason=emulated_gpu.NEEDS)]


def attend(kernel):
    for mask in MASK_NAMES:
        for side, start in ((2048, 0), (32, 3)):
            with pytest.MonkeyPatch.context() as monkeypatch:
                test_gpu.test_attention_kernels(monkeypatch, side, start, kernel, mask)
        test_gpu.test_the_ring(kernel, mask)


@pytest.mark.parametrize("kernel", ["float32", "bf16"])
def test_attention_under_every_mask(gpus, kernel):
    gpus.run(attend, kernel)


def step_by_hand(weights):
    with torch.no_grad():
        torch._foreach_add_(weights, 1.0)


def step_shards(weights):
    """As an optimizer with kernels of its own does."""
    shards = [weight.detach().to_local() if hasattr(weight, "to_local") else weight.detach() for weight in weights]

    class Shrinking(torch.optim.Optimizer):
        def step(self):
            torch._foreach_mul_(shards, 0.5)

    Shrinking(weights, {}).step()


def step_fused(weights):
    torch.optim.AdamW(weights, 0.1, fused=True).step()


def read_late(step, options):
    head._habit_of.cache_clear()  # or logits would be made at once, as the last were read
    plain, given = Language().float().cuda(), {name: x.cuda() for name, x in batch().items()}
    model = sw.parallelize(copy.deepcopy(plain), kwargs=given, cluster=compute_bound(2), **options)
    outputs, before = model(**given), whole(model.head.weight).detach().clone()
    outputs["loss"].backward()
    step(list(model.parameters()))
    assert not torch.equal(whole(model.head.weight), before)
    torch.testing.assert_close(whole(outputs["logits"]), plain(**given)["logits"])


@pytest.mark.parametrize("step", [step_fused, step_by_hand, step_shards])
@pytest.mark.parametrize("options", [TENSOR, FSDP, {"recipe": {"data": "dp"}}], ids=str)
def test_logits_that_are_read_after_a_step_are_those_from_before_it(gpus, step, options):
    gpus.run(read_late, step, options)

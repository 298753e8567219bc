"""The branches for CUDA and NCCL with real numbers, on two ranks with emulated GPUs."""

import copy
from unittest import mock

import pytest
import torch

import shardwright as sw
from benchmarks.gpu import graphs
from benchmarks.gpu.common import Job
from shardwright.ops import head
from shardwright.runtime.executable import Executable
from tests import test_gpu
from tests.integrations import tiny
from tests.lowering.test_head import Language, batch
from tests.ops.reference import MASK_NAMES
from tests.runtime.small import FSDP, TENSOR
from tests.support import emulated_gpu
from tests.support.compare import compute_bound, whole
from tests.support.emulated_gpu.counting import Counts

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


def with_trls_head(is_tied):
    """The type in which the head's weight is gathered."""
    from trl.trainer.utils import add_fused_lm_head

    from tests.support.emulated_gpu.trainers import use_triton

    use_triton()
    models = [tiny.llama(tie_word_embeddings=is_tied).cuda() for _ in range(2)]
    ids = torch.arange(3, 27, device="cuda").view(4, 6)
    given = {"input_ids": ids, "labels": ids, "fused_lm_head": True}
    for each in models:
        add_fused_lm_head(each)
    with torch.autocast("cuda", torch.bfloat16):
        models[0] = sw.parallelize(models[0], kwargs=given, cluster=compute_bound(2), batch="local", **FSDP)
        with mock.patch.object(Executable, "forward", autospec=True, side_effect=Executable.forward) as spy:
            losses = [each(**given).loss for each in models]
    torch.autograd.backward(losses)
    torch.testing.assert_close(*losses, atol=0, rtol=2**-8)
    found, expected = (whole(each.lm_head.weight.grad) for each in models)
    assert found.dtype == torch.float32 and (found - expected).norm() < 2**-7 * expected.norm()
    return spy.call_args.args[0].graph.parameters["lm_head.weight"].dtype


@pytest.mark.parametrize(("is_tied", "dtype"), [(False, torch.bfloat16), (True, torch.float32)])
def test_trls_head_is_gathered_in_the_type_that_it_multiplies_in_unless_it_is_tied(gpus, is_tied, dtype):
    assert gpus.run(with_trls_head, is_tied) == [dtype] * 2


def replay(options):
    """The emulated graph refuses a wait and a copy from the host, and keeps the sizes that it was captured with."""
    model, given = Job((32, 48, 2, 4, 2, 67), 1, 12).make(torch.bfloat16)
    unlabelled = {name: x for name, x in given.items() if name != "labels"}
    model = sw.parallelize(model, kwargs=unlabelled, cluster=compute_bound(2), **options)
    step, labelled = (graphs.generated_step(model, each) for each in (unlabelled, given))
    before, _ = step(), labelled()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    given["input_ids"].copy_(given["input_ids"].flip(1))
    graph.replay()
    torch.testing.assert_close(found, step(), atol=0, rtol=0)
    assert not any(map(torch.equal, found, before))
    with Counts(type(model.model.layers[0]).forward, 0) as counts:
        labelled()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        labelled()
    return counts.waits


@pytest.mark.parametrize("options", [TENSOR, FSDP], ids=str)
def test_a_step_on_full_rows_replays_as_a_graph_unless_it_has_labels_which_cost_one_wait(gpus, options):
    assert gpus.run(replay, options) == [1, 1]

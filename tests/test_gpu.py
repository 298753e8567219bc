"""What only a GPU can check: its attention kernels and the one-rank NCCL path. Skipped without one."""

import contextlib
import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import shardwright as sw
from shardwright.ops import grouped, tiles
from shardwright.ops.attention import attention
from shardwright.ops.ring import ring_attention
from tests.ops.launch import shard, simulated
from tests.ops.reference import MASK_NAMES, attention_inputs, leaf, masks, plain_attention, result_and_gradients
from tests.support.models import CASES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def train_one_step(name, precision, compile):
    plain, batch = CASES[name].build(vocab_size=257).float(), CASES[name].batch(1, 4, 24)  # so that the head is fused
    plain.model.norm = torch.nn.RMSNorm(plain.config.hidden_size)
    model = sw.parallelize(copy.deepcopy(plain), kwargs=batch, precision=precision, compile=compile)
    assert torch.distributed.get_backend() == "nccl"
    losses = [m(**batch).loss for m in (model, plain)]
    for loss in losses:
        loss.backward()
    tolerance = 5e-2 if precision else 1e-4
    torch.testing.assert_close(losses[0].cpu(), losses[1], rtol=tolerance, atol=0)
    for (name, sharded), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (sharded.grad.full_tensor().cpu() - whole.grad).norm() <= tolerance * whole.grad.norm(), name


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_one_gpu_computes_what_the_cpu_does(precision, compile):
    in_fresh_process(train_one_step, "llama", precision, compile)


def test_experts_on_one_gpu():
    in_fresh_process(train_one_step, "mixtral", None, False)


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_kernel(transposed):
    rows, grad, matrices = torch.randn(37, 32), torch.randn(37, 32), torch.randn(4, 32, 32)
    runs = grouped.Runs([3, 0, 33, 1], torch.tensor([3, 3, 36, 37], dtype=torch.int32))

    def both(rows, grad, matrices, runs):
        return grouped.product(rows, matrices.mT if transposed else matrices, runs), grouped.outer(rows, grad, runs)

    narrow = [x.cuda().bfloat16() for x in (rows, grad, matrices)]
    assert_near(both(*narrow, runs._replace(ends=runs.ends.cuda())), both(rows, grad, matrices, runs))


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


KERNELS = {
    "float32": (torch.float32, contextlib.nullcontext),
    "bf16": (torch.bfloat16, contextlib.nullcontext),
    "bf16 without cuDNN": (
        torch.bfloat16,
        lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ),
}


def on_gpu(structure):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, structure)


def assert_near(actual, expected):
    for x, exact in zip(actual, expected, strict=True):
        assert (x.cpu() - exact).norm() <= (1e-4 if x.dtype == torch.float32 else 1.5e-2) * exact.norm()


@pytest.mark.parametrize("mask", MASK_NAMES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("side", "start"), [(2048, 0), (32, 3)])
def test_attention_kernels(monkeypatch, side, start, kernel, mask):
    monkeypatch.setattr(tiles, "ACCELERATOR_SIDE", side)
    dtype, choosing = KERNELS[kernel]
    (inputs, grad), options = attention_inputs(67, 67, features=(64, 64), dtype=dtype), masks(67, 67)[mask]
    with choosing():
        actual = result_and_gradients(
            lambda q, k, v: attention(q[:, :, start:], k, v, query_start=start, **on_gpu(options)),
            *on_gpu((inputs, grad[:, :, start:])),
        )
    exact = [x.double() for x in inputs], grad[:, :, start:].double()
    assert_near(actual, result_and_gradients(lambda *qkv: plain_attention(*qkv, **options)[:, :, start:], *exact))


@pytest.mark.parametrize("mask", ["none", "causal", "padded causal", "window", "documents"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_ring(kernel, mask):
    dtype, choosing = KERNELS[kernel]
    (inputs, grad), options = attention_inputs(96, 96, features=(64, 64), dtype=dtype), masks(96, 96)[mask]
    exact = [x.double() for x in inputs], grad.double()
    expected = result_and_gradients(lambda *qkv: plain_attention(*qkv, **options), *exact)

    def check(group):
        *mine, seed = (shard(x, 2, group).cuda() for x in (*inputs, grad))
        with torch.autograd.set_multithreading_enabled(False):  # the ranks would share the device's thread
            actual = result_and_gradients(
                lambda *qkv: ring_attention(*qkv, group, [32] * 3, [32] * 3, **on_gpu(options)), mine, seed
            )
        assert_near(actual, [shard(x, 2, group) for x in expected])

    with choosing():
        simulated(3, check, native=True)


@pytest.mark.parametrize("mask", ["padded causal", "documents"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("start", [0, 32])
def test_backward_drops_what_forward_dropped(start, kernel, mask):
    dtype, choosing = KERNELS[kernel]
    (inputs, grad), options = attention_inputs(64, 64, features=(64, 64), dtype=dtype), masks(64, 64)[mask]
    identity, grad = torch.eye(64).expand(2, 2, 64, 64), grad[:, :, start:]

    def dropped(q, k, v):
        torch.manual_seed(0)
        return attention(q[:, :, start:], k, v, query_start=start, dropout=0.25, **on_gpu(options))

    def weights(q, k):
        return plain_attention(q, k, identity.double(), **options)[:, :, start:]

    with choosing():
        kept = dropped(*(leaf(x).cuda() for x in (*inputs[:2], identity.to(dtype)))).cpu() != 0
        actual = result_and_gradients(dropped, *on_gpu((inputs, grad)))
    exact = [x.double() for x in inputs]
    assert kept[weights(*exact[:2]) > 0].double().mean() == pytest.approx(0.75, abs=0.05)
    expected = result_and_gradients(
        lambda q, k, v: weights(q, k) * kept / 0.75 @ v.repeat_interleave(2, 1), exact, grad.double()
    )
    assert_near(actual, expected)


def sizes_parts_and_plain_python(batch):
    case = CASES["llama"]
    plain = case.build(use_cache=True).float().cuda()

    def inputs(length):
        return {name: x.cuda() for name, x in case.batch(1, 4, length).items()}

    model = sw.parallelize(copy.deepcopy(plain), kwargs=inputs(24), batch=batch)
    for length, casts in ((24, False), (30, False), (17, False), (24, True)):
        given, losses = inputs(length), []
        for each in (model, plain):
            with torch.autocast("cuda", torch.bfloat16, enabled=casts):
                hidden = each.model(given["input_ids"]).last_hidden_state
                losses.append(each(**given).loss + each.lm_head(hidden).float().square().mean())
            losses[-1].backward()
        torch.testing.assert_close(*losses, rtol=2e-2 if casts else 1e-4, atol=0)
    assert "plain Python" not in model.plan.explain()
    for (name, sharded), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (sharded.grad.full_tensor() - whole.grad).norm() <= 2e-2 * whole.grad.norm(), name
    prompts = given["input_ids"][:, :3]
    assert torch.equal(*(each.generate(prompts, max_new_tokens=4, do_sample=False) for each in (model, plain)))


@pytest.mark.parametrize("batch", ["global", "local"])
def test_new_sizes_submodules_autocast_and_generate(batch):
    in_fresh_process(sizes_parts_and_plain_python, batch)

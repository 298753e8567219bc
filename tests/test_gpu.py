"""The one-rank NCCL path. Skipped without a GPU."""

import copy
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import shardwright as sw
from benchmarks.models import llama, tokens
from tests.support.models import CASES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def train_one_step(precision, compile):
    plain, batch = CASES["llama"].build().float(), CASES["llama"].batch(1, 4, 24)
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
    in_fresh_process(train_one_step, precision, compile)


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def step_over_the_plain_one():
    plain = llama(2048, 5632, 8, 16, 4, 32000).to("cuda", torch.bfloat16)
    batch = tokens(plain, 4, 2048)
    models = sw.parallelize(copy.deepcopy(plain), kwargs=batch), plain
    optimizers = [torch.optim.AdamW(model.parameters(), fused=True) for model in models]

    def seconds(model, optimizer):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    ours, theirs = map(min, zip(*(map(seconds, models, optimizers) for _ in range(6)), strict=True))
    return ours / theirs


def test_one_gpu_takes_a_step_within_three_percent_of_the_plain_models():
    assert in_fresh_process(step_over_the_plain_one) < 1.03

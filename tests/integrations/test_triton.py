"""Real Triton kernels, Liger's among them, on the CPU: `make kernels`."""

import copy
import importlib
import os
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import shardwright as sw
from shardwright.integrations.triton import run
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_foreign_kernels import Block, trains_in_a_program

if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("it needs Triton's interpreter", allow_module_level=True)
triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
interpreter = pytest.importorskip("triton.runtime.interpreter")


@triton.jit
def multiply(left, right, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(left + places, places < count) * tl.load(right + places, places < count)
    tl.store(out + places, product.to(left.dtype.element_ty), places < count)


def product(left, right, out, kernel=multiply):
    kernel[(triton.cdiv(out.numel(), 64),)](left, right, out, out.numel(), BLOCK=64)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        return product(x, x, x.new_empty(x.shape))

    @staticmethod
    def backward(ctx, grad):
        return 2 * product(grad.contiguous(), *ctx.saved_tensors, grad.new_empty(grad.shape))


@torch.library.triton_op("tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return product(x := x.contiguous(), x, x.new_empty(x.shape), torch.library.wrap_triton(multiply))


square.register_autograd(
    lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def by_function(x):
    return Square.apply(x)


def by_operator(x):
    return square(x)


@pytest.mark.parametrize("batch", ["global", "local"])
@pytest.mark.parametrize("activation", [by_function, by_operator])
def test_a_kernel_runs_inside_a_program(ranks, activation, batch):
    assert ranks(2).run(trains_in_a_program, activation, batch) == [True, True]


@triton.jit
def scattered(source, table, through_helper, counter, blocked, count):
    moved = counter + tl.load(table)
    for _ in range(count):
        tl.atomic_add(moved, tl.load(source).to(source.dtype.element_ty))
    multiply(source.dtype, None, through_helper, count, 1)
    tl.store(tl.advance(tl.make_block_ptr(blocked, (1,), (1,), (0,), (1,), (0,)), (0,)), 0)


def test_a_kernels_source_tells_what_it_may_write_to():
    tensors = [torch.empty(size) for size in range(5)]
    with mock.patch("shardwright.integrations.triton.launch") as launch:
        run(triton.heuristics({})(scattered), *tensors[:4], grid=(1,), warmup=False, blocked=tensors[4], count=1)
    assert list(map(len, *launch.call_args.args)) == [2, 3, 4]


def split_by_a_rule():
    sw.register_rule(square, "... -> ...")
    with mock.patch.object(type(multiply), "run", autospec=True, side_effect=type(multiply).run) as launches:
        parallel(Block(by_operator), {"x": (x := torch.ones(6, 4))}, **FSDP)(x)
    return launches.call_args.args[1].shape


def test_with_a_rule_it_gets_a_ranks_rows_of_the_whole_batch(ranks):
    assert ranks(2).run(split_by_a_rule) == [(3, 4)] * 2


def tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


def as_compiled(argument, convert=interpreter._implicit_cvt):
    """The interpreter leaves a float as it is."""
    if type(argument) is not float:
        return convert(argument)
    return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)


def with_liger(kind, options):
    from liger_kernel import transformers as liger

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, head_dim=4, vocab_size=40, num_hidden_layers=2)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    for weight in plain.parameters():
        nn.init.normal_(weight, std=0.5)
    ids, mask = torch.randint(3, 40, (2, 5)), (torch.arange(5) < torch.tensor([[5], [3]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100), "use_cache": False}
    with (
        mock.patch.dict(vars(importlib.import_module(type(plain).__module__))),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x)),  # the interpreter lacks CUDA's library
        mock.patch("liger_kernel.ops.geglu.tanh", tanh),
        mock.patch("liger_kernel.ops.cross_entropy.tanh", tanh),
        mock.patch.object(interpreter, "_implicit_cvt", as_compiled),
    ):
        model = copy.deepcopy(plain)
        for each in (model, plain):
            getattr(liger, f"apply_liger_kernel_to_{kind}")(model=each)
        model = parallel(model, batch, **options)
        outputs = [each(**batch) for each in (model, plain)]
        torch.autograd.backward([output.loss for output in outputs])
    assert_same(*((output.loss, output.logits) for output in outputs), 1e-4)
    assert_same(gradients(model), gradients(plain), 1e-4)
    return model.plan.explain()


@pytest.mark.parametrize(
    ("kind", "options"), [("llama", FSDP | {"batch": "local"}), ("llama", TENSOR), ("qwen3", FSDP), ("gemma2", FSDP)]
)
def test_a_model_that_liger_has_patched_is_captured_and_divided(ranks, kind, options):
    pytest.importorskip("liger_kernel")
    for explained in ranks(2).run(with_liger, kind, options):
        assert "plain Python" not in explained and "no sharding rule" not in explained, explained

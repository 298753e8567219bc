"""Kernels that capture can't see into, as flash-attn's and Triton's are, with stand-ins that run on the CPU."""

import copy
import ctypes
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integrations.tiny import llama
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel


def flash(q, k, v, causal=False, softmax_scale=None, dropout_p=0.0):
    heads = (x.transpose(-3, -2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(*heads, is_causal=causal, scale=softmax_scale, enable_gqa=True)
    return out.transpose(-3, -2)


def flash_by_lengths(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False, softmax_scale=None, dropout_p=0.0):
    spans = (slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist()))
    return torch.cat([flash(q[span], k[span], v[span], causal, softmax_scale) for span in spans])


def with_flash_attention(options):
    from transformers import modeling_flash_attention_utils as utilities

    kernels = flash, flash_by_lengths, None, utilities._pad_input, utilities._unpad_input
    plain, ids = llama().double(), torch.arange(24).view(4, 6)
    plain.config._attn_implementation = "flash_attention_2"
    mask = (torch.arange(6) < torch.tensor([[6], [3], [5], [2]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    with mock.patch.multiple(utilities, _lazy_imports=lambda *args, **kwargs: kernels, _loaded_implementation=None):
        model = parallel(copy.deepcopy(plain), batch, **options)
        for each in (model, plain):
            each(**batch).loss.backward()
    assert_same(gradients(model), gradients(plain), 1e-6)
    return model.plan.explain()


@pytest.mark.parametrize("options", [FSDP, TENSOR])
def test_flash_attention_with_a_mask_trains_and_the_plan_names_it(ranks, options):
    assert "self_attn" in ranks(2).run(with_flash_attention, options)[0].partition("plain Python")[2]


class ByPointer(torch.autograd.Function):
    """Like a Triton kernel, it is given addresses."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x := x.contiguous())
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Launching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * ByPointer.apply(self.weight).sum()


def with_a_launch():
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(4, 4), Launching(4, 4)).double(), torch.randn(6, 4, dtype=torch.float64)
    model = parallel(copy.deepcopy(plain), {"input": x}, **FSDP)
    for each in (model, plain):
        each(x).sin().sum().backward()
    assert_same(gradients(model), gradients(plain))


def test_a_kernel_that_takes_addresses_gets_real_tensors(ranks):
    ranks(2).run(with_a_launch)

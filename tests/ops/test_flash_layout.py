"""The way to and from the GPU's flash kernel, with plain mathematics on the CPU in the kernel's place."""

import functools
from types import SimpleNamespace

import pytest
import torch

from shardwright.ops import blockwise, fused, kernels
from shardwright.ops.attention import attention
from shardwright.ops.ring import ring_attention
from tests.ops.launch import shard, simulated
from tests.ops.reference import assert_exact, attention_inputs, masks, plain_attention, result_and_gradients


def scores(q, k, edges, causal, scale, window_size_left, window_size_right):
    """[H, tokens, tokens], from operands [tokens, H, D]."""
    place = torch.arange(len(q))
    document, ahead = torch.bucketize(place, edges, right=True), place - place[:, None]
    before, after = (len(q) if n is None else n for n in (window_size_left, 0 if causal else window_size_right))
    visible = (document[:, None] == document) & (-before <= ahead) & (ahead <= after)
    return (by_head(q, q) @ by_head(k, q).mT * scale).masked_fill(~visible, -torch.inf)


def by_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def forward(q, k, v, edges, key_edges, longest, longest_keys, dropout, causal, debug, **options):
    s = scores(q, k, edges, causal, **options)
    return (s.softmax(-1) @ by_head(v, q)).transpose(0, 1).contiguous(), s.logsumexp(-1), None, None, None


@torch.enable_grad()
def backward(grad, q, k, v, out, lse, edges, key_edges, longest, longest_keys, dropout, causal, *state, **options):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    weights = (scores(q, k, edges, causal, **options) - lse[..., None]).exp()
    shares = by_head(grad, q) @ by_head(v, q).mT - by_head(grad * out, q).sum(-1, keepdim=True)
    return [x.contiguous() for x in torch.autograd.grad((weights * shares).sum(), (q, k, v))]


@pytest.fixture
def bands(monkeypatch, small_tiles):
    """Those that went to the kernel."""
    seen = []

    def choose(q, k, v, bias, band, options):
        return (seen.append(band) or fused.Flash(options, band)) if band else fused.Cpu(options)

    flash = SimpleNamespace(_flash_attention_forward=forward, _flash_attention_backward=backward)
    for name in ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"):
        setattr(flash, name, getattr(torch.ops.aten, name))
    monkeypatch.setattr(fused, "aten", flash)
    monkeypatch.setattr(kernels, "choose_call", choose)
    monkeypatch.setattr(blockwise, "takes_bands", lambda *args: True)
    return seen


@pytest.mark.parametrize("mask", ["window", "band", "documents"])
def test_bands_give_whole_attention_alone_and_round_a_ring(bands, mask):
    (inputs, grad), options = attention_inputs(32, 32), masks(32, 32)[mask]
    expected = result_and_gradients(functools.partial(plain_attention, **options), inputs, grad)
    assert_exact(result_and_gradients(functools.partial(attention, **options), inputs, grad), expected)
    assert len(bands) == 1

    def check(group):
        *mine, seed = (shard(x, 2, group) for x in (*inputs, grad))
        ring = functools.partial(ring_attention, group=group, query_sizes=[16] * 2, key_sizes=[16] * 2, **options)
        assert_exact(result_and_gradients(ring, mine, seed), [shard(x, 2, group) for x in expected])

    simulated(2, check)
    assert len(bands) > 2

"""Attention without a fused kernel keeps no scores, and sums over many panels round once."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.live import LiveTensors
from shardwright.ops import unfused
from shardwright.ops.attention import attention
from shardwright.ops.sums import add_product


def operands(length, bias_shape=None):
    torch.manual_seed(0)
    shapes = [(2, 4, length, 8), (2, 2, length, 8), (2, 2, length, 6), *[bias_shape] * bool(bias_shape)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("bias_shape", [None, (1, 4, 9, 9), (2, 1, 1, 9), (1, 4, 9, 1)])
def test_pieces_give_pytorchs_numbers(monkeypatch, bias_shape):
    monkeypatch.setattr(unfused, "LEAST_SCORES", 1)
    q, k, v, *bias = given = operands(9, bias_shape)
    for x in bias:
        x.data[0, 0, 0] = -torch.inf
    ours = attention(q, k, v, bias=(*bias, None)[0], causal=not bias)
    theirs = F.scaled_dot_product_attention(q, k, v, *bias, is_causal=not bias, enable_gqa=True)
    grad = torch.randn_like(ours)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, given, grad)] for x in (ours, theirs)))


def test_dropout_keeps_its_share_and_backward_has_the_same_mask():
    q, k, _ = operands(61)
    v = torch.eye(61, dtype=q.dtype).repeat(2, 2, 1, 1).requires_grad_()
    weights, dropped = attention(q, k, v), attention(q, k, v, dropout=0.25)
    assert (dropped != 0).double().mean().item() == pytest.approx(0.75, abs=0.01)
    expected, grad = weights * (dropped != 0) / 0.75, torch.randn_like(weights)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, (q, k), grad)] for x in (dropped, expected)))


@pytest.mark.parametrize(("bias_shape", "dropout"), [(None, 0.1), ((1, 1, 1, 512), 0.0)])
def test_the_scores_are_never_all_in_memory(bias_shape, dropout):
    q, k, v, *bias = operands(512, bias_shape)
    with LiveTensors() as live:
        attention(q, k, v, bias=(*bias, None)[0], dropout=dropout).sum().backward()
    assert live.peak < 2 * 4 * 512 * 512 * q.itemsize / 4


@pytest.mark.parametrize("count", [4, 32])
def test_a_sum_over_panels_is_as_precise_as_one_product(count):
    torch.manual_seed(0)
    left, right, total = torch.randn(64, 256).bfloat16(), torch.randn(256, 64).bfloat16(), None
    for pair in zip(left.chunk(count, 1), right.chunk(count), strict=True):
        total = add_product(total, *pair, count)
    exact = left.double() @ right.double()
    assert (total.bfloat16() - exact).norm() < 2 * (left @ right - exact).norm()

"""An attention layer written by hand with ulysses_qkv and ulysses_output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright import ops
from shardwright.comm.group import Group
from shardwright.comm.pending import recording
from tests.ops.launch import on_world, refused_on_every_rank, shard, simulated
from tests.ops.reference import assert_exact, leaf, randn
from tests.ops.timeline import timeline

HIDDEN, HEAD_DIM = 16, 4


class Layer(nn.Module):
    def __init__(self, heads=4, kv_heads=2, norm=nn.RMSNorm, across=False, bias=True, frozen=()):
        super().__init__()
        widths = [count * HEAD_DIM for count in (heads, kv_heads, kv_heads)]
        self.q, self.k, self.v = (nn.Linear(HIDDEN, width, bias) for width in widths)
        self.out = nn.Linear(widths[0], HIDDEN, bias)
        self.q_norm, self.k_norm = (norm and norm(width if across else HEAD_DIM) for width in widths[:2])
        self.across = across
        for seed, (name, parameter) in enumerate(self.named_parameters()):
            parameter.data = randn(*parameter.shape, seed=seed) / 2
            parameter.requires_grad_(not name.endswith(frozen))

    def whole(self, x, context):
        def heads(features, norm):
            norm = norm or nn.Identity()
            split = nn.Unflatten(2, (-1, HEAD_DIM))
            return (split(norm(features)) if self.across else norm(split(features))).transpose(1, 2)

        q, k, v = heads(self.q(x), self.q_norm), heads(self.k(context), self.k_norm), heads(self.v(context), None)
        return self.out(attend(q, k, v).transpose(1, 2).flatten(2))

    def sharded(self, x, context, group):
        norms = {"q_norm": self.q_norm, "k_norm": self.k_norm, "norm_across_heads": self.across}
        q, k, v = ops.ulysses_qkv(x, self.q, self.k, self.v, group, head_dim=HEAD_DIM, context=context, **norms)
        return ops.ulysses_output(attend(q, k, v), self.out.weight, self.out.bias, group, tokens=x.shape[1])


def attend(q, k, v):
    """Causal, and with a rotation by position, so that the order of the tokens matters."""
    q, k = (x * torch.arange(x.shape[2], dtype=x.dtype).cos()[:, None] for x in (q, k))
    if not q.numel():  # on which torch 2.11's kernel divides by zero
        return q + k.sum() + v.sum()
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def check_layer(group, options, sizes=None, cross=False):
    x, context, grad = leaf(randn(3, 11, HIDDEN)), leaf(randn(3, 5, HIDDEN, seed=1)), randn(3, 11, HIDDEN, seed=2)
    whole, layer = Layer(**options), Layer(**options)
    expected = whole.whole(x, context if cross else x)
    expected.backward(grad)

    my_x, my_context = leaf(shard(x, 1, group, sizes)), leaf(shard(context, 1, group))
    out = layer.sharded(my_x, my_context if cross else None, group)
    out.backward(shard(grad, 1, group, sizes))
    assert_exact([out, my_x.grad], [shard(tensor, 1, group, sizes) for tensor in (expected, x.grad)])
    if cross:
        assert_exact(my_context.grad, shard(context.grad, 1, group))
    # The caller sums the parameters' gradients, once.
    summed = {name: ops.all_reduce(p.grad, group) for name, p in layer.named_parameters() if p.requires_grad}
    assert_exact(summed, {name: p.grad for name, p in whole.named_parameters() if p.requires_grad})


@pytest.mark.parametrize("norm", [None, nn.RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_gradient_with_every_norm(size, across, norm):
    simulated(size, check_layer, {"norm": norm, "across": across, "bias": norm is not None})


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (4, 1), (5, 5), (9, 3)])
@pytest.mark.parametrize("sizes", [[3, 8], [4, 0, 6, 1]])
@pytest.mark.parametrize("cross", [False, True])
def test_any_heads_and_any_split_of_the_tokens(heads, kv_heads, sizes, cross):
    simulated(len(sizes), check_layer, {"heads": heads, "kv_heads": kv_heads}, sizes, cross)


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_a_trainable_parameter_beside_a_frozen_one_gets_its_gradient(frozen):
    simulated(2, check_layer, {"frozen": frozen})


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("options", [{}, {"heads": 6, "norm": nn.LayerNorm, "across": True, "frozen": "weight"}])
def test_on_real_ranks(ranks, size, options):
    ranks(size).run(on_world, check_layer, options)


def check_order(group):
    group = group if isinstance(group, Group) else Group.of(group)
    with timeline(group) as forward:
        out = Layer().sharded(leaf(randn(2, 3, HIDDEN)), None, group)
    with timeline(group) as backward:
        out.sum().backward()
    sizes, qkv, output = (
        "start0 wait0",
        "mm start1 mm start2 mm start3 wait1 wait2 wait3",
        "start4 wait4 start5 wait5 mm",
    )
    assert " ".join(forward) == f"{sizes} {qkv} attend {output}"
    # The output's exchange runs under its weight's gradient, K's under V's products, and Q's under V's and K's.
    assert " ".join(backward) == "mm start0 mm wait0 attend start1 start2 start3 wait1 mm mm wait2 mm mm wait3 mm mm"


def test_exchanges_run_under_products():
    simulated(2, check_order)


def test_exchanges_run_under_products_on_real_ranks(ranks):
    ranks(2).run(on_world, check_order)


@pytest.mark.parametrize(("size", "kv_heads", "tensors"), [(2, 4, 4), (4, 4, 4), (2, 2, 3)])
def test_bytes_follow_the_formula(size, kv_heads, tensors):
    tokens = 2 * 12

    def run(group):
        with recording() as forward:
            out = Layer(4, kv_heads).sharded(leaf(randn(2, 12 // size, HIDDEN)), None, group)
        with recording() as backward:
            out.sum().backward()
        assert [sent.kind for sent in backward] == ["all_to_all"] * 4
        return [sum(sent.bytes for sent in phase if sent.kind == "all_to_all") for phase in (forward, backward)]

    assert simulated(size, run) == [[8 * tensors * tokens * HIDDEN / size * (size - 1) / size] * 2] * size


def test_autocast_keeps_float32_gradients():
    x, whole = randn(2, 6, HIDDEN).float(), Layer(norm=None).float()
    with torch.autocast("cpu", torch.bfloat16):
        expected = whole.whole(x, x)
    expected.sum().backward()

    def run(group):
        layer = Layer(norm=None).float()
        with torch.autocast("cpu", torch.bfloat16):
            out = layer.sharded(shard(x, 1, group), None, group)
        out.sum().backward()
        torch.testing.assert_close(out, shard(expected, 1, group))
        return layer.out.weight.grad

    torch.testing.assert_close(sum(simulated(2, run)), whole.out.weight.grad, rtol=0.02, atol=0.1)


X, LINEAR, HEADS = torch.zeros(2, 3, 8), nn.Linear(8, 8), torch.zeros(2, 1, 6, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: ops.ulysses_qkv(X[g.index :], *[LINEAR] * 3, g, head_dim=4), "`x` is .* on rank 1"),
        (lambda g: ops.ulysses_qkv(X[0], *[LINEAR] * 3, g, head_dim=4), r"\[B, own tokens, in_features\]"),
        (lambda g: ops.ulysses_qkv(X, *[LINEAR] * 3, g, head_dim=3), "whole heads"),
        (lambda g: ops.ulysses_qkv(X, LINEAR, LINEAR, nn.Linear(8, 4 + 4 * g.index), g, head_dim=4), "`v_proj` is"),
        (lambda g: ops.ulysses_qkv(X, LINEAR.weight, LINEAR, LINEAR, g, head_dim=4), "q_proj is a Parameter"),
        (lambda g: ops.ulysses_output(X, LINEAR.weight, None, g), "own heads, all tokens"),
        (lambda g: ops.ulysses_output(HEADS, LINEAR.weight[:, :4], None, g), "Pass the whole weight"),
        (lambda g: ops.ulysses_output(HEADS, LINEAR.weight, None, g, tokens=2), r"ask for \[2, 2\] tokens"),
    ],
)
def test_bad_input_is_refused_on_every_rank(call, message):
    refused_on_every_rank(2, call, message)

"""The public ulysses_attention and ring_attention."""

import functools

import pytest
import torch

from shardwright import ops
from shardwright.comm.pending import recording
from tests.ops.launch import on_world, refused_on_every_rank, shard, simulated
from tests.ops.reference import assert_exact, attention_inputs, leaf, plain_attention, randn, result_and_gradients

BOTH = [ops.ulysses_attention, ops.ring_attention]
LENGTH = 11
POSITION = torch.arange(LENGTH)
MASKS = {
    "none": {},
    "causal": {"causal": True},
    "padding": {"key_mask": torch.stack([POSITION >= 4, POSITION < 9]).long(), "causal": True},
    "window": {"window": 3},
    "documents": {"documents": torch.stack([POSITION // 5, POSITION // 7]), "causal": True, "window": 4},
}


def whole_attention(q, k, v, bias=0, key_mask=None, window=None, documents=None, **options):
    visible = torch.ones(2, q.shape[2], k.shape[2], dtype=torch.bool)
    if key_mask is not None:
        visible &= key_mask[:, None] == 1
    if window is not None:
        visible &= (POSITION[:, None] - POSITION).abs() < window
    if documents is not None:
        visible &= documents[:, :, None] == documents[:, None]
    return plain_attention(q, k, v, bias=bias, keys=visible[:, None], **options)


def check_attention(group, attention, mask, heads=(4, 2), keys=LENGTH, sizes=None):
    inputs, grad = attention_inputs(LENGTH, keys, *heads)
    options = MASKS[mask] | {"scale": 0.5}
    expected = result_and_gradients(functools.partial(whole_attention, **options), inputs, grad)
    mine = functools.partial(shard, dim=2, group=group, sizes=sizes)
    actual = result_and_gradients(lambda *qkv: attention(*qkv, group, **options), map(mine, inputs), mine(grad))
    assert_exact(actual, list(map(mine, expected)))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("attention", BOTH)
@pytest.mark.parametrize("sizes", [[11], [6, 5], [2, 0, 9]])
def test_masks_are_kept_and_no_token_is_added_or_lost(small_tiles, sizes, attention, mask):
    simulated(len(sizes), check_attention, attention, mask, (4, 2), LENGTH, sizes)


@pytest.mark.parametrize("heads", [(1, 1), (4, 1), (5, 5), (6, 2), (8, 4), (9, 3), (12, 3)])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_any_heads_on_any_ranks(size, heads):
    simulated(size, check_attention, ops.ulysses_attention, "causal", heads)


@pytest.mark.parametrize("attention", BOTH)
def test_cross_attention_to_fewer_keys_than_ranks(attention):
    simulated(3, check_attention, attention, "none", (4, 2), 2)


@pytest.mark.parametrize("mask", ["none", "padding", "documents"])
@pytest.mark.parametrize("attention", BOTH)
@pytest.mark.parametrize("size", [2, 4])
def test_on_real_ranks(ranks, size, attention, mask):
    ranks(size).run(on_world, check_attention, attention, mask, (6, 2))


@pytest.mark.parametrize("shape", [(1, 4, LENGTH, LENGTH), (LENGTH, LENGTH)])
def test_a_position_bias_gets_each_ranks_share_of_its_gradient(shape):
    inputs, grad = attention_inputs(LENGTH, LENGTH)
    expected = result_and_gradients(whole_attention, [*inputs, randn(*shape)], grad)

    def run(group):
        bias = leaf(randn(*shape))
        out = ops.ulysses_attention(*(shard(x, 2, group) for x in inputs), group, bias=bias)
        out.backward(shard(grad, 2, group))
        assert_exact(out, shard(expected[0], 2, group))
        return bias.grad

    assert_exact(sum(simulated(3, run)), expected[-1])


@pytest.mark.parametrize(("kv_heads", "sent_heads"), [(8, 8), (4, 4), (2, 4), (1, 4)])
def test_a_key_head_travels_once_to_each_rank_that_uses_it(kv_heads, sent_heads):
    inputs, _ = attention_inputs(3, 3, 8, kv_heads)

    def run(group):
        with recording() as traffic:
            ops.ulysses_attention(*inputs, group)
        return [sent.bytes for sent in traffic if sent.kind == "all_to_all"]

    head = inputs[0][:, 0].nbytes * 3 // 4
    assert simulated(4, run) == [[8 * head, sent_heads * head, sent_heads * head, 8 * head]] * 4


@pytest.mark.parametrize("attention", BOTH)
def test_autocast(attention):
    (q, k, v), _ = attention_inputs(LENGTH, LENGTH, dtype=torch.float32)

    def run(group):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(*(shard(x, 2, group) for x in (q, k, v.bfloat16())), group)

    out = torch.cat(simulated(2, run), 2)
    torch.testing.assert_close(out, whole_attention(q.double(), k.double(), v.double()).bfloat16(), atol=0.03, rtol=0)


(Q, K, V), _ = attention_inputs(3, 3)


@pytest.mark.parametrize("attention", BOTH)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rank: {"q": Q[:, 2 * rank :]}, "`q` is .* on rank 1"),
        (lambda rank: {"v": V[:, :, rank:]}, "on rank 1 of the group, q, k and v have shapes"),
        (lambda rank: {"q": Q[:, :3]}, "H a multiple of Hkv"),
        (lambda rank: {"q": Q[0]}, r"must be \[B, H, queries, D\]"),
        (lambda rank: {"q": Q.float()}, "Use one floating dtype"),
        (lambda rank: {"causal": rank == 1}, "`causal` is False on rank 0"),
        (lambda rank: {"key_mask": torch.ones(2, 3, dtype=torch.bool)}, r"whole sequence.*\[2, 6\]"),
        (lambda rank: {"key_mask": torch.zeros(2, 6)}, "booleans or integers"),
        (lambda rank: {"key_mask": torch.ones(2, 6).bool() if rank else None}, "`key_mask` is None on rank 0"),
        (lambda rank: {"q": Q[:, :, :1], "documents": torch.ones(2, 6).long()}, "as many queries as keys"),
        (lambda rank: {"bias": torch.zeros(3, 6)}, r"broadcast to .*\[2, 4, 6, 6\]"),
        (lambda rank: {"window": 0}, "window is 0"),
        (lambda rank: {"dropout": 1.5}, "dropout is 1.5"),
    ],
)
def test_bad_input_is_refused_on_every_rank(attention, change, message):
    refused_on_every_rank(2, lambda g: attention(**{"q": Q, "k": K, "v": V} | change(g.index), group=g), message)


def test_a_ring_refuses_a_dense_mask_rather_than_drop_it():
    refused_on_every_rank(2, lambda g: ops.ring_attention(Q, K, V, g, bias=torch.zeros(6, 6)), "use ulysses_attention")

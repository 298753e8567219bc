import functools

import pytest
import torch

from shardwright import Mesh
from shardwright.comm.group import Group
from shardwright.comm.pending import recording
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops.ring import ring_attention, ring_traffic
from tests.ops.reference import (
    MASK_NAMES,
    assert_exact,
    attention_inputs,
    leaf,
    masks,
    plain_attention,
    result_and_gradients,
)
from tests.ops.timeline import Calls, aten, timeline
from tests.support.simulated import simulate


def on_ring(size, fn):
    return simulate(Mesh(ring=size), lambda rank, group_of: fn(group_of(("ring",))))


def shards(tensors, sizes, index):
    return [x.split(size, 2)[index] for x, size in zip(tensors, sizes, strict=True)]


def ring_results(inputs, grad, query_sizes, key_sizes, **options):
    def run(group):
        *mine, my_grad = shards([*inputs, grad], [query_sizes, key_sizes, key_sizes, query_sizes], group.index)
        return result_and_gradients(
            lambda *qkv: ring_attention(*qkv, group, query_sizes, key_sizes, **options), mine, my_grad
        )

    return [torch.cat(parts, 2) for parts in zip(*on_ring(len(query_sizes), run), strict=True)]


def check_ring(query_sizes, key_sizes, mask, **shape):
    inputs, grad = attention_inputs(sum(query_sizes), sum(key_sizes), **shape)
    options = masks(sum(query_sizes), sum(key_sizes))[mask] | {"scale": 0.4}
    expected = result_and_gradients(functools.partial(plain_attention, **options), inputs, grad)
    assert_exact(ring_results(inputs, grad, query_sizes, key_sizes, **options), expected)


@pytest.mark.parametrize("mask", MASK_NAMES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_matches_whole_attention(small_tiles, size, mask):
    check_ring(chunk_sizes(23, size), chunk_sizes(23, size), mask)


@pytest.mark.parametrize("mask", ["none", "causal", "everything"])
@pytest.mark.parametrize(
    ("query_sizes", "key_sizes"),
    [([2, 2, 1, 0], [2, 2, 1, 0]), ([1, 0, 0], [1, 0, 0]), ([5, 5, 3], [1, 1, 0]), ([0, 3], [9, 4])],
)
def test_empty_shards_and_unequal_lengths(small_tiles, query_sizes, key_sizes, mask):
    check_ring(query_sizes, key_sizes, mask)


def test_values_of_another_width(small_tiles):
    check_ring([6, 6, 5], [6, 6, 5], "everything", features=(8, 3))


@pytest.mark.parametrize("shape", [{"batch": 0}, {"heads": 0, "kv_heads": 0}])
def test_a_ring_with_no_rows_or_no_heads(shape):
    inputs, grad = attention_inputs(7, 7, **shape)
    results = ring_results(inputs, grad, [4, 3], [4, 3], causal=True)
    assert [x.shape for x in results] == [x.shape for x in (grad, *inputs)]


def test_bf16():
    inputs, grad = attention_inputs(23, 23, dtype=torch.bfloat16)
    options = masks(23, 23)["padded causal"]
    actual = ring_results(inputs, grad, [8, 8, 7], [8, 8, 7], **options)
    whole = functools.partial(plain_attention, **options)
    expected = result_and_gradients(whole, [x.double() for x in inputs], grad.double())
    assert {x.dtype for x in actual} == {torch.bfloat16}
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("trainable", ["qkv", "q", "v"])
@pytest.mark.parametrize(
    ("query_sizes", "key_sizes"), [([5], [5]), ([4, 3], [6, 1]), ([5, 4, 3, 2, 0], [7, 1, 3, 0, 4])]
)
def test_traffic_is_what_is_sent(query_sizes, key_sizes, trainable, causal, dtype):
    inputs, _ = attention_inputs(sum(query_sizes), sum(key_sizes), features=(8, 3), dtype=dtype)

    def run(group):
        mine = shards(inputs, [query_sizes, key_sizes, key_sizes], group.index)
        mine = [leaf(x) if name in trainable else x for name, x in zip("qkv", mine, strict=True)]
        with recording() as forward:
            out = ring_attention(*mine, group, query_sizes, key_sizes, causal=causal)
        with recording() as backward:
            out.sum().backward()
        shapes = [x.shape for x in mine]
        assert (forward, backward) == ring_traffic(*shapes, dtype.itemsize, group, query_sizes, key_sizes, causal)

    on_ring(len(query_sizes), run)


def test_keys_and_values_travel_unrepeated():
    q_shape, kv_shape = (2, 8, 10, 16), (2, 2, 10, 16)
    forward, _ = ring_traffic(q_shape, kv_shape, kv_shape, 4, Group(("ring",), 4, 1), [10] * 4, [10] * 4, False)
    assert [traffic.bytes for traffic in forward] == [2 * (2 * 2 * 10 * 16) * 4] * 3


def test_blocks_travel_while_the_one_before_is_computed():
    inputs, _ = attention_inputs(4, 4)

    def run(group):
        with timeline(group) as forward:
            out = ring_attention(*map(leaf, inputs), group, [4] * 3, [4] * 3)
        with timeline(group) as backward:
            out.sum().backward()
        assert " ".join(forward) == "start0 attend wait0 start1 attend wait1 attend"
        # 0 and 1 are blocks of keys and values; 2 and 3 are their gradients.
        assert " ".join(backward) == "start0 attend wait0 start1 attend start2 wait1 attend wait2 start3 wait3"

    on_ring(3, run)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_causal_work_is_equal_on_all_ranks_at_every_step(size):
    inputs, _ = attention_inputs(8, 8)

    def run(group):
        steps = [0]

        def count_pairs(operator, args, kwargs, result):
            if operator is aten._scaled_dot_product_flash_attention_for_cpu:
                causal = len(args) > 4 and args[4]
                steps[-1] += args[0].shape[2] * args[1].shape[2] / (2 if causal else 1)
            elif operator is aten.split_with_sizes and args[0].dim() == 4:  # a new block is cut into k and v
                steps.append(0)

        with Calls(count_pairs):
            ring_attention(*inputs, group, [8] * size, [8] * size, causal=True)
        return steps[1:]

    assert on_ring(size, run) == [[8 * 8 / 2] * size] * size


def test_dropout_is_the_same_in_backward():
    """The output is linear in v, so <grad, out> equals <grad_v, v> only if both passes drop the same weights."""
    inputs, grad = attention_inputs(11, 11)
    out, _, _, grad_v = ring_results(inputs, grad, [4, 4, 3], [4, 4, 3], causal=True, dropout=0.5)
    assert not torch.allclose(out, plain_attention(*inputs, causal=True))
    assert_exact((grad * out).sum(), (grad_v * inputs[2]).sum())

"""New sizes run without a capture, and only where that is right."""

import copy
import logging.handlers
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from shardwright.runtime import runner
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, batch, gradients, net, parallel
from tests.support.compare import tensors_in, whole
from tests.support.models import CASES

LENGTHS = [24, 31, 18, 45, 20, 27, 52, 33, 16, 39, 40, 57, 22, 19]


def captures(plain, batches, tolerance=1e-9, used=slice(1), **options):
    """For each batch, whether it was captured. Every output, gradient and buffer is checked."""
    model, counts = parallel(copy.deepcopy(plain), batches[0], **options), []
    for inputs in batches:
        with mock.patch.object(runner, "capture", wraps=runner.capture) as capture:
            actual, expected = ([whole(x) for x in tensors_in(m(**inputs))] for m in (model, plain))
        assert_same(actual, expected, tolerance)
        for outputs in (actual, expected):
            sum(x.sin().sum() for x in outputs[used if len(counts) % 2 else slice(1)]).backward()
        found = {
            name: grad if grad is None else grad.reshape(plain.get_parameter(name).shape)
            for name, grad in gradients(model).items()
        }
        assert_same(found, gradients(plain), tolerance)
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()), tolerance)
        model.zero_grad(), plain.zero_grad()
        counts.append(capture.call_count)
    return counts


def transformer(name, options):
    case = CASES[name]
    batches = [case.batch(step + 1, 4, length) for step, length in enumerate(LENGTHS)]
    return captures(case.build(num_hidden_layers=1).double(), batches, 1e-4, **options)


@pytest.mark.parametrize(
    ("name", "size", "options", "most"),
    [
        ("llama", 2, FSDP | {"recompute": "full"}, 2),
        ("llama", 2, {"recipe": {"ulysses": "sp"}}, 5),
        ("llama", 3, {"recipe": {"ring": "sp"}}, 7),
        ("gpt2", 4, GRID, 5),
    ],
)
def test_new_lengths_need_no_capture_after_the_first_few(ranks, name, size, options, most):
    counts = ranks(size).run(transformer, name, options)[0]
    assert sum(counts) <= most and not any(counts[-2:])


def rows_and_lengths(options):
    sizes = [(rows, length) for length in (7, 12, 5, 9, 2, 1) for rows in (5, 8, 11, 6, 2)]
    return captures(net(), [batch(step, *size) for step, size in enumerate(sizes)], used=slice(2), **options)


@pytest.mark.parametrize(("size", "options"), [(3, FSDP), (2, TENSOR)])
def test_rows_and_lengths_vary_together_down_to_empty_shards(ranks, size, options):
    assert ranks(size).run(rows_and_lengths, options)[0][15:19] == [0] * 4


class Layer(nn.Module):
    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.then = nn.Linear(4, 4).double(), then

    def forward(self, x):
        return self.then(self.linear(x))


def chunked_attention(x):
    chunk = torch.arange(x.shape[1]) // 16
    mask = chunk[None, None, :, None] == chunk[None, None, None, :]
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask)


def with_length_in_corner(x):
    x = x.clone()
    x[:, 0, 0] = x.shape[1]
    return x


# A program for the first four lengths could be wrong at the fifth.
TRAPS = {
    "a branch": lambda x: x * (3 if x.shape[1] > 16 else 2),
    "a slice that ends early": lambda x: x[:, :16].cumsum(1),
    "a clamped size": lambda x: x / torch.sym_min(x.shape[1], 16),
    "a float that is constant at first": lambda x: x * torch.sym_max(1.0, x.shape[1] / 16),
    "a size read as a float": lambda x: x * max(1.0, math.log(x.shape[1], 16)),
    "a size read as text": lambda x: x * {"37": 2}.get(f"{x.shape[1]}", 1),
    "a size's type": lambda x: x[:, :30] if isinstance(x.shape[1], int) and x.shape[1] > 30 else x,
    "a size in a tensor": lambda x: x / torch.tensor(x.shape[1]),
    "a size in a tensor, equal at first": lambda x: x + torch.tensor([x.shape[1] // 16]),
    "a size in a tensor, by assignment": with_length_in_corner,
    "a mask that hides nothing at first": chunked_attention,
}


def trapped(name):
    generator = torch.Generator().manual_seed(0)
    batches = [{"x": torch.randn(4, n, 4, generator=generator).double()} for n in (6, 9, 14, 11, 37)]
    return captures(Layer(TRAPS[name]), batches, **FSDP)


@pytest.mark.parametrize("name", TRAPS)
def test_a_size_at_which_the_model_does_something_else_is_captured(ranks, name):
    assert ranks(2).run(trapped, name)[0][3:] == [any(word in name for word in ("float", "text", "tensor")), 1]


def warnings_about_padding():
    logged = logging.handlers.BufferingHandler(100)
    logging.getLogger("shardwright").addHandler(logged)
    captures(Layer(TRAPS["a size read as a float"]), [{"x": torch.ones(4, n, 4).double()} for n in range(2, 9)])
    logging.getLogger("shardwright").removeHandler(logged)
    return sum("as a plain number" in record.getMessage() for record in logged.buffer)


def test_the_first_rank_warns_once_of_a_model_that_must_be_captured_for_each_size(ranks):
    assert ranks(2).run(warnings_about_padding) == [1, 0]


def compilations():
    graphs = []

    def counting(function, **options):
        return compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward, **options)

    compile, counts = torch.compile, []
    with mock.patch.object(torch, "compile", counting):
        model = parallel(net(), compile=True, **FSDP)
        plain = net()
        for length in range(7, 27):
            for m in (model, plain):
                m(**batch(length=length))["loss"].backward()
            counts.append(len(graphs))
    assert_same(gradients(model), gradients(plain))
    dist.barrier()
    return counts


def test_new_lengths_need_no_compilation_after_the_first_few(ranks):
    for counts in ranks(2).run(compilations):
        assert 0 < counts[5] == counts[-1]

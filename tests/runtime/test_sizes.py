"""New sizes and numbers run without a capture or a new program, and only where that is right."""

import copy
import logging.handlers
import math
import numbers
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwright.runtime import captures as capturing
from shardwright.runtime import programs
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, batch, gradients, net, parallel
from tests.support.compare import tensors_in, whole
from tests.support.models import CASES

LENGTHS = [24, 30, 18, 45, 20, 27, 52, 33]


def work(plain, batches, tolerance=1e-9, used=slice(1), **options):
    """For each batch, "c" if it was captured, "p" if it only got a program, or else ".". All results are checked."""
    model, done = parallel(copy.deepcopy(plain), batches[0], **options), ""
    for inputs in batches:
        with (
            mock.patch.object(capturing, "capture_call", wraps=capturing.capture_call) as capture,
            mock.patch.object(programs, "Program", wraps=programs.Program) as lowering,
        ):
            actual, expected = ([whole(x) for x in tensors_in(m(**inputs))] for m in (model, plain))
        assert_same(actual, expected, tolerance)
        for outputs in (actual, expected):
            sum(x.sin().sum() for x in outputs[used if len(done) % 2 else slice(1)]).backward()
        found = {
            name: grad if grad is None else grad.reshape(plain.get_parameter(name).shape)
            for name, grad in gradients(model).items()
        }
        assert_same(found, gradients(plain), tolerance)
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()), tolerance)
        model.zero_grad(), plain.zero_grad()
        done += "c" if capture.called else "p" if lowering.called else "."
    assert "plain Python" not in model.plan.explain()
    return done


def transformer(name, options):
    case = CASES[name]
    batches = [case.batch(step + 1, 4, length) for step, length in enumerate(LENGTHS)]
    return work(case.build(num_hidden_layers=1).double(), batches, 1e-4, **options)


@pytest.mark.parametrize(
    ("name", "size", "options", "done"),
    [
        ("llama", 2, FSDP | {"recompute": "full"}, ".c......"),
        ("llama", 2, {"recipe": {"ring": "sp"}}, ".c.p...."),  # even lengths, and odd ones
        ("gpt2", 4, GRID, ".c.p...."),
    ],
)
def test_only_the_first_new_length_is_captured(ranks, name, size, options, done):
    found = ranks(size).run(transformer, name, options)[0]
    assert found in (done, done.replace("p", "."))


def rows_and_lengths(options):
    sizes = [(6, 7), (9, 12), (12, 10), (5, 8), (2, 3), (2, 1), (1, 4), (15, 14)]
    return work(net(), [batch(step, *size) for step, size in enumerate(sizes)], used=slice(2), **options)


@pytest.mark.parametrize(("size", "options"), [(3, FSDP), (2, TENSOR)])
def test_rows_and_lengths_vary_together_down_to_empty_shards(ranks, size, options):
    assert ranks(size).run(rows_and_lengths, options)[0].endswith(".")


class Layer(nn.Module):
    def __init__(self, then):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.then = nn.Linear(4, 4).double(), then

    def forward(self, x, **more):
        return self.then(self.linear(x), **more)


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
    "a size's abstract type": lambda x: x * (2 if isinstance(x.shape[1], numbers.Number) else 3),
    "a size read as its exact type": lambda x: x * (2 if type(x.shape[1]) is int else 3),
    "a size in a tensor": lambda x: x / torch.tensor(x.shape[1]),
    "a size in a tensor, equal at first": lambda x: x + torch.tensor([x.shape[1] // 16]),
    "a size in a tensor, by assignment": with_length_in_corner,
    "a mask that hides nothing at first": chunked_attention,
}


def of_lengths(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [{"x": torch.randn(4, n, 4, generator=generator).double()} for n in lengths]


def trapped(name):
    return work(Layer(TRAPS[name]), of_lengths(6, 9, 14, 37), **FSDP)


@pytest.mark.parametrize("name", TRAPS)
def test_a_size_at_which_the_model_does_something_else_is_right(ranks, name):
    done = ranks(2).run(trapped, name)[0]
    assert done[2] == "." or any(word in name for word in ("read as", "in a tensor"))


# Each takes [rows, length, 4] and a small number.
ARITHMETIC = [
    lambda x, k: x[:, k % x.shape[1] :],
    lambda x, k: x[:, -k:],
    lambda x, k: x[:, ::k],
    lambda x, k: x[:, : min(x.shape[1], 3 * k)],
    lambda x, k: x[:, : (x.shape[1] + 1) // 2],
    lambda x, k: torch.cat([x[:, :k], x.flip(1), x[:, -1:]], 1),
    lambda x, k: torch.cat([x[:, : max(1, 4 * k - x.shape[1])], x], 1),
    lambda x, k: F.pad(x, (0, 0, k, -x.shape[1] % k)),
    lambda x, k: F.avg_pool2d(x, (2, 1), ceil_mode=True),
    lambda x, k: x.flatten(0, 1).roll(k, 0).view(x.shape) / x.shape[1],
    lambda x, k: x - x.mean(1, keepdim=True) * k,
    lambda x, k: x * torch.arange(x.shape[1] + k)[k:, None],
]


class Tiled(torch.autograd.Function):
    """With `whole_tiles`, its result's length is no formula of its input's."""

    @staticmethod
    def forward(ctx, x, whole_tiles):
        ctx.length = length = x.shape[1]
        starts = range(0, length - 7 * whole_tiles, 8)
        return torch.cat([2 * x[:, start : start + 8] for start in starts], 1) if whole_tiles else 2 * x

    @staticmethod
    def backward(ctx, grad):
        return F.pad(3 * grad, (0, 0, 0, ctx.length - grad.shape[1])), None


def tiled(whole_tiles):
    return work(Layer(lambda x: Tiled.apply(x, whole_tiles)).double(), of_lengths(9, 12, 14, 20, 13, 22), **FSDP)


@pytest.mark.parametrize(("whole_tiles", "done"), [(False, ".c...."), (True, ".c.c..")])
def test_a_function_that_loops_over_tiles_is_captured_again_only_for_another_result(ranks, whole_tiles, done):
    assert ranks(2).run(tiled, whole_tiles)[0].replace("p", ".") == done


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        result = x if in_place else x.clone()
        for start in range(0, x.shape[1], 8):
            result[:, start : start + 8] *= 2
        return result


def without_gradients(in_place):
    layer = Layer(lambda x: x * Doubled.apply(x.detach().sin(), in_place))
    return work(layer.double(), of_lengths(9, 12, 14, 20, 13), **FSDP)


@pytest.mark.parametrize(("in_place", "done"), [(False, ".c..."), (True, ".cccc")])
def test_so_is_one_that_needs_no_gradient_unless_it_must_be_traced(ranks, in_place, done):
    assert ranks(2).run(without_gradients, in_place)[0].replace("p", ".") == done


class Random(nn.Module):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(0)
        self.steps = [(draw.choice(ARITHMETIC), draw.randint(2, 4)) for _ in range(3)]
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in self.steps)
        self.separator = nn.Parameter(torch.ones(4, 2, 4).double())

    def forward(self, x):
        for layer, (step, k) in zip(self.layers, self.steps, strict=True):
            x = torch.cat([step(layer(x), k), self.separator], 1)
        return x


def random_model(seed):
    draw = random.Random(seed)
    first, *lengths = 12, *(draw.randint(1, 30) for _ in range(6))
    options = draw.choice([FSDP, TENSOR, {"pins": {"x": (None, "sp", None)}, "search": False}])
    return work(Random(draw), of_lengths(first, *lengths), **options)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDWRIGHT_SEEDS", 4))))
def test_random_arithmetic_on_sizes_at_random_sizes(ranks, seed):
    ranks(2).run(random_model, seed)


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, dtype=torch.float64)
        self.temperature, self.calls = 2.0, 2

    def forward(self, x, count, weight):
        self.calls += 1
        self.temperature *= 0.9
        return (super().forward(x) / self.temperature).softmax(-1).square().sum() * weight / count + self.calls


def changing_numbers():
    torch.manual_seed(0)
    return work(Annealed(), [of_lengths(5)[0] | {"count": n, "weight": n / 7} for n in range(3, 9)], **FSDP)


def test_numbers_that_change_on_every_call_are_captured_once(ranks):
    assert ranks(2).run(changing_numbers)[0] == ".c...."


def warnings_about_padding():
    logged = logging.handlers.BufferingHandler(100)
    logging.getLogger("shardwright").addHandler(logged)
    work(Layer(TRAPS["a size read as a float"]), [{"x": torch.ones(4, n, 4).double()} for n in range(2, 7)])
    logging.getLogger("shardwright").removeHandler(logged)
    return sum("as a plain value" in record.getMessage() for record in logged.buffer)


def test_the_first_rank_warns_once_of_a_model_that_must_be_captured_for_each_size(ranks):
    assert ranks(2).run(warnings_about_padding) == [1, 0]


def compilations():
    graphs = []

    def counting(function, options, **others):
        return compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward, **others)

    compile, counts = torch.compile, []
    with mock.patch.object(torch, "compile", counting):
        model = parallel(net(), compile=True, **FSDP)
        plain = net()
        for length in range(7, 13):
            for m in (model, plain):
                m(**batch(length=length))["loss"].backward()
            counts.append(len(graphs))
    assert_same(gradients(model), gradients(plain))
    return counts


def test_new_lengths_need_no_compilation_after_the_first_change(ranks):
    for counts in ranks(2).run(compilations):
        assert 0 < counts[1] == counts[-1]

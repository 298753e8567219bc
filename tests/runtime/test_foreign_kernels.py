"""Kernels that capture can't see into, as flash-attn's and Triton's are, with stand-ins that run on the CPU."""

import contextlib
import copy
import ctypes
import itertools
from functools import cache, partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

from shardwright.capture.foreign import EQUIVALENTS, KERNELS
from shardwright.integrations.triton import run
from shardwright.runtime import captures
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.support.compare import whole
from tests.support.emulated_gpu.counting import Counts


def flash(q, k, v, causal=False, softmax_scale=None, dropout_p=0.0, window_size=None):
    ahead = torch.arange(k.shape[-3]) - torch.arange(q.shape[-3])[:, None]
    before, after = window_size or (torch.inf, torch.inf)
    visible, heads = (-before <= ahead) & (ahead <= (0 if causal else after)), (x.transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, visible, scale=softmax_scale, enable_gqa=True).transpose(-3, -2)


def flash_by_lengths(
    q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False, softmax_scale=None, dropout_p=0.0, window_size=None
):
    spans = (slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist()))
    return torch.cat([flash(q[span], k[span], v[span], causal, softmax_scale, 0.0, window_size) for span in spans])


IDS, POSITIONS, EDGES = torch.arange(24).view(4, 6), torch.tensor([[0, 1, 2, 3, 0, 1]]), torch.tensor([0, 2, 6])
HOLES = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]])
BATCHES = {
    "full": {"input_ids": IDS},
    "padded": {"input_ids": IDS, "attention_mask": HOLES},
    "packed": {"input_ids": IDS[:1], "position_ids": POSITIONS},
    "packed under a full mask": {"input_ids": IDS[:1], "position_ids": POSITIONS, "attention_mask": HOLES[:1]},
    "positions under padding": {"input_ids": IDS[:1], "position_ids": POSITIONS, "attention_mask": HOLES[3:]},
    "with edges": {"input_ids": IDS[:1], "cu_seq_lens_q": EDGES, "cu_seq_lens_k": EDGES.clone()}
    | {"max_length_q": 4, "max_length_k": 4},
}


def with_flash_attention(options, batch, **settings):
    from transformers import modeling_flash_attention_utils as utilities

    torch.manual_seed(0)
    kernels = flash, flash_by_lengths, None, utilities._pad_input, utilities._unpad_input
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MistralConfig(**sizes, num_hidden_layers=2, vocab_size=32, sliding_window=None)
    config.update({"initializer_range": 0.5, **settings})
    plain = transformers.MistralForCausalLM(config).double()
    plain.config._attn_implementation = "flash_attention_2"
    batch = batch | {"labels": batch["input_ids"], "use_cache": False}
    with mock.patch.multiple(utilities, _lazy_imports=lambda *args, **kwargs: kernels, _loaded_implementation=None):
        model = parallel(copy.deepcopy(plain), batch, **options)
        outputs = [each(**batch) for each in (model, plain)]
        torch.autograd.backward([output.loss for output in outputs])
    assert_same(*((output.loss, whole(output.logits)) for output in outputs), 1e-5)
    assert_same(gradients(model), gradients(plain), 1e-5)
    return model.plan.explain()


@pytest.mark.parametrize(
    ("batch", "options", "window"),
    [*((name, FSDP | {"batch": "local"}, None) for name in BATCHES), ("padded", TENSOR, 3), ("packed", TENSOR, 2)],
    ids=str,
)
def test_flash_attention_is_captured_and_divided(ranks, batch, options, window):
    explained, _ = ranks(2).run(partial(with_flash_attention, sliding_window=window), options, BATCHES[batch])
    assert "plain Python" not in explained and "no sharding rule" not in explained, explained


def test_an_option_that_is_switched_off_leaves_flash_attention_captured(ranks):
    explained, _ = ranks(2).run(with_flash_attention, FSDP, BATCHES["padded"] | {"deterministic": False})
    assert "plain Python" not in explained


def test_flash_attention_with_an_option_that_ours_lacks_runs_as_it_is_and_the_plan_names_it(ranks):
    explained, _ = ranks(2).run(with_flash_attention, FSDP, BATCHES["padded"] | {"deterministic": True})
    assert "self_attn" in explained.partition("plain Python")[2]


class Kernel:
    """As Triton's are, it is launched by `kernel[grid](...)`, works on addresses, and keeps what it has compiled."""

    def __init__(self, fn):
        self.fn, self.launches = fn, 0

    def __getitem__(self, grid):
        return lambda *tensors: self.run(*tensors, grid=grid, warmup=False)

    def run(self, *tensors, grid, warmup):
        self.launches += 1
        self.fn(*(x.detach().numpy() for x in tensors))


KERNELS.append(f"{__name__}:Kernel")
EQUIVALENTS[KERNELS[-1], "run"] = run


def load(pointer):
    return pointer.copy()


def store(pointer, value):
    pointer[...] = value


@Kernel
def multiply(left, right, out):
    target = out
    store(target, load(left) * load(right))


class Thrifty(torch.autograd.Function):
    """A square, whose backward writes over its gradient and over all that it has saved."""

    @staticmethod
    def forward(ctx, x):
        multiply[1](x, x, out := torch.empty_like(x))
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, out = ctx.saved_tensors
        multiply[1](grad, x, x)
        multiply[1](x, x, out)
        multiply[1](x, torch.full_like(x, 2), grad)
        return grad


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        multiply[1](x, x, x)
        return x.sum()


def thrifty(x):
    return Thrifty.apply(x)


def in_place(x):
    InPlace.apply(y := x.detach().clone())
    return y + 2 * x.detach() * (x - x.detach())


def bare(x):
    multiply[1](x, x, out := torch.empty_like(x))
    return out + 2 * x.detach() * (x - x.detach())


class Block(nn.Module):
    """Other operators share the activation's operand, its result and its gradient."""

    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.activation = nn.Linear(4, 4), nn.Linear(4, 4), activation

    def forward(self, x):
        y = self.down(x := self.up(x).tanh())
        return self.down(self.activation(x) + y) / 4 + self.down(self.activation(self.up(y))) / 4


def trains_in_a_program(activation, batch):
    """Whether later calls, of any size and without gradients too, run none of the blocks' Python."""
    torch.manual_seed(0)
    model = nn.Sequential(Block(activation), Block(activation))
    plain, rank = copy.deepcopy(model), dist.get_rank() * (batch == "local")
    for block in plain:
        block.activation = torch.square
    inputs = [torch.randn(2, rows, 4)[rank] for rows in (6, 8, 10, 10)]
    model, is_steady = parallel(model, {"input": inputs[0]}, **FSDP, batch=batch), True
    for x in inputs:
        counts = Counts(Block.forward, 0)
        with (
            counts if x is inputs[-1] else contextlib.nullcontext(),
            mock.patch.object(captures, "capture_call", wraps=captures.capture_call) as capturing,
        ):
            found = [model(x).sin().sum()]
            with torch.no_grad():
                found.append(whole(model(x)))
        assert_same(found, [loss := plain(x).sin().sum(), plain(x)], 1e-5)
        torch.autograd.backward([found[0], loss])
        is_steady &= len(x) < 10 or not (capturing.called or counts.plain_blocks)
    if batch == "local":
        for weight in plain.parameters():
            dist.all_reduce(weight.grad.div_(2))
    assert_same(gradients(model), gradients(plain), 1e-5)
    return is_steady


@pytest.mark.parametrize("batch", ["global", "local"])
def test_a_functions_kernels_run_inside_a_program_and_spoil_nothing_of_it(ranks, batch):
    assert ranks(2).run(trains_in_a_program, thrifty, batch) == [True, True]


@pytest.mark.parametrize("activation", [in_place, bare])
def test_a_kernel_whose_writes_a_program_would_miss_runs_as_plain_python(ranks, activation):
    assert ranks(2).run(trains_in_a_program, activation, "global") == [False, False]


@cache
def launcher():
    return multiply[1]


class Cached(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, record):
        launcher()(x, x, out := torch.empty_like(x))
        ctx.save_for_backward(x)
        ctx.record = record
        return out

    @staticmethod
    def backward(ctx, grad):
        launcher()(grad[0], grad[1], ctx.record)
        return 2 * grad * ctx.saved_tensors[0], None


class Striding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stride):
        multiply[1](x, torch.ones(x.shape), out := torch.empty(x.shape))
        return out * (x.stride(0) == stride)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Known(Thrifty):
    pass


class Clamped(Known):
    @staticmethod
    def backward(ctx, grad):
        return (2 * grad * ctx.saved_tensors[0]).clamp(-0.1, 0.1)


EQUIVALENTS[f"{__name__}:Known", "apply"] = lambda x: x * x
USES = {
    "a kept launcher and a buffer that backward writes": lambda self, x: Cached.apply(x, self.record),
    "strides as integers": lambda self, x: Striding.apply(half := x[:, :2], half.stride(0)),
    "a subclass": lambda self, x: Known.apply(x) + Clamped.apply(x + 1),
}


class Using(nn.Linear):
    def __init__(self, use):
        super().__init__(4, 4)
        self.use = use
        self.register_buffer("record", torch.zeros(4))

    def forward(self, x):
        return USES[self.use](self, super().forward(x)).sin().sum()


def using(use):
    launcher.cache_clear()
    plain, x = Using(use), torch.randn(3, 4)
    model = parallel(copy.deepcopy(plain), {"x": x}, batch="local")
    torch.autograd.backward(losses := [each(x) for each in (model, plain)])
    assert_same(
        *((loss, gradients(each), each.record) for loss, each in zip(losses, (model, plain), strict=True)), 1e-5
    )


@pytest.mark.parametrize("use", USES)
def test_a_kernel_computes_what_it_would_however_it_is_used(ranks, use):
    ranks(1).run(using, use)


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

"""A custom autograd function runs in a program, and finds around it what it would in the plain model."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardwright.capture import Call, Target, Variables, capture_call
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_local import Net, assert_steps_alike, twins, usual


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.einsum("ri,oi->ro", x, weight)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, getattr(weight, "grad_scale", 1) * grad.T @ x


class Multiplying(nn.Linear):
    def __init__(self, grad_scale=None):
        super().__init__(4, 4, bias=False)
        vars(self.weight).update({"grad_scale": grad_scale} if grad_scale else {})

    def forward(self, input):
        return Product.apply(input, self.weight)


def assert_captured_and_alike(make, casts=False):
    x, found = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), []
    for is_sharded in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=casts):
            model = parallel(make(), {"input": x}) if is_sharded else make()
            y = model(input=x)
        y.sum().backward()
        found.append((y.detach(), gradients(model)))
    assert_same(*found, 1e-6)
    assert "plain Python" not in model.plan.explain()


def under_autocast():
    assert_captured_and_alike(Multiplying, casts=True)


def with_tagged_weights():
    assert_captured_and_alike(lambda: nn.Sequential(*map(Multiplying, (0.5, 0.25, None))))


def in_mixed_precision():
    torch.manual_seed(0)
    plain, x = Multiplying(), torch.randn(6, 4)
    ours = parallel(copy.deepcopy(plain), {"input": x}, precision="bf16")
    assert_same(ours(input=x).detach(), plain.bfloat16()(x.bfloat16()).detach())


@pytest.mark.parametrize("check", [under_autocast, with_tagged_weights, in_mixed_precision])
def test_it_has_the_callers_casts_and_its_tensors_attributes(ranks, check):
    ranks(2).run(check)


class Reversing(nn.Linear):
    """Its function's backward reads forward's locals."""

    strength = 1.0

    def forward(self, x):
        strength, count = self.strength, x.shape[0]

        class Reverse(Scale):
            @staticmethod
            def backward(ctx, grad):
                return -strength * grad / count

        return Reverse.apply(super().forward(x))


def reverse_with_changing_numbers(steps):
    torch.manual_seed(0)
    plain = Reversing(4, 4).double()
    ours = parallel(copy.deepcopy(plain), {"x": torch.ones(6, 4).double()}, **FSDP)
    for strength, count in steps:
        x = torch.randn(count, 4).double()
        for model in (plain, ours):
            model.strength = strength
            model(x).square().sum().backward()
        assert_same(gradients(ours), gradients(plain))


@pytest.mark.parametrize("steps", [[(1.0, 6), (0.5, 6), (0.25, 6)], [(1.0, 6), (1.0, 4), (1.0, 8)]])
def test_a_function_may_close_over_numbers_that_change(ranks, steps):
    ranks(2).run(reverse_with_changing_numbers, steps)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * STATE["factor"]()


class Scaling(nn.Identity):
    def forward(self, x):
        return Scale.apply(x)


class Tiling(nn.Linear):
    class Tiled(Scale):
        @staticmethod
        def forward(ctx, x):
            return torch.cat([x[start : start + 2] * 1 for start in range(0, x.shape[0], 2)])

    def forward(self, input):
        return self.Tiled.apply(super().forward(input))


def test_what_pytorch_reads_for_itself_is_no_state_of_the_functions(monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "peculiar")
    model, target = Tiling(4, 4), {"is_local": True, "serves_others": True}
    STATE["factor"] = lambda: 1 + 0 * torch.cuda._nvml_based_avail()
    call = Call(model.forward, (torch.ones(7, 4),), {})
    captures = [capture_call(Target(model, **target), call, Variables(dims)) for dims in ((), ((0, 0),))]
    assert not captures[1].graph.plain
    assert captures[0].read_by_functions == captures[1].read_by_functions
    assert "peculiar" not in str(captures[0].read_by_functions)


def anneal():
    STATE["value"] *= 0.5
    return STATE["value"]


STATE = {}
FACTORS = {
    "shared": lambda rank: (lambda: STATE["value"], 2.0),
    "number": lambda rank: (lambda: STATE["value"], 2.0 + rank),
    "tensor": lambda rank: (lambda: STATE["value"], torch.tensor(2.0 + rank)),
    "annealed": lambda rank: (anneal, 1.0),
    "random": lambda rank: (lambda: random.random(), None),
}


def for_other_ranks(name):
    def loss_of(model, x):
        random.seed(dist.get_rank())
        STATE["factor"], STATE["value"] = state
        return usual(model, x)

    STATE["factor"], STATE["value"] = state = FACTORS[name](dist.get_rank())
    ddp, model = twins(TENSOR, Net(Scaling).double())
    assert_steps_alike(ddp, model, loss_of)
    assert ("plain Python" in model.plan.explain()) == (name != "shared")


@pytest.mark.parametrize("name", FACTORS)
def test_a_rank_serves_anothers_call_only_if_their_state_is_the_same(ranks, name):
    ranks(2).run(for_other_ranks, name)

"""Others' code in a program finds its tensors as eager PyTorch gave them: their copies, strides, types and identity."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwright.lowering.policy import ACTIVATIONS
from tests.offload.small import folder_policy, with_policy
from tests.runtime.small import FSDP, assert_same, gradients, parallel


def function(forward, backward):
    """Both get the context first."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Own", (torch.autograd.Function,), methods).apply


def saving(ctx, x):
    ctx.save_for_backward(x)
    return x


def holding(ctx, x):
    ctx.held = x
    return x


def overwriting(ctx, grad):
    return ctx.saved_tensors[0].mul_(2 * grad)


def adding_to_grad(ctx, grad):
    own = grad.sum(0)
    ctx.held.grad = own if ctx.held.grad is None else ctx.held.grad + own
    return grad, torch.zeros_like(own)


def adding_to_saved_grad(ctx, grad):
    (weight,), own = ctx.saved_tensors, grad.sum(0)
    weight.grad = own if weight.grad is None else weight.grad + own
    return grad, torch.zeros_like(own)


def count(weight):
    weight._uses = getattr(weight, "_uses", 0) + 1
    return weight._uses


def noting_size(ctx, grad):
    ctx.held.add_(grad.abs().max())
    return grad, None


square = function(lambda ctx, x: saving(ctx, x) ** 2, overwriting)
exp = function(lambda ctx, x: saving(ctx, x.exp()), overwriting)
doubling = function(lambda ctx, x: x + 1, lambda ctx, grad: grad.mul_(2))
fused = function(lambda ctx, x, w: x + holding(ctx, w), adding_to_grad)
fused_saved = function(lambda ctx, x, w: x + saving(ctx, w), adding_to_saved_grad)
counted = function(lambda ctx, x, w: x + saving(ctx, w), lambda ctx, g: (g * count(*ctx.saved_tensors), g.sum(0)))
noted = function(lambda ctx, x, h: x + 0 * holding(ctx, h).sum(), noting_size)
summing = function(
    lambda ctx, x, h: x + 0 * holding(ctx, h), lambda ctx, grad: (grad + ctx.held.add_(grad.sum()), None)
)
adding = function(lambda ctx, x, h: x + holding(ctx, h), lambda ctx, grad: (grad + ctx.held, None))
late = function(lambda ctx, x: holding(ctx, x) ** 2, lambda ctx, grad: grad * ctx.held)
total = function(lambda ctx, x: (holding(ctx, x).sum(0), len(x)), lambda ctx, grad, _: grad.expand_as(ctx.held))
window = function(lambda ctx, x, *strides: x.as_strided(x.shape, strides) * 1, lambda ctx, grad: (grad, None, None))


def operator(name, schema, forward, backward, fake=None, **more):
    made = torch.library.custom_op(
        f"isolated::{name}", forward, mutates_args=(), schema=f"({schema}) -> Tensor", **more
    )
    made.register_fake(fake or forward)
    made.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))
    return made


square_op = operator("square", "Tensor x", lambda x: x * x, overwriting)
gram_op = operator("gram", "Tensor x", lambda x: x @ x.T, lambda ctx, grad: grad.float() @ ctx.saved_tensors[0])
clip_op = operator("clip", "Tensor x", lambda x: x * 2, lambda _, grad: grad.clamp(max=0.4), tags=[torch.Tag.pointwise])
window_op = operator(
    "window",
    "Tensor x, SymInt a, SymInt b",
    lambda x, a, b: x.as_strided(x.shape, (a, b)).clone(memory_format=torch.contiguous_format),
    lambda ctx, grad: (grad, None, None),
    lambda x, a, b: x.new_empty(x.shape),
)
noted_sums = []
noting_op = operator("noting", "Tensor x", lambda x: noted_sums.append(x.sum()) or x.clone(), None, torch.empty_like)


def with_strides(op, x):
    return op(x, *x.stride())


CAPTURED = {
    "a function writes over a weight's clone": lambda m, h: h * square(m.w.clone()),
    "an operator does": lambda m, h: h * square_op(m.w.clone()),
    "over a saved result's clone": lambda m, h: square(h.tanh().clone()),
    "over what a weight's gradient needs": lambda m, h: square(h) + F.linear(h, m.m),
    "over its own result": lambda m, h: exp(h).clone() @ m.m,
    "over a shared gradient": lambda m, h: (doubling(h).clone() * 1 + h.sin()) @ m.m,
    "a function adds to a weight's grad": lambda m, h: fused(h, m.b),
    "a function adds to a saved weight's grad": lambda m, h: fused_saved(h, m.b),
    "a function keeps figures in a buffer's column": lambda m, h: noted(h, m.h[:, 1]),
    "two backwards share scratch": lambda m, h: noted(adding(h, both := h.new_zeros(())).tanh(), both),
    "two backwards have equal scratch": lambda m, h: summing(summing(h, torch.zeros(())).tanh(), torch.zeros(())),
    "they share what forward computed": lambda m, h: summing(summing(h, both := h.detach().mean()).tanh(), both),
    "they share a constant": lambda m, h: summing(summing(h, both := torch.tensor(2.0)).tanh(), both),
    "a pointwise operator clips its gradient": lambda m, h: clip_op(h),
    "forward changes data that no gradient needs": lambda m, h: h * (h @ m.h).argmax() + m.h.data.add_(1)[0],
    "a function returns a size": lambda m, h: torch.div(*total(h)),
    "a function is given strides": lambda m, h: with_strides(window, h.T),
    "an operator is": lambda m, h: with_strides(window_op, h.T),
    "the script sets a weight's attribute": lambda m, h: h * getattr(m.m, "_scale", 7),
    "the script changes what the model has cloned": lambda m, h: h @ m.queue.clone(),
}
PLAIN = {
    "forward changes a buffer that backward does": lambda m, h: noted(h, m.h.mul_(0.5)),
    "forward changes saved data": lambda m, h: h @ m.h + m.h.data.add_(1)[0],
    "forward changes what a function holds": lambda m, h: late(h) + h.mul_(3),
    "a slice's strides": lambda m, h: with_strides(window_op, torch.cat([h, -h], 1)[:, :3]),
    "backward sets a weight's attribute": lambda m, h: counted(h, m.b),
    "forward does": lambda m, h: h * count(m.b),
    "plain Python adds to a weight's grad": lambda m, h: fused(fused_saved(h, m.b), m.w) * bool(h.sum()),
    "an operator's result is dropped": lambda m, h: (noting_op(h.detach())[0], h)[1],
    "torch.func": lambda m, h: torch.func.grad(lambda x: x.sin().sum())(h),
}
CAST = {
    "an operator under autocast": lambda m, h: gram_op(h),
    "ctc": lambda m, h: F.ctc_loss((h @ m.m)[:2, None].log_softmax(-1), torch.tensor([[1]]), (2,), (1,)),
}
BODIES = CAPTURED | PLAIN | CAST


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.body = BODIES[case]
        self.w, self.b, self.m = (nn.Parameter(x) for x in (torch.linspace(0.5, 1, 3), torch.ones(3), torch.eye(3)))
        self.h, self.queue = nn.Buffer(torch.ones(3, 3)), nn.Buffer(torch.ones(3, 3))

    def forward(self, x):
        return self.body(self, x * self.w + self.b @ self.m)


def rows(length):
    return torch.arange(3.0 * length).view(length, 3).cos() + dist.get_rank()


def compare(case, make=lambda net: parallel(net, {"x": rows(2)}, batch="local", **FSDP)):
    found, model = [], make(Net(case))
    for each in (DistributedDataParallel(Net(case)), model):
        seen = []
        noted_sums.clear()
        for length in (2, 4, 5, 6):
            each.module.m._scale = length // 5
            with torch.autocast("cpu", enabled=case in CAST):
                y = each(rows(length))
            each.module.queue.data.mul_(-0.5)
            y.sin().sum().backward()
            seen += [y.detach(), each.module.h.clone(), each.module.w.detach() * torch.ones(3)]
        found.append((seen, gradients(each.module), getattr(each.module.b, "_uses", 0), noted_sums.copy()))
    assert_same(*found, 2e-2 if case in CAST else 1e-4)
    return "plain Python" in model.plan.explain()


@pytest.mark.parametrize("case", BODIES)
def test_others_code_gives_what_it_does_under_ddp(ranks, case):
    assert ranks(2).run(compare, case) == [case in PLAIN] * 2


def saved_otherwise(case, folder):
    policy = folder_policy([ACTIVATIONS], folder) if case in CAPTURED else {"regather": False}
    return compare(case, lambda net: with_policy(net, rows(2), policy, folder, batch="local", **FSDP))


@pytest.mark.parametrize("case", [case for case in BODIES if "weight's grad" in case or "weight's attribute" in case])
def test_a_weight_is_itself_to_backward_however_it_was_saved(ranks, case, tmp_path):
    assert ranks(2).run(saved_otherwise, case, tmp_path) == [case in PLAIN] * 2


class Contrast(nn.Linear):
    def forward(self, a, b):
        scores = super().forward(a) @ super().forward(b).T
        return (scores.tril(-1) if a is b else scores).logsumexp(1).mean()


def passing_twice(options):
    torch.manual_seed(0)
    net, x = Contrast(3, 4), rows(4)
    pairs = (x, x), (x, x.clone()), (x, x)
    expected = [net(*pair).detach() for pair in pairs]
    model = parallel(net, {"a": x, "b": x}, batch="local", **options)
    assert_same([model(*pair).detach() for pair in pairs], expected, 1e-5)


@pytest.mark.parametrize("options", [FSDP, {"recipe": {"tensor": "tp"}}])
def test_a_tensor_that_is_passed_twice_is_one_tensor(ranks, options):
    ranks(2).run(passing_twice, options)

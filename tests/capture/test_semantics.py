"""What a model says about gradients, state and randomness survives capture, or the plan names the line."""

import array
import copy
import dataclasses
import datetime
import functools
import inspect
import logging
import multiprocessing
import os
import queue
import random
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.capture import Call, Target, capture, capture_call
from shardwright.capture.state import named_buffers
from shardwright.torch_private import FakeTensorMode
from tests.rules.harness import prepared_for, solutions, without_rule
from tests.support.compare import assert_solution_matches, run_whole


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.tied, self.frozen = (nn.Linear(4, 4, dtype=torch.float64) for _ in range(4))
        self.tied.weight = self.a.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("average", torch.randn(4, dtype=torch.float64))
        self.plain = torch.randn(4, dtype=torch.float64)
        self.notes = []
        self.body, self.steps, self.ready, self.kept = body, 0, False, None

    def forward(self, x):
        return self.body(self, x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view(-1).view_as(x)  # needs the copy that its caller made

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return x * weight, None, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad, *unused):
        x, weight = ctx.saved_tensors
        return 2 * grad * weight, (grad * x).sum(0)


class RoundInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.round_()


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    name: str


def without_gradient(m, x):
    h = m.a(x)
    with torch.no_grad():
        target, same = m.b(h), h.double()
    return h * target + same


def in_place(m, x):
    h = m.a(x)
    h[:, 1] *= 2
    h[0].add_(m.b.bias)
    return F.relu(h * h.detach().clone(), inplace=True) + m.b(x).detach_() + m.b.bias.data


def through_views(m, x):
    h = m.a(x) * 1
    corner, (left, right) = h[:2, :2], (h[:, :2], h[:, 2:])
    h.T[1:].view(3, 5, 1).add_(1)
    left.mul_(3)
    h.diagonal().neg_()
    h[2].copy_(m.b.bias)
    torch.add(x.detach()[0], 1, out=(spare := x.new_zeros(4)))
    spare.chunk(2)[1].unbind(0)[0].zero_()
    return corner * 1, right * 1, h.unsqueeze_(0) + spare


def moving_average(m, x):
    old, h = m.average.clone(), m.a(x)
    with torch.no_grad():
        m.average.lerp_(h.mean(0), 0.3)
    m.plain += 1
    return h * old + m.average + m.plain, old


def reassigned(m, x):
    old, h = m.plain, m.a(x) * m.average
    m.average, m.plain = m.plain + h.detach().sum(0), m.average
    return h * m.average, old


def flag_without_effect(m, x):
    m.ready = True
    return m.a(x)


def never_dropped(m, x):
    skips = torch.rand([]) < 0.0, random.random() < 0, np.random.uniform(0, 1) >= 1, random.uniform(2, 3) <= 1
    return x if any(skips) else m.a(x)


def selected(m, x):
    h = m.a(x)
    return h[x[:, 0] > 0].square().sum() + h.masked_select(h > 0).mean() + h.sum() * x.argmax().item()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class Inherited(Doubled):
    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


reverse, scale, doubled, inherited = Reverse.apply, Scale.apply, Doubled.apply, Inherited.apply


def aliases(m, x):
    with torch.no_grad():
        constant = doubled(m.a(x)) + doubled(m.b.bias)
    return inherited(doubled(reverse(m.a(x), 0.5))) * constant + scale(m.b(x), m.b.bias)[0]


ACCEPTED = {
    "tied, frozen, unused and used twice": lambda m, x: m.a(m.frozen(m.tied(m.a(x)))),
    "outputs that are inputs": lambda m, x: (x, m.a.weight, m.a(x), m.average, None),
    "custom function": lambda m, x: m.b(Reverse.apply(m.a(x).T.contiguous(), 0.5).T),
    "custom function of several results": lambda m, x: Scale.apply(m.a(x), m.b.bias)[::2],
    "checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
    "reentrant checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
    "strides": lambda m, x: m.a(x).T.contiguous().as_strided((3, 4), (5, 2), 1) + m.b(x).T.as_strided((4,), (3,)),
    "straight through": lambda m, x: (h := m.a(x)) + (h.round() - h).detach(),
    **{body.__name__: body for body in (without_gradient, in_place, moving_average, reassigned, through_views)},
    **{body.__name__: body for body in (flag_without_effect, never_dropped, selected, aliases)},
}


def example():
    return (torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_(),)


def assert_matches(model, args):
    prepared = prepared_for(model, args)
    outputs, grads, gradients, buffers = run_whole(model, args, {})
    assert prepared.graph.buffers.keys() == dict(named_buffers(model)).keys()
    for solution in solutions(model, prepared, sw.Mesh(x=2), 2):
        assert_solution_matches(solution, model, args, whole=(outputs, grads, gradients, buffers))
    return prepared.graph


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted(name):
    assert_matches(Model(ACCEPTED[name]), example())


class Aliasing(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4, dtype=torch.float64)
        self.function = function.apply

    def forward(self, input):
        return self.function(super().forward(input))


def test_each_block_keeps_the_backward_of_its_own_alias():
    assert not assert_matches(nn.Sequential(*map(Aliasing, (Doubled, Inherited, Doubled))), example()).plain


def test_an_alias_that_one_capture_makes_serves_the_next():
    alias = functools.cache(lambda: Inherited.apply)
    model = Model(lambda m, x: alias()(m.a(x)))
    capture(model, Call(model.forward, example(), {}))
    assert not assert_matches(model, example()).plain


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_helper_is_captured_as_it_was_written(fullgraph):
    helper = torch.compile(lambda x: Reverse.apply(x, 0.5).tanh(), backend="eager", fullgraph=fullgraph)
    assert not assert_matches(Model(lambda m, x: helper(m.a(x))), example()).plain


def test_a_function_that_holds_a_buffer_is_left_to_plain_python():
    model = Model(closing_over(lambda m, x: get_average))
    get_average = model.average.clone
    (reason,) = capture(model, Call(model.forward, example(), {})).plain.values()
    assert "Local holds a tensor" in reason


def test_a_global_alias_is_left_as_it_was():
    before, model = doubled, Model(aliases)
    guards = capture_call(Target(model), Call(model.forward, example(), {})).guards.renew()
    capture(model, Call(model.forward, example(), {}))
    assert guards.hold()
    assert doubled is before


@pytest.mark.parametrize("hide", [functools.partial, lambda f: lambda x: f(x), lambda f: lambda x: {0: f}[0](x)])
def test_an_alias_that_is_out_of_reach_never_loses_its_backward(hide):
    hidden = hide(Inherited.apply)
    model = Model(lambda m, x: hidden(m.a(x)))
    if inspect.isbuiltin(Inherited.apply):  # from torch 2.14
        (reason,) = capture(model, Call(model.forward, example(), {})).plain.values()
        assert "keeps Inherited.apply" in reason
    else:
        assert not assert_matches(model, example()).plain


def test_an_operator_without_a_rule_runs_whole():
    graph = assert_matches(Model(lambda m, x: m.b(torch.linalg.matrix_exp(m.a(x)[:4]))), example())
    assert [node.op for node in without_rule(graph)] == [torch.ops.aten.linalg_matrix_exp.default]


def test_a_dataclass_keeps_its_other_fields():
    model = Model(lambda m, x: Output(m.a(x), "name"))
    returned = capture_call(Target(model), Call(model.forward, example(), {})).returned
    assert returned.filled(["tensor"], [], None) == Output("tensor", "name")


def leaving_a_loss(m, x):
    m.steps = m.a(x).sum()
    return x


def remembering(m, x):
    h = m.a(x) if m.kept is None else m.a(x) + m.kept
    m.kept = h.detach()
    return h


def clipping(m, x):
    with torch.no_grad():
        m.a.weight[0].clamp_(-0.1, 0.1)
    return m.a(x)


def closing_over(make):
    def body(m, x):
        factor = make(m, x)

        class Local(Inherited):
            @staticmethod
            def backward(ctx, grad):
                return grad * factor()

        return Local.apply(m.a(x))

    return body


class Configured(Inherited):
    @staticmethod
    def forward(x):
        return x * SETTINGS["factor"]


class Counting(Inherited):
    @staticmethod
    def forward(x):
        SETTINGS["factor"] += 1
        return x * 2


class Tallying(Inherited):
    count = torch.zeros(1)

    @staticmethod
    def forward(x):
        Tallying.count.data.add_(1)
        return x * 2


class Tagging(Inherited):
    @staticmethod
    def forward(x):
        (y := x * 2).bits = 4
        return y


def configuring(m, x):
    SETTINGS["factor"] = 3
    h = Configured.apply(m.a(x))
    SETTINGS["factor"] = 1
    return h


SEEN, SETTINGS = [], {"factor": 1}
EPOCH, MEMORY, INBOX = multiprocessing.Value("d"), memoryview(bytearray(1)), queue.Queue()

# The cause, and the source line if one is to blame.
PLAIN = {
    "branch": (lambda m, x: m.a(x) if x.sum() > 0 else x, "depends on a tensor's values", "x.sum() > 0"),
    "number": (lambda m, x: m.a(x) if x.sum().item() > 0 else x, "depends on a tensor's values", "item() > 0"),
    "shape": (lambda m, x: m.a(x)[x > 0], "shape of an output", ""),
    "hook": (lambda m, x: m.a(x).register_hook(print), "register_hook", "(print)"),
    "hidden change": (lambda m, x: [h := m.a(x), h.data.round_()][0], "behind autograd's back", "round_()"),
    "parameter change": (clipping, "changes the parameter a.weight", "clamp_("),
    "hidden activation": (lambda m, x: torch.no_grad()(F.relu)(m.a(x), inplace=True), "behind autograd", "F.relu"),
    "function in place": (lambda m, x: RoundInPlace.apply(m.a(x)), "changes its input", "RoundInPlace"),
    "function with a tensor": (closing_over(lambda m, x: x.sum), "Local holds a tensor", ""),
    "function with a module": (closing_over(lambda m, x: lambda: m.steps), "Local holds a module", ""),
    "function's tensor": (lambda m, x: Tallying.apply(m.a(x)), "tensor that it hasn't made", "add_(1)"),
    "function's tag": (lambda m, x: Tagging.apply(m.a(x)), "sets an attribute", "Tagging.apply"),
    "function's setting": (configuring, "which Configured may read", ""),
    "function's count": (lambda m, x: Counting.apply(m.a(x)), "Counting changes factor", "Counting.apply"),
    "freezing": (lambda m, x: m.a.requires_grad_(False)(x), "freezes", "requires_grad_(False)"),
    "layer drop": (lambda m, x: x if torch.rand([]) < 0.1 else m.a(x), "at random", "< 0.1"),
    "python branch": (lambda m, x: x if random.random() < 0.1 else m.a(x), "generator", "< 0.1"),
    "python factor": (lambda m, x: m.a(x) * random.random(), "generator", "* random.random()"),
    "own generator": (lambda m, x: x * torch.rand(4, generator=torch.Generator()), "seeds its own", "Generator()"),
    "own seed": (lambda m, x: [torch.manual_seed(0), F.dropout(x)][1], "seeds its own", "manual_seed(0)"),
    "numpy noise": (lambda m, x: m.a(x) * np.random.randint(5), "generator", ""),
    "numpy view": (lambda m, x: m.a(x) * x.detach().numpy().sum(), "memory", "numpy()"),
    "strides": (lambda m, x: m.a(x)[1:].as_strided((4,), (1,), 0), "as_strided", "as_strided"),
    "generator": (lambda m, x: (m.a(x) for _ in range(2)), "can't be made again", ""),
    "renormalised table": (lambda m, x: F.embedding(x.argmax(1), m.a.weight, max_norm=0.1), "parameter a.w", "0.1)"),
    "printing": (lambda m, x: [print("step"), m.a(x)][1], "prints", "step"),
    "notes in a list": (lambda m, x: [m.notes.append(m.a(x)), m.b(x)][1], "changes a list", ""),
    "notes in a global": (lambda m, x: [SEEN.append(m.a(x)), m.b(x)][1], "changes a list", ""),
    "loss in an attribute": (leaving_a_loss, "changes steps", ""),
    "state": (remembering, "changes kept", ""),
    "clock": (lambda m, x: m.a(x) * time.time(), "calls time", "time.time()"),
    "date": (lambda m, x: m.a(x) * datetime.date.today().day, "calls today", "today()"),
    "file": (lambda m, x: m.a(x) * len(Path(__file__).read_text()), "calls open", "read_text()"),
    "file's being there": (lambda m, x: m.a(x) * os.path.exists("stop"), "calls stat", "exists("),
    "shared number": (lambda m, x: m.a(x) * EPOCH.value, "c_double, whose changes", ""),
    "raw memory": (lambda m, x: m.a(x) * MEMORY[0], "memoryview, whose changes", ""),
    "queue": (lambda m, x: [INBOX.put(m.a(x)), m.b(x)][1], "changes", ""),
    "checkpointed update": (lambda m, x: checkpoint(moving_average, m, x, use_reentrant=False), "again", "lerp_"),
    "reentrant assignment": (lambda m, x: checkpoint(reassigned, m, x, use_reentrant=True), "again", "m.average"),
}


@pytest.mark.parametrize("name", PLAIN)
def test_left_to_plain_python_and_untouched(name, capsys):
    body, cause, line = PLAIN[name]
    model, draws = Model(body), np.random.get_state()[2]
    attributes, state = dict(vars(model)), copy.deepcopy(model.state_dict())
    tensors = list(model.parameters())
    (reason,) = capture(model, Call(model.forward, example(), {})).plain.values()
    assert cause in reason and capsys.readouterr() == ("", "")
    assert not line or ("test_semantics.py:" in reason and line in reason)
    assert all(a is b for a, b in zip(tensors, model.parameters(), strict=True))
    assert all(a is b for a, b in zip(attributes.values(), vars(model).values(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert not model.notes and not SEEN and INBOX.empty() and np.random.get_state()[2] == draws


def test_a_stand_in_that_outlives_its_capture_raises():
    record = logging.makeLogRecord({})
    logger = logging.Logger("keeps")
    logger.addFilter(functools.partial(setattr, record, "latest"))  # a logger's insides aren't watched
    model = Model(lambda m, x: [logger.warning("%s", m.a(x)), m.b(x)][1])
    logger.addHandler(logging.NullHandler())
    capture(model, Call(model.forward, example(), {}))
    with pytest.raises(sw.ShardwrightError, match="has no data"):
        record.latest.args[0].sum()


def test_an_example_of_the_wrong_shape_is_refused_without_a_logged_traceback(caplog, monkeypatch):
    logger, model = logging.getLogger(FakeTensorMode.__module__), nn.Linear(4, 4)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with pytest.raises(sw.ShardwrightError, match="reduction dim"):
        capture(model, Call(model.forward, (torch.ones(2, 5),), {}))
    assert not [record for record in caplog.records if record.exc_info]
    assert not logger.disabled


@pytest.mark.parametrize("read", [lambda name: os.getenv(name), lambda name: os.environ.get(name)])
def test_a_variable_that_the_model_reads_from_the_environment_is_guarded(monkeypatch, read):
    monkeypatch.setenv("FACTOR", "2")
    model = Model(lambda m, x: m.a(x) * int(read("FACTOR")))
    guards = capture_call(Target(model), Call(model.forward, example(), {})).guards.renew()
    assert guards.hold()
    monkeypatch.setenv("FACTOR", "3")
    assert not guards.hold()


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (queue.Queue, lambda q: q.qsize(), lambda q: q.put(1)),
        (threading.Event, lambda event: event.is_set(), lambda event: event.set()),
        (lambda: array.array("d", [1]), lambda a: a[0], lambda a: a.__setitem__(0, 2)),
        (lambda: bytearray(1), lambda a: a[0], lambda a: a.__setitem__(0, 2)),
        (lambda: SETTINGS.values(), sum, lambda _: SETTINGS.update(factor=SETTINGS["factor"] + 1)),
    ],
)
def test_the_insides_of_the_standard_librarys_objects_are_guarded(make, read, change):
    thing = make()
    model = Model(lambda m, x: m.a(x) * read(thing))
    captured = capture_call(Target(model), Call(model.forward, example(), {}))
    assert not captured.graph.plain and captured.guards.renew().hold()
    change(thing)
    assert not captured.guards.hold()

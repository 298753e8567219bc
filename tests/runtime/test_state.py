"""Whatever a script changes is seen by the next call, and whatever forward writes is written on every call."""

import contextlib
import copy
import functools
import os
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.runtime.small import FSDP, TENSOR, assert_same, parallel
from tests.runtime.test_entry_points import assert_alike, rows
from tests.support.compare import assert_parallel_matches
from tests.support.models import CASES

SHIFT = 0.0


@functools.cache
def ramp(length):
    return torch.arange(length)[:, None] / length


class Block(nn.Module):
    gain = 1.0

    def __init__(self, index, config):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.index, self.config, self.act, self.scales = index, config, torch.tanh, [1.0]

    def forward(self, x):
        x = self.act(self.norm(self.linear(x))) * self.scales[0] * self.gain * self.config.scale + SHIFT
        return x * self.index if self.config.by_depth else x


class Model(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        torch.manual_seed(0)
        self.config = types.SimpleNamespace(scale=1.0, by_depth=False, order=np.arange(4))
        self.blocks = nn.Sequential(*(Block(index + 1, self.config) for index in range(3))).double()
        self.temperature, self.table = temperature, torch.ones(6, 1)

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.arange(len(x))[:, None].cos()
        return self.blocks(x[:, self.config.order] * self.table[: len(x)] + ramp(len(x))) / self.temperature


def set_global(value):
    global SHIFT
    SHIFT = value


def collect(model, block):
    block.linear.register_forward_hook(lambda module, inputs, output: model.__dict__["seen"].append(output))


# Each takes the model, one of its blocks and a number between 0.5 and 1.5.
CHANGES = [
    lambda m, b, n: setattr(m.config, "scale", np.float64(n)),
    lambda m, b, n: setattr(m.config, "by_depth", not m.config.by_depth),
    lambda m, b, n: m.config.order.put([0], int(2 * n)),
    lambda m, b, n: setattr(b, "scales", [n]),
    lambda m, b, n: b.scales.insert(0, n),
    lambda m, b, n: setattr(b, "gain", n),
    lambda m, b, n: setattr(Block, "gain", n),
    lambda m, b, n: set_global(n),
    lambda m, b, n: setattr(b, "act", functools.partial(F.leaky_relu, negative_slope=n)),
    lambda m, b, n: m.temperature.fill_(n),
    lambda m, b, n: b.norm.running_mean.add_(n),
    lambda m, b, n: b.linear.register_forward_hook(lambda module, inputs, output: output * n),
    lambda m, b, n: collect(m, b),
    lambda m, b, n: b.linear.requires_grad_(not b.linear.weight.requires_grad),
    lambda m, b, n: b.train(not b.training),
    lambda m, b, n: m.train(not m.training),
]


def doubling():
    return nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if type(m) is nn.Linear else None)


def pair(options):
    set_global(0.0)
    Block.gain, plain = 1.0, Model(torch.tensor(1.0))
    model = parallel(copy.deepcopy(plain), {"x": rows()}, **options)
    plain.seen, model.seen = [], []
    return plain, model


def call(model, count=6):
    model.seen.clear()
    return model(rows(count)), list(model.seen)


def each_change():
    plain, model = pair(FSDP)
    for change in (*CHANGES[:12], *CHANGES[13:], CHANGES[12]):  # the collector last, as it makes the rest plain
        for each in (plain, model):
            change(each, each.blocks[1], 0.75)
        assert_alike(plain, model, call, 1e-6)
        assert ("plain Python" in model.plan.explain()) == (change is CHANGES[12])


def test_each_change_is_seen_by_the_next_call(ranks):
    ranks(2).run(each_change)


def random_script(seed, folder):
    draw = random.Random(seed)
    (plain, model), saved = pair(draw.choice([FSDP, TENSOR])), None
    for _ in range(8):
        action, count, number = draw.random(), draw.choice([6, 6, 6, 4, 8]), 0.5 + draw.random()
        if action < 0.1:
            saved = sw.save(folder, model) or copy.deepcopy(plain.state_dict())
        elif action < 0.2 and saved:
            sw.load(folder, model), plain.load_state_dict(saved)
        else:
            change, block = draw.choice(CHANGES), draw.randrange(3)
            for each in (plain, model):
                change(each, each.blocks[block], number)
        with doubling() if draw.random() < 0.15 else contextlib.nullcontext():
            assert_alike(plain, model, functools.partial(call, count=count), 1e-6)
        for each in (plain, model):
            torch.optim.SGD(each.parameters(), 0.01).step()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDWRIGHT_SEEDS", 3))))
def test_random_scripts(ranks, seed, tmp_path):
    ranks(2).run(random_script, seed, tmp_path)


class Viewing(nn.Linear):
    def forward(self, x, first, second):
        h = super().forward(x * first.mul_(2) * second)
        return h, h[:, 0], h.T[:2], first[0]


def shared_memory():
    plain = Viewing(4, 4).double()
    model = parallel(copy.deepcopy(plain), {"x": rows(), "first": rows(), "second": rows()}, **FSDP)
    plain.load_state_dict(sw.full_state_dict(model))

    def changed_afterwards(model, twice):
        first = rows()
        h, *views = model(rows(), first, first if twice else rows())
        with torch.no_grad():
            h.mul_(3), first.add_(1)
        return [x.detach() for x in views]

    for twice in (False, True):
        assert_same(changed_afterwards(model, twice), changed_afterwards(plain, twice))


def test_tensors_that_share_memory_go_on_doing_so(ranks):
    ranks(2).run(shared_memory)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, dtype=torch.float64)
        self.last, self.length, self.weight.gain = torch.zeros(1).double().expand(4), 6, 2.0
        self.register_buffer("total", torch.zeros(4).double())
        self.setting = {"scale": 1.0}.get

    def forward(self, x):
        x = x.contiguous().sub_(1)
        h = super().forward(x) * self.weight.gain * self.setting("scale") + self.last + self.total
        self.last, self.length = h.detach().mean(0), len(x)
        return h, self.total


def remembered():
    torch.manual_seed(0)
    plain, found = Remembering(), []
    model = parallel(Remembering(), {"x": rows()}, **FSDP)
    plain.load_state_dict(sw.full_state_dict(model))
    for each in (plain, model):
        found.append(history := [])
        for step, x in enumerate((rows(), rows(8), rows(), rows(), rows().T.contiguous().T)):
            h, total = each(x)
            total += 1
            history += [h.detach(), x, each.last, each.length]
            each.weight.gain, each.setting.__self__["scale"] = 2.0 + (step > 2), 1.0 + (step > 1)
    assert_same(*found)


def test_what_forward_assigns_returns_and_reads_behaves_as_in_plain_pytorch(ranks):
    ranks(2).run(remembered)


class Tables(nn.Linear):
    """As if it looped over a set of strings, which each process has in another order."""

    def __init__(self, kinds):
        super().__init__(4, 4, dtype=torch.float64)
        self.kinds = kinds
        for kind in kinds:
            self.register_buffer(kind, torch.full([4], len(kind), dtype=torch.float64))

    def forward(self, x):
        tables = {kind: (x * getattr(self, kind)).sin() + torch.tensor([len(kind), 0, 1, 2]) for kind in self.kinds}
        tables["sliding"] = tables["sliding"].cos()
        return super().forward(x + tables["full"]) * tables["sliding"]


def unordered():
    torch.manual_seed(0)
    model = Tables(["full", "sliding"][:: 1 - 2 * torch.distributed.get_rank()])
    assert "plain Python" not in assert_parallel_matches(model, (rows(),), **FSDP).plan.explain()


def test_ranks_may_make_their_tables_in_different_orders(ranks):
    ranks(2).run(unordered)


def hidden_states():
    plain, batch = CASES["gpt2"].build().double(), CASES["gpt2"].batch(1, 4, 8)
    model = parallel(copy.deepcopy(plain), batch, **TENSOR)
    assert model.plan.sharding("transformer.h.0.mlp.c_proj.weight") == ("tp", None)
    for is_first in (True, False):
        assert_alike(plain, model, lambda m: m(**batch, output_hidden_states=True).hidden_states, 1e-4)
        assert ("plain Python" in model.plan.explain()) == is_first


def test_a_first_call_that_installs_hooks_is_the_only_one_to_run_as_plain_python(ranks):
    ranks(2).run(hidden_states)


def under_autocast():
    plain, model = (m.float() for m in pair(FSDP))

    def cast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model.blocks[0].linear(rows().float()), model(rows().float())

    assert cast(model)[0].dtype == torch.bfloat16 and cast(plain)
    assert "plain Python" not in model.plan.explain()
    assert_alike(plain, model, cast, 5e-2)


def test_autocast_around_a_call_casts_what_it_would(ranks):
    ranks(2).run(under_autocast)

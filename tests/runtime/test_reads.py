"""A loop that reads only the loss computes no padding, and one that might read more gets all of it."""

import collections
import copy
import functools
import runpy
import sys

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_outputs import CausalLMOutputWithPast

from shardwright.runtime.reads import UNREAD, Read, Reads, reads_of
from tests.integrations.tiny import llama
from tests.lowering.test_head import Shapes
from tests.runtime.small import FSDP, assert_same, gradients, parallel


class Anything:
    def __getattr__(self, name):
        return self

    def __getitem__(self, key):
        return self

    def __call__(self, *args, **kwargs):
        return self


class Spy(nn.Module):
    def forward(self, *args, **kwargs):
        reads = reads_of(sys._getframe(1))
        self.found = reads and {read.key for read in reads.reads}
        return Anything()


CALLERS = {
    "m(**{'x': 1}).loss.backward()": {"loss"},
    "x = m(1)['loss']": {"loss"},
    "x = m.forward(x=1)[0]": {0},
    "out = m(); a = out.loss; b = 2 and out['aux']; del out": {"loss", "aux"},
    "for _ in 'ab':\n  if _ == 'b': out.logits\n  out = m(); m.eval(); vars(m); out.loss": {"loss", "logits"},
    "def f():\n  with torch.no_grad(), torch.autocast('cpu'): return m()\nf().loss": {"loss"},
    "f = torch.no_grad()(m)\nf().loss": {"loss"},
    "f = functools.partial(m.forward, 1)\nf(len('a') if m else 2, **{}).loss": {"loss"},
    "holder = torch.nn.ModuleDict({'m': m})\nout = holder.m(\n  *map(str, 'ab'),\n  x=m,\n)\nout.loss": {"loss"},
    "m()": None,
    "out = m(); out.loss; id(out)": None,
    "out = m(); a, b = out, m; out.loss": None,
    "out = m(); out.loss; [out for _ in 'a']": None,
    "out = m(); out.loss; lambda: out.logits": None,
    "out = m(); out.loss; out.loss = 0": None,
    "out = m(); out.loss; out[m]": None,
    "out = m(); out.loss; (out or m).logits": None,
    "out = m(); out.loss; locals()": None,
    "out = m(); out.loss; vars()": None,
    "other = out = m(); out.loss": None,
    "(out := m()).loss": None,
    "global out; out = m(); out.loss": None,
    "m.out = m(); m.out.loss": None,
    "list(map(m, 'ab'))[0]": None,
    "f = functools.cache(lambda: m()); f().loss": None,
    "f = functools.partial(list, map(m, 'ab')); f()[0]": None,
    "f = lambda: list\nf()(map(m, 'ab'))[0]": None,
    "m.register_forward_hook(lambda *_: None); m().loss": None,
    "def f():\n  return m()\n  yield\nnext(f(), Anything()).loss": None,
    "class A:\n  x = property(lambda _: m())\nA().x.loss": None,
}


@pytest.mark.parametrize(("code", "expected"), CALLERS.items())
def test_reads_are_found_only_where_there_can_be_no_others(code, expected):
    names = {"torch": torch, "functools": functools, "Anything": Anything}
    exec("def caller(m):\n " + code.replace("\n", "\n "), names)
    names["caller"](spy := Spy())
    assert spy.found == expected


@pytest.mark.parametrize(
    ("rest", "name", "expected"),
    [("", "__main__", {"loss"}), ("def f(): return out.aux", "__main__", {"loss", "aux"}), ("", "imported", None)],
)
def test_only_a_scripts_globals_are_its_own(tmp_path, rest, name, expected):
    (path := tmp_path / "train.py").write_text(f"out = m()\nout.loss\n{rest}")
    runpy.run_path(str(path), {"m": (spy := Spy())}, name)
    assert spy.found == expected


def test_a_result_keeps_its_type_and_the_places_of_its_entries():
    a, b, pair = torch.ones(1), torch.ones(2), collections.namedtuple("Pair", ["logits", "loss"])
    loss, second = (Reads(frozenset([read])) for read in (Read("loss", True), Read(1, False)))
    assert loss(pair(a, b)) == (UNREAD, b) == second((a, b)) and type(loss(pair(a, b))) is pair
    output = CausalLMOutputWithPast(loss=a, logits=b)
    assert second(output).to_tuple() == (UNREAD, b)
    for unchanged, reads in ((a, second), ((a, b), loss), (output, Reads(frozenset([Read("to_tuple", True)])))):
        assert reads(unchanged) is unchanged


def padded(step):
    generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
    ids = torch.randint(1, 32, (4, length := 40 + step + dist.get_rank()), generator=generator)
    mask = torch.arange(length) < torch.tensor([[length], [9], [12], [5 + step]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def for_the_loss(model, batch):
    outputs = model(**batch)
    outputs.loss.backward()
    return [outputs.loss.detach()]


def for_more(model, batch):
    outputs = model(**batch)
    (outputs.loss + outputs.logits.square().mean()).backward()
    return [outputs.loss.detach(), outputs.logits.detach()]


def training(casts_outputs):
    net, found = llama().double(), []
    model = parallel(copy.deepcopy(net), padded(0), batch="local", **FSDP)
    if casts_outputs:
        model.module.forward = accelerate.utils.convert_outputs_to_fp32(model.module.forward)
    for each in (DistributedDataParallel(net), model):
        seen, work = [], []
        for step in (for_the_loss, for_more, (for_the_loss, for_more)[dist.get_rank()]):
            step(each, padded(0))
            with Shapes() as shapes:
                seen += step(each, padded(1))
            work.append(shapes.flops)
        found.append((seen, gradients(each.module)))
    assert_same(*found, 1e-5)
    assert not model.plan.explain().count("plain Python")
    return work[0] / work[1]


@pytest.mark.parametrize("casts_outputs", [False, True])
def test_a_loop_computes_padding_only_where_it_reads_it(ranks, casts_outputs):
    assert max(ranks(2).run(training, casts_outputs)) < 0.45

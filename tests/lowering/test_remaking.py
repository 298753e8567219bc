import functools
import types

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import root_of
from shardwright.lowering.program import Program
from shardwright.runtime.executable import Executable
from tests.lowering.test_memory import stack
from tests.support import compare
from tests.support.models import CASES

CPU = torch.device("cpu")
UNCOMPILED = types.SimpleNamespace(fuse=lambda routine, tasks: reuse_buffers(routine))  # Inductor would take minutes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "style"), [("llama", "tensor"), ("gpt2", "fsdp"), ("dit", "data")])
def test_a_compiled_step_saves_less_and_gives_the_same_gradients(name, style, monkeypatch):
    monkeypatch.setattr(compare, "Executable", functools.partial(Executable, fuser=UNCOMPILED))
    model, batch = CASES[name].build(), CASES[name].batch(1, 4, 12)
    solution = compare.assert_simulated_matches(model, (), batch, 1e-3, mesh=sw.Mesh(x=2), recipe={style: "x"})
    program = Program(solution, 0)
    eager, compiled = (
        sum(value.bytes for value in set(map(root_of, saved)) if value.node)
        for saved in (program.backward(program.differentiable).saved, Executable(program, CPU, UNCOMPILED).saved)
    )
    assert compiled < 0.8 * eager


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_dropout_is_not_drawn_again(recompute, monkeypatch):
    model, inputs = stack(2, dropout=0.5), (torch.randn(4, 12).double(),)
    solution = compare.solution_for(model, inputs, mesh=sw.Mesh(x=2), recipe={"data": "x"}, recompute=recompute)
    grads, results = compare.run_whole(model, inputs, {})[1], []
    for fuser in (None, UNCOMPILED):
        monkeypatch.setattr(compare, "Executable", functools.partial(Executable, fuser=fuser))
        (_, found, _), _ = compare.run_simulated(solution, model, inputs, {}, grads)
        results.append({value.name: grad for value, grad in found.items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Pooled(nn.Linear):
    def __init__(self, pool):
        super().__init__(4, 6)
        self.pool = pool

    def forward(self, x):
        return self.pool(nn.functional.gelu(super().forward(x)))


@pytest.mark.parametrize(
    ("pool", "is_remade"),
    [
        (lambda x: x.square().sum(), True),
        (lambda x: x.amax(1), False),
        (lambda x: x.mT.min(), False),
        (lambda x: torch.linalg.vector_norm(x, torch.inf, 1), False),
    ],
)
def test_what_backward_compares_with_a_saved_extreme_is_not_remade(pool, is_remade):
    program = Program(compare.solution_for(Pooled(pool), (torch.randn(3, 5, 4),), mesh=sw.Mesh(x=1)), 0)
    eager, compiled = (len(Executable(program, CPU, fuser).saved) for fuser in (None, UNCOMPILED))
    assert (compiled < eager) == is_remade

"""A step leaves PyTorch what it needs to pick the kernels that the plain model would get on a GPU."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.inductor import Fuser
from shardwright.lowering.program import Program
from shardwright.runtime.executable import Executable
from tests.ops.timeline import Calls, aten
from tests.support.compare import assert_parallel_matches, compute_bound, solution_for


class Convolving(nn.Conv2d):
    def __init__(self, arrange):
        super().__init__(4, 4, 3, dtype=torch.float64)
        self.arrange = arrange

    def forward(self, x):
        return super().forward(self.arrange(x))


def formats(how):
    torch.manual_seed(0)
    last = {"memory_format": torch.channels_last}
    arrange = {"contiguous": lambda x: x.contiguous(**last), "to": lambda x: x.to(**last)}.get(how, lambda x: x)
    model, x, seen = Convolving(arrange), torch.randn(4, 4, 6, 6, dtype=torch.float64), []
    model = model.to(**last) if how == "weights" else model
    model = assert_parallel_matches(model, (x,), cluster=compute_bound(2), recipe={"fsdp": "dp"})
    model.eval()(x)  # which is captured from the sharded weights
    with Calls(lambda op, args, *_: op is aten.convolution and seen.append(args[0].is_contiguous(**last))):
        model(x)
    return seen


@pytest.mark.parametrize("how", ["weights", "contiguous", "to", "not at all"])
def test_channels_stay_last(ranks, how):
    assert ranks(2).run(formats, how)[0] == [how != "not at all"]


def test_inductor_times_no_reduction():
    model, cpu = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Softmax(-1)), torch.device("cpu")
    with mock.patch.object(torch, "compile", wraps=torch.compile) as compile:
        Executable(Program(solution_for(model, (torch.ones(4, 8),), mesh=sw.Mesh(x=1)), 0), cpu, Fuser(cpu))
    assert {call.kwargs["options"]["deterministic"] for call in compile.call_args_list} == {True}

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.codegen import to_function
from shardwright.graph.ir import is_view
from shardwright.lowering.program import Program
from shardwright.lowering.shortcuts import add_to_rows_, with_shortcuts
from tests.support.compare import assert_simulated_matches, solution_for


class NormAndRotation(nn.Linear):
    def forward(self, x, cos, sin):
        x = super().forward(x)
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
        return x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin


def test_backward_makes_fewer_passes_for_the_same_gradients():
    args = tuple(torch.randn(shape, dtype=torch.float64) for shape in [(3, 5, 8), (5, 8), (5, 8)])
    program = Program(assert_simulated_matches(NormAndRotation(8, 8).double(), args, mesh=sw.Mesh(x=1)), 0)
    routine = program.backward(program.usual).routine
    before, after = (
        sum(node.result.shape == (3, 5, 8) and not is_view(node) for node in each.nodes)
        for each in (routine, with_shortcuts(routine))
    )
    assert after <= 8 and before >= 12


class Rotation(nn.Linear):
    def forward(self, x, cos, sin):
        x = super().forward(x).transpose(0, 1)
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def test_a_fused_sum_keeps_the_strides_of_the_plain_one():
    model, args = Rotation(8, 8), tuple(torch.randn(shape) for shape in [(5, 3, 8), (5, 8), (5, 8)])
    program = Program(solution_for(model, args, mesh=sw.Mesh(x=1)), 0)
    routine = with_shortcuts(program.forward(program.usual))
    assert torch.ops.aten.addcmul.default in {node.op for node in routine.nodes}
    given = dict(zip([(8, 8), (8,), (5, 3, 8), (5, 8)], [model.weight, model.bias, *args], strict=False))
    result = to_function(routine, torch.device("cpu"))([None, *(given[v.shape] for v in routine.inputs[1:])])[0]
    assert result.stride() == model(*args).stride() != result.contiguous().stride()


class Tied(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).tanh() @ self.weight.T


@pytest.mark.parametrize("ranks_used", [1, 2])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
def test_a_tied_table_gets_no_second_gradient(ranks_used, options):
    ids = torch.tensor([[3, 9, 9, 0], [3, 11, 9, 1]])
    model = Tied(12, 4, **options).double()
    program = Program(assert_simulated_matches(model, (ids,), mesh=sw.Mesh(x=ranks_used)), 0)
    operators = {node.op for node in with_shortcuts(program.backward(program.usual).routine).nodes}
    assert (add_to_rows_ in operators) == ("scale_grad_by_freq" not in options)

import torch
from torch import nn

import shardwright as sw
from shardwright.backend.shortcuts import with_shortcuts
from shardwright.graph.ir import is_view
from shardwright.lowering.program import Program
from tests.support.compare import assert_simulated_matches


class NormAndRotation(nn.Linear):
    def forward(self, x, cos, sin):
        x = super().forward(x)
        x = x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def test_backward_makes_fewer_passes_for_the_same_gradients():
    args = tuple(torch.randn(shape, dtype=torch.float64) for shape in [(3, 5, 8), (5, 8), (5, 8)])
    program = Program(assert_simulated_matches(NormAndRotation(8, 8).double(), args, mesh=sw.Mesh(x=1)), 0)
    routine = program.backward(program.usual).routine
    before, after = (
        sum(node.result.shape == (3, 5, 8) and not is_view(node) for node in each.nodes)
        for each in (routine, with_shortcuts(routine))
    )
    assert after <= before - 5

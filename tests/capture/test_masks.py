import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.support.compare import assert_simulated_matches

LENGTH = 7


def positions():
    return torch.arange(LENGTH)


def triangle(diagonal=0):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(diagonal)


LINEAR = {
    "triangle": lambda ids: triangle(),
    "triangle and padding": lambda ids: triangle() & (ids < 2)[:, None, None, :],
    "positions": lambda ids: positions()[:, None] >= positions()[None, :],
    "anti-causal": lambda ids: positions()[:, None] <= positions(),
    "documents": lambda ids: (ids[:, :, None] == ids[:, None, :])[:, None],
}
DENSE = {
    "shifted triangle": lambda ids: triangle(1),
    "transposed triangle": lambda ids: triangle().T,
    "padded queries": lambda ids: (ids < 2)[:, None, None, :] & (ids < 2)[:, None, :, None],
}


class Masked(nn.Linear):
    def __init__(self, mask):
        super().__init__(4, 4, dtype=torch.float64)
        self.mask = mask

    def forward(self, x, ids):
        heads = super().forward(x).unflatten(-1, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), self.mask(ids))


@pytest.mark.parametrize("name", LINEAR | DENSE)
def test_masks_written_by_hand_are_right_and_go_round_a_ring_where_they_can(name):
    inputs = torch.randn(2, LENGTH, 4).double(), torch.tensor([[0, 0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 1, 1, 2]])
    model = Masked((LINEAR | DENSE)[name])
    solution = assert_simulated_matches(model, inputs, mesh=sw.Mesh(sp=2), recipe={"ring": "sp"})
    assert any("ring" in strategy.rule.name for strategy in solution.strategies.values()) == (name in LINEAR)

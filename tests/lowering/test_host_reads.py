"""Each read of a tensor makes the host wait for a GPU, so a step's layers share them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.lowering.test_padding import Padded, batch
from tests.support.compare import assert_solution_matches, compute_bound, run_simulated, run_whole, solution_for


class Layer(nn.Linear):
    def forward(self, x, mask):
        heads = super().forward(x).unflatten(2, (2, 4)).transpose(1, 2)
        return x + F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)


class Stack(nn.ModuleList):
    def forward(self, x, keys, documents):
        mask = keys & (documents[:, None, :, None] == documents[:, None, None, :])
        for layer in self:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize(
    ("style", "recompute"), [("data", "none"), ("tensor", "full"), ("ulysses", "full"), ("ring", "full")]
)
@pytest.mark.parametrize(("has_loss", "padding", "waits"), [(True, 4, 1), (False, 1, 1), (False, 4, 2)])
def test_a_steps_waits_do_not_grow_with_its_depth(monkeypatch, style, recompute, has_loss, padding, waits):
    model = Stack(Layer(8, 8) for _ in range(3)).double()
    keys = torch.arange(12).view(2, 1, 1, 6) < 12 - padding
    args = torch.randn(2, 6, 8, dtype=torch.float64), keys, torch.arange(12).view(2, 6) // 3
    model, args = (Padded(), tuple(batch().values())) if has_loss else (model, args)
    solution = solution_for(model, args, mesh=sw.Mesh(x=2), recipe={style: "x"}, recompute=recompute)
    grads = run_whole(model, args, {})[1][:1]
    reads = []

    def counted(read):
        return lambda x: reads.append(read) or read(x)

    with monkeypatch.context() as patch:
        for name in ("cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"):
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        run_simulated(solution, model, args, {}, grads)
    assert len(reads) == 2 * waits
    assert_solution_matches(solution, model, args)


def padded_behind_pytorchs_back():
    torch.manual_seed(0)
    plain, keys = Stack([Layer(8, 8)]), torch.ones(2, 1, 1, 6, dtype=torch.bool)
    args = torch.randn(2, 6, 8), keys, torch.zeros(2, 6)
    keys.numpy()[..., :2] = False
    expected = plain(*args)
    keys.numpy()[...] = True
    model = sw.parallelize(plain, args, mesh=sw.Mesh(x=2), recipe={"tensor": "x"}, cluster=compute_bound(2))
    model(*args)
    keys.numpy()[..., :2] = False
    torch.testing.assert_close(model(*args), expected)


def test_the_next_call_reads_the_mask_again(ranks):
    ranks(2).run(padded_behind_pytorchs_back)

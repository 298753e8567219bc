import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.reuse import reuse_buffers
from shardwright.lowering.biases import with_fused_biases
from tests.lowering.test_padding import batch
from tests.lowering.test_pooling import Pooled
from tests.ops.timeline import aten
from tests.support.compare import assert_simulated_matches


@pytest.fixture
def fused(monkeypatch):
    fused = []

    def as_on_a_gpu(routine):
        routine = with_fused_biases(routine)
        fused.extend(node for node in routine.nodes if node.op is aten.addmm.default)
        return reuse_buffers(routine)

    monkeypatch.setattr("shardwright.runtime.executable.reuse_buffers", as_on_a_gpu)
    return fused


@pytest.mark.parametrize("shape", [(4, 8), (4, 3, 8)])
@pytest.mark.parametrize(("style", "count"), [("data", 2), ("tensor", 1)])
def test_a_bias_joins_its_product_unless_a_reduction_lies_between(fused, style, count, shape):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).double()
    assert_simulated_matches(model, (torch.randn(shape).double(),), mesh=sw.Mesh(x=2), recipe={style: "x"})
    assert len(fused) == 2 * count


def test_a_bias_joins_a_product_that_leaves_rows_out(fused):
    assert_simulated_matches(Pooled("the first token"), (), batch(), mesh=sw.Mesh(x=1))
    assert len(fused) == 5

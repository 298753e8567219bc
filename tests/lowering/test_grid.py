"""SUMMA in the compiler."""

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.cost.specs import Device, Link
from shardwright.lowering.instructions import Eager
from shardwright.lowering.program import Program
from tests.lowering.blocks import Block, HandNorm, activations, collectives, matches, products
from tests.support.compare import solution_for

pytestmark = pytest.mark.slow
GRID = {"mesh": sw.Mesh(r=2, c=2), "recipe": {"2.5d": ("r", "c")}}


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, HandNorm])
def test_projections_use_summa_and_norms_exchange_only_statistics(norm):
    rows, length, hidden = 4, 6, 64
    model = nn.Sequential(nn.Linear(hidden, hidden), norm(hidden), nn.Linear(hidden, hidden))
    solution = matches(model, activations(rows, length, hidden), **GRID)
    assert products(solution) == {"0": "summa", "2": "summa"}
    in_norm = [c for c in collectives(solution) if c.module == "1" and c.axes == ("c",)]
    assert {c.phase for c in in_norm} == {"forward", "backward"}
    assert all(c.bytes <= 8 * 3 * rows * length // 2 for c in in_norm), in_norm  # three numbers a token at most


@pytest.mark.parametrize(
    ("mesh", "axes"), [(sw.Mesh(d=2, r=2, c=2), ("r", "c", "d")), (sw.Mesh(r=3, c=2), ("r", "c"))], ids=str
)
def test_a_block_matches_with_depth_or_unequal_sides(mesh, axes):
    solution = matches(Block(5, 5, 3, causal=True), activations(7, 3, 15), mesh=mesh, recipe={"2.5d": axes})
    assert products(solution) == dict.fromkeys(["q", "k", "v", "out"], "summa")


def wide_layers(hidden, tokens, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(hidden, hidden, bias=False) for _ in range(3)))
        return solution_for(model, (torch.empty(tokens, hidden, requires_grad=True),), **options)


def test_the_search_takes_summa_where_its_transfers_hide():
    cluster = sw.Cluster(1, 64, Device(1e14, 1 << 40, 1e12), Link(2e11, 1e-6))
    solution = wide_layers(16384, 16384, mesh=sw.Mesh(r=8, c=8), cluster=cluster)
    assert products(solution)["1"] == "summa"


def test_a_rank_keeps_only_its_blocks_for_backward():
    """Gathering a row and a column of blocks, as a plain product on this grid would, keeps four times as much."""
    program = Program(wide_layers(1024, 4096, mesh=sw.Mesh(r=4, c=4), recipe=GRID["recipe"]), 0)
    taped = [node for node in program.forward(program.usual).nodes if isinstance(node.op, Eager)]
    assert [[operand.shape for operand in node.operands] for node in taped] == [[(1024, 256), (256, 256)]] * 3

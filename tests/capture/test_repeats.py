"""A block's Python runs once, unless a later block could do something else."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.capture import Call, capture
from shardwright.capture.repeats import Repeats
from tests.support.compare import assert_simulated_matches
from tests.support.models import CASES

DEPTH = 4


class Block(nn.Linear):
    def __init__(self, index, body, parent):
        super().__init__(4, 4, dtype=torch.float64)
        self.index, self.half, self.body, self.parent = index, index // 2, body, [parent]
        self.register_buffer("total", torch.zeros(4, dtype=torch.float64))

    def forward(self, x, notes):
        return self.body(self, super().forward(x), notes)


class Stack(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(index, body, self) for index in range(DEPTH))
        table = {block: index + 2.0 for index, block in enumerate(self.blocks)}
        ids, chosen = {id(self.blocks[2]): 2.0}, {self.blocks[2]}
        for block in self.blocks:
            block.table, block.ids, block.chosen = table, ids, chosen

    def forward(self, x):
        notes = []
        for block in self.blocks:
            x = block(x, notes)
        return x + sum(notes)


# A body, and how many blocks get a copy of an earlier one's trace.
BODIES = {
    "an index that nothing reads": (lambda block, h, notes: h.tanh(), 3),
    "a buffer of its own": (lambda block, h, notes: h + block.total.add_(h.detach().sum(0)), 3),
    "a setting that pairs share": (lambda block, h, notes: h * (block.half + 2), 2),
    "its index": (lambda block, h, notes: h * (block.index + 2), 0),
    "its index, by a computed name": (lambda block, h, notes: h * (vars(block)["in" + "dex"] + 2), 0),
    "a table of the blocks": (lambda block, h, notes: h * block.table[block], 0),
    "a set with a later one": (lambda block, h, notes: h * (2 + (block in block.chosen)), 2),
    "a write to an argument": (lambda block, h, notes: notes.append(h.sum()) or h, 0),
    "the first block's weight": (lambda block, h, notes: h @ block.parent[0].blocks[0].weight, 0),
}


@pytest.mark.parametrize("name", BODIES)
def test_blocks_are_copied_only_where_they_would_do_the_same(name):
    body, copies = BODIES[name]
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    with mock.patch.object(Repeats, "_copy", autospec=True, side_effect=Repeats._copy) as copy:
        assert_simulated_matches(Stack(body), (x,), mesh=sw.Mesh(x=2))
    assert copy.call_count == copies


def test_a_block_that_is_known_by_its_id_is_run():
    model = Stack(lambda block, h, notes: h * block.ids.get(id(block), 3.0))
    graph = capture(model, Call(model.forward, (torch.randn(3, 4, dtype=torch.float64),), {}))
    assert [node.args[1] for node in graph.nodes if node.op is torch.ops.aten.mul.Tensor] == [3.0, 3.0, 2.0, 3.0]


def test_a_language_models_layers_are_run_once():
    model = CASES["llama"].build(num_hidden_layers=DEPTH)
    with mock.patch.object(Repeats, "_copy", autospec=True, side_effect=Repeats._copy) as copy:
        capture(model, Call(model.forward, (), CASES["llama"].batch()))
    assert copy.call_count == DEPTH - 1

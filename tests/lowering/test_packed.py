"""Between two products that leave the same rows out, elementwise operators do too."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.codegen import to_function
from shardwright.graph.ir import Routine, Steps, Value, as_rows, op_name
from shardwright.lowering.packed import with_packed_rows
from shardwright.lowering.program import Program
from shardwright.lowering.rows import put_results, put_rows, take_rows
from tests.lowering.test_padding import LOSSES, Padded, batch
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.support.compare import solution_for

aten = torch.ops.aten
SHAPE, WIDE = (2, 3, 4), 20


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, WIDE, False), nn.Linear(8, WIDE, False), nn.Linear(WIDE, 8)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def gated():
    model = Padded()
    for layer in model.layers:
        layer.mix = Gated().double()
    return model


def test_backward_never_unpacks_the_wide_part_of_a_gated_layer():
    program = Program(solution_for(gated(), (), batch(), mesh=sw.Mesh(x=1)), 0)
    routine = program.backward(program.usual).routine
    before, after = (
        [op_name(node.op) for node in each.nodes if node.result.shape == (4, 8, WIDE)]
        for each in (routine, with_packed_rows(routine))
    )
    assert before.count("silu_backward") == 2 and not after


def compare(options):
    plain = gated()
    model = parallel(copy.deepcopy(plain), batch(), **options)
    for inputs in (batch(), batch(11), batch(13, (13,) * 4)):
        for loss in LOSSES.values():
            for each in (model, plain):
                loss(each(**inputs), inputs["labels"]).backward()
            assert_same(gradients(model), gradients(plain))


@pytest.mark.parametrize("options", [FSDP, TENSOR | {"recompute": "full"}])
def test_the_gradients_are_the_plain_ones(ranks, options):
    ranks(2).run(compare, options)


class Writer(Steps):
    def __init__(self, other_shape):
        super().__init__()
        self.whole, self.other = Value(SHAPE, torch.float64), Value(other_shape, torch.float64)
        self.x, self.rows, self.others = as_rows(self.whole), Value((6,), torch.int64), Value((6,), torch.int64)

    def put(self, how=put_rows, rows=None):
        return self.one(self.whole, how, self.x, rows or self.rows, SHAPE)

    def take(self, value, rows=None):
        return self.one(self.x, take_rows, value, rows or self.rows)

    def by(self, op, *args):
        return self.one(self.whole, op, *args)

    def scaled(self):
        return self.by(aten.mul.Tensor, self.put(), self.other)


CASES = {  # each with the other operand's shape, and how often rows must still be put back
    "a factor for each element": (SHAPE, lambda w: [w.take(w.scaled())], 0),
    "one for each token": ((2, 3, 1), lambda w: [w.take(w.scaled())], 0),
    "one for each feature": ((4,), lambda w: [w.take(w.scaled())], 0),
    "one for each position": ((3, 4), lambda w: [w.take(w.scaled())], 1),
    "a second reader of all rows": (SHAPE, lambda w: [w.take(y := w.scaled()), y], 1),
    "a second reader of other rows": (SHAPE, lambda w: [w.take(y := w.scaled()), w.take(y, w.others)], 1),
    "a running sum": (SHAPE, lambda w: [w.take(w.by(aten.cumsum.default, w.put(), 1))], 1),
    "a sum among zeros": (SHAPE, lambda w: [w.by(aten.add.Tensor, w.put(), w.put())], 1),
    "a sum among fillers": (SHAPE, lambda w: [w.by(aten.add.Tensor, w.put(), w.put(put_results))], 2),
    "a sum over other rows": (SHAPE, lambda w: [w.by(aten.add.Tensor, w.put(), w.put(rows=w.others))], 2),
    "a sum with a number": (SHAPE, lambda w: [w.by(aten.add.Tensor, w.put(), 2)], 1),
}


@pytest.mark.parametrize("rows", [([0, 2, 3], [1, 2, 5]), ([], []), None], ids=["some", "none", "all"])
@pytest.mark.parametrize("case", CASES)
def test_packing_changes_no_result(case, rows):
    shape, write, puts = CASES[case]
    outputs = write(writer := Writer(shape))
    routine = Routine([writer.x, writer.other, writer.rows, writer.others], writer.nodes, outputs)
    packed = with_packed_rows(routine)
    places = [torch.tensor(some, dtype=torch.int64) for some in rows] if rows else [None, None]
    inputs = [torch.randn(len(rows[0]) if rows else 6, 4).double(), torch.randn(shape).double(), *places]
    assert_same(*(to_function(each, torch.device("cpu"))(list(inputs)) for each in (packed, routine)))
    assert sum(node.op in (put_rows, put_results) for node in packed.nodes) == puts

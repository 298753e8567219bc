import pytest
import torch

import shardwright as sw
from shardwright.backend.codegen import to_fx
from shardwright.backend.grouping import PATIENCE, kernels
from shardwright.backend.inductor import Fuser
from shardwright.graph.ir import Node, Routine, Value, wait
from shardwright.lowering.instructions import Start
from shardwright.lowering.program import Program
from tests.lowering.test_memory import stack
from tests.support.compare import solution_for
from tests.support.models import CASES

aten = torch.ops.aten


def fused(depth):
    """Compilation itself waits for the first call."""
    solution = solution_for(stack(depth), (torch.randn(4, 6, 12).double(),), mesh=sw.Mesh(x=2), recipe={"tensor": "x"})
    program, fuser = Program(solution, 0), Fuser(torch.device("cpu"))
    routines = program.forward(program.usual), program.backward(program.usual).routine
    return [(routine.nodes, fuser.fuse(routine, {}).nodes) for routine in routines]


def test_equal_layers_are_compiled_once():
    def distinct(depth):
        return len({node.op for _, nodes in fused(depth) for node in nodes if node.op.__name__ == "fused"})

    assert 0 < distinct(4) == distinct(9)


@pytest.mark.slow
def test_ranks_with_ragged_shards_compile_the_same_groups_and_leave_out_the_smallest(monkeypatch):
    monkeypatch.setattr(Fuser, "_fused", lambda self, piece: Node(print, (), {}, piece.outputs, piece.nodes[-1].module))
    model, batch = CASES["llama"].build(), CASES["llama"].batch(0, 3, 200)
    solution = solution_for(model, (), batch, mesh=sw.Mesh(x=2), recipe={"data": "x"})

    def compiled(rank, is_weighed=True):
        program = Program(solution, rank)
        seconds = program.light_seconds(program.usual) if is_weighed else {}
        nodes = Fuser(torch.device("cpu")).fuse(program.forward(program.usual), seconds).nodes
        return [node.module for node in nodes if node.op is print]

    assert compiled(0) == compiled(1)
    assert 0 < len(compiled(0)) < len(compiled(0, is_weighed=False))


@pytest.mark.slow
def test_an_input_that_inductor_passes_through_is_not_overwritten():
    x = Value((4, 4), torch.float32)
    zeros = square(aten.zeros_like.default, x)
    same = square(aten.add.Tensor, x, zeros)
    product = square(aten.mm.default, same, same)
    total = square(aten.add.Tensor, same, product)
    routine = Fuser(torch.device("cpu")).fuse(Routine([x], [zeros, same, product, total], [total.result]), {})
    assert [node.op for node in routine.nodes[1:]] == [aten.mm.default, aten.add_.Tensor]
    given = torch.ones(4, 4)
    assert to_fx(routine, torch.device("cpu"))(given)[0].equal(torch.full((4, 4), 5.0))
    assert given.equal(torch.ones(4, 4))


def test_collectives_keep_their_order():
    for before, after in fused(3):
        collectives = [[n for n in nodes if isinstance(n.op, Start) or n.op is wait] for nodes in (before, after)]
        assert collectives[0] == collectives[1] != []
        assert len(after) < len(before)


def square(op, *operands):
    return Node(op, [x.result if isinstance(x, Node) else x for x in operands], {}, [Value((4, 4), torch.float32)])


def test_operators_fuse_across_a_product_that_does_not_read_them():
    x = Value((4, 4), torch.float32)
    gate = square(aten.silu.default, x)
    up = square(aten.mm.default, x, x)
    both = square(aten.mul.Tensor, gate, up)
    turned = square(aten.t.default, both)
    down = square(aten.mm.default, turned, x)
    assert list(kernels([gate, up, both, turned, down])) == [[up], [gate, both], [turned], [down]]


def test_an_operator_that_nothing_reads_does_not_hold_its_operand_for_long():
    x = Value((4, 4), torch.float32)
    idle, products = square(aten.neg.default, x), [square(aten.mm.default, x, x) for _ in range(2 * PATIENCE)]
    assert list(kernels([idle, *products])).index([idle]) == PATIENCE


def test_an_embeddings_gradient_is_left_to_pytorchs_kernel():
    x = Value((4, 4), torch.float32)
    before = square(aten.neg.default, x)
    gradient = square(aten.embedding_dense_backward.default, before, Value((4,), torch.int64), 4, -1, False)
    after = square(aten.neg.default, gradient)
    assert list(kernels([before, gradient, after])) == [[before], [gradient], [after]]

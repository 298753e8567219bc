import functools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from shardwright import Mesh, ShardwrightError, ops
from tests.ops.launch import shard
from tests.ops.reference import result_and_gradients
from tests.ops.test_summa import FORMS, WHOLE, operands
from tests.support.simulated import simulate

AXES = ("depth", "row", "col")
PROBLEMS = [((12,), (6, 12)), ((13, 2), (7, 5)), ((2,), (2, 1))]  # an activation's leading dimensions, and (K, N)
TOLERANCES = {torch.float64: 1e-11, torch.float32: 1e-5, torch.bfloat16: 0.1}


def on_simulated_mesh(shape, check, names=AXES):
    def run(rank, group_of):
        check(SimpleNamespace(mesh_dim_names=names, get_group=lambda axis: group_of((axis,))))

    simulate(Mesh(**dict(zip(names, shape, strict=True))), run)


def check_form(mesh, form, leading, sizes, dtype=torch.float64):
    """Each depth layer has rows of its own, so a missing sum over depth shows."""
    depth, row, col = map(mesh.get_group, AXES)

    def weight(x):
        return shard(shard(x, 0, row), -1, col)

    def activation(x):
        return weight(shard(x, 0, depth))

    cut_b, cut_result = (activation, weight) if form == "ATB" else (weight, activation)
    a, b, grad = operands(form, leading, sizes, dtype)
    result, grad_a, grad_b = result_and_gradients(WHOLE[form], [a.double(), b.double()], grad.double())
    product = functools.partial(ops.matmul_2p5d, device_mesh=mesh, form=form)
    actual = result_and_gradients(product, [activation(a), cut_b(b)], cut_result(grad))
    expected = [x.to(dtype) for x in (cut_result(result), activation(grad_a), cut_b(grad_b))]
    torch.testing.assert_close(actual, expected, rtol=TOLERANCES[dtype] / 5, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 3, 3), (3, 2, 2), (2, 1, 3)])
@pytest.mark.parametrize(("leading", "sizes"), PROBLEMS)
def test_matches_matmul_on_simulated_ranks(shape, form, leading, sizes):
    on_simulated_mesh(shape, lambda mesh: check_form(mesh, form, leading, sizes))


def check_on_real_mesh(shape, names):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for form in FORMS:
        for problem in PROBLEMS:
            check_form(mesh, form, *problem)
        for dtype in (torch.float32, torch.bfloat16):
            check_form(mesh, form, *PROBLEMS[1], dtype)
    with pytest.raises(ShardwrightError, match="row 1, col 1"):
        last = mesh.get_local_rank("row") and mesh.get_local_rank("col")
        ops.matmul_2p5d(torch.zeros(2, 2), torch.zeros(2 + last, 2), mesh)


@pytest.mark.parametrize(
    ("shape", "names"), [((1, 2, 2), AXES), ((2, 2, 2), AXES), ((2, 2, 1, 2), ("col", "dp", "depth", "row"))]
)
def test_matches_matmul_on_real_ranks(ranks, shape, names):
    ranks(math.prod(shape)).run(check_on_real_mesh, shape, names)


A = torch.zeros(2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda last: (A, A, "BA"), "Use 'AB' or 'ABT' or 'ATB'"),
        (lambda last: (A, A, "ABT" if last else "AB"), "`form` is AB on rank 0 .* ABT on rank 7"),
        (lambda last: (A, A.double(), "AB"), "of one dtype"),
        (lambda last: (A, A[None], "AB"), "and a matrix"),
        (lambda last: (A[0], A, "AB"), "at least two dimensions"),
        (lambda last: (torch.zeros(2, 3), A, "AB"), r"a whole weight of \[4, 4\] needs \[2, 2\] and \[2, 2\]"),
        (lambda last: (A[last:], A, "AB"), "at depth 1, row 1, col 1"),
        (lambda last: (A, A[:, last:], "ABT"), "at depth 1, row 1, col 1"),
        (lambda last: (A, A[1:], "ATB"), "at depth 0, row 0, col 0"),
    ],
)
def test_bad_blocks_are_refused_on_every_rank(arguments, message):
    def check(mesh):
        a, b, form = arguments(min(mesh.get_group(axis).index for axis in AXES))
        with pytest.raises(ShardwrightError, match=message):
            ops.matmul_2p5d(a, b, mesh, form)

    on_simulated_mesh((2, 2, 2), check)


def test_a_mesh_without_the_named_dimensions_is_refused():
    with pytest.raises(ShardwrightError, match="named depth, row and col"):
        on_simulated_mesh((2, 2), lambda mesh: ops.matmul_2p5d(A, A, mesh), names=("dp", "tp"))

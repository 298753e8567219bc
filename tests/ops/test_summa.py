import functools
import weakref

import pytest
import torch

from shardwright import Mesh
from shardwright.comm import collectives
from shardwright.comm.pending import recording
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops.summa import summa, summa_traffic
from tests.ops.reference import assert_exact, leaf, randn, result_and_gradients
from tests.ops.timeline import timeline
from tests.support.simulated import simulate

FORMS = ["AB", "ABT", "ATB"]
WHOLE = {
    "AB": lambda a, b: a @ b,
    "ABT": lambda a, b: a @ b.T,
    "ATB": lambda a, b: a.flatten(0, -2).T @ b.flatten(0, -2),
}


def on_grid(rows, cols, fn):
    return simulate(Mesh(row=rows, col=cols), lambda rank, group_of: fn(group_of(("row",)), group_of(("col",))))


def operands(form, leading, sizes, dtype=torch.float64):
    """The two operands, and a gradient for the result."""
    k, n = sizes
    x, w, y = (randn(*shape, seed=i, dtype=dtype) for i, shape in enumerate([(*leading, k), (k, n), (*leading, n)]))
    return {"AB": (x, w, y), "ABT": (y, w, x), "ATB": (x, y, w)}[form]


def block(x, row, col):
    for dim, group in ((0, row), (-1, col)):
        x = x.split(chunk_sizes(x.shape[dim], group.size), dim)[group.index]
    return x


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("grid", [(1, 1), (2, 2), (3, 3), (2, 3), (4, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize(("leading", "sizes"), [((6,), (12, 6)), ((5, 2, 3), (7, 5)), ((1,), (2, 1)), ((3,), (0, 3))])
def test_matches_the_whole_product(form, grid, leading, sizes):
    a, b, grad = operands(form, leading, sizes)
    expected = result_and_gradients(WHOLE[form], [a, b], grad)

    def run(row, col):
        product = functools.partial(summa, form=form, row=row, col=col, sizes=sizes)
        actual = result_and_gradients(product, [block(a, row, col), block(b, row, col)], block(grad, row, col))
        assert_exact(actual, [block(x, row, col) for x in expected])

    on_grid(*grid, run)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("grid", [(3, 3), (2, 3), (1, 2)])
@pytest.mark.parametrize("needs_grad", [(True, True), (True, False), (False, True)])
def test_traffic_is_what_is_sent(form, grid, needs_grad):
    a, b, _ = operands(form, (5,), (7, 4), torch.float32)

    def run(row, col):
        mine = [leaf(block(x, row, col)).requires_grad_(needed) for x, needed in zip((a, b), needs_grad, strict=True)]
        with recording() as forward:
            out = summa(*mine, form, row, col, (7, 4))
        with recording() as backward:
            out.sum().backward()
        assert (forward, backward) == summa_traffic(len(mine[0]), form, 4, row, col, (7, 4), needs_grad)

    on_grid(*grid, run)


@pytest.mark.parametrize("form", FORMS)
def test_at_most_two_foreign_panels_of_an_operand_are_alive(monkeypatch, form):
    a, b, _ = operands(form, (4,), (8, 8))
    received, peaks = {}, []
    broadcast = collectives.broadcast

    def watched(group, x, shape, root):
        arriving = broadcast(group, x, shape, root)
        if root != group.index:
            received.setdefault(group, []).append(weakref.ref(arriving._pending._finish()[0]))
            peaks.append(sum(panel() is not None for panel in received[group]))
        return arriving

    monkeypatch.setattr(collectives, "broadcast", watched)
    on_grid(4, 4, lambda row, col: summa(block(a, row, col), block(b, row, col), form, row, col, (8, 8)))
    assert max(peaks) == 2


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("AB", "start0 start1 wait0 wait1 start2 start3 mm wait2 wait3 start4 start5 mm wait4 wait5 mm"),
        # 0, 1 and 3 are broadcasts; 2, 4 and 5 are sums.
        ("ABT", "start0 wait0 start1 mm start2 wait1 start3 mm wait2 start4 wait3 mm wait4 start5 wait5"),
        ("ATB", "start0 wait0 start1 mm start2 wait1 start3 mm wait2 start4 wait3 mm wait4 start5 wait5"),
    ],
)
def test_the_next_panel_travels_while_this_one_is_multiplied(form, expected):
    a, b, _ = operands(form, (6,), (6, 6))

    def run(row, col):
        with timeline(row, col) as events:
            summa(block(a, row, col), block(b, row, col), form, row, col, (6, 6))
        assert " ".join(events) == expected

    on_grid(3, 3, run)

import pytest
import torch

import shardwright as sw
from shardwright.comm.pending import recording
from shardwright.ops.panels import Panels, gather_then_multiply, multiply_then_scatter
from tests.ops.timeline import timeline
from tests.support.simulated import simulate

SIZES = [3, 2, 0]


def run(multiply, needs_grad, rank, group_of):
    """The events and the traffic of each phase, and the traffic declared for a gather and for a scatter."""
    group = group_of(("x",))
    panels, rows = Panels(group, 1, SIZES), SIZES[rank] if multiply is gather_then_multiply else sum(SIZES)
    x, weight = torch.randn(2, rows, 4, requires_grad=needs_grad[0]), torch.randn(4, 4, requires_grad=needs_grad[1])
    with recording() as forward, timeline(group) as events:
        y = multiply(x, weight, panels)
    with recording() as backward:
        y.backward(torch.randn_like(y))
    return events, forward, backward, *panels.traffic(x.shape, 4)


@pytest.mark.parametrize("needs_grad", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("multiply", [gather_then_multiply, multiply_then_scatter])
def test_what_is_sent_is_what_was_declared(multiply, needs_grad):
    for _, forward, backward, gather, scatter in simulate(sw.Mesh(x=3), lambda *a: run(multiply, needs_grad, *a)):
        if multiply is gather_then_multiply:
            assert (forward, backward) == (gather, scatter * needs_grad[0] + gather * needs_grad[1])
        else:
            assert (forward, backward) == (scatter, gather)


@pytest.mark.parametrize(
    ("multiply", "order"),
    [
        (gather_then_multiply, "start0 mm wait0 start1 mm wait1 mm"),
        (multiply_then_scatter, "mm start0 mm wait0 start1 mm wait1"),
    ],
)
def test_every_panel_travels_under_a_product(multiply, order):
    for events, *_ in simulate(sw.Mesh(x=3), lambda *a: run(multiply, (True, True), *a)):
        assert events == order.split()

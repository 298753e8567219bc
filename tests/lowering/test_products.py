import itertools

import pytest
import torch

from shardwright import torch_private
from shardwright.backend.codegen import to_fx
from shardwright.backend.inductor import Fuser
from shardwright.backend.onednn import onednn_mm, orders_for_onednn
from shardwright.graph.ir import Node, Routine, Value

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """The operands that oneDNN was given."""
    operands, linear = [], torch_private.onednn_linear
    monkeypatch.setattr(torch_private, "onednn_linear", lambda x, w: operands.append((x, w)) or linear(x, w))
    return operands


def forms(rows, columns):
    wide, tall = torch.randn(rows, 2 * columns), torch.randn(columns, rows)
    return tall.T.contiguous(), tall.T, wide[:, 1 : columns + 1], wide[:, ::2], wide[:1, :columns].expand(rows, -1)


@pytest.mark.parametrize("sizes", [(150, 200, 170), (600, 400, 20), (2100, 2000, 1), (1, 2000, 2100), (2100, 1, 2000)])
def test_operands_of_any_strides_reach_onednn_without_gaps(sizes, calls):
    rows, inner, columns = sizes
    for a, b in itertools.product(forms(rows, inner), forms(inner, columns)):
        product = onednn_mm(a, b)
        assert product.is_contiguous()
        torch.testing.assert_close(product, a @ b, atol=1e-3, rtol=1e-4)
    assert len(calls) == 25
    assert all(x.is_contiguous() and (w.is_contiguous() or w.T.is_contiguous()) for x, w in calls)


def test_an_operand_stored_by_columns_reaches_onednn_so(calls):
    for a, b in itertools.product(forms(600, 400), (torch.randn(20, 400).T, torch.randn(20, 800)[:, :400].T)):
        torch.testing.assert_close(onednn_mm(a, b), a @ b, atol=1e-3, rtol=1e-4)
    assert [w.is_contiguous() for _, w in calls] == [True] * 10


def test_a_wide_gradient_is_not_copied_to_transpose_it(calls):
    gradient, x = torch.randn(400, 600), torch.randn(400, 20)
    onednn_mm(gradient.T, x)
    assert [w.data_ptr() for _, w in calls] == [gradient.data_ptr()]


@pytest.mark.parametrize("orders", [(), ("rows",), ("columns",), ("columns", "rows")])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 256), (torch.float64, 256), (torch.float32, 8)])
def test_onednn_takes_only_large_products_in_float32_of_the_chosen_orders(dtype, size, orders, calls):
    x, y = (Value((size, size), dtype) for _ in range(2))
    routine = Routine([x], [Node(torch.ops.aten.mm.default, (x, x), {}, [y])], [y])
    multiply, ones = to_fx(Fuser(CPU, orders).fuse(routine, {}), CPU), torch.ones(x.shape, dtype=dtype)
    for order, operand in (("rows", ones), ("columns", ones.T)):
        calls.clear()
        assert multiply(operand)[0].eq(size).all()
        assert len(calls) == (order in orders and (dtype, size) == (torch.float32, 256))


@pytest.mark.parametrize(("speed", "orders"), [(0.9, ()), (1.0, ("columns", "rows")), (2.0, ("columns", "rows"))])
def test_onednn_is_chosen_unless_it_measures_slower(speed, orders, monkeypatch):
    clock = itertools.cycle([speed, 1.0])  # the stock kernel's seconds, and then oneDNN's
    monkeypatch.setattr("timeit.timeit", lambda *args, **kwargs: next(clock))
    assert orders_for_onednn.__wrapped__(CPU) == orders

"""The order of starts, products and waits that the one general scheduler gives."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.inductor import Fuser
from shardwright.cost.specs import Device, Link
from shardwright.graph.ir import Routine, wait
from shardwright.lowering.instructions import Start
from shardwright.lowering.program import Program
from shardwright.ops.rms_norm import rms_norm_backward
from shardwright.torch_private import fused_rms_norm
from tests.lowering.blocks import Block
from tests.support.compare import solution_for

pytestmark = pytest.mark.slow
aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.linear.default, aten.bmm.default, aten.matmul.default
NORMS = fused_rms_norm, rms_norm_backward


@functools.cache
def program(style, qk_norm, bandwidth):
    cluster = sw.Cluster(1, 2, Device(1e11, 1 << 40, 1e11), Link(bandwidth, 1e-5))
    with torch.device("meta"):
        model = nn.Sequential(Block(8, 8, 64, qk_norm=qk_norm), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
        x = torch.empty(1, 2048, 512, requires_grad=True)
    return Program(solution_for(model, (x,), mesh=sw.Mesh(x=2), recipe={style: "x"}, cluster=cluster), 0)


def events(nodes, kind):
    """Products by module, attention, and the collectives of one kind, numbered as they start."""
    found, numbers = [], {}
    for node in nodes:
        if isinstance(node.op, Start) and node.op.kind == kind:
            found.append(f"start{numbers.setdefault(node.results[-1], len(numbers))}")
        elif node.op is wait and node.operands[0] in numbers:
            found.append(f"wait{numbers[node.operands[0]]}")
        elif node.op in PRODUCTS:
            found.append(node.module)
        elif getattr(node.op, "__name__", "") in ("attention", "differentiate"):
            found.append("attend")
    return found


def phases(program):
    return program.forward(program.usual), program.backward(program.usual).routine


def covered(order):
    """For each collective, whether a product runs between its start and its wait."""
    spans = [order[order.index(e) : order.index(e.replace("start", "wait"))] for e in order if e.startswith("start")]
    return [any(not event.startswith(("start", "wait")) for event in span) for span in spans]


@pytest.mark.parametrize("bandwidth", [2e8, 1e10])
@pytest.mark.parametrize("qk_norm", ["head", "across"])
def test_ulysses_starts_each_exchange_after_its_projection_and_only_then_waits(qk_norm, bandwidth):
    order = events(phases(program("ulysses", qk_norm, bandwidth))[0].nodes, "all_to_all")
    assert order[:6] == ["0.q", "start0", "0.k", "start1", "0.v", "start2"]
    assert sorted(order[6:9]) == ["wait0", "wait1", "wait2"]
    assert order[9:13] == ["attend", "start3", "wait3", "0.out"]


@pytest.mark.parametrize("qk_norm", ["head", "across"])
def test_every_exchange_of_backward_runs_under_a_product(qk_norm):
    order = events(phases(program("ulysses", qk_norm, 1e9))[1].nodes, "all_to_all")
    assert covered(order) == [True] * 4, order
    assert order[order.index("0.out") + 1] == "start0", "the input's gradient sets out before the weight's is computed"


def test_a_tensor_parallel_plan_gains_from_the_same_scheduler():
    tasks = program("tensor", "head", 1e9).backward((0,)).tasks
    sums = [t for t in tasks if t.role == "start" and "reduce" in t.traffic[0].kind and t.buffer_bytes > 1 << 20]
    assert sums
    for start in sums:
        end = next(index for index, task in enumerate(tasks) if task.role == "wait" and task.needs == [start])
        assert any(task.role == "heavy" for task in tasks[tasks.index(start) : end])


def test_the_order_survives_the_cut_into_compiled_pieces(monkeypatch):
    monkeypatch.setattr(Fuser, "_fused", lambda self, piece: SimpleNamespace(op=piece))
    for routine in phases(program("ulysses", "across", 1e9)):
        fused = Fuser(torch.device("cpu")).fuse(routine, {}).nodes
        pieces = [getattr(node.op, "nodes", [node]) for node in fused]
        assert any(node.op in NORMS for node in routine.nodes)
        eager = {node.op for node in fused if not isinstance(node.op, Routine)}
        assert eager.isdisjoint(NORMS) and not eager.isdisjoint(PRODUCTS)
        assert not any(node.op is wait for piece in pieces if len(piece) > 1 for node in piece)
        assert events([node for piece in pieces for node in piece], "all_to_all") == events(routine.nodes, "all_to_all")

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.comm.pending import recording
from shardwright.lowering.instructions import Start
from shardwright.lowering.program import Program
from tests.lowering.test_memory import stack
from tests.runtime.small import assert_same, gradients, parallel
from tests.support.compare import run_simulated, run_whole, shard_of, solution_for, tensors_in
from tests.support.models import CASES


def operand_types(nodes, wanted):
    return {operand.dtype for node in nodes if wanted(node) for operand in node.operands}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "dit", "resnet"])
def test_bf16_computes_and_gathers_in_bf16_and_sums_in_float32(name):
    torch.manual_seed(0)
    model, batch, mesh = CASES[name].build().float(), CASES[name].batch(1, 4, 12), sw.Mesh(dp=2)
    solution = solution_for(model, (), batch, mesh=mesh, recipe={"fsdp": "dp"}, precision="bf16")
    program = Program(solution, 0)
    nodes = [*program.forward(program.usual).nodes, *program.backward(program.usual).routine.nodes]

    def moves_weights(kind):
        return lambda node: isinstance(node.op, Start) and node.op.for_weights and node.op.kind == kind

    assert operand_types(nodes, lambda node: node.op is torch.ops.aten.mm.default) == {torch.bfloat16}
    assert operand_types(nodes, moves_weights("all_gather")) == {torch.bfloat16}
    assert operand_types(nodes, moves_weights("reduce_scatter")) == {torch.bfloat16}

    outputs, _, _, _ = run_whole(model, (), batch)
    tensors_in(model(**batch))[0].backward()
    seeds = [torch.ones(()), *[None] * len(outputs[1:])]
    (loss, *_), found, _ = run_simulated(solution, model, (), batch, seeds)[0]
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, outputs[0].detach(), rtol=0.02, atol=0)
    assert {grad.dtype for grad in found.values()} == {torch.float32}
    exact = [shard_of(model.get_parameter(v.name).grad, solution.layout(v), mesh, 0).flatten() for v in found]
    similarity = torch.cosine_similarity(torch.cat([grad.flatten() for grad in found.values()]), torch.cat(exact), 0)
    assert similarity > 0.97


def compare_autocast(calls):
    """With DDP's way: each rank's gradient is rounded to bf16, and the sum of those is not."""
    torch.manual_seed(0)
    plain = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(3)))
    x = torch.randn(calls, 4, 96, generator=torch.Generator().manual_seed(dist.get_rank()))
    with torch.autocast("cpu", torch.bfloat16):
        model = parallel(copy.deepcopy(plain), {"input": x[0]}, batch="local")
    with recording() as sent:
        for each, number in itertools.product((model, plain), range(calls)):
            with model.no_sync() if number < calls - 1 else contextlib.nullcontext():
                with torch.autocast("cpu", torch.bfloat16):
                    loss = each(input=x[number]).float().square().sum()
                loss.backward()
    for parameter in plain.parameters():
        dist.all_reduce(parameter.grad.div_(2))
    assert_same(gradients(model), gradients(plain), 1e-6)
    return sum(traffic.bytes for traffic in sent if traffic.kind == "reduce_scatter")


def test_autocast_sends_terms_in_bf16_unless_it_has_added_some_up(ranks):
    assert 0 < 2 * ranks(2).run(compare_autocast, 1)[0] == ranks(2).run(compare_autocast, 3)[0]


def test_recomputed_blocks_cast_their_weights_again():
    model, inputs = stack(2).float(), (torch.randn(4, 12),)
    results = []
    for recompute in ("none", "full"):
        solution = solution_for(
            model, inputs, mesh=sw.Mesh(x=2), recipe={"data": "x"}, precision="bf16", recompute=recompute
        )
        (_, found, _), _ = run_simulated(solution, model, inputs, {}, [torch.linspace(-1, 1, 48).view(4, 12)])
        results.append({value.name: grad for value, grad in found.items()})
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_unknown_precision_is_refused():
    with pytest.raises(sw.ShardwrightError, match="Pass 'bf16'"):
        sw.plan(nn.Linear(2, 2), (torch.ones(2),), precision="fp8")

import dataclasses

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.backend.reuse import IN_PLACE, reuse_buffers
from shardwright.lowering.policy import Policy
from shardwright.lowering.program import Program
from shardwright.prediction.steps import simulate
from tests.support.compare import (
    assert_simulated_matches,
    assert_solution_matches,
    compute_bound,
    run_simulated,
    run_whole,
    solution_for,
)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(torch.tanh(self.up(self.norm(x)))))


def stack(depth, width=12, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width, dropout) for _ in range(depth))).double()


def plan(**options):
    with torch.device("meta"):
        return sw.plan(stack(8, 64), (torch.empty(8, 64, 64).double(),), cluster=compute_bound(2), **options)


@pytest.mark.parametrize("recipe", [{"fsdp": "x"}, {"tensor": "x"}])
def test_recomputation_gives_the_same_gradients(recipe):
    inputs = (torch.randn(5, 7, 12).double(),)
    solution = assert_simulated_matches(stack(3), inputs, mesh=sw.Mesh(x=3), recipe=recipe, recompute="full")
    assert solution.policy.recomputed == {"0", "1", "2"}


def test_recomputation_draws_the_same_dropout_masks():
    model, inputs = stack(2, dropout=0.5), (torch.randn(4, 12).double(),)
    grads, results = run_whole(model, inputs, {})[1], []
    for recompute in ("none", "full"):
        solution = solution_for(model, inputs, mesh=sw.Mesh(x=2), recipe={"data": "x"}, recompute=recompute)
        (_, found, _), _ = run_simulated(solution, model, inputs, {}, grads)
        results.append({value.name: grad for value, grad in found.items()})
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_limit_is_met_by_recomputing_only_as_many_blocks_as_it_takes():
    roomy, full = plan(memory="1GiB"), plan(memory="1GiB", recompute="full")
    limit = (roomy.peak_bytes + full.peak_bytes) // 2
    fitted = plan(memory=limit)
    assert full.peak_bytes < fitted.peak_bytes <= limit < roomy.peak_bytes
    assert plan(memory=roomy.peak_bytes).step_seconds == roomy.step_seconds
    assert roomy.step_seconds < fitted.step_seconds < full.step_seconds


@pytest.mark.slow
def test_when_nothing_fits_the_refusal_gives_a_memory_that_does():
    with pytest.raises(sw.ShardwrightError, match=r"No plan fits in 1,000 bytes.* needs ([\d,]+) bytes") as caught:
        plan(memory=1000)
    least = int(str(caught.value).split("needs ")[1].split()[0].replace(",", ""))
    assert plan(memory=least).peak_bytes <= least


def test_a_buffer_is_reused_only_when_nothing_else_reads_it():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            view = y[:, :2]
            return (y + 1) * 2, view - 3, (x + 1).expand(2, -1, -1) * y

    model, inputs = Model(4, 4).double(), (torch.randn(3, 4).double(),)
    original = inputs[0].clone()
    program = Program(assert_simulated_matches(model, inputs, mesh=sw.Mesh(x=1)), 0)
    reused = [node for node in reuse_buffers(program.forward(program.usual)).nodes if node.op in IN_PLACE.values()]
    assert len(reused) == 2  # the bias, and the doubling
    assert torch.equal(inputs[0], original)


def test_recomputing_gathers_no_weight_again_that_the_plan_keeps():
    model, x = stack(2, 16), torch.randn(4, 3, 16, dtype=torch.float64)
    options = {"mesh": sw.Mesh(x=2), "recipe": {"fsdp": "x"}, "recompute": "full"}
    solution = dataclasses.replace(solution_for(model, (x,), **options), policy=Policy())
    assert {c.kind for c in simulate(solution).figures.collectives if c.phase == "backward"} == {"reduce_scatter"}
    assert_solution_matches(solution, model, (x,))

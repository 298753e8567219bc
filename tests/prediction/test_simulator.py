"""One simulator's figures, timeline and memory curve agree with each other, whatever the schedule."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import shardwright as sw
from shardwright.lowering.policy import ACTIVATIONS, GRADIENTS, PARAMETERS, STATE, Offload, Policy
from shardwright.pipeline.schedules import Action
from shardwright.prediction.simulator import Collective, Cost, Simulation, Stage
from shardwright.prediction.state import State
from shardwright.prediction.steps import simulate
from tests.pipeline.small import PIPELINE, batch, deep
from tests.support.compare import solution_for

FSDP = {"mesh": sw.Mesh(dp=2), "recipe": {"fsdp": "dp"}}
STAGES = {"mesh": sw.Mesh(pp=2), "micro_batches": 4, **PIPELINE}


def solved(**options):
    return solution_for(deep(), (), batch(rows=32, length=32), **options)


def offloaded():
    return replace(solved(**FSDP), policy=Policy(True, offload=Offload((), (STATE, GRADIENTS, ACTIVATIONS), "folder")))


def staged(zero_bubble):
    solution = solved(**STAGES)
    return replace(solution, staging=replace(solution.staging, zero_bubble=zero_bubble))


SOLUTIONS = {
    "ordinary": lambda: solved(**FSDP),
    "accumulating": lambda: solved(memory="1GB", micro_batches=1, **FSDP),
    "recomputed": lambda: solved(recompute="full", **FSDP),
    "offloaded": offloaded,
    "micro-batches": lambda: solved(micro_batches=2, **FSDP),
    "stages": lambda: staged(False),
    "zero bubble": lambda: staged(True),
}


@pytest.mark.parametrize("name", SOLUTIONS)
def test_the_timeline_and_the_curve_show_the_figures(name):
    simulation = simulate(SOLUTIONS[name]())
    seconds, memory, *_ = simulation.figures
    assert max(count for _, count in simulation.memory_curve()) == sum(memory.values())
    assert min(memory.values()) >= 0

    spans = [span for span in simulation.timeline() if not span.axes]
    assert all(first.end <= second.start + 1e-12 for first, second in pairwise(spans))
    assert spans[-1].end <= simulation.end * (1 + 1e-9) <= sum(seconds.values())
    assert 0.5 * seconds["compute"] < sum(span.task.seconds for span in spans) <= seconds["compute"] * (1 + 1e-9)


def test_a_schedule_that_can_be_worked_out_by_hand():
    solution = solution_for(torch.nn.Linear(1, 1).requires_grad_(False), (torch.ones(1),), mesh=sw.Mesh(x=1))
    message = Collective("forward", "send", ("x",), 1, "", 0.5)
    forward, backward = Cost(1.0, peak=120, leaves=100), Cost(2.0, peak=150, kinds={GRADIENTS: 30})
    first = {Action("forward", 0, n): forward._replace(messages=[message]) for n in range(2)}
    first |= {Action("backward", 0, n): backward for n in range(2)}
    last = {Action(kind, 1, n): cost for n in range(2) for kind, cost in (("forward", forward), ("backward", backward))}
    stages = [Stage(State(solution, [], ()), [actions]) for actions in (first, last)]
    simulation = Simulation(solution, stages, solution.layout, None)

    assert [[run.start for run in runs] for runs in simulation.runs] == [[0, 1, 4.5, 7.5], [1.5, 2.5, 4.5, 5.5]]
    assert simulation.figures.seconds == {"compute": 6, "exposed communication": 0, "optimizer": 0, "bubble": 3.5}
    # The first stage's first backward runs beside the other micro-batch's activations, and both messages.
    peaks = [(memory[PARAMETERS], memory[GRADIENTS], memory[ACTIVATIONS]) for memory in simulation.memories]
    assert peaks == [(0, 30, 120 + 100 + 2), (0, 30, 120)]

"""A chunk's backward, which adds its weights' gradients to the step's sums, and may leave those for later."""

from typing import NamedTuple

import torch

from shardwright.graph.ir import Node, Value
from shardwright.lowering.accumulation import Additions
from shardwright.lowering.program import BackwardPhase, Program
from shardwright.lowering.tasks import Task


class SplitBackward(NamedTuple):
    for_inputs: list[Node]
    for_weights: list[Node]  # which no other stage waits for
    gradients: dict[Value, Value]  # of the sources that are no weights
    sums: dict[Value, Value]  # that both read and add to, by weight
    delayed: set[Task]


def split_backward(
    program: Program, phase: BackwardPhase, types: dict[Value, torch.dtype], zero_bubble: bool
) -> SplitBackward:
    """`types` has each weight's sum's. It goes by tasks, so that all of a stage's ranks cut at the same places."""
    delayed: set[Task] = set()
    for task in phase.tasks if zero_bubble else ():
        if (task.role == "heavy" and task.for_weights) or not delayed.isdisjoint(task.needs):
            delayed.add(task)
    late = {node for task in delayed for node in task.nodes}
    nodes = [node for task in phase.tasks for node in task.nodes]
    flowing = {leaf: end for leaf, end in zip(phase.leaves, phase.routine.outputs, strict=True) if leaf not in types}
    nodes += [node for node in phase.routine.nodes[len(nodes) :] if node.result in flowing.values()]
    additions = Additions(nodes)
    sums = {
        leaf: Value(program.rank.given[leaf].shape, types[leaf], name="sum") for leaf in phase.leaves if leaf in types
    }
    for leaf, total in sums.items():
        additions.add(total, phase.taps[leaf][-1].value)
    for_inputs = [new for node in nodes if node not in late for new in additions.becomes[node]]
    for_weights = [new for node in nodes if node in late for new in additions.becomes[node]]
    return SplitBackward([*additions.first, *for_inputs], for_weights, flowing, sums, delayed)

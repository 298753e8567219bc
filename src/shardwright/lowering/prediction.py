"""Predictions for one step, read off the busiest rank's scheduled program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.backend.reuse import reuse_buffers
from shardwright.comm.pending import CollectiveKind
from shardwright.cost.update import MOMENTS, temporary_bytes
from shardwright.graph.ir import Node, Value
from shardwright.graph.model import parameter
from shardwright.lowering.accumulation import NONE, accumulating
from shardwright.lowering.liveness import liveness
from shardwright.lowering.program import Program
from shardwright.lowering.tasks import Task

Phase = Literal["forward", "backward"]
RESTING = ("parameters", "optimizer state", "buffers and inputs")
EARLIER = "earlier gradients"


@dataclass(frozen=True)
class Collective:
    phase: Phase
    kind: CollectiveKind
    axes: tuple[str, ...]
    bytes: int  # that the busiest rank sends
    module: str
    seconds: float


class Figures(NamedTuple):
    seconds: dict[str, float]  # by kind; they add up to the step
    memory: dict[str, int]  # by kind, at the peak
    collectives: list[Collective]


class Span(NamedTuple):
    phase: Phase
    task: Task
    axes: tuple[str, ...]  # whose links are busy; none for the device itself, which idles in a wait
    start: float
    end: float


def collectives_of(program: Program) -> list[Collective]:
    prices = program.solution.prices
    return [
        Collective(phase, traffic.kind, traffic.group.axes, traffic.bytes, task.module, prices.transfer(traffic))
        for phase, tasks in _phases(program).items()
        for task in tasks
        for traffic in task.traffic
    ]


def figures(program: Program) -> Figures:
    phases = _phases(program)
    tasks = [*phases["forward"], *phases["backward"]]
    computing = sum(task.seconds for task in tasks)
    stored = [(node, strategy) for node, strategy in program.solution.strategies.items() if node.op is parameter]
    seconds = {
        "compute": computing,
        "exposed communication": max(0.0, max((span.end for span in timeline(program)), default=0.0) - computing),
        "optimizer": sum(program.rank.work(node, strategy).backward for node, strategy in stored),
    }
    return Figures(seconds, _memory(program), collectives_of(program))


def timeline(program: Program) -> list[Span]:
    """Each axis carries one transfer at a time. What its link can't overlap is taken from the device."""
    prices, clock, spans = program.solution.prices, 0.0, []
    free, arrival = [0.0] * len(prices.mesh.shape), {}
    for phase, tasks in _phases(program).items():
        for task in tasks:
            start, clock = clock, clock + task.seconds
            if task.role == "start":
                axes = prices.axes(task.traffic[0])
                leaves = max(clock, *(free[axis] for axis in axes))
                arrival[task] = leaves + task.sending
                spans.append(Span(phase, task, task.traffic[0].group.axes, leaves, arrival[task]))
                for axis in axes:
                    free[axis] = arrival[task]
                clock += task.sending * (1 - prices.link(axes).overlap)
            elif task.role == "wait":
                clock = max(clock, arrival[task.needs[0]])
            spans.append(Span(phase, task, (), start, clock))
    return spans


def memory_curve(program: Program) -> list[tuple[float, int]]:
    """Seconds into the step, and the bytes held then."""
    resting = sum(resting_bytes(program).values())
    totals = dict(zip(*held_bytes(program)[:2], strict=True))
    spans = (span for span in timeline(program) if not span.axes and span.task.nodes)
    curve = [(span.start, resting + max(totals[node] for node in span.task.nodes)) for span in spans]
    update = _while_updating(resting_bytes(program), trained_bytes(program))
    return [*curve, (max((span.end for span in timeline(program)), default=0.0), sum(update.values()))]


def or_update(memory: dict[str, int], trained: Sequence[int]) -> dict[str, int]:
    """The peak of forward and backward, or else the optimizer's step on shards of these bytes, if that is higher."""
    return max(memory, _while_updating(memory, trained), key=lambda moment: sum(moment.values()))


def _while_updating(memory: dict[str, int], trained: Sequence[int]) -> dict[str, int]:
    resting = {kind: count * (kind in RESTING) for kind, count in memory.items()}
    return resting | {"gradients": sum(trained), "optimizer temporaries": temporary_bytes(trained)}


def _phases(program: Program) -> dict[Phase, list[Task]]:
    return {"forward": program.tasks, "backward": program.backward(program.usual).tasks}


def held_bytes(program: Program) -> tuple[list[Node], list[int], dict[Value, int]]:
    """The step's nodes, with their liveness."""
    forward, phase = program.forward(program.usual), program.backward(program.usual)
    added = {leaf: len(taps) - 1 for leaf, taps in phase.taps.items() if leaf in program.rank.weights}
    backward = accumulating(phase, NONE, added, fuses=False) if program.solution.accumulates else phase.routine
    # A caller keeps only the loss until backward, where there is one.
    outputs = [forward.outputs[index] for index in program.usual or range(len(program.solution.graph.outputs))]
    as_run = [*reuse_buffers(forward).nodes, *reuse_buffers(backward).nodes]
    return [*forward.nodes, *backward.nodes], *liveness(as_run, [*outputs, *backward.outputs])


def resting_bytes(program: Program) -> dict[str, int]:
    given = program.rank.given
    stored = sum(given[value].bytes for value in set(program.solution.graph.parameters.values()))
    others = sum(value.bytes for value in given.values()) - stored
    trained = sum(trained_bytes(program))
    earlier = {EARLIER: trained} if program.solution.accumulates else {}
    return {"parameters": stored, "optimizer state": MOMENTS * trained, "buffers and inputs": others, **earlier}


def trained_bytes(program: Program) -> list[int]:
    """Of each shard that gets a gradient."""
    rank = program.rank
    return [rank.given[leaf].bytes for leaf in program.backward(program.usual).leaves if leaf in rank.weights]


def _memory(program: Program) -> dict[str, int]:
    memory = resting_bytes(program) | {"gradients": 0, "activations": 0, "gathered weights": 0}
    owners = {node: (phase, task) for phase, tasks in _phases(program).items() for task in tasks for node in task.nodes}
    nodes, totals, last_uses = held_bytes(program)
    moment = max(range(len(totals)), key=totals.__getitem__, default=0)
    for value in (v for node in nodes[: moment + 1] for v in node.results if last_uses.get(v, -1) >= moment):
        phase, task = owners.get(value.node) or ("backward", None)  # type: ignore[arg-type]
        is_gather = task and any(traffic.kind == "all_gather" for traffic in task.traffic)
        if task and task.for_weights and (is_gather or phase == "forward"):
            memory["gathered weights"] += value.bytes
        else:
            memory["gradients" if not task or task.for_weights else "activations"] += value.bytes
    return or_update(memory, trained_bytes(program))

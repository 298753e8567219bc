"""The simulator: it plays each stage's actions, for a step's figures, its timeline and its memory curve.

An ordinary step is one stage with two actions, forward and backward.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.comm.pending import CollectiveKind
from shardwright.graph.ir import Value
from shardwright.layout.layout import Layout
from shardwright.lowering.policy import ACTIVATIONS, GRADIENTS
from shardwright.lowering.solution import Solution
from shardwright.lowering.tasks import Task
from shardwright.pipeline.schedules import ONCE, SENDS_IN_FLIGHT, Action, timed
from shardwright.prediction.state import GATHERED_WEIGHTS, State

Phase = Literal["forward", "backward"]
Bytes = Mapping[str, int]  # by kind
Curve = Sequence[tuple[float, int]]  # seconds, and the bytes held from then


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
    offloaded: Mapping[str, int] = {}  # by kind, the most that lies in a tier

    @property
    def step(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


class Span(NamedTuple):
    phase: Phase
    task: Task
    axes: tuple[str, ...]  # whose links are busy; none for the device itself, which idles in a wait
    start: float
    end: float

    def after(self, seconds: float) -> "Span":
        return Span(self.phase, self.task, self.axes, self.start + seconds, self.end + seconds)


class Cost(NamedTuple):
    """Of one action, on its stage's first rank. Its bytes include what the same micro-batch left in the same chunk."""

    computing: float = 0.0
    communicating: float = 0.0  # as far as nothing hides it
    copying: float = 0.0  # to and from the tiers, likewise
    collectives: Sequence[Collective] = ()
    messages: Sequence[Collective] = ()  # to other stages, which travel after it
    peak: int = 0
    kinds: Mapping[str, int] = {}  # the part of its peak that isn't activations
    leaves: int = 0
    spans: Sequence[Span] = ()
    curve: Curve = ()

    @property
    def seconds(self) -> float:
        return self.computing + self.communicating + self.copying


class Stage(NamedTuple):
    state: State
    segments: list[dict[Action, Cost]]  # of its schedule, between which all stages meet
    throughout: Mapping[str, int] = {}  # by kind, held from its first action to its last
    parked: int = 0  # the bytes of activations that wait in a tier


class Run(NamedTuple):
    action: Action
    cost: Cost
    start: float
    end: float
    beside: int  # the bytes that other actions have left, and that messages in flight hold


class Simulation:
    def __init__(
        self, solution: Solution, stages: list[Stage], input_layout: Callable[[Value], Layout], plain: Bytes | None
    ) -> None:
        """`plain` is what plain Python holds at its peak. It then stands for what the actions do."""
        self.solution, self.stages, self.input_layout, self._plain = solution, stages, input_layout, plain
        self.runs = _played(stages)  # by stage, as are these:
        self.busy = [sum(run.cost.seconds for run in runs) for runs in self.runs]
        self.memories = list(map(self._memory, stages, self.runs))
        self.peaks = [sum(memory.values()) for memory in self.memories]
        self.busiest, self.fullest = self.busy.index(max(self.busy)), self.peaks.index(max(self.peaks))
        self.end = max(runs[-1].end for runs in self.runs)  # of backward

        costs, fullest = [run.cost for run in self.runs[self.busiest]], stages[self.fullest]
        collectives = [each for cost in costs for each in (*cost.collectives, *cost.messages)]
        sizes = fullest.state.sizes | {ACTIVATIONS: fullest.parked}
        offloaded = {kind: sizes[kind] for kind in solution.policy.offload.kinds}
        self.figures = Figures(self._seconds(costs), self.memories[self.fullest], collectives, offloaded)

    def timeline(self) -> list[Span]:
        """The busiest stage's tasks."""
        return [span.after(run.start) for run in self.runs[self.busiest] for span in run.cost.spans]

    def memory_curve(self) -> Curve:
        """The fullest stage's, up to the optimizer's step."""
        stage, runs = self.stages[self.fullest], self.runs[self.fullest]
        always = sum(stage.state.resting.values()) + sum(stage.throughout.values())
        curve = [(run.start + at, always + run.beside + count) for run in runs for at, count in run.cost.curve]
        return [*curve, (runs[-1].end, sum(stage.state.while_updating().values()))]

    def _seconds(self, costs: list[Cost]) -> dict[str, float]:
        seconds = {
            "compute": sum(cost.computing for cost in costs),
            "exposed communication": max(0.0, sum(cost.communicating for cost in costs)),
        }
        if self.solution.policy.offload.kinds:
            seconds["exposed copies"] = max(0.0, sum(cost.copying for cost in costs))
        seconds["optimizer"] = self.stages[self.busiest].state.update_seconds
        if len(self.stages) > 1:
            ends = (
                runs[-1].end + stage.state.update_seconds for stage, runs in zip(self.stages, self.runs, strict=True)
            )
            seconds["bubble"] = max(0.0, max(ends) - sum(seconds.values()))
        return seconds

    def _memory(self, stage: Stage, runs: list[Run]) -> dict[str, int]:
        """At the peak of forward and backward, or else in the optimizer's step, if that is higher."""
        working = dict.fromkeys((GRADIENTS, ACTIVATIONS, GATHERED_WEIGHTS), 0)
        if self._plain:  # with all gradients, as a running call's count has
            working |= {GRADIENTS: stage.state.gradients, **self._plain}
        else:
            _, cost, _, _, beside = max(runs, key=lambda run: run.beside + run.cost.peak)
            working[ACTIVATIONS] = beside + cost.peak - sum(cost.kinds.values())
            for kind, count in (*cost.kinds.items(), *stage.throughout.items()):
                working[kind] += count
        memory = stage.state.resting | working
        updating = dict.fromkeys(memory, 0) | stage.state.while_updating()
        return max(memory, updating, key=lambda moment: sum(moment.values()))


def in_turns(forward: Cost, backward: Cost, solution: Solution) -> dict[Action, Cost]:
    """Without stages, every call's forward runs and then every backward. The first leaves gradients to add to."""
    calls = range(solution.calls)
    adding = backward._replace(leaves=0) if calls[1:] else backward
    backwards = {call: adding if solution.accumulates or call != calls[-1] else backward for call in reversed(calls)}
    forwards = {Action("forward", 0, call): forward for call in calls}
    return forwards | {Action("backward", 0, call): cost for call, cost in backwards.items()}


def _played(stages: list[Stage]) -> list[list[Run]]:
    schedules, start = [list[tuple[Action, Cost, float, float]]() for _ in stages], 0.0
    for orders in zip(*(stage.segments for stage in stages), strict=True):
        costs = {action: cost for order in orders for action, cost in order.items()}
        seconds = {action: cost.seconds for action, cost in costs.items()}
        sending = {action: sum(each.seconds for each in cost.messages) for action, cost in costs.items()}
        intervals = timed(orders, seconds.__getitem__, sending.__getitem__, start)
        for schedule, order in zip(schedules, orders, strict=True):
            schedule += [(action, cost, *intervals[action]) for action, cost in order.items()]
        start = max(interval.end for interval in intervals.values())
    return [list(_with_held_bytes(schedule)) for schedule in schedules]


def _with_held_bytes(schedule: list[tuple[Action, Cost, float, float]]) -> Iterator[Run]:
    left, sent = dict[tuple[int, int], int](), deque[int](maxlen=SENDS_IN_FLIGHT)
    for action, cost, start, end in schedule:
        if action.micro_batch == ONCE:  # which follows a wait for all sends
            sent.clear()
        left.pop(action[1:], None)
        yield Run(action, cost, start, end, sum(left.values()) + sum(sent))
        sent += (message.bytes for message in cost.messages)
        if cost.leaves:
            left[action[1:]] = cost.leaves

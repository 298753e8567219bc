"""What a program's actions cost: their time from playing its tasks, and their memory from its nodes' liveness."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import Node, Routine, Value
from shardwright.lowering.accumulation import NONE, accumulating
from shardwright.lowering.liveness import liveness
from shardwright.lowering.offloading import Offloading, Transfer
from shardwright.lowering.policy import ACTIVATIONS, GRADIENTS, PARAMETERS
from shardwright.lowering.program import Program
from shardwright.lowering.tasks import Task
from shardwright.prediction.simulator import Collective, Cost, Curve, Phase, Span
from shardwright.prediction.state import GATHERED_WEIGHTS

PHASES: tuple[Phase, ...] = ("forward", "backward")
Copies = Mapping[Task, Sequence[tuple[bool, Transfer]]]  # that follow each task: whether it starts, or is waited for


class Profile:
    def __init__(
        self,
        program: Program,
        routines: tuple[Routine, Routine],
        outputs: Iterable[Value],
        spent: Iterable[Value] = (),
        copies: Copies = NONE,
    ) -> None:
        """Of its usual forward and backward, as these routines run them. `outputs` and `spent` are for liveness."""
        self.program, self._solution, self._copies = program, program.solution, copies
        self._tasks = _tasks(program)
        self.spans = {phase: self._timeline(phase, copies) for phase in PHASES}
        self.nodes = [node for routine in routines for node in routine.nodes]
        count = len(routines[0].nodes)
        self.places = dict(zip(PHASES, (range(count), range(count, len(self.nodes))), strict=True))
        as_run = [node for routine in routines for node in reuse_buffers(routine).nodes]
        self.totals, self.last_uses = liveness(as_run, outputs, spent)

    def cost(self, phase: Phase, places: range | None = None, others: Collection[Task] = ()) -> Cost:
        """Or of a part of it, whose nodes are in these places. The `others` are the tasks of the rest."""
        places, prices = self.places[phase] if places is None else places, self._solution.prices
        spans, tasks = _without(self.spans[phase], others), [task for task in self._tasks[phase] if task not in others]
        seconds, computing = end_of(spans), sum(task.seconds for task in tasks)
        copying = seconds - end_of(self._timeline(phase, NONE)) if self._copies else 0.0
        collectives = [
            Collective(phase, traffic.kind, traffic.group.axes, traffic.bytes, task.module, prices.transfer(traffic))
            for task in tasks
            for traffic in task.traffic
        ]
        moment = max(places, key=self.totals.__getitem__, default=None)
        return Cost(
            computing,
            seconds - computing - copying,
            copying,
            collectives,
            peak=0 if moment is None else self.totals[moment],
            kinds={} if moment is None else self._kinds(moment),
            leaves=sum(value.bytes for value in self._alive(places.stop, places.stop)),
            spans=spans,
            curve=self._curve(spans, places),
        )

    def _timeline(self, phase: Phase, copies: Copies) -> list[Span]:
        """Each axis carries one transfer at a time. What its link can't overlap is taken from the device."""
        prices, disk, clock, spans = self._solution.prices, self._solution.policy.offload.disk, 0.0, []
        free, arrival = [0.0] * len(prices.mesh.shape), {}
        host_links, done = [0.0, 0.0], dict[Node, float]()
        for task in self._tasks[phase]:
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
            for is_start, (kind, count, is_out, first) in copies.get(task, ()):
                seconds = count / prices.cluster.copy_bandwidth(kind in disk)
                if kind in disk:  # the rank's own thread makes the copy
                    clock += seconds * is_start
                elif is_start:
                    host_links[is_out] = done[first] = max(clock, host_links[is_out]) + seconds
                else:
                    clock = max(clock, done[first])
            spans.append(Span(phase, task, (), start, clock))
        return spans

    def _alive(self, made_before: int, read_from: int) -> set[Value]:
        made = (value for node in self.nodes[:made_before] for value in node.results)
        return {value for value in made if self.last_uses.get(value, -1) >= read_from}

    def _curve(self, spans: list[Span], places: range) -> Curve:
        """A node that belongs to no task, as a copy doesn't, counts with the one before."""
        starts = {node: span.start for span in spans if not span.axes for node in span.task.nodes}
        highest, start = dict[float, int](), 0.0
        for place in places:
            start = starts.get(self.nodes[place], start)
            highest[start] = max(highest.get(start, 0), self.totals[place])
        return list(highest.items())

    def _kinds(self, moment: int) -> Counter[str]:
        owners = {node: (phase, task) for phase, tasks in self._tasks.items() for task in tasks for node in task.nodes}
        kinds = Counter[str]()
        for value in self._alive(moment + 1, moment):
            if value.node not in owners:  # it has come back from a tier, or is a gradient's last copy
                kind = {PARAMETERS: GATHERED_WEIGHTS, ACTIVATIONS: ACTIVATIONS}.get(value.name, GRADIENTS)
            else:
                phase, task = owners[value.node]
                is_gathered = phase == "forward" or any(traffic.kind == "all_gather" for traffic in task.traffic)
                kind = ACTIVATIONS if not task.for_weights else GATHERED_WEIGHTS if is_gathered else GRADIENTS
            kinds[kind] += value.bytes
        del kinds[ACTIVATIONS]
        return kinds


def whole_step(program: Program) -> tuple[Profile, int]:
    """Of a program that is all of a step, with the bytes of the activations that it parks in a tier.

    Its time is that of a first call, though its memory may be that of one which adds to earlier gradients.
    """
    phase, offloading = program.backward(program.usual), Offloading(program.rank)
    forward = offloading.forward(program.forward(program.usual), phase.saved)
    backward = offloading.backward(phase.routine, phase.leaves)
    copies = _copies(program, (forward, backward), offloading.transfers) if offloading.transfers else NONE
    if program.solution.accumulates:
        added = {leaf: len(taps) - 1 for leaf, taps in phase.taps.items() if leaf in program.rank.weights}
        backward = offloading.backward(accumulating(phase, NONE, added, fuses=False), phase.leaves, added)
    # A caller keeps only the loss until backward, where there is one.
    outputs = [forward.outputs[index] for index in program.usual or range(len(program.solution.graph.outputs))]
    profile = Profile(program, (forward, backward), [*outputs, *backward.outputs], copies=copies)
    return profile, sum(offloading.stored.values())


def end_of(spans: Sequence[Span]) -> float:
    return spans[-1].end if spans else 0.0


def _tasks(program: Program) -> dict[Phase, list[Task]]:
    return {"forward": program.tasks, "backward": program.backward(program.usual).tasks}


def _copies(program: Program, routines: Iterable[Routine], transfers: Mapping[Node, Transfer]) -> Copies:
    found: dict[Task, list[tuple[bool, Transfer]]] = {}
    for routine, tasks in zip(routines, _tasks(program).values(), strict=True):
        owners, task = {node: task for task in tasks for node in task.nodes}, next(iter(tasks), None)
        for node in routine.nodes:
            if (task := owners.get(node, task)) and (transfer := transfers.get(node)):
                found.setdefault(task, []).append((node is transfer.start, transfer))
    return found


def _without(spans: list[Span], tasks: Collection[Task]) -> list[Span]:
    """The rest close up."""
    kept, dropped = [], 0.0
    for span in spans:
        if span.task not in tasks:
            kept.append(span.after(-dropped) if dropped else span)
        elif not span.axes:
            dropped += span.end - span.start
    return kept

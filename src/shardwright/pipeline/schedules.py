"""Schedules as data: what each stage does in which order, and when it sends and receives.

All messages have one order, that of a simulated run, and every stage starts its own in that order. The earliest that is
still open then waits only for work that needs earlier ones. So no schedule can deadlock, even where a send blocks the
link until it is received, as under NCCL.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from shardwright.lowering.staging import Staging

# "weights" is the part of backward that no other stage waits for. A stage does each of the last three ONCE a step.
Kind = Literal["forward", "backward", "weights", "prologue", "tail", "epilogue"]
Kinds = tuple[Kind, ...]
FORWARD: Kinds = ("forward",)
BACKWARD: Kinds = ("backward", "weights")
BOTH: Kinds = (*FORWARD, *BACKWARD)
ONCE = -1  # in place of a micro-batch, with the stage in place of a chunk
SENDS_IN_FLIGHT = 4  # beyond which the oldest is waited for, so that its tensor can be freed


class Action(NamedTuple):
    kind: Kind
    chunk: int
    micro_batch: int


class Message(NamedTuple):
    """What an action gives the same micro-batch in another chunk."""

    source: Action
    chunk: int


class Interval(NamedTuple):
    start: float
    end: float


def warm_up(stages: int, chunks: int, stage: int) -> int:
    """The forwards that a stage runs before it alternates them with backwards."""
    later = stages - 1 - stage
    return later if chunks == stages else 2 * later + chunks - stages


def order(staging: Staging, stage: int, kinds: Kinds = BOTH) -> list[Action]:
    """Micro-batches go through a stage's chunks in groups. A short last group leaves its places empty."""
    stages, own = staging.stages, range(stage, len(staging.chunks), staging.stages)
    groups = [range(first, first + stages) for first in range(0, staging.micro_batches, stages)]
    forwards = deque(
        Action("forward", chunk, micro_batch) for group in groups for chunk in own for micro_batch in group
    )
    backwards = [
        Action("backward", chunk, micro_batch) for group in groups for chunk in own[::-1] for micro_batch in group
    ]
    actions = [forwards.popleft() for _ in range(min(len(forwards), warm_up(stages, len(staging.chunks), stage)))]
    waiting = deque[Action]()
    for backward in backwards:
        actions += [forwards.popleft(), backward] if forwards else [backward]
        waiting += [backward._replace(kind="weights")] * (
            staging.zero_bubble and backward.micro_batch < staging.micro_batches
        )
        actions += [waiting.popleft()] if len(waiting) > stage else []
    return [
        action for action in (*actions, *waiting) if action.kind in kinds and action.micro_batch < staging.micro_batches
    ]


def timed(
    orders: Sequence[Collection[Action]],
    seconds: Callable[[Action], float],
    sending: Callable[[Action], float] = lambda action: 0.0,
    begin: float = 0.0,
) -> dict[Action, Interval]:
    """`sending` is how long an action's results take to arrive."""
    queues, clocks, intervals = list(map(deque, orders)), [begin] * len(orders), dict[Action, Interval]()
    everything, arrivals = {action for actions in orders for action in actions}, dict[Action, float]()
    links: dict[tuple[int, Kind], float] = {}
    while len(intervals) < len(everything):
        done = len(intervals)
        for stage, queue in enumerate(queues):
            while queue and ((need := _need(queue[0])) in intervals or need not in everything):
                action, start = queue.popleft(), max(clocks[stage], arrivals.get(need, 0.0))
                clocks[stage] = start + seconds(action)
                intervals[action], link = Interval(start, clocks[stage]), (stage, action.kind)
                arrivals[action] = links[link] = max(clocks[stage], links.get(link, 0.0)) + sending(action)
        assert len(intervals) > done, "the stages' orders wait for each other"
    return intervals


def _need(action: Action) -> Action:
    kind, chunk, micro_batch = action
    return (
        Action(kind, chunk - 1, micro_batch)
        if kind == "forward"
        else Action("backward", chunk + (kind == "backward"), micro_batch)
    )


def with_messages(
    staging: Staging, stage: int, kinds: Kinds, links: Collection[tuple[int, int]]
) -> list[Action | Message]:
    """A stage's actions, and the messages that it starts between them. `links` join the chunks that share values."""
    orders = [order(staging, each, kinds) for each in range(staging.stages)]
    intervals = timed(orders, lambda action: 1 + (action.kind == "backward" and not staging.zero_bubble))
    targets: dict[tuple[Kind, int], list[int]] = {}
    for earlier, later in sorted(links):
        targets.setdefault(("forward", earlier), []).append(later)
        targets.setdefault(("backward", later), []).append(earlier)
    times: dict[Action | Message, tuple[float, int, int]] = {}
    for action, interval in intervals.items():
        sender = action.chunk % staging.stages
        if sender == stage:  # after the receives that end while it runs, so that they travel under it
            times[action] = interval.end, sender, -1
        for chunk in targets.get(action[:2], ()):
            if (sender == stage) != (chunk % staging.stages == stage):
                times[Message(action, chunk)] = interval.end, sender, chunk
    return sorted(times, key=times.__getitem__)

"""A whole step's time and peak, estimated from the program of its folded graph."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.graph.blocks import KEPT, Run
from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph, block_of, parameter
from shardwright.lowering.policy import GRADIENTS
from shardwright.lowering.program import Program
from shardwright.lowering.solution import Solution
from shardwright.prediction.profile import Profile, end_of, whole_step
from shardwright.prediction.simulator import Bytes, Cost, Simulation, Span, Stage, in_turns
from shardwright.prediction.state import State


class Repeated(NamedTuple):
    """A period of the folded graph that stands for `more` others too."""

    before: tuple[str, ...]  # the blocks that run before it, its own, and those after it
    own: tuple[str, ...]
    after: tuple[str, ...]
    parameters: list[Value]
    more: int


def simulate_folded(
    whole: Solution, runs: Sequence[Run], graph: Graph, copies: dict[Node, Node], plain: Bytes | None = None
) -> Simulation:
    """Only the totals of its figures mean anything."""
    recomputed, repeated = set(whole.policy.recomputed), []
    for first, periods, last in runs:
        # Early blocks are recomputed first. So one period stands for those, and the other for the rest.
        states = [[name in whole.policy.recomputed for name in period.names] for period in periods]
        early = states.count(states[0]) if states[0] != states[-1] else 1
        one, other = periods[:KEPT]
        recomputed -= set(other.names)
        recomputed |= set(itertools.compress(other.names, states[-1]))
        for before, period, after, count in (
            ((first,), one, other.names, early),
            (one.names, other, (last,), len(periods) - early),
        ):
            parameters = [copies[node].result for node in period.nodes if node.op is parameter]
            repeated.append(Repeated(before, period.names, after, parameters, count - 1))
    strategies = {copies[node]: strategy for node, strategy in whole.strategies.items() if node in copies}
    policy = whole.policy._replace(recomputed=frozenset(recomputed))
    program = Program(solution := replace(whole, graph=graph, strategies=strategies, policy=policy), 0)

    left_out = (value for period in repeated for value in period.parameters * period.more)
    weights = [*dict.fromkeys(graph.parameters.values()), *left_out]
    state = State(solution, weights, program.backward(program.usual).taps)
    forward, backward = _unfolded(whole_step(program)[0], repeated, state)
    return Simulation(solution, [Stage(state, [in_turns(forward, backward, solution)])], program.input_layout, plain)


def _unfolded(profile: Profile, repeated: Sequence[Repeated], state: State) -> Iterator[Cost]:
    """A period takes from the last product of its neighbour to its own, which holds each transfer once."""
    program, solution, nodes = profile.program, profile.program.solution, profile.nodes
    positions = {node: position for position, node in enumerate(nodes)}
    # What forward leaves for backward goes with its last reader, since a buffer may be reused across blocks.
    kept = [
        (value.bytes, use, block_of(nodes[use].module))
        for position in profile.places["forward"]
        for value in nodes[position].results
        if (use := profile.last_uses.get(value, 0)) in profile.places["backward"]
    ]
    trained = program.backward(program.usual).taps
    gradients_pile_up = not solution.accumulates and GRADIENTS not in solution.policy.offload.kinds
    all_weights = sum(value.bytes for value in state.shards) or 1
    seconds = {phase: end_of(spans) for phase, spans in profile.spans.items()}
    extra = [0] * (len(nodes) + 1)  # the changes in what the periods left out would hold
    for before, own, after, parameters, more in repeated:
        share, ends = sum(value.bytes for value in parameters) / all_weights, []
        for (phase, spans), neighbour in zip(profile.spans.items(), (before, after), strict=True):
            first, last = _last_of(spans, neighbour), _last_of(spans, own)
            if first is None or last is None:
                ends.append((len(nodes), len(nodes)))
                continue
            # A bucket holds several periods' weights, so each takes its share of the copying, wherever that is done.
            rest = spans[last].end - spans[first].end - _copying_weights(spans[first + 1 : last + 1])
            links = _busiest_link(spans, range(first, last), share)
            seconds[phase] += more * max(rest + share * _copying_weights(spans), links)
            ends.append((positions[spans[first].task.nodes[-1]], positions[spans[last].task.nodes[-1]]))
        (_, stop), (reached, released) = ends
        saved = sum(size for size, use, block in kept if (block in own if block else reached < use <= released))
        gradients = sum(state.shards[value] for value in parameters if value in trained and gradients_pile_up)
        extra[stop] += more * saved
        extra[released] += more * (gradients - saved)
    totals = [total + more for total, more in zip(profile.totals, itertools.accumulate(extra), strict=False)]
    for phase, places in profile.places.items():
        held = [totals[position] for position in places] or [0]
        yield Cost(seconds[phase], peak=max(held), leaves=held[-1])


def _last_of(spans: list[Span], names: tuple[str, ...]) -> int | None:
    """The last product in these blocks that the next must wait for, or failing that their last computation."""
    found = [
        (span.task.role == "heavy", index)
        for index, span in enumerate(spans)
        if span.task.role in ("heavy", "light") and span.task.nodes and not span.task.for_weights
        if block_of(span.task.module) in names
    ]
    return max(found)[1] if found else None


def _copying_weights(spans: list[Span]) -> float:
    """The device's seconds, not the links', in starting the collectives of weights and their gradients."""
    return sum(s.task.seconds for s in spans if s.task.role == "start" and s.task.for_weights and not s.axes)


def _busiest_link(spans: list[Span], period: range, share: float) -> float:
    """Transfers that nothing waits for yet can queue up. Weights travel in buckets, so a period takes its share."""
    busy: dict[str, float] = {}
    for index, span in enumerate(spans):
        for axis in span.axes:
            busy[axis] = busy.get(axis, 0.0) + span.task.sending * (share if span.task.for_weights else index in period)
    return max(busy.values(), default=0.0)

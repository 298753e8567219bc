"""A graph's blocks, the runs in which they repeat, and the graph with those runs cut short."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph, block_of, fork, parameter

Describe = Callable[[Node], Hashable]  # equal for nodes that may be treated alike
MAX_PERIOD = 12  # blocks, as where masks or kinds of layer alternate
SMALL_PERIOD = 24  # nodes; such blocks may be best split in pairs, as a column and then a row
KEPT = 2  # periods of each run in a folded graph, so that one can be recomputed and one not


class Block(NamedTuple):
    """One structure, and the modules that repeat it."""

    names: tuple[str, ...]
    operators: int


class Period(NamedTuple):
    """The nodes from the start of one block to the start of another, with the parameters that only they read."""

    names: tuple[str, ...]
    nodes: list[Node]


class Run(NamedTuple):
    """Periods whose nodes correspond one to one, between a first block and a last."""

    first: str
    periods: list[Period]
    last: str


def blocks(graph: Graph) -> list[Block]:
    """Blocks are alike if they wire the same operators on the same shapes."""
    members: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.op is not parameter and (name := block_of(node.module)):
            members.setdefault(name, []).append(node)
    alike: dict[tuple[Hashable, ...], list[str]] = {}
    for name, nodes in members.items():
        made: dict[Value, Hashable] = {}
        structure: list[Hashable] = []
        for node in nodes:
            if node.op is fork:  # there only because of who else reads the value
                made[node.result] = made.get(node.operands[0])
                continue
            structure.append((node.op, *[(made.get(value), value.shape) for value in node.operands]))
            made.update({result: (len(structure), index) for index, result in enumerate(node.results)})
        alike.setdefault(tuple(structure), []).append(name)
    return [Block(tuple(names), len(structure)) for structure, names in alike.items() if structure]


def runs(graph: Graph, describe: Describe) -> list[Run]:
    calls = _calls(graph)
    numbers, found, start = _numbered(calls, describe), [], 1
    while start < len(calls) - 1:
        options = [(length, _repeats(numbers, start, length)) for length in range(1, MAX_PERIOD + 1)]
        length, count = max(options, key=lambda option: option[0] * (option[1] - KEPT))
        if sum(len(call.nodes) for call in calls[start : start + length]) <= SMALL_PERIOD:
            length, count = 2 * length, count // 2
        if count <= KEPT:
            start += 1
            continue
        end = start + length * count
        groups = (calls[at : at + length] for at in range(start, end, length))
        periods = [Period(tuple(c.names[0] for c in g), [node for c in g for node in c.nodes]) for g in groups]
        found.append(Run(calls[start - 1].names[0], periods, calls[end].names[0]))
        start = end + 1
    return found


def folded(graph: Graph, found: Sequence[Run]) -> tuple[Graph, dict[Node, Node]]:
    """A graph with only the first periods of each run, and its copy of each node that it keeps."""
    stand_ins = {
        node: kept
        for run in found
        for period in run.periods[KEPT:]
        for node, kept in zip(period.nodes, run.periods[KEPT - 1].nodes, strict=True)
    }
    copies: dict[Node, Node] = {}

    def copy_of(value: Value) -> Value:
        node = value.node
        return copies[stand_ins.get(node, node)].results[node.results.index(value)] if node else value

    def kept(values: dict[str, Value]) -> dict[str, Value]:
        return {name: copy_of(value) for name, value in values.items() if value.node not in stand_ins}

    for node in graph.nodes:
        if node not in stand_ins:
            copies[node] = node.copy(copy_of)
    outputs = [copy_of(output) for output in graph.outputs if output.node not in stand_ins]
    parts = {"parameters": kept(graph.parameters), "inputs": kept(graph.inputs), "updates": kept(graph.updates)}
    return replace(graph, nodes=list(copies.values()), outputs=outputs, **parts), copies  # type: ignore[arg-type]


def _calls(graph: Graph) -> list[Period]:
    """A period for each call of a block. What runs between two blocks goes with the earlier."""
    names: list[str] = []
    homes: dict[Node, int] = {}
    readers: dict[Node, set[int]] = {}
    for node in graph.nodes:
        if node.op not in (parameter, fork):
            if (name := block_of(node.module)) and names[-1:] != [name]:
                names.append(name)
            homes[node] = len(names) - 1
    for node in reversed(graph.nodes):
        for operand in node.operands:
            if operand.node and operand.node not in homes:
                readers.setdefault(operand.node, set()).update(
                    [homes[node]] if node in homes else readers.get(node, ())
                )
    calls, stored = [Period((name,), []) for name in names], set(graph.parameters.values())
    for node in graph.nodes:
        if node.op is fork:
            homes[node] = homes.get(node.operands[0].node, -1)  # type: ignore[arg-type]
        elif node.op is parameter:
            homes[node] = min(readers[node]) if node.result in stored and len(readers.get(node, ())) == 1 else -1
        if homes[node] >= 0:
            calls[homes[node]].nodes.append(node)
    return calls


def _numbered(calls: list[Period], describe: Describe) -> list[int]:
    """Equal numbers for calls with equal nodes, wired alike to themselves, to the call before, and to the rest."""
    places = {
        node: (at, index - len(call.nodes)) for at, call in enumerate(calls) for index, node in enumerate(call.nodes)
    }
    counts = Counter(call.names for call in calls)

    def source(value: Value, at: int) -> Hashable:
        if value.node is None:  # a buffer, a constant or an input, which any rank can read in any layout
            return None
        home, index = places.get(value.node, (-2, 0))
        return (at - home, index, value.node.results.index(value)) if at - home <= 1 else value

    def structure(at: int, call: Period) -> Hashable:
        if counts[call.names] > 1:  # one name stands for several calls, and can't tell them apart
            return at
        return tuple([(describe(node), *[source(value, at) for value in node.operands]) for node in call.nodes])

    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in itertools.starmap(structure, enumerate(calls))]


def _repeats(numbers: list[int], start: int, length: int) -> int:
    end = start + length
    while end < len(numbers) - 1 and numbers[end] == numbers[end - length]:
        end += 1
    return (end - start) // length

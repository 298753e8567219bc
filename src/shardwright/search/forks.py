"""Choose the nodes to plan, and add the identities that carry a decision of their own."""

from collections import Counter
from typing import NamedTuple

from shardwright.graph.ir import Node, Value, op_name
from shardwright.graph.model import Graph, fork, parameter
from shardwright.passes import BEFORE_SEARCH, fuse_heads, run_passes
from shardwright.passes.heads import hand_over_logits
from shardwright.rules.losses import cross_entropy, head_loss
from shardwright.rules.registry import is_random
from shardwright.search.pins import Pinned, resolve_pins
from shardwright.search.request import Request


class Prepared(NamedTuple):
    graph: Graph
    planned: list[Node]
    pins: dict[Value, Pinned]
    whole: set[Node]  # those whose result every rank must have
    beside_loss: set[Node]  # outputs that may stay split
    following: set[Node]  # planned only because they depend on a pinned input


def _may_fuse(request: Request) -> bool:
    """A grid splits the head's contraction too, and a plan that has its loss apart is followed."""
    labels = request.precedent.decisions if request.precedent else ()
    is_apart = any(f": {op_name(cross_entropy)}" in label for label in labels)
    return "2.5d" not in request.recipe and (not is_apart or any(op_name(head_loss) in label for label in labels))


def prepare(graph: Graph, request: Request) -> Prepared:
    """Changes the graph in place."""
    pins = resolve_pins(graph, request)
    graph.pinned = set(pins)
    run_passes(graph, [each for each in BEFORE_SEARCH if each is not fuse_heads or _may_fuse(request)])
    if graph.is_local and not (request.precedent and request.mesh and request.calls(graph, request.mesh) == 1):
        hand_over_logits(graph)
    leaves = [Node(parameter, (), {}, [value]) for value in graph.inputs.values() if value.requires_grad]
    graph.nodes[:0] = leaves
    sources = {result for node in graph.nodes if node.op is parameter or is_random(node) for result in node.results}

    def through_fork(value: Value) -> Value:
        node = Node(fork, (value,), {}, [Value.like(value)], value.node.module if value.node else "")
        graph.nodes.append(node)
        return node.result

    graph.outputs = [through_fork(output) for output in graph.outputs]
    graph.updates = {name: through_fork(update) for name, update in graph.updates.items()}
    beside_loss = {o.node for o in graph.outputs if o.node and graph.stays_split(o)}
    ends = {value.node for value in (*graph.outputs, *graph.updates.values()) if value.node}

    readers = Counter(operand for node in graph.nodes for operand in node.operands)
    planned = graph.dependents(sources | set(pins))
    stored = set(graph.parameters.values())
    forks: dict[Value, Value] = {}
    original, graph.nodes = graph.nodes, []
    for node in original:
        for operand in node.operands:
            needs_fork = (operand in planned and readers[operand] > 1) or (operand in pins and operand not in stored)
            if needs_fork and operand not in forks:
                forks[operand] = through_fork(operand)
        if not forks.keys().isdisjoint(node.operands):
            node.set_arguments(*node.arguments(lambda value: forks.get(value, value)))
        graph.nodes.append(node)

    pins = {
        value if value in stored else forks[value]: pin
        for value, pin in pins.items()
        if value in stored or value in forks
    }
    searched, planned = graph.dependents(sources), graph.dependents(sources | set(pins))
    nodes = [node for node in graph.nodes if node.result in planned]
    following = {node for node in nodes if node.result not in searched}
    return Prepared(graph, nodes, pins, (ends - beside_loss) | set(leaves), beside_loss, following)

"""Name each stretch of a routine after its module, for torch.profiler."""

import itertools

import torch
from torch.profiler import record_function

from shardwright.graph.ir import Node, Routine, Value


def with_module_names(routine: Routine) -> Routine:
    nodes: list[Node] = []
    for module, run in itertools.groupby(routine.nodes, lambda node: node.module):
        span = Value((0,), torch.uint8, name="span")
        nodes += [Node(enter, (module or "model",), {}, [span]), *run, Node(leave, (span,), {}, [])]
    return routine._replace(nodes=nodes)


def enter(module: str) -> record_function:
    return record_function(module).__enter__()


def leave(span: record_function) -> None:
    span.__exit__(None, None, None)

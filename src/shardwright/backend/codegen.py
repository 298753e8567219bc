"""From a routine to a torch.fx module, whose generated code frees each tensor after its last use."""

import operator
from typing import Any

import torch
from torch import fx

from shardwright.graph.ir import Routine, Value, op_name


def to_fx(routine: Routine, device: torch.device, *, boxed: bool = False) -> fx.GraphModule:
    """If `boxed`, it takes one list and empties it, so that no caller keeps the inputs alive."""
    graph, names = fx.Graph(), dict[Value, fx.Node]()
    if boxed:
        box = graph.placeholder("inputs")
        names.update({value: graph.call_method("pop", (box,)) for value in reversed(routine.inputs)})
    else:
        for position, value in enumerate(routine.inputs):
            names[value] = graph.placeholder(f"x{position}")
            names[value].name = names[value].target = identifier(value.name, position)
    used = {*routine.outputs, *(operand for node in routine.nodes for operand in node.operands)}
    for node in routine.nodes:
        args, kwargs = node.arguments(names.__getitem__)
        kwargs = {key: device if isinstance(arg, torch.device) else arg for key, arg in kwargs.items()}
        call = graph.create_node("call_function", node.op, tuple(map(_listed, args)), kwargs, op_name(node.op))
        call.meta["module"] = node.module
        for index, result in enumerate(node.results):
            if result in used:
                names[result] = graph.call_function(operator.getitem, (call, index)) if node.packed else call
    for value, name in names.items():
        name.meta["value"] = value
    graph.output(tuple(names[value] for value in routine.outputs))
    return fx.GraphModule(torch.nn.Module(), graph)


def identifier(name: str, position: int) -> str:
    """A user's name, made safe for generated code."""
    return "".join(c if c.isascii() and c.isalnum() else "_" for c in f"in{position}_{name}")


def _listed(argument: Any) -> Any:
    return list(argument) if isinstance(argument, tuple) else argument

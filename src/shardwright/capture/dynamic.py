"""Stretches of a graph whose shapes depend on data, such as `x[mask].sum()`. Each becomes one replicated operator."""

from typing import Any

import torch
from torch import Tensor, fx

from shardwright import torch_private
from shardwright.capture.export import refusal
from shardwright.graph.ir import Op


def is_dynamic(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return any(
        isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool)
        or (isinstance(item, Tensor) and not all(isinstance(size, int) for size in item.shape))
        for item in (example if isinstance(example, list | tuple) else [example])
    )


def dynamic_region(end: fx.Node) -> tuple[Op, list[fx.Node]]:
    """A function that computes `end`, whose shape is known again, and the nodes of known shape that it takes."""
    inside, operands, frontier = {end}, dict[fx.Node, None](), [end]
    while frontier:
        for source in frontier.pop().all_input_nodes:
            if not is_dynamic(source):
                operands[source] = None
            elif source not in inside:
                inside.add(source)
                frontier.append(source)
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in inside - {end}):
        # Two regions that share the draw would each make their own.
        raise refusal("it draws random numbers in a shape that depends on data. Draw them before selecting", [])
    graph = fx.Graph()
    copies = {operand: graph.placeholder(operand.name) for operand in operands}
    for node in sorted(inside):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(copies[end])

    def data_dependent(*tensors: Tensor) -> Any:
        values = dict(zip(graph.nodes, tensors, strict=False))
        *body, output = graph.nodes
        for node in body[len(tensors) :]:
            arguments = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            args, kwargs = torch_private.tree_map_only(torch.device, lambda _: tensors[0].device, arguments)
            values[node] = node.target(*args, **kwargs)
        return values[output.args[0]]

    return data_dependent, list(operands)

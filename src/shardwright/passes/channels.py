"""A convolution whose weight had its channels last is given its images so, which picks the same kernel."""

import torch

from shardwright.graph.ir import Node, Value
from shardwright.graph.model import Graph
from shardwright.rules.elementwise import channels_last


def follow_channels_last(graph: Graph) -> None:
    nodes = []
    for node in graph.nodes:
        if node.op is torch.ops.aten.convolution.default and node["weight"].name in graph.channels_last:
            nodes.append(Node(channels_last, node.args[:1], {}, [Value.like(node.args[0])], node.module))
            node.set_arguments((nodes[-1].result, *node.args[1:]), node.kwargs)
        nodes.append(node)
    graph.nodes = nodes

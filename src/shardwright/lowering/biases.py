"""Put a bias back into its product, where no reduction has come between them. A GPU then adds it at no cost."""

import torch

from shardwright.graph.ir import Node, Routine, Value, users
from shardwright.lowering.rows import put_results

aten = torch.ops.aten


def with_fused_biases(routine: Routine) -> Routine:
    makers = {result: node for node in routine.nodes for result in node.results}
    places = {node: place for place, node in enumerate(routine.nodes)}
    readers, outputs = users(routine.nodes), set(routine.outputs)

    def sole_source(value: Value, *ops: object) -> Node | None:
        node = makers.get(value)
        return node if node and node.op in ops and len(readers[value]) == 1 and value not in outputs else None

    nodes = dict(zip(routine.nodes, routine.nodes, strict=True))
    for node in routine.nodes:
        if node.op is not aten.add.Tensor or len(node.operands) != 2 or node.kwargs.get("alpha", 1) != 1:
            continue
        rows, bias = node.operands
        shaping = sole_source(rows, aten.reshape.default, put_results)  # the rows left out need no bias
        product = sole_source(shaping.operands[0] if shaping else rows, aten.mm.default)
        is_bias = bias.ndim == 1 and bias.dtype == rows.dtype
        if not product or not is_bias or not bias.shape == rows.shape[-1:] == product.result.shape[1:]:
            continue
        if bias not in makers or places[makers[bias]] < places[product]:  # it may still be on its way
            nodes[product] = product.calling(aten.addmm.default, (bias, *product.args), {})
            nodes[node] = node.calling(aten.alias.default, (rows,), {})
    return routine._replace(nodes=list(nodes.values()))

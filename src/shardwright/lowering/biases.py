"""Put a bias back into its product, where no reduction has come between them. It then rounds once, as in the model."""

import torch

from shardwright.graph.ir import Node, Routine, Value, users
from shardwright.lowering.rows import put_results

aten = torch.ops.aten


def with_fused_biases(routine: Routine) -> Routine:
    makers = {result: node for node in routine.nodes for result in node.results}
    readers, outputs = users(routine.nodes), set(routine.outputs)

    def sole_source(value: Value, *ops: object) -> Node | None:
        node = makers.get(value)
        return node if node and node.op in ops and len(readers[value]) == 1 and value not in outputs else None

    nodes = {node: [node] for node in routine.nodes}
    for node in routine.nodes:
        if node.op is not aten.add.Tensor or len(node.operands) != 2 or node.kwargs.get("alpha", 1) != 1:
            continue
        rows, bias = node.operands
        shaping = sole_source(rows, aten.reshape.default, put_results)  # the rows left out need no bias
        product = sole_source(shaping.operands[0] if shaping else rows, aten.mm.default)
        is_bias = bias.ndim == 1 and bias.dtype == rows.dtype
        if not product or not is_bias or not bias.shape == rows.shape[-1:] == product.result.shape[1:]:
            continue
        # The product waits for the bias, which may be cast or arrive only after its own place.
        fused = [product.calling(aten.addmm.default, (bias, *product.args), {}), *([shaping] if shaping else [])]
        nodes |= {each: [] for each in (product, shaping) if each}
        nodes[node] = [*fused, node.calling(aten.alias.default, (rows,), {})]
    return routine._replace(nodes=[each for some in nodes.values() for each in some])

"""From a module and an example call to a normalised graph."""

from torch import nn

from shardwright.capture.attention import recover_attention
from shardwright.capture.call import Call
from shardwright.capture.export import export, refusal
from shardwright.capture.importer import import_program
from shardwright.capture.projections import separate_projections
from shardwright.capture.state import named_buffers
from shardwright.capture.widening import drop_widened_logits
from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.model import Graph

__all__ = ["Call", "capture"]


@no_garbage_collection()
def capture(model: nn.Module, call: Call, precision: str | None = None) -> Graph:
    """Reads no tensor's data, and gives the same graph wherever the model and the inputs are."""
    graph = _imported(model, call, precision == "bf16")
    for name, stored in model.named_parameters():
        graph.parameters[name].node.set_arguments((stored.dtype,), {})  # type: ignore[union-attr]
    for simplify in (recover_attention, separate_projections, drop_widened_logits):
        graph.drop_dead_nodes()
        simplify(graph)
    graph.drop_dead_nodes()
    read = {operand for node in graph.nodes for operand in node.operands}
    for name, tensor in named_buffers(model):
        if tensor.requires_grad and graph.buffers.get(name) in read:
            raise refusal(f"{name} needs a gradient and is no parameter. Make it one, or compute it in forward", [])
    graph.propagate_requires_grad()
    return graph


def _imported(model: nn.Module, call: Call, in_bf16: bool) -> Graph:
    exported = export(model, call, in_bf16)
    try:
        return import_program(exported, call)
    except ShardwrightError:  # noting each operator's source line takes a fifth of export's time, so only now
        exported = export(model, call, in_bf16, with_lines=True)
    return import_program(exported, call)

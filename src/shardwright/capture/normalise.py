"""Write each operator in terms of operators that have rules."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardwright import symbols, torch_private
from shardwright.graph.ir import Node, Op, Routine, Value, inline, needed, signature
from shardwright.graph.tracer import Tracer, Untraceable
from shardwright.rules.registry import REWRITES, has_rule


class Normaliser:
    """Traces each distinct node once, however many layers repeat it."""

    def __init__(self) -> None:
        self._expansions: dict[Hashable, Routine | None] = {}

    def emit(self, node: Node, nodes: list[Node]) -> list[Value]:
        """Append the node or its equivalent, and return the values that stand for its results."""
        if (values := self._inline(node, self._expand, nodes)) is not None:
            return values
        nodes.append(node)
        return list(node.results)

    def emit_twin(self, node: Node, twin: Op, nodes: list[Node]) -> list[Value] | None:
        """For an operator that writes into one operand: the new contents, by the twin that doesn't."""

        def written(*args: Any, out: Any = None, **kwargs: Any) -> torch.Tensor:
            return twin(*args, **kwargs).to(node.result.dtype)

        return self._inline(node, lambda node: self._trace(node, written), nodes)

    def _inline(self, node: Node, expand: Callable[[Node], Routine | None], nodes: list[Node]) -> list[Value] | None:
        if (key := symbols.as_key(signature(node))) not in self._expansions:
            self._expansions[key] = expand(node)
        if (expansion := self._expansions[key]) is None:
            return None
        values = dict(zip(expansion.inputs, node.operands, strict=True))
        nodes += inline(expansion.nodes, values, node.module)
        return [values[output] for output in expansion.outputs]

    def _expand(self, node: Node) -> Routine | None:
        if node.op in REWRITES and (rewritten := self._trace(node, REWRITES[node.op])):
            return rewritten
        if not has_rule(node.op) and torch_private.is_composite(node.op):
            parts = self._trace(node, node.op.decompose)  # type: ignore[attr-defined]
            # Special kernels are better left to the composite, which picks them by device and by need of a gradient.
            return parts if parts and all(has_rule(part.op) for part in parts.nodes) else None
        return None

    def _trace(self, node: Node, function: Op) -> Routine | None:
        tracer = Tracer()
        with torch.inference_mode(), symbols.tracing():
            tensors = [operand.meta() for operand in node.operands]
            inputs = tracer.inputs(tensors)
            args, kwargs = node.arguments_with(tensors)
            try:
                with tracer:
                    returned = function(*args, **kwargs)
                if returned is NotImplemented:
                    return None
                outputs = tracer.value(returned if node.packed else [returned])
            except Untraceable:
                return None
            except RuntimeError:
                if node.op in REWRITES:
                    raise
                return None  # the definition reads data

        nodes: list[Node] = []
        values = {value: value for value in inputs}
        for traced in needed(tracer.nodes, outputs):
            traced.set_arguments(*traced.arguments(values.__getitem__))
            values.update(zip(traced.results, self.emit(traced, nodes), strict=True))
        return Routine(inputs, nodes, [values[output] for output in outputs])

"""Micro-batches are one more axis of the mesh, which splits the rows and whose ranks run one after another.

So the rules say what each micro-batch computes and what it leaves partial. Whatever needs a collective on that axis
can only run once all have: it and all that follows it are the tail.
"""

from collections.abc import Hashable

import torch

from shardwright.graph.ir import Node, Value, needed, op_name, signature
from shardwright.graph.model import fork, is_loss, parameter
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, data_layout
from shardwright.layout.mesh import Mesh
from shardwright.lowering.local import local_code
from shardwright.lowering.solution import Solution
from shardwright.lowering.staging import with_micro_batches
from shardwright.rules.strategy import Choice, Cut, Strategy, make_strategy, planned_share
from shardwright.symbols import as_key


class MicroBatches:
    def __init__(self, solution: Solution, count: int) -> None:
        self.graph, self.mesh = solution.graph, with_micro_batches(solution.mesh, count)
        self.are_several = count * solution.calls > 1
        self.strategies: dict[Node, Strategy] = {}
        self.tail: dict[Node, None] = {}
        self._lifted: dict[Hashable, Strategy | None] = {}
        graph, self._inputs = self.graph, set(self.graph.inputs.values())
        ends = {value.node for value in (*graph.outputs, *graph.updates.values())}
        ends -= {output.node for output in graph.outputs if graph.stays_split(output)}
        for node, strategy in solution.strategies.items():
            is_cut = count > 1 and node.op is not parameter
            choice: Choice = (solution.rows.get(node) or PARTIAL_GRAD) if is_cut else REPLICATED
            needs_sum = choice == PARTIAL_GRAD and _may_clip(node, strategy)
            lifted = None if node in ends or needs_sum else self._lift(node, strategy, choice)
            if lifted is None or not all(map(self._is_at_hand, node.operands, lifted.operands)):
                self.tail[node], lifted = None, self._lift(node, strategy, REPLICATED)
            assert lifted
            self.strategies[node] = lifted

    def layout(self, value: Value) -> Layout:
        assert value.node
        return self.strategies[value.node].results[value.node.results.index(value)]

    def why_unsplit(self) -> str:
        """Micro-batches are of no use if the weights' products go on after them."""
        weights = self.graph.weights()
        products = [n for n in self.tail if self.strategies[n].rule.heavy and not weights.isdisjoint(n.operands)]
        if not products:
            return ""
        first = next(node for node in needed(list(self.tail), products[0].results) if node.op is not fork)
        need = "the whole batch's gradient" if first.result in weights else "all of the inputs' first dimension"
        return f"{op_name(first.op)} in {first.module or 'the model'} needs {need} at once"

    def linear_loss(self) -> int | None:
        """The output whose backward can begin before the tail has run, as it doesn't read what micro-batches give.

        Float16 needs the loss's scale first, or its gradients underflow, and so does a backward that may clip.
        """
        outputs = self.graph.outputs
        index = next((i for i, output in enumerate(outputs) if is_loss(output) and output.requires_grad), None)
        needs_scale = any(n.result.dtype == torch.float16 or _may_clip(n, s) for n, s in self.strategies.items())
        if index is None or not self.are_several or needs_scale:
            return None
        for node in needed(list(self.tail), [outputs[index]]):
            code = local_code(planned_share(node, self.strategies[node], self.mesh))
            if code.kept or any(node.operands[read].node in self.strategies for read in code.reads):
                return None
        return index

    def _is_at_hand(self, operand: Value, wanted: Layout) -> bool:
        if operand.node not in self.strategies or operand in self._inputs:
            return True
        return operand.node not in self.tail and data_layout(self.layout(operand))[0] == data_layout(wanted)[0]

    def _lift(self, node: Node, strategy: Strategy, choice: Choice) -> Strategy | None:
        if node.op is parameter:
            return Strategy(strategy.rule, (choice, *strategy.choices), (), ((REPLICATED, *strategy.results[0]),))
        if (key := as_key((signature(node), strategy.rule.name, choice, strategy.choices))) not in self._lifted:
            self._lifted[key] = _lifted(node, strategy, choice, self.mesh)
        return self._lifted[key]


def _may_clip(node: Node, strategy: Strategy) -> bool:
    """Others' backward need not be linear."""
    return strategy.rule.opaque and any(result.requires_grad for result in node.results)


def _lifted(node: Node, strategy: Strategy, choice: Choice, mesh: Mesh) -> Strategy | None:
    """An axis that cuts across the rows, as through flattened tokens, takes its share of each micro-batch's instead."""
    name = choice.name if isinstance(choice, Cut) else None
    nested = [choice if isinstance(c, Cut) and c.name == name and c.outer == 1 else c for c in strategy.choices]
    found = (make_strategy(node, strategy.rule, (choice, *inner), mesh) for inner in (strategy.choices, nested))
    return next(filter(None, found), None)

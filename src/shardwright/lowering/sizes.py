"""Programs whose sizes are symbols. They are lowered by the code that lowers any other, and read them from a table."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from shardwright import torch_private
from shardwright.cost.time import Prices
from shardwright.graph.ir import Node, Routine, Value, signature
from shardwright.graph.model import Graph
from shardwright.layout.layout import REPLICATED
from shardwright.lowering.instructions import Sized
from shardwright.lowering.solution import Solution
from shardwright.rules.registry import rules_for
from shardwright.rules.rule import Rule
from shardwright.rules.strategy import Choice, Cut, Strategy, make_strategy
from shardwright.symbols import Numbers, always_divides, as_key, example, symbolic_in, with_numbers


def with_symbols(solution: Solution, graph: Graph) -> Solution:
    """The same decisions for a graph that has symbols where the solution's has their examples."""
    twins = dict(zip(solution.graph.nodes, graph.nodes, strict=True))
    values = [*graph.inputs.values(), *(result for node in graph.nodes for result in node.results)]
    sizes = list({str(n): n for n in symbolic_in(tuple(value.shape for value in values))}.values())
    made: dict[Any, Strategy | None] = {}
    strategies = {}
    for concrete, chosen in solution.strategies.items():
        node = twins[concrete]
        if (key := as_key((signature(node), chosen.rule.name, chosen.choices))) not in made:
            rule = next(rule for rule in rules_for(node) if rule.name == chosen.rule.name)
            made[key] = make_strategy(node, rule, tuple(_like(c, rule, sizes) for c in chosen.choices), solution.mesh)
        strategy = made[key]
        assert strategy, f"{node} has no such strategy at every size"
        strategies[node] = strategy
    cuts = {(cut, strategies[twins[node]].rule): None for node, cut in solution.rows.items()}
    like = {(cut, rule): _like(cut, rule, [graph.rows()]) for cut, rule in cuts}
    found = ((twins[node], like[cut, strategies[twins[node]].rule]) for node, cut in solution.rows.items())
    rows = {node: cut for node, cut in found if isinstance(cut, Cut)}
    prices = Prices(solution.prices.cluster, solution.mesh)
    return replace(solution, graph=graph, prices=prices, strategies=strategies, rows=rows)


def _like(choice: Choice, rule: Rule, sizes: Sequence[int]) -> Choice:
    """Any cut that divides its factor is right. One that does so at all sizes leaves no condition."""
    if (
        not isinstance(choice, Cut) or choice.name not in rule.sizes
    ):  # as a divisor that only these sizes have in common
        return REPLICATED if isinstance(choice, Cut) else choice
    if choice.size is None:
        return choice
    whole = rule.sizes[choice.name]
    outers, parts = ([n, *(s for s in sizes if example(s) == n)] for n in (choice.outer, choice.size))
    for outer, size in itertools.product(outers, parts):
        if always_divides(outer * size, whole):
            return Cut(choice.name, outer, size)
    return choice if whole % (choice.outer * choice.size) == 0 else REPLICATED


class Sizes:
    """A program's numbers and instructions at one size. Each is worked out when it is first read."""

    def __init__(self, entries: Sequence[Any], numbers: Numbers) -> None:
        self.numbers, self._entries, self._known = numbers, entries, dict[int, Any]()
        self.instruction = functools.cache(lambda op: op.at(self))

    def __getitem__(self, index: int) -> Any:
        if index not in self._known:
            entry = self._entries[index]
            self._known[index] = self.instruction(entry) if isinstance(entry, Sized) else self.numbers(entry)
        return self._known[index]


class Lookups:
    """Rewrites routines to take Sizes as one more input."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._values: dict[Any, tuple[int, Value]] = {}

    def general(self, routine: Routine) -> Routine:
        table, lookups, nodes = Value((0,), torch.uint8, name="sizes"), dict[int, Node](), []

        def read(entry: Any) -> Value:
            if (key := entry if isinstance(entry, Sized) else torch_private.expression(entry)) not in self._values:
                self._values[key] = len(self.entries), Value((), torch.int64, name="size")
                self.entries.append(entry)
            index, value = self._values[key]
            if index not in lookups:
                lookups[index] = Node(operator.getitem, (table, index), {}, [value])
            return value

        for node in routine.nodes:
            args, options = with_numbers((node.args, tuple(node.kwargs.items())), read)
            if isinstance(node.op, Sized) and node.op.has_symbols:
                nodes.append(node.calling(operator.call, (read(node.op), *args), dict(options)))
            else:
                nodes.append(node.calling(node.op, args, dict(options)))
        return Routine([*routine.inputs, table], [*lookups.values(), *nodes], routine.outputs)

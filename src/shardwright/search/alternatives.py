"""Why one strategy won: each candidate for an operator, priced with the rest of the plan as it is."""

from collections.abc import Iterable
from typing import NamedTuple

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.graph.ir import Node, Value, op_name
from shardwright.graph.model import fork, parameter
from shardwright.layout.layout import (
    PARTIAL,
    PARTIAL_GRAD,
    REPLICATED,
    Layout,
    Pin,
    as_pin,
    data_layout,
    largest_share,
    split_dims,
)
from shardwright.layout.mesh import Mesh
from shardwright.rules.strategy import Cut, Strategy
from shardwright.search.problem import FORBIDDEN, Cost
from shardwright.search.search import Outcome


class Alternative(NamedTuple):
    """Times are predicted seconds, for forward and backward."""

    name: str  # such as "S0S1 = S0R x S1R": S0 is split on the first axis, S01 on two, and R is whole
    layouts: tuple[Pin, ...]  # of the operands and then the result
    forward_sums: tuple[str, ...]  # the axes over which the result is a partial sum
    backward_sums: tuple[tuple[str, ...], ...]  # and each operand's gradient
    compute: float
    communication: float  # those sums, and the implementation's own collectives
    resharding: float  # any more that it takes to meet the neighbours' layouts
    memory: int  # bytes of the operands and the result on the busiest rank
    allowed: bool  # by the pins and the recipe
    chosen: bool


class Alternatives(list[Alternative]):
    """A list that prints as a table, with one unit to a column so that the rows compare at a glance."""

    def __init__(self, found: Iterable[Alternative], operator: str, mesh: Mesh) -> None:
        super().__init__(found)
        self._operator, self._mesh = operator, mesh

    def __repr__(self) -> str:
        axes = ", ".join(f"S{axis} is split over {name}" for axis, name in enumerate(self._mesh.names))
        width = max((len(a.name) for a in self), default=0)
        header = "".join(f"{title:>11}" for title in ("compute", "sums", "reshard", "total", "MiB"))
        lines = [
            f"Strategies of {self._operator}, in predicted microseconds for forward and backward",
            f"{axes}, R is whole",
            f"  {'':{width}}{header}",
        ]
        for a in self:
            seconds = a.compute, a.communication, a.resharding
            figures = "".join(f"{1e6 * s:11,.1f}" for s in (*seconds, sum(seconds))) + f"{a.memory / 2**20:11,.2f}"
            verdict = "  chosen" if a.chosen else "" if a.allowed else "  ruled out"
            lines.append(f"  {a.name:{width}}{figures}{verdict}")
        return "\n".join(lines)


def alternatives(outcome: Outcome, module: str) -> Alternatives:
    problem, solution = outcome.problem, outcome.solution
    node, mesh = _main_operator(outcome, module), problem.mesh
    made = max(node.results, key=lambda value: value.bytes)
    kinds = {node: problem.propagation.kinds[kind] for node, kind in problem.propagation.kind_of.items()}
    strategies = problem.candidates.unconstrained(kinds[node])
    allowed = {_identity(strategy) for strategy in problem.candidates.allowed(kinds[node])}
    own = problem.node_table(node, problem.folding.saved.of(node), strategies)

    def seconds(value: Value, before: Layout, after: Layout) -> float:
        if value.node not in kinds:
            return 0.0
        costs = problem.reshard_table(kinds[value.node], value, [before], [after], False)[:, 0, 0]
        return float(costs[Cost.EXPOSED] % FORBIDDEN + costs[Cost.HIDEABLE])

    wanted = [
        layout
        for user, strategy in solution.strategies.items()
        for operand, layout in zip(user.operands, strategy.operands, strict=True)
        if operand is made
    ]
    found = []
    for strategy, costs in zip(strategies, own.T, strict=True):
        operands = list(zip(node.operands, strategy.operands, strict=True))
        result = strategy.results[node.results.index(made)]
        summed = tuple(REPLICATED if placement == PARTIAL else placement for placement in result)
        sums = seconds(made, result, summed) + sum(seconds(v, data_layout(x), x) for v, x in operands)
        moves = sum(seconds(made, result, x) for x in wanted)
        moves += sum(seconds(value, solution.layout(value), layout) for value, layout in operands)
        tensors = [*operands, (made, result)]
        found.append(
            Alternative(
                _name(tensors, strategy),
                tuple(as_pin(value.ndim, layout, mesh) for value, layout in tensors),
                _axes(result, PARTIAL, mesh),
                tuple(_axes(layout, PARTIAL_GRAD, mesh) for layout in strategy.operands),
                float(costs[Cost.COMPUTE]),
                float(costs[Cost.EXPOSED]) + min(sums, moves),
                max(0.0, moves - sums),
                round(sum(value.bytes * largest_share(layout, mesh) for value, layout in tensors)),
                _identity(strategy) in allowed,
                _identity(strategy) == _identity(solution.strategies[node]),
            )
        )
    found.sort(key=lambda a: (not a.chosen, a.compute + a.communication + a.resharding))
    return Alternatives(found, f"{op_name(node.op)} in {node.module or 'the model'}", mesh)


def _main_operator(outcome: Outcome, module: str) -> Node:
    """The one with the most arithmetic, the module's own before its children's."""
    strategies = outcome.solution.strategies
    operators = [node for node in strategies if node.op not in (fork, parameter)]
    inside = [node for node in operators if not module or f"{node.module}.".startswith(f"{module}.")]
    if not inside:
        raise ShardwrightError(
            f"No module named {module!r} runs an operator that was planned."
            f"{did_you_mean(module, {node.module for node in operators})} Use a name from named_modules()."
        )

    def importance(node: Node) -> tuple[bool, bool, float, int]:
        rule = strategies[node].rule
        return rule.heavy, node.module == module, rule.flops, sum(value.bytes for value in node.operands)

    return max(inside, key=importance)


def _identity(strategy: Strategy) -> object:
    return strategy.rule.name, strategy.operands, strategy.results


def _axes(layout: Layout, placement: str, mesh: Mesh) -> tuple[str, ...]:
    return tuple(name for name, found in zip(mesh.names, layout, strict=True) if found == placement)


def _name(tensors: list[tuple[Value, Layout]], strategy: Strategy) -> str:
    def short(value: Value, layout: Layout) -> str:
        axes = ["".join(str(a) for a, on in enumerate(split_dims(layout)) if on == dim) for dim in range(value.ndim)]
        return "".join(f"S{on}" if on else "R" for on in axes) or "R"

    *operands, result = (short(*tensor) for tensor in tensors)
    parts = [f"{c.name} by {c.size}" for c in strategy.choices if isinstance(c, Cut) and c.size]
    notes = ", ".join(filter(None, [strategy.rule.name, *dict.fromkeys(parts)]))
    return f"{result} = {' x '.join(operands)}" + (f" ({notes})" if notes else "")

"""All that is known of a plan without its model: what a plan file holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardwright.graph.blocks import Block, blocks
from shardwright.graph.ir import Node, Value, op_name
from shardwright.graph.model import parameter
from shardwright.layout.layout import PARTIAL_GRAD, Held, Layout, Shape, unheld
from shardwright.layout.mesh import Mesh
from shardwright.lowering.policy import Policy
from shardwright.lowering.staging import Staging
from shardwright.passes.tokens import Region, may_gain
from shardwright.prediction.simulator import Figures
from shardwright.rules.attention import attention
from shardwright.rules.registry import NO_RULE
from shardwright.rules.strategy import Cut, Strategy
from shardwright.search.candidates import decision_of
from shardwright.search.request import Decision, Precedent, Request
from shardwright.search.search import Outcome


class Placed(NamedTuple):
    shape: Shape
    layout: Layout


@dataclass(frozen=True)
class Summary:
    mesh: Mesh
    request: Request
    parameters: dict[str, Placed]
    inputs: dict[str, Placed]
    decisions: dict[str, Decision]
    policy: Policy
    figures: Figures
    replicated: dict[str, str]  # the operators that every rank repeats, and why
    plain: dict[str, str]  # the modules that run as plain Python, and why; a run adds those that it meets
    blocks: tuple[Block, ...]
    gap: float  # the share of its estimated cost by which the plan may exceed the best on its mesh
    assumptions: tuple[str, ...]  # about the data, on which the figures rest
    staging: Staging | None = None
    stage_figures: tuple[tuple[float, int], ...] = ()  # the seconds for which each is busy, and its peak
    # By rank, the predicted seconds of the calls so far whose tokens have travelled: as they were given, and as run.
    loads: dict[int, tuple[float, float]] = field(default_factory=dict, compare=False)

    @property
    def packs_tokens(self) -> bool:
        return can_pack(self.request, self.decisions, self.staging)

    def as_precedent(self, checked: bool = False) -> Request:
        """The request that gives this plan again, or its like for another batch or mode."""
        storage = {name: unheld(placed.layout) for name, placed in self.parameters.items()}
        inputs = {name: placed.shape for name, placed in self.inputs.items()} if checked else None
        precedent = Precedent(storage, self.decisions, self.policy, self.gap, self.staging, inputs)
        return replace(self.request, mesh=self.mesh, precedent=precedent)


def can_pack(request: Request, decisions: Mapping[str, Decision], staging: Staging | None) -> bool:
    """A list of tokens has no rows to split or to pin, so its attention can only be divided by heads."""
    layers = (decision for label, decision in decisions.items() if f": {op_name(attention)}" in label)
    factors = {(factor or "").partition("[")[0] for decision in layers for factor in decision.factors}
    return not (request.pins or (staging and staging.micro_batches > 1)) and factors <= {"", PARTIAL_GRAD, "heads"}


def summarise(outcome: Outcome, request: Request) -> Summary:
    solution, propagation = outcome.solution, outcome.problem.propagation
    graph, strategies = solution.graph, solution.strategies
    request = replace(request, recipe=outcome.problem.request.recipe) if solution.calls > 1 else request
    reasons = {node: _why_replicated(node, strategy, request) for node, strategy in strategies.items()}
    staging, simulation = solution.staging, outcome.simulation
    group = request.model_parallel_axes(solution.mesh) if graph.is_local else range(len(solution.mesh.shape))
    is_divided = math.prod(solution.mesh.shape[axis] for axis in group) > (staging.stages if staging else 1)
    planned = (pair for pair in strategies.items() if pair[0].op is not parameter)
    decisions = {propagation.labels[node]: decision_of(strategy) for node, strategy in planned}
    packs = can_pack(request, decisions, staging) and not graph.plain
    tokens = [str(Region(graph))] if packs and may_gain(graph) else []
    together = "as the micro-batches of one schedule" if staging else "one after another"
    calls = [f"groups of {solution.calls} ranks serve their calls {together}"] * (solution.calls > 1)

    def stored(name: str, value: Value) -> Layout:
        if not staging or name not in staging.homes:
            return solution.layout(value)
        pairs = zip(solution.mesh.names, solution.layout(value), strict=True)
        return tuple(Held(staging.homes[name]) if axis == staging.axis else placement for axis, placement in pairs)

    return Summary(
        solution.mesh,
        replace(request, mesh=solution.mesh, precedent=None),
        {name: Placed(value.shape, stored(name, value)) for name, value in graph.parameters.items()},
        {name: Placed(value.shape, simulation.input_layout(value)) for name, value in graph.inputs.items()},
        decisions,
        solution.policy,
        outcome.figures,
        {propagation.labels[node]: reason for node, reason in reasons.items() if reason and is_divided},
        dict(graph.plain),
        tuple(blocks(graph)),
        outcome.gap,
        (*sorted({strategy.rule.assumes for strategy in strategies.values()} - {""}), *tokens, *calls),
        staging,
        tuple(zip(simulation.busy, simulation.peaks, strict=True)) if staging else (),
    )


def _why_replicated(node: Node, strategy: Strategy, request: Request) -> str:
    if node.op is parameter or any(isinstance(choice, Cut) for choice in strategy.choices):
        return ""
    if strategy.rule.name == NO_RULE:
        return f"{op_name(node.op)} has no sharding rule"
    if not strategy.rule.heavy:
        return ""
    if not request.search:
        return "no pin reaches it"
    return "the recipe doesn't split it" if request.recipe else "splitting it would cost more than it saves"

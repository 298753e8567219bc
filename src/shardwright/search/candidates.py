"""The strategies that are open to each kind of node on one mesh."""

import itertools
import re
from collections.abc import Callable, Sequence

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.graph.ir import Node
from shardwright.graph.model import parameter
from shardwright.layout.layout import PARTIAL_GRAD, REPLICATED, Layout, as_pin, is_chunked, split_dims
from shardwright.layout.mesh import Mesh
from shardwright.rules.rule import OWN_ROUTES, Rule
from shardwright.rules.strategy import Choice, Cut, Strategy, choices_of, make_strategy
from shardwright.search import recipes
from shardwright.search.megatron import wanted_splits
from shardwright.search.propagation import Kind, Propagation
from shardwright.search.recipes import Candidate, Test
from shardwright.search.request import Decision, Precedent, Request


class Candidates:
    def __init__(self, propagation: Propagation, request: Request, mesh: Mesh) -> None:
        self.propagation, self.request, self.mesh = propagation, request, mesh
        self.uses = recipes.axis_uses(request, mesh)
        self.honoured: set[int] = set()  # the axes whose style the model can use
        self._wanted = wanted_splits(propagation) if any(use.style is recipes.tensor for use in self.uses) else {}
        model_group = request.model_parallel_axes(mesh)
        self._apart = {
            axis for axis in range(len(mesh.shape)) if propagation.graph.is_local and axis not in model_group
        }
        self._sends_tokens = not (model_group or request.is_staged or propagation.graph.keeps_tokens)
        # In another mode labels shift, and only those of products can be trusted.
        labels = {propagation.labels[node] for node in propagation.prepared.planned if node.op is not parameter}
        self._is_same_graph = request.precedent is not None and request.precedent.decisions.keys() == labels

    def strategies(self, kind: Kind) -> list[Strategy]:
        node = self.propagation.examples[kind.shape]
        if kind.storage:
            (rule,) = self.propagation.rules[kind.shape]
            return [Strategy(rule, choices_of(rule, kind.storage), (), (kind.storage,))]
        candidates = self._candidates(kind, node)
        ranks = [self._ranks(kind, candidates, axis) for axis in range(len(self.mesh.shape))]
        # Nearly always the axes' first preferences go together. Where they don't, the least is given up.
        best = [{c: 0 for c, rank in ranked.items() if rank == min(ranked.values())} for ranked in ranks]
        found = self._combine(kind, node, best) or self._combine(kind, node, ranks)
        least = min(rank for rank, _ in found)
        return [strategy for rank, strategy in found if rank == least]

    def allowed(self, kind: Kind) -> list[Strategy]:
        """By the pins and the recipe, whatever an earlier plan decided."""
        return self.strategies(kind._replace(decision=None))

    def unconstrained(self, kind: Kind) -> list[Strategy]:
        """What the node could do if no pin, recipe or earlier plan had a say."""
        node, kind = self.propagation.examples[kind.shape], kind._replace(pin=None)
        everything = dict.fromkeys(self._candidates(kind, node), 0)
        ranks = [{c: 0 for c in everything if size > 1 or c.choice == REPLICATED} for size in self.mesh.shape]
        return [strategy for _, strategy in self._combine(kind, node, ranks)]

    def _candidates(self, kind: Kind, node: Node) -> list[Candidate]:
        idle: list[Choice] = [REPLICATED]
        # Passing partial gradients on pays only where they meet, or on the way to a parameter's bucket.
        # Others' backward may clip, and so needs the sum.
        is_linear = kind.role == "operator" and kind.weights[-1] and not self.propagation.rules[kind.shape][0].opaque
        if node.result.requires_grad and (kind.role == "fork" or is_linear):
            idle.append(PARTIAL_GRAD)
        found = [
            Candidate(kind, rule, choice, frozenset()) for rule in self.propagation.rules[kind.shape] for choice in idle
        ]
        if kind.role != "whole":
            found += [Candidate(kind, *option, self._wanted.get(kind)) for option in self.propagation.options(kind)]
        return found

    def _ranks(self, kind: Kind, candidates: list[Candidate], axis: int) -> dict[Candidate, int]:
        """Lower is better. A pin or a style comes first, and an earlier plan's decision breaks its ties."""
        if self.mesh.shape[axis] == 1 or self.mesh.names[axis] == self.request.stages_axis():
            self.honoured.add(axis)
            return {c: 0 for c in candidates if c.choice == REPLICATED}
        if axis in self._apart:
            if self.uses[axis].name != "expert":
                self.honoured.add(axis)
            if kind.role != "parameter":
                return self._for_own_calls(kind, axis)
        if axis not in self.honoured and any(map(self.uses[axis].proof, candidates)):
            self.honoured.add(axis)
        if kind.pin:
            dim = split_dims(kind.pin)[axis]
            ranks = {c: 0 for c in candidates if c.result_dim == dim and (dim is not None or not c.name)}
        else:
            ranks = self._style_ranks(kind, candidates, axis)
        if kind.decision and (self._is_same_graph or candidates[0].rule.heavy):
            return {c: 3 * rank + _departure(c, kind.decision, axis) for c, rank in ranks.items()}
        return {c: 3 * rank for c, rank in ranks.items()}

    def _for_own_calls(self, kind: Kind, axis: int) -> dict[Candidate, int]:
        """Each rank does all of it, for its own data, unless its tokens can go to the weights."""
        rules, style = self.propagation.rules[kind.shape], self.uses[axis].name
        found = [Candidate(kind, rule, PARTIAL_GRAD, frozenset()) for rule in rules]
        if self._sends_tokens and (style == "expert" or (not style and self.request.search)):
            names = ((rule, name) for rule in rules for name, role in rule.roles.items() if role == OWN_ROUTES)
            sending = [Candidate(kind, rule, Cut(name), frozenset()) for rule, name in names]
            self.honoured.update([axis] if sending else [])
            found = sending if sending and style else found + sending
        # Whatever a rank's sizes, it must do as the others do.
        return {c: _departure(c, kind.decision, axis) if kind.decision and found[-1].name else 0 for c in found}

    def _style_ranks(self, kind: Kind, candidates: list[Candidate], axis: int) -> dict[Candidate, int]:
        tests = self._preferences(kind, axis)
        # Two KV heads would leave two of four ranks idle, so the query heads are split one by one instead.
        least = self.mesh.shape[axis] if self.uses[axis].fills_axis and candidates[0].rule.heavy else 0
        return {
            c: 2 * next((rank for rank, test in enumerate(tests) if test(c)), len(tests)) + (c.pieces < least)
            for c in candidates
        }

    def _preferences(self, kind: Kind, axis: int) -> list[Test]:
        use, node = self.uses[axis], self.propagation.examples[kind.shape]
        if kind.is_plain:  # nothing is known of its use, so it takes the least memory that the recipe lets it
            return [recipes.whole if use.name and not (use.shards_storage or use.splits_weights) else recipes.split]
        if kind.role == "parameter" and use.shards_storage:
            # A vector that another style splits has no second dimension to give, and little memory to save.
            shared = node.result.ndim == 1 and any(other.splits_weights for other in self.uses)
            return [recipes.no_pipeline if shared else recipes.split]
        style = recipes.completion(axis) if kind.following else use.style
        return style(kind, self.propagation.rules[kind.shape][0])

    def _combine(self, kind: Kind, node: Node, ranks: Sequence[dict[Candidate, int]]) -> list[tuple[int, Strategy]]:
        admits, found = self._requirement(kind, node), dict[object, tuple[int, Strategy]]()
        for rule in self.propagation.rules[kind.shape]:
            per_axis = [[(c.choice, rank) for c, rank in ranked.items() if c.rule is rule] for ranked in ranks]
            for combination in itertools.product(*per_axis):
                choices, costs = zip(*combination, strict=True)
                strategy = make_strategy(node, rule, choices, self.mesh)
                if strategy and admits(strategy.results[0]):
                    key = rule.name, strategy.operands, strategy.results
                    if key not in found or sum(costs) < found[key][0]:
                        found[key] = sum(costs), strategy
        return list(found.values())

    def _requirement(self, kind: Kind, node: Node) -> Callable[[Layout], bool]:
        value, mesh, pin = node.result, self.mesh, kind.pin
        if pin:  # any factor of the dimension will do, so that a pin on a fused projection splits its heads
            return lambda layout: as_pin(value.ndim, layout, mesh) == as_pin(value.ndim, pin, mesh)
        if kind.role != "beside loss":
            return lambda layout: True
        apart = self._apart  # on which a gradient is partial
        return lambda layout: is_chunked(
            value.shape, tuple(REPLICATED if a in apart else x for a, x in enumerate(layout)), mesh
        )


def check_decisions(propagation: Propagation, precedent: Precedent | None) -> None:
    """On the inputs that a given plan was made for, all that it names must exist. Other sizes have other rules."""
    if not precedent or precedent.inputs != {name: value.shape for name, value in propagation.graph.inputs.items()}:
        return
    # In another mode labels shift, so a light operator may have another's decision.
    anywhere = _names([rule for rules in propagation.rules for rule in rules])
    for number, node in {number: node for node, number in propagation.kind_of.items()}.items():
        if not (decision := propagation.kinds[number].decision):
            continue
        rules = propagation.rules_of(node)
        implementations, factors = _names(rules) if rules[0].heavy else anywhere
        named = [("implementation", decision.implementation, implementations)]
        named += [
            ("factor", _factor(choice), factors) for choice in decision.factors if choice not in (None, PARTIAL_GRAD)
        ]
        for what, name, known in named:
            if name not in known:
                raise ShardwrightError(
                    f"The plan gives {propagation.labels[node]!r} the {what} {name!r}, which that operator lacks."
                    f"{did_you_mean(name, known)} Correct the plan file, or make the plan again with sw.plan."
                )


def _names(rules: Sequence[Rule]) -> tuple[set[str], set[str]]:
    """Of the implementations, and of their factors."""
    return {rule.name for rule in rules}, {name for rule in rules for name in rule.sizes}


def _factor(spelled: str | None) -> str:
    return re.sub(r"\[\d+,\d+\]$", "", spelled or "")


def decision_of(strategy: Strategy) -> Decision:
    return Decision(strategy.rule.name, tuple(map(_spelled, strategy.choices)))


def _spelled(choice: Choice) -> str | None:
    if not isinstance(choice, Cut):
        return None if choice == REPLICATED else choice
    return f"{choice.name}[{choice.outer},{choice.size}]" if choice.size else choice.name


def _departure(candidate: Candidate, decision: Decision, axis: int) -> int:
    """0 for the very choice, 1 for another cut of its factor, as in a batch of another size, and 2 for any other."""
    if candidate.rule.name != decision.implementation:
        return 2
    wanted = decision.factors[axis]
    return 0 if _spelled(candidate.choice) == wanted else 1 if candidate.name == _factor(wanted) else 2

"""Solutions that between them give every node each of its strategies."""

import random

from torch import nn

from shardwright.capture import Call, capture
from shardwright.lowering.solution import Solution
from shardwright.planning.planner import make_request
from shardwright.rules.registry import rules_for
from shardwright.search.forks import prepare
from shardwright.search.search import build_problems
from tests.support.compare import compute_bound


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def prepared_for(model, args, kwargs=None):
    return prepare(
        capture(model, Call(model.forward, args, kwargs)), make_request(model, {"cluster": compute_bound(1)})
    )


def solutions(model, prepared, mesh, sample=None):
    """All nodes change strategy at once, in shuffled orders, which also tries many reshards between them."""
    (problem,) = build_problems(prepared, make_request(model, {"mesh": mesh, "cluster": compute_bound(mesh.size)}))
    by_kind = [problem.menus.unconstrained(kind) for kind in problem.survey.kinds]
    shuffler = random.Random(0)
    menus = [shuffler.sample(by_kind[kind], len(by_kind[kind])) for kind in problem.survey.kind_of]
    for turn in range(max(map(len, menus)))[:sample]:
        chosen = {node: menu[turn % len(menu)] for node, menu in zip(prepared.planned, menus, strict=True)}
        yield Solution(prepared.graph, problem.prices, chosen)


def without_rule(graph):
    return [node for node in graph.nodes if rules_for(node)[0].name == "no rule"]

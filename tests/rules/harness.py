"""Solutions that between them give every node each of its strategies."""

import random

import torch
from torch import nn

from shardwright.capture import Call, capture
from shardwright.lowering.instructions import Eager
from shardwright.lowering.solution import Solution
from shardwright.planning.planner import make_request
from shardwright.rules.attention import attention
from shardwright.rules.registry import NO_RULE, rules_for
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
    by_kind = [problem.candidates.unconstrained(kind) for kind in problem.propagation.kinds]
    shuffler = random.Random(0)
    candidates = [shuffler.sample(by_kind[kind], len(by_kind[kind])) for kind in problem.propagation.kind_of.values()]
    for turn in range(max(map(len, candidates)))[:sample]:
        chosen = {node: some[turn % len(some)] for node, some in zip(prepared.planned, candidates, strict=True)}
        yield Solution(prepared.graph, problem.prices, chosen)


def is_unfused(node):
    """Attention declares what a fused kernel saves. The CPU has none for a learned bias or for narrower values."""
    if node.op is not attention:
        return False
    return node["v"].shape[3] != node["q"].shape[3] or bool(node["bias"] and node["bias"].requires_grad)


def watch_saving(monkeypatch):
    """A set that fills with whatever an implementation saves for backward beyond its declaration."""
    undeclared, run = set(), Eager.__call__

    def address(x):
        return x.untyped_storage().data_ptr()

    def watched(self, *operands, device):
        rule, saved, operands = self.share.strategy.rule, [], [x.contiguous() for x in operands]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
            *results, tape = run(self, *operands, device=device)
        saves = rule.implementation.saves
        declared = {address(x) for index, x in enumerate(operands) if saves.operand(index)}
        declared |= {address(x) for index, x in enumerate(results) if saves.result(index)}
        more = sum({address(x): x.untyped_storage().nbytes() for x in saved if address(x) not in declared}.values())
        if not rule.opaque and not is_unfused(self.share.node) and more > saves.more(self.share):
            undeclared.add(f"{self.share.node} {rule.name}: {more} bytes, not {saves.more(self.share)}")
        return [*results, tape]

    monkeypatch.setattr(Eager, "__call__", watched)
    return undeclared


def without_rule(graph):
    return [node for node in graph.nodes if rules_for(node)[0].name == NO_RULE]

"""Any layout can be reached from any other, with the right values."""

import math
import random

import pytest
import torch

import shardwright as sw
from shardwright.backend.codegen import to_fx
from shardwright.graph.ir import Routine, Value
from shardwright.layout.layout import PARTIAL, REPLICATED, Split, canonical
from shardwright.layout.mesh import coordinates
from shardwright.layout.reshard import path
from shardwright.lowering.tasks import Local
from shardwright.lowering.transfers import Transfers
from tests.support.compare import shard_of, solution_for
from tests.support.simulated import simulate

SHAPE = (5, 12, 2)
# Ragged, even, inside a dimension, and too short for every rank.
SPLITS = [Split(0, 1, 5), Split(1, 1, 12), Split(1, 1, 3), Split(1, 3, 4), Split(1, 2, 6), Split(2, 1, 2)]


def random_layout(mesh, chooser):
    choices = [*chooser.sample(SPLITS, 3), REPLICATED, PARTIAL]
    return canonical(tuple(chooser.choices(choices, k=len(mesh.shape))), mesh) or random_layout(mesh, chooser)


def term_of(here, layout):
    return tuple(index for index, placement in zip(here, layout, strict=True) if placement == PARTIAL)


def assert_reshards(source, target, prices):
    mesh = prices.mesh
    places = [coordinates(mesh, rank) for rank in range(mesh.size)]
    terms = {term_of(here, source): torch.randint(100, SHAPE).double() for here in places}

    def on_rank(rank, group_of):
        part, tasks = shard_of(terms[term_of(places[rank], source)], source, mesh, rank).clone(), []
        given = Value.like(part)
        transfers = Transfers(prices, places[rank], lambda axes: group_of(tuple(mesh.names[axis] for axis in axes)))
        (moved,) = transfers.emit([Value(SHAPE, part.dtype)], [Local(given, None)], [path(source, target)], "", tasks)
        routine = Routine([given], [node for task in tasks for node in task.nodes], [moved.value])
        return to_fx(routine, part.device)(part)[0]

    parts, whole = simulate(mesh, on_rank), sum(terms.values())
    others = [[index for index, at in zip(here, target, strict=True) if at != PARTIAL] for here in places]
    for rank in range(mesh.size):
        total = sum(part for part, other in zip(parts, others, strict=True) if other == others[rank])
        assert torch.equal(total, shard_of(whole, target, mesh, rank)), f"{source} to {target} on rank {rank}"


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3,), (2, 3), (2, 2), (2, 2, 2), (3, 2, 2)], ids=str)
def test_between_random_layouts(sizes):
    mesh, chooser = sw.Mesh(**dict(zip("xyz", sizes, strict=False))), random.Random(math.prod(sizes))
    prices = solution_for(torch.nn.Linear(2, 2), (torch.ones(2),), mesh=mesh).prices
    for _ in range(25):
        assert_reshards(random_layout(mesh, chooser), random_layout(mesh, chooser), prices)

"""A batch that outgrows the plan's memory makes the model recompute, and not run out."""

import copy
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.runtime.autograd import Run
from shardwright.runtime.entry import sharded_of
from shardwright.runtime.requests import OnRequest
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients
from tests.support.compare import compute_bound, whole

PIPELINE = {"recipe": {"pipeline": "pp"}, "micro_batches": 2}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(6, 48), nn.GELU(), nn.Linear(48, 6)) for _ in range(6)))

    def forward(self, x):
        return self.layers(x).square().mean()


def rows(length):
    return torch.randn(4, length, 6, generator=torch.Generator().manual_seed(length), dtype=torch.float64)


def limited(model, example, memory, is_strict, **options):
    """By the user, or else by the device."""
    cluster = compute_bound(dist.get_world_size())
    device = cluster.device if is_strict else replace(cluster.device, memory=math.ceil(memory / 0.92))
    limits = {"cluster": replace(cluster, device=device), "memory": memory if is_strict else None}
    return sw.parallelize(copy.deepcopy(model), kwargs={"x": rows(example)}, **limits, **options)


def recomputed(lengths, options, example=8, is_strict=False):
    """For each step, how many blocks its program recomputes. The limit just holds a length of 64."""
    plain, cluster = Net().double(), compute_bound(dist.get_world_size())
    planning = {name: value for name, value in options.items() if name != "batch"}
    memory = sw.plan(plain, (rows(64),), cluster=cluster, **planning).peak_bytes
    model = limited(plain, example, memory, is_strict, **options)
    reference, counts = DistributedDataParallel(plain) if "batch" in options else plain, []
    for length in lengths:
        forward = mock.patch.object(Run, "forward", autospec=True, side_effect=Run.forward)
        with forward as ran, mock.patch.object(OnRequest, "land", side_effect=AssertionError("plain Python")):
            losses = [each(x=rows(length[dist.get_rank()])) for each in (model, reference)]
            for loss in losses:
                loss.backward()
        assert_same(whole(losses[0]), losses[1])
        assert_same(gradients(model), gradients(plain))
        counts.append(len(ran.call_args.args[0]._binding.executable.solution.policy.recomputed))
    return counts


@pytest.mark.parametrize(("options", "is_strict"), [(FSDP, True), (TENSOR, False), (PIPELINE, True)])
def test_only_a_batch_that_does_not_fit_makes_it_recompute(ranks, options, is_strict):
    lengths = [(n, n) for n in (8, 12, 40, 60, 80, 12, 8)]
    assert ranks(2).run(recomputed, lengths, options, 8, is_strict) == [[0, 0, 0, 0, 6, 6, 6]] * 2


@pytest.mark.parametrize("options", [FSDP, TENSOR])
def test_one_ranks_large_batch_makes_all_recompute(ranks, options):
    lengths = [(8, 8), (12, 10), (16, 200), (20, 12)]
    assert ranks(2).run(recomputed, lengths, options | {"batch": "local"}) == [[0, 0, 6, 6]] * 2


def test_recompute_none_is_kept(ranks):
    lengths = [(n, n) for n in (8, 12, 200)]
    assert ranks(2).run(recomputed, lengths, FSDP | {"recompute": "none"})[0] == [0, 0, 0]


def in_the_middle_of_a_step(options):
    plain = Net().double()
    memory = sw.plan(plain, (rows(64),), cluster=compute_bound(2), **options).peak_bytes
    model = limited(plain, 8, memory, False, **options)
    with model.no_sync():
        model(x=rows(12)).backward()
    (model(x=rows(10)) + model(x=rows(200))).backward()
    sum(plain(rows(length)) for length in (12, 10, 200)).backward()
    assert_same(gradients(model), gradients(plain))
    return sharded_of(model).programs.is_current(1)


@pytest.mark.parametrize("options", [{"recipe": {"data": "dp"}}, PIPELINE])
def test_calls_that_came_before_keep_their_gradients(ranks, options):
    assert ranks(2).run(in_the_middle_of_a_step, options) == [False, False]


@pytest.mark.parametrize(("length", "share", "keeps"), [(2, 10, True), (200, 100, False), (2, 0.9, False)])
def test_frugal_keeps_activations_only_in_the_room_that_sharding_has_made(length, share, keeps):
    model = Net().double()
    under_ddp = 4 * sum(p.nbytes for p in model.parameters())
    options = {"cluster": compute_bound(2), "memory": int(share * under_ddp), "recompute": "frugal"}
    plan = sw.plan(model, (rows(length),), **FSDP | options)
    assert ("recomputes 6 blocks" in str(plan)) != keeps
    assert not keeps or ("recomputes" not in str(plan) and plan.peak_bytes <= under_ddp)


def test_frugal_recomputes_once_a_batch_outgrows_that_room(ranks):
    lengths = [(n, n) for n in (1, 64, 2)]
    assert ranks(2).run(recomputed, lengths, FSDP | {"recompute": "frugal"}, 1)[0] == [0, 6, 6]

"""Bad input and broken ranks end in a ShardwrightError on every live rank."""

import contextlib
import logging
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from tests.runtime.small import FSDP, assert_same, batch, net, pair, parallel
from tests.support.pool import Pool, RankError


class Misshapen(nn.Linear):
    def forward(self, ids, labels):
        return ids.float() @ self.weight


def assert_refused(model, message, kwargs=None, **options):
    before = dict(model.named_parameters()), set(vars(model))
    with pytest.raises(sw.ShardwrightError, match=message):
        parallel(model, kwargs, **options)
    assert all(before[0][name] is p for name, p in model.named_parameters()) and set(vars(model)) == before[1]


def bad_input():
    rank, model = dist.get_rank(), net()
    assert_refused(Misshapen(2, 2), r"reduction dim.*test_faults.py:\d+: return ids.float\(\) @")
    assert_refused(model, "has 4 ranks, and the job has 2", mesh=sw.Mesh(dp=4))
    assert_refused(model, "Unknown option 'recipes'. Did you mean 'recipe'", recipes={})
    assert_refused(model, "batch is 'own'", batch="own" if rank else "global")
    assert_refused(model, "timeout is -1", timeout=-1)
    assert_refused(model, "weights is 3", weights=3)
    assert_refused(model, "memory|fit", memory=64)  # only the rank that plans finds this
    assert_refused(model, "differ in the shape of ids", batch(rows=4 + rank))
    assert_refused(model, "differ in the option recipe", **(FSDP if rank else {}))
    assert_refused(net(hidden=20 + rank), "differ in up.weight")
    assert_refused(nn.Sequential(nn.Linear(2, 2), (nn.ReLU, nn.Tanh)[rank]()), "operators", {"input": torch.ones(2, 2)})
    assert_refused(parallel(model), "already parallelized")


def test_bad_input_is_refused_and_leaves_the_model_as_it_was(ranks):
    ranks(2).run(bad_input)


def disagreements():
    (plain, model), odd = pair(**FSDP), dist.get_rank() == 1

    def refused(message, inputs, context=None):
        with (
            pytest.raises(sw.ShardwrightError, match=message),
            context if odd and context else contextlib.nullcontext(),
        ):
            model(**inputs)

    refused(r"shape or type of ids: rank 0 has \(\[5, 7\].*rank 1 has \(\[6, 7\]", batch(rows=5 + odd))
    refused("contents of ids", batch(int(odd)))
    long = batch(length=1 << 16)
    long["labels"][2, 4] += odd
    refused("contents of labels", long)
    refused("grad enabled", batch(), torch.no_grad())
    refused("autocast", batch(), torch.autocast("cpu"))
    refused("arguments that aren't tensors|names and order", batch() | ({"labels": object()} if odd else {}))
    model.train(not odd)
    refused("the setting training", batch())
    model.train().drop.p = 0.5 * odd
    refused("the setting drop.p", batch())
    model.drop.p = 0.0
    assert_same(model(**batch())["loss"], plain(**batch())["loss"])


def test_ranks_that_disagree_all_say_how_and_can_go_on(ranks):
    ranks(3).run(disagreements)


def lose_a_rank(folder, how):
    model = parallel(net(), timeout=5 if how == "stalls" else None, **FSDP)
    loss = model(**batch())["loss"]
    last = dist.get_world_size() - 1
    if dist.get_rank() == last:
        if how == "dies":
            os._exit(1)
        while len(list(folder.iterdir())) < last:
            time.sleep(0.1)
        return
    with pytest.raises(sw.ShardwrightError) as error:
        loss.backward()
    (folder / str(dist.get_rank())).write_text(str(error.value))


@pytest.mark.slow
@pytest.mark.parametrize(("how", "size"), [("dies", 2), ("stalls", 3)])
def test_a_lost_rank_is_named(tmp_path, how, size):
    with contextlib.closing(Pool(size, timeout=90)) as pool, contextlib.suppress(*[RankError] * (how == "dies")):
        pool.run(lose_a_rank, tmp_path, how)
    for rank in range(size - 1):
        message = (tmp_path / str(rank)).read_text()
        assert "to run backward failed" in message and f"because rank {size - 1} died or stalled" in message


class Optional(nn.Linear):
    def forward(self, x=None):
        if x is None:
            raise ValueError("x is needed")
        return super().forward(x)


def without_an_example():
    with pytest.raises(sw.ShardwrightError, match="No example of a call was given"):
        sw.parallelize(nn.Linear(3, 3), batch="local")
    with mock.patch.object(logging.getLogger("shardwright"), "handle") as handle:
        sw.parallelize(Optional(3, 3), batch="local")
    return sum("No example of a call was given" in call.args[0].getMessage() for call in handle.call_args_list)


def test_a_missing_example_is_named(ranks):
    assert ranks(2).run(without_an_example) == [1, 0]

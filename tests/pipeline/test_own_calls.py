"""Under batch="local", a group's calls are the micro-batches of one schedule, and the numbers stay DDP's."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.ops.deferred import Deferred
from shardwright.planning.plan import summary_of
from shardwright.runtime.interpreter import Interpreter
from tests.integrations.tiny import llama
from tests.lowering.test_head import Shapes
from tests.pipeline.small import PIPELINE, batch, deep, staged
from tests.pipeline.test_numbers import WITH_DATA, WITH_FSDP, WITH_TENSOR
from tests.runtime.small import assert_same, gradients
from tests.runtime.test_tokens import Random, pairs
from tests.support.compare import compute_bound


def without_rows():
    plain = deep()
    model, ids = staged(plain, micro_batches=2, batch="local", **PIPELINE), batch()["ids"]
    logits = model(ids[: 8 * dist.get_rank()])["logits"]
    (2 * logits.sum()).backward()
    plain(ids)["logits"].sum().backward()
    assert_same(gradients(model), gradients(plain))


def test_a_rank_may_have_no_rows(ranks):
    ranks(2).run(without_rows)


def locally(options, scales):
    """`scales` has each step's factors for the ranks' losses, as a base and a step from rank to rank."""
    plain, rank, size = deep(blocks=2), dist.get_rank(), dist.get_world_size()
    model = staged(plain, batch(rank, 4), batch="local", **options)
    for step, (base, slope) in enumerate(scales):
        everyones = [batch(step * size + other, 4 + other % 2, 5 + other) for other in range(size)]
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            output = model(**everyones[rank])
            (output["loss"] * (base + slope * rank)).backward()
        assert_same(output, plain(**everyones[rank]))
        sum(plain(**inputs)["loss"] * (base + slope * n) / size for n, inputs in enumerate(everyones)).backward()
        if step % 2:
            assert_same(gradients(model), gradients(plain))
    assert "plain Python" not in model.plan.explain()


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize(("size", "options"), [(2, PIPELINE), (4, WITH_DATA), (4, WITH_FSDP), (4, WITH_TENSOR)])
def test_each_rank_may_have_its_own_batch_and_scale(ranks, size, options, micro_batches):
    ranks(size).run(locally, options | {"micro_batches": micro_batches}, [(2, 0), (1, 1), (1, 2), (3, 0)])


def with_other_habits(habit):
    plain, rank = deep(blocks=2), dist.get_rank()
    model, found = staged(plain, batch(rank, 4), batch="local", micro_batches=1, **PIPELINE), []
    for each in (model, torch.nn.parallel.DistributedDataParallel(plain, find_unused_parameters=True)):
        weight, seen = each.module.blocks[0].up.weight, []
        if habit == "a hook":
            weight.register_hook(lambda grad, seen=seen: seen.append(grad.clone()))
        for step in range(2):
            shift = torch.ones(4, 5, 8, dtype=torch.float64, requires_grad=habit == "an input's gradient")
            output = each(**batch(2 * step + rank, 4), shift=shift)
            uses_logits = habit == "logits" or (habit == "one rank's logits" and rank)
            (output["loss"] + output["logits"].sin().mean() if uses_logits else output["loss"]).backward()
            seen += [shift.grad] * shift.requires_grad
        found.append((seen, gradients(each.module)))
    assert_same(*found)


@pytest.mark.parametrize("habit", ["a hook", "an input's gradient", "logits", "one rank's logits"])
def test_what_belongs_to_a_call_stays_its_own(ranks, habit):
    ranks(2).run(with_other_habits, habit)


def actions():
    model = staged(deep(), batch="local", micro_batches=1, schedule={"each": 1, "zero_bubble": False}, **PIPELINE)
    model(**batch(dist.get_rank()))["loss"].backward()
    with mock.patch.object(Interpreter, "act", autospec=True, side_effect=Interpreter.act) as act:
        model(**batch(dist.get_rank()))["loss"].backward()
    calls = list(dict.fromkeys(call.args[0] for call in act.call_args_list))
    return [f"{call.args[1].kind[0]}{calls.index(call.args[0])}" for call in act.call_args_list]


def test_the_first_stage_begins_a_call_while_the_second_has_the_one_before(ranks):
    assert ranks(2).run(actions) == [["f0", "f1", "b0", "b1"], ["f0", "b0", "f1", "b1"]]


def share_of_the_work(recipe):
    """Rank 0's call is far larger than rank 1's."""
    plain, length = Random([("nothing", "causal")] * 4, "loss"), 8 if dist.get_rank() else 64
    model = sw.parallelize(copy.deepcopy(plain), kwargs=pairs(), batch="local", recipe=recipe, cluster=compute_bound(2))
    for _ in range(3):
        with Shapes() as shapes:
            model(**pairs(length, length, 0))[0].backward()
    return shapes.flops


@pytest.mark.parametrize("style", ["fsdp", "tensor", "ulysses", "ring", "pipeline"])
def test_the_ranks_share_one_ranks_work(ranks, style):
    first, second = ranks(2).run(share_of_the_work, {style: "x"})
    assert 0.35 < first / (first + second) < 0.65


def reading_logits_later(recipe):
    rank, found = dist.get_rank(), []
    plain = llama(vocab_size=256, use_cache=False)
    first = {"input_ids": (ids := torch.arange(40).view(2, 20)[:, : 20 - 3 * rank] + rank), "labels": ids}
    model = sw.parallelize(copy.deepcopy(plain), kwargs=first, batch="local", recipe=recipe, cluster=compute_bound(2))
    for each in (model, torch.nn.parallel.DistributedDataParallel(plain)):
        optimizer = torch.optim.SGD(each.parameters(), 1.0)
        output = each(**first)
        (output.loss + rank * output.logits.sin().mean()).backward()
        output = each(**first)
        output.loss.backward()
        optimizer.step()
        found.append((output.logits.detach() if rank else None, gradients(each.module)))
        assert each is not model or (type(output.logits) is Deferred and output.logits.shape == (*ids.shape, 256))
    assert_same(*found, 1e-4)


@pytest.mark.parametrize("style", ["tensor", "ulysses", "pipeline"])
def test_a_rank_makes_its_logits_alone_from_the_weight_as_it_was(ranks, style):
    ranks(2).run(reading_logits_later, {style: "x"})


class ByLength(torch.nn.Sequential):
    def forward(self, x, labels):
        logits = super().forward(x) / x.shape[1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def holding_outputs():
    torch.manual_seed(0)
    plain = ByLength(torch.nn.Linear(4, 4), torch.nn.Linear(4, 16))
    calls = [(torch.randn(2, n, 4), torch.ones(2, n).long()) for n in range(3 + dist.get_rank(), 9, 2)]
    options = {"batch": "local", "recipe": {"tensor": "x"}, "cluster": compute_bound(2)}
    model = sw.parallelize(copy.deepcopy(plain), calls[0], **options)
    outputs = [model(*call) for call in calls]
    weights = {id(logits.maker.args[2]) for _, logits in outputs}
    with torch.autocast("cpu", enabled=bool(dist.get_rank())):
        assert_same(model(*calls[0]), plain(*calls[0]), 1e-5)
    assert_same(outputs, [plain(*call) for call in calls], 1e-5)
    return len(weights)


def test_held_logits_share_their_weight_and_keep_their_own_scale(ranks):
    assert ranks(2).run(holding_outputs) == [1, 1]


def long_rows(length=512):
    ids = torch.arange(length)[None] * (1 + (dist.get_rank() if dist.is_initialized() else 0)) % 23
    return {"input_ids": ids, "labels": ids}


def long():
    return llama(num_hidden_layers=8, use_cache=False)


def short_of_memory():
    options, plain = {"batch": "local", "cluster": compute_bound(2)}, long()
    roomy = sw.plan(plain, kwargs=long_rows(), **options)
    model = sw.parallelize(copy.deepcopy(plain), kwargs=long_rows(), memory=int(0.5 * roomy.peak_bytes), **options)
    for inputs in (long_rows(), long_rows(512 - 30 * dist.get_rank())):
        loss = model(**inputs).loss
        loss.backward()
        expected = plain(**inputs).loss
        assert_same(loss, expected, 1e-4)
        (expected / 2).backward()
    for grad in (p.grad for p in plain.parameters()):
        dist.all_reduce(grad)
    assert_same(gradients(model), gradients(plain), 1e-4)
    assert not summary_of(model.plan).policy.recomputed
    return " ".join(str(model.plan).split()), model.plan.step_seconds / roomy.step_seconds


def test_the_search_divides_calls_where_that_spares_recomputing(ranks):
    text, slower = ranks(2).run(short_of_memory)[0]
    assert "groups of 2 ranks serve their calls as the micro-batches of one schedule" in text and slower < 1.1


def test_a_forecast_counts_every_call_of_a_group():
    options = {"kwargs": long_rows(), "cluster": compute_bound(2), "recipe": {"ulysses": "x"}, "micro_batches": 1}
    one, group = (sw.plan(long(), batch=batch, **options) for batch in ("global", "local"))
    assert group.step_seconds == pytest.approx(2 * one.step_seconds, rel=0.02)
    assert group.peak_bytes > 1.5 * one.peak_bytes

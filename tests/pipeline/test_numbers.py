"""Whatever the stages, the micro-batches and the schedule, the user's loop gets the plain model's numbers."""

import contextlib
import gc
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardwright as sw
from shardwright.comm.pending import recording
from shardwright.runtime import captures, programs
from shardwright.runtime.interpreter import Interpreter
from tests.integrations.tiny import llama
from tests.pipeline.small import PIPELINE, batch, deep, staged
from tests.runtime import small
from tests.runtime.small import assert_same, gradients, train
from tests.support.compare import whole
from tests.support.models import CASES
from tests.support.pool import RankError

WITH_FSDP = {"mesh": sw.Mesh(pp=2, dp=2), "recipe": {"pipeline": "pp", "fsdp": "dp"}}
WITH_DATA = {"mesh": sw.Mesh(dp=2, pp=2), "recipe": {"pipeline": "pp", "data": "dp"}}
WITH_TENSOR = {"mesh": sw.Mesh(pp=2, tp=2), "recipe": {"pipeline": "pp", "tensor": "tp"}}


def own_loss(output):
    return output["loss"]


def compare(plain, model, inputs, loss_of=own_loss, tolerance=1e-9):
    outputs = [each(**inputs) for each in (model, plain)]
    assert_same(*({name: whole(x) for name, x in output.items()} for output in outputs), tolerance)
    for output in outputs:
        loss_of(output).backward()
    assert_same(gradients(model), gradients(plain), tolerance)


def trained(options, rows=8):
    plain = deep()
    model = staged(plain, batch(0, rows), **options)
    batches = [batch(step, rows) for step in range(3)]
    histories = [train(each, torch.optim.AdamW(each.parameters(), 0.01), batches) for each in (model, plain)]
    assert_same(*histories)
    assert_same(sw.full_state_dict(model), plain.state_dict())
    return model.plan.micro_batches, len(model.plan.stages)


@pytest.mark.parametrize(
    ("size", "rows", "count", "options"),
    [
        (2, 8, 4, PIPELINE | {"schedule": {"zero_bubble": False}}),
        (2, 8, 1, PIPELINE),
        (2, 7, 3, PIPELINE | {"schedule": {"zero_bubble": True, "each": 2}, "recompute": "full"}),
        (3, 7, 4, PIPELINE | {"schedule": {"zero_bubble": True}}),
        (4, 8, 2, PIPELINE | {"schedule": {"each": 2}}),
        (4, 8, 2, WITH_FSDP),
        (4, 7, 2, WITH_FSDP),
        (4, 6, 2, WITH_DATA),
        (4, 8, 4, WITH_TENSOR | {"schedule": {"zero_bubble": True}}),
        (4, 8, 2, WITH_TENSOR | {"schedule": {"selective": True}}),
        (4, 7, 2, WITH_FSDP | {"schedule": {"selective": True, "zero_bubble": True}}),
        (2, 8, 2, PIPELINE | {"schedule": {"selective": True, "zero_bubble": True}, "compile": True}),
        (2, 7, 3, small.FSDP),
        (1, 8, 4, {}),
    ],
)
def test_training_matches(ranks, size, rows, count, options):
    stages = options.get("mesh", sw.Mesh(pp=size)).shape[-1] if "pipeline" in options.get("recipe", ()) else 1
    assert ranks(size).run(trained, options | {"micro_batches": count}, rows)[0] == (count, stages)


@contextlib.contextmanager
def counting_forwards():
    with mock.patch.object(Interpreter, "_forward", autospec=True, side_effect=Interpreter._forward) as forward:
        yield forward


LOSSES = {  # each with the times that forward runs in its first step, and in the next
    "scaled": (lambda output: output["loss"] * 1024 / 3, [1, 1]),
    "squared": (lambda output: output["loss"] ** 2, [1, 1]),
    "from the logits": (lambda output: whole(output["logits"]).sin().sum(), [2, 2]),
    "from both": (lambda output: output["loss"] + output["logits"].square().mean(), [2, 2]),
}


def with_loss(name, options):
    plain, runs = deep(), []
    model = staged(plain, micro_batches=2, **options)
    for step in range(2):  # the gradients add up
        with counting_forwards() as forward:
            compare(plain, model, batch(step), LOSSES[name][0])
        runs.append(forward.call_count // 2)
    return runs


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_may_be_changed_or_made_outside(ranks, name):
    assert ranks(2).run(with_loss, name, PIPELINE | {"schedule": {"each": 1}})[0] == LOSSES[name][1]


def test_split_logits_that_a_stage_holds_get_their_gradient(ranks):
    ranks(4).run(with_loss, "from both", WITH_FSDP)


def without_labels(keeps):
    plain, inputs = deep(), {"ids": batch(0, 7)["ids"], "shift": torch.ones(7, 5, 8).double().requires_grad_()}
    model, found = staged(plain, inputs, {"keeps": keeps, "each": 1}, micro_batches=4, **PIPELINE), []
    with counting_forwards() as forward:
        for each in (model, plain):
            each(**inputs)["logits"].sin().sum().backward()
            found.append((gradients(each), inputs["shift"].grad))
            inputs["shift"].grad = None
    assert_same(*found)
    return forward.call_count


@pytest.mark.parametrize(("keeps", "forwards"), [(True, 4), (False, 8)])
def test_a_model_without_a_loss_keeps_its_activations_or_runs_again(ranks, keeps, forwards):
    assert ranks(2).run(without_labels, keeps) == [forwards] * 2


TAILS = {
    "a product of means": lambda model, loss, first, last: loss + (first.mean((0, 1)) * last.mean((0, 1))).sum(),
    "rows against rows": lambda model, loss, first, last: loss + (first[:, 0] @ last[:, 0].T).logsumexp(1).mean(),
    "a penalty on weights": lambda model, loss, first, last: loss + model.blocks[0].up.weight.square().sum(),
    "a weight": lambda model, loss, first, last: loss * model.scale,
    "a row's number": lambda model, loss, first, last: loss + (last[:, 0, 0] * torch.arange(len(last))).sum(),
}


def with_tail(name, options):
    plain = deep(finish=TAILS[name])
    compare(plain, model := staged(plain, batch(0, 7), micro_batches=3, **options), batch(0, 7))
    return model.plan.micro_batches


@pytest.mark.parametrize(
    ("name", "size", "options"), [*((name, 2, PIPELINE) for name in TAILS), ("rows against rows", 4, WITH_FSDP)]
)
def test_what_needs_all_rows_runs_after_the_micro_batches(ranks, name, size, options):
    assert ranks(size).run(with_tail, name, options)[0] == 3


def with_batch_norm():
    plain, model = small.pair(**PIPELINE)
    compare(plain, model, small.batch())
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))
    with pytest.raises(sw.ShardwrightError, match="in norm needs all of the inputs' first dimension"):
        small.parallel(small.net(), micro_batches=2, **PIPELINE)
    return model.plan.micro_batches, " ".join(model.plan.explain().split())


def test_batch_norm_gets_stages_and_no_micro_batches(ranks):
    count, text = ranks(2).run(with_batch_norm)[0]
    assert count == 1 and "in norm needs all of the inputs' first dimension at once" in text


def other_calls():
    plain = deep()
    model = staged(plain, micro_batches=4, **PIPELINE)
    model(**batch(5))  # which gets no backward
    assert all(p.grad is None for p in model.parameters())
    with torch.no_grad():
        assert_same(model(**batch(1))["loss"], plain(**batch(1))["loss"])
    for each in (model, plain):
        first, second = (each(**batch(step))["loss"] for step in (2, 3))
        (first + 2 * second).backward(retain_graph=True)
        first.backward()
        each.head(each.blocks[3](each.embed(batch()["ids"]), 1.0, 2.0)).sum().backward()
    assert_same(gradients(model), gradients(plain))
    loss = model(**batch())["loss"]
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(sw.ShardwrightError, match="changed in place after forward"):
        loss.backward()


def test_calls_without_a_backward_with_two_and_of_submodules(ranks):
    ranks(2).run(other_calls)


def refilled():
    plain, inputs = deep(), {"ids": batch()["ids"], "shift": torch.ones(8, 5, 8).double()}
    model = staged(plain, inputs, {"keeps": False}, micro_batches=2, **PIPELINE)
    for each in (model, plain):
        loss = each(**inputs)["logits"].sin().sum()
        inputs["shift"].numpy()[:] = 5
        loss.backward()
        inputs["shift"].fill_(1)
    assert_same(gradients(model), gradients(plain))


def test_an_input_may_be_refilled_before_backward(ranks):
    ranks(2).run(refilled)


def with_dropout():
    """The gradient of a forward that is run again must be that of the first one's masks."""
    inputs = {name: x[-1:].repeat(4, 1) for name, x in batch().items()}
    model = staged(deep(dropout=0.5), inputs, micro_batches=4, **PIPELINE)
    output, found = model(**inputs), []
    logits = whole(output["logits"])
    assert not torch.equal(logits[0], logits[1])
    for loss in (output["loss"], F.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())):
        loss.backward(retain_graph=True)
        found.append(gradients(model))
        model.zero_grad()
    assert_same(*found)


def test_each_micro_batch_has_its_own_dropout_and_repeats_it(ranks):
    ranks(2).run(with_dropout)


def at_other_sizes():
    plain, done = deep(blocks=2), ""
    model = staged(plain, micro_batches=2, **PIPELINE)
    for step, size in enumerate([(8, 5), (6, 7), (10, 4), (7, 6), (9, 3), (1, 4)]):
        with (
            mock.patch.object(captures, "capture_call", wraps=captures.capture_call) as capture,
            mock.patch.object(programs, "Pipeline", wraps=programs.Pipeline) as lowering,
        ):
            compare(plain, model, batch(step, *size))
        done += "c" if capture.called else "p" if lowering.called else "."
    return done


def test_other_rows_and_lengths_need_no_new_program(ranks):
    assert ranks(2).run(at_other_sizes)[0] == ".c.p.c"  # even and odd rows, and then a single one


def copies_of_the_head():
    plain, ids = llama(vocab_size=256, use_cache=False), torch.arange(32).view(4, 8)
    inputs = {"input_ids": ids, "labels": ids}
    model = staged(plain, inputs, micro_batches=4)
    with torch.autocast("cpu"):
        logits, expected = model(**inputs).logits, plain(**inputs).logits
    gc.collect()
    held = (
        x for x in gc.get_objects() if type(x) is torch.Tensor and x.dtype == torch.bfloat16 and x.shape == (256, 16)
    )
    copies = len(list(held))
    assert_same(whole(logits), expected, 1e-2)
    return copies


def test_micro_batches_unread_logits_hold_one_cast_of_the_weight(ranks):
    assert ranks(1).run(copies_of_the_head) == [1]


def through_checkpoints(folder):
    plain, batches = deep(), [batch(step) for step in range(4)]
    expected, history = train(plain, torch.optim.AdamW(plain.parameters(), 0.01), batches), []
    for step, options in enumerate([PIPELINE, small.FSDP, PIPELINE | {"schedule": {"each": 2}}, small.TENSOR]):
        model = staged(deep(), **options)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        if step:
            sw.load(folder, model, optimizer)
        history += train(model, optimizer, batches[step : step + 1])
        sw.save(folder, model, optimizer)
    assert_same(history, expected)


def test_checkpoints_move_between_pipelined_and_other_plans(ranks, tmp_path):
    ranks(2).run(through_checkpoints, tmp_path / "checkpoint")


def reading_parameters():
    plain = deep()
    model = staged(plain, **WITH_FSDP)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        for read in (
            torch.max,
            torch.min,
            torch.sum,
            lambda x: x.norm(float("inf")),
            lambda x: (x * 2 + 1).flatten()[-1],
        ):
            assert_same(read(ours).item(), read(theirs).item()), name
    torch.save(model.state_dict(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    return sum(p.to_local().numel() for p in model.parameters()), sum(p.numel() for p in plain.parameters())


def test_a_parameter_is_stored_on_one_stage_and_read_on_all(ranks):
    counts = ranks(4).run(reading_parameters)
    assert sum(own for own, _ in counts) == counts[0][1] + 3  # the scalar is on all


def transformer(name, options):
    plain = CASES[name].build().double()
    model = staged(plain, inputs := CASES[name].batch(0, 4, 12), micro_batches=2, **options)
    for each in (model, plain):
        each(**inputs).loss.backward()
    assert_same(gradients(model), gradients(plain), 1e-5)


@pytest.mark.parametrize(("name", "size", "options"), [("t5", 3, PIPELINE), ("llama", 4, WITH_TENSOR)])
def test_transformers(ranks, name, size, options):
    ranks(size).run(transformer, name, options)


def in_bf16():
    plain = deep().float()
    model = staged(plain, micro_batches=4, precision="bf16", **WITH_FSDP)
    for each in (model, plain):
        each(**batch())["loss"].backward()
    assert_same(gradients(model), gradients(plain), 0.1)


def test_mixed_precision_sums_in_float32(ranks):
    ranks(4).run(in_bf16)


def bytes_sent():
    model = staged(deep(), micro_batches=4, **WITH_FSDP)
    with recording() as started:
        model(**batch())["loss"].backward()
    sent = [sum(each.bytes for each in some if each.kind == "send") for some in (started, model.plan.collectives)]
    return *sent, dist.get_rank() % 2


def test_the_plan_lists_what_a_stage_sends(ranks):
    assert any(sent == planned > 0 for sent, planned, place in ranks(4).run(bytes_sent) if not place)


def failing_on_the_first_stage(how):
    model, inputs = staged(deep(), micro_batches=4, timeout=20, **PIPELINE), batch()
    if how == "raises":
        inputs["ids"][5, 0] = 99
    elif dist.get_rank() == 0:
        mock.patch.object(Interpreter, "_backward", lambda *args: os._exit(1)).start()
    try:
        model(**inputs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def test_a_stage_that_fails_stops_the_others_with_its_error(ranks):
    try:
        first, second = ranks(2).run(failing_on_the_first_stage, "raises")
    finally:
        ranks(2).close()
    assert first.startswith("IndexError") and "Rank 0 failed" in second and "index out of range" in second


def test_a_stage_that_dies_leaves_no_other_waiting(ranks, tmp_path):
    with pytest.raises(RankError, match="Rank 0 died"):
        ranks(2).run(dying, tmp_path / "said")
    assert "rank 0" in (tmp_path / "said").read_text().lower()


def dying(file):
    file.write_text(failing_on_the_first_stage("dies"))

"""The ordinary loop on real ranks, against one process."""

import copy
import gc
import logging.handlers
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import shardwright as sw
from shardwright.planning.plan import summary_of
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, batch, gradients, net, pair, parallel, train
from tests.support.compare import compute_bound, whole
from tests.support.models import CASES


def adamw_matches(options, kind):
    plain, model = net(), parallel(net(seed=dist.get_rank()), **options)  # rank 0's weights win
    logged = logging.handlers.BufferingHandler(100)
    logging.getLogger("torch.distributed.tensor").addHandler(logged)
    batches = [batch(step) for step in range(3)]
    assert_same(*(train(m, torch.optim.AdamW(m.parameters(), 0.01, **{kind: True}), batches) for m in (model, plain)))
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 1e-7)
    assert model.head.weight is model.embed.weight and not model.up.bias.requires_grad
    assert not logged.buffer


@pytest.mark.parametrize(
    ("size", "options", "kind"),
    [
        (2, {}, "fused"),
        (3, FSDP, "foreach"),
        (4, GRID, "fused"),
        (4, GRID | {"mesh": sw.Mesh(dp=2, spare=1, tp=2)}, "foreach"),
    ],
)
def test_adamw_and_clipping_match_one_process(ranks, size, options, kind):
    ranks(size).run(adamw_matches, options, kind)


def modes_and_shapes(options):
    plain, model = pair(**options)
    for inputs in (batch(0), batch(1), batch(2, rows=1), batch(3, rows=4, length=3)):  # gradients accumulate
        for m in (plain, model):
            m(**inputs)["loss"].backward()
        assert_same(gradients(model), gradients(plain))
    for training, context in ((False, torch.inference_mode), (False, torch.no_grad), (True, torch.no_grad)):
        with context():
            actual, expected = (m.train(training)(**batch(4)) for m in (model, plain))
            assert not actual["loss"].requires_grad
            assert_same({name: whole(x) for name, x in actual.items()}, expected)
    for m in (plain, model):
        m(**batch(5))["loss"].backward()
    assert_same(gradients(model), gradients(plain))
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()))


@pytest.mark.parametrize(("size", "options"), [(3, FSDP), (2, TENSOR)])
def test_other_modes_and_shapes_are_right(ranks, size, options):
    ranks(size).run(modes_and_shapes, options)


def backward_twice():
    plain, model = pair(**TENSOR)
    for m in (plain, model):
        output = m(**batch())
        output["loss"].backward(retain_graph=True)
        (output["loss"] + whole(output["logits"]).sin().sum()).backward()
    assert_same(gradients(model), gradients(plain))
    with pytest.raises(sw.ShardwrightError, match="retain_graph"):
        output["loss"].backward()


def test_gradients_flow_through_any_output_and_a_retained_graph(ranks):
    ranks(2).run(backward_twice)


def dropout_masks():
    torch.manual_seed(dist.get_rank() // 2)  # alike on replicas of one kind, and not on those of the other
    x, results = torch.ones(2, 256), []
    for pin in ("dp", "tp"):
        model = nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.5))
        options = {"mesh": sw.Mesh(dp=2, tp=2), "pins": {"input": (pin, None)}, "search": False}
        model = parallel(model, {"input": x}, **options)
        results.append([model(input=x) == 0 for _ in range(2)])
    return results


def test_dropout_agrees_on_replicas_and_is_independent_on_shards(ranks):
    first, *others = ranks(4).run(dropout_masks)
    for theirs in others:
        assert_same(theirs, first)
    for mask, later in first:
        assert 0.3 < (mask[0] == mask[1]).float().mean() < 0.7
        assert 0.3 < (mask == later).float().mean() < 0.7


def recomputed_dropout():
    results = []
    for recompute in ("none", "full"):
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Linear(6, 6)) for _ in range(3))
        inputs = {"input": torch.ones(4, 6)}
        model = parallel(nn.Sequential(*blocks), inputs, recompute=recompute, **FSDP)
        model(**inputs).sum().backward()
        results.append(gradients(model))
    assert summary_of(model.plan).policy.recomputed
    assert_same(*results, 1e-6)


def test_recomputation_repeats_dropout(ranks):
    ranks(2).run(recomputed_dropout)


def compiled():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6))
    return sw.verify(model, (torch.ones(4, 6).cumsum(0),), compile=True, cluster=compute_bound(2), **TENSOR)


def test_a_compiled_model_is_right(ranks):
    assert max(ranks(2).run(compiled)) < 1e-5


def part_of_a_mesh():
    stages = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "tp"))
    stage = stages["stage"].get_local_rank()
    plain, model = net(stage), parallel(net(stage), mesh=stages["tp"], **TENSOR)
    for m in (plain, model):
        m(**batch(stage))["loss"].backward()
    assert_same(gradients(model), gradients(plain))
    assert model.up.weight.device_mesh == stages["tp"] and model.up.weight.to_local().shape == (11, 10)


def test_a_device_mesh_may_be_part_of_a_larger_one(ranks):
    ranks(4).run(part_of_a_mesh)


def nested_ragged_shards():
    # Names of its own, because DTensor's caches would carry the flattening over to every equal mesh.
    flattened = init_device_mesh("cpu", (2, 2), mesh_dim_names=("flat_a", "flat_b"))
    flattened._flatten()
    for mesh, axes in ((flattened, flattened.mesh_dim_names), (sw.Mesh(a=2, b=2), ("a", "b"))):
        plain, model = pair(mesh=mesh, pins={"up.weight": (axes, None)})  # 6, 5, 6 and 5 rows
        assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 0)
    assert_same(model.up.weight.full_tensor(), plain.up.weight, 0)


def test_ragged_shards_over_two_axes_are_gathered_in_place(ranks):
    ranks(4).run(nested_ragged_shards)


def own_rows():
    rows = [{name: x[i] for name, x in batch(rows=10).items()} for i in range(10)]
    loader = DataLoader(rows, 3, sampler=DistributedSampler(rows, shuffle=False))
    plain, model = net(), parallel(net(), next(iter(loader)), batch="per-rank", **FSDP)
    uneven = {name: x[: 1 + dist.get_rank()] for name, x in batch(dist.get_rank()).items()}
    for mine in (*loader, uneven):
        dist.all_gather_object(everyones := [None, None], mine)
        expected = plain(**{name: torch.cat([theirs[name] for theirs in everyones]) for name in mine})["loss"]
        assert_same(loss := model(**mine)["loss"], expected)
        (loss + expected).backward()
    assert_same(gradients(model), gradients(plain))
    with pytest.raises(sw.ShardwrightError, match="differ in the shape or type of ids"):
        model(**batch(length=4 + dist.get_rank()))


def test_per_rank_batches_are_concatenated(ranks):
    ranks(2).run(own_rows)


def found_plan():
    return parallel(net()).plan.explain()


def test_one_process_finds_the_same_plan(ranks):
    assert ranks(4).run(found_plan) == [sw.plan(net(), kwargs=batch(), cluster=compute_bound(4)).explain()] * 4


def factored_state_dicts():
    case = CASES["gpt2"]
    expected = dict(case.build(n_layer=1).state_dict())
    model = parallel(case.build(n_layer=1), case.batch(), **TENSOR)
    assert (
        model.transformer.h[0].attn.c_attn.weight.shape == expected["transformer.h.0.attn.c_attn.weight"].shape
        and model.config.n_layer == 1
    )
    state = copy.deepcopy(model.to("cpu").state_dict())
    assert_same({name: whole(x) for name, x in state.items()}, expected)
    for given, wanted in (({name: -x for name, x in expected.items()}, -1), (state, 1)):
        model.load_state_dict(given)
        assert_same(sw.full_state_dict(model), {name: wanted * x for name, x in expected.items()})


def test_state_dicts_have_the_original_shapes(ranks):
    ranks(2).run(factored_state_dicts)


def long_run():
    model = parallel(net(dropout=0.1), **FSDP)
    optimizer, counts = torch.optim.AdamW(model.parameters(), fused=True), []
    for steps in (100, 120):  # the first fill PyTorch's caches
        train(model, optimizer, map(batch, range(steps)))
        gc.collect()
        sys._clear_type_cache()
        counts.append((sum(issubclass(type(x), torch.Tensor) for x in gc.get_objects()), sys.getallocatedblocks()))
    (tensors, blocks), (later_tensors, later_blocks) = counts
    assert later_tensors <= tensors
    if torch.__version__ >= "2.13":  # before, DTensor's own dispatch of the optimizer keeps some small objects
        assert later_blocks < blocks + 60  # less than one of Python's objects in two steps
    with torch.profiler.profile() as profile:
        model(**batch(rows=6))["loss"].backward()  # a new size, whose capture adds no product
    assert any(event.name == "prepare to call the model" for event in profile.events())
    assert any(event.name.startswith("all_gather over dp for ") for event in profile.events())
    products = [event.cpu_parent.name for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert sorted(products) == ["down"] * 3 + ["head"] * 3 + ["up"] * 3


def test_steps_leave_nothing_behind_and_show_in_a_profile(ranks):
    ranks(2).run(long_run)


def lora():
    import peft

    case = CASES["llama"]
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    plain = peft.get_peft_model(case.build(num_hidden_layers=1), adapters)
    model = parallel(copy.deepcopy(plain), case.batch(), recipe={"data": "dp"})
    optimizers = [torch.optim.AdamW(m.parameters(), 0.01, eps=1e-4) for m in (model, plain)]
    batches = [case.batch(step) for step in range(3)]
    assert_same(train(model, optimizers[0], batches), train(plain, optimizers[1], batches), 1e-4)
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 1e-4)
    trained = [p for p in plain.parameters() if p.requires_grad]
    assert len(optimizers[0].state) == len(trained) == 4
    assert sum(c.bytes for c in model.plan.collectives if c.phase == "backward") == sum(p.nbytes for p in trained)


def test_lora_trains_and_sends_only_its_adapters(ranks):
    ranks(2).run(lora)


@pytest.mark.slow
def test_plain_python_runs_on_one_rank():
    script = """if True:
        import torch, shardwright as sw
        torch.manual_seed(0)
        sw.verify(torch.nn.Linear(3, 5), (torch.randn(4, 3),))
    """
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "shardwright: 1 rank, with" in done.stderr and "All 3 outputs, gradients and buffers match" in done.stdout

import contextlib
import json
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.checkpoint import manifest, saving
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, batch, net, parallel, train
from tests.support.compare import compute_bound, whole
from tests.support.models import CASES


def adamw(model):
    """With a large eps, so that the rounding noise in a gradient that should be zero stays noise."""
    groups = [{"params": [p for p in model.parameters() if p.requires_grad]}]
    return torch.optim.AdamW(groups, 0.01, eps=1e-4, fused=True)


def two_steps(name, options, folder, resume):
    case = CASES[name]
    model = parallel(case.build(num_hidden_layers=1), case.batch(), **options)
    optimizer = adamw(model)
    start = sw.load(folder, model, optimizer)["step"] if resume else 0
    train(model, optimizer, [case.batch(start), case.batch(start + 1)])
    if not resume:
        sw.save(folder, model, optimizer, extra={"step": 2})
    return sw.full_state_dict(model)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_four_ranks_resume_on_three_or_one(ranks, tmp_path, name):
    case = CASES[name]
    plain = case.build(num_hidden_layers=1)
    train(plain, adamw(plain), map(case.batch, range(4)))
    ranks(4).run(two_steps, name, GRID, tmp_path, resume=False)
    for size, options in ((3, FSDP), (1, {})):
        for state in ranks(size).run(two_steps, name, options, tmp_path, resume=True):
            assert_same(state, dict(plain.state_dict()), 1e-5)


def resumed_dropout(folder, options):
    model, other = (parallel(net(seed, dropout=0.5), **options) for seed in (0, 1))
    torch.manual_seed(dist.get_rank())
    optimizer, others = adamw(model), adamw(other)
    optimizer.param_groups[0]["lr"] = 0.02
    train(model, optimizer, [batch(0)])
    sw.save(folder, model, optimizer)
    expected = train(model, optimizer, [batch(1), batch(2)])
    sw.load(folder, other, others)
    assert train(other, others, [batch(1), batch(2)]) == expected
    assert_same(*({name: whole(p) for name, p in each.named_parameters()} for each in (other, model)), 0)
    if "batch" not in options:  # where each rank's buffers are its own until the next call
        assert_same(sw.full_state_dict(other), sw.full_state_dict(model), 0)


def next_number(folder):
    sw.load(folder, parallel(net(dropout=0.5), **FSDP))
    return torch.rand(()).item()


@pytest.mark.parametrize("options", [FSDP, FSDP | {"batch": "local"}])
def test_dropout_buffers_and_settings_resume_exactly(ranks, tmp_path, options):
    ranks(2).run(resumed_dropout, tmp_path, options)
    assert len(set(ranks(3).run(next_number, tmp_path))) == 3, "generators that differed stay apart"


def scheduled(model):
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "lr": 0.1 * n} for n in (1, 2)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)


def resumed_schedule(folder):
    def run(job, steps):
        for step in steps:
            train(*job[:2], [batch(step)])
            job[2].step()

    plain, first, second = map(scheduled, (net(), parallel(net(), **TENSOR), parallel(net(seed=1), **FSDP)))
    run(plain, range(4))
    run(first, range(1))
    sw.save(folder, *first[:2], extra=first[2].state_dict())
    second[2].load_state_dict(sw.load(folder, *second[:2]))
    run(second, range(1, 4))
    assert_same(sw.full_state_dict(second[0]), dict(plain[0].state_dict()))


def test_groups_and_a_schedule_resume_under_another_plan(ranks, tmp_path):
    ranks(2).run(resumed_schedule, tmp_path)


def interrupted_saves(folder):
    model = parallel(net(), **FSDP)
    optimizer, before = adamw(model), sw.full_state_dict(model)
    sw.save(folder, model, optimizer, extra=1)
    for point in ("torch.distributed.checkpoint.FileSystemWriter.write_data", "pathlib.Path.replace"):
        train(model, optimizer, [batch()])
        with mock.patch(point, side_effect=OSError("disk full")), pytest.raises(sw.ShardwrightError, match="disk full"):
            sw.save(folder, model, optimizer, extra=2)
        assert sw.load(folder, model, optimizer) == 1 and not optimizer.state and len(list(folder.iterdir())) == 2
        assert_same(sw.full_state_dict(model), before, 0)
    with pytest.raises(sw.ShardwrightError, match="loaded safely"):
        sw.save(folder, model, extra=folder)
    sw.save(folder, model, extra=3)
    assert sw.load(folder, model) == 3 and len(list(folder.iterdir())) == 2


def test_an_interrupted_save_leaves_the_last_one_whole(ranks, tmp_path):
    ranks(2).run(interrupted_saves, tmp_path)


def saves_that_overlap(folder):
    """Each rank is a part of the mesh, with a model of its own."""
    rank, write = dist.get_rank(), manifest.write_durably
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "dp"))["dp"]
    model = sw.parallelize(net(), kwargs=batch(), mesh=mesh, cluster=compute_bound(1))

    def while_rank_0_is_in(target, original, own, others):
        def interrupted(*args):
            if not done:
                done.append(dist.barrier())
                dist.barrier()
            return original(*args)

        if rank:
            dist.barrier()
            others()
            return dist.barrier()
        done = []
        with mock.patch(target, interrupted):
            return own()

    def save(extra):
        return lambda: sw.save(folder, model, extra=extra)

    while_rank_0_is_in(f"{manifest.__name__}.write_durably", write, save("slow"), save("quick"))
    dist.barrier()
    assert sw.load(folder, model) == "slow" and len(list(folder.iterdir())) == 2
    loaded = while_rank_0_is_in(f"{saving.__name__}._read", saving._read, lambda: sw.load(folder, model), save("new"))
    assert rank or loaded == "new"

    def as_another_job():
        with mock.patch.object(manifest, "job_name", return_value="0" * 32):
            save("other job")()

    with contextlib.nullcontext() if rank else pytest.raises(sw.ShardwrightError, match="Another job is saving"):
        while_rank_0_is_in(f"{saving.__name__}.write_parts", saving.write_parts, save("lost"), as_another_job)
    dist.barrier()
    assert sw.load(folder, model) == "other job" and len(list(folder.iterdir())) == 2


def test_saves_and_loads_that_overlap_lose_nothing(ranks, tmp_path):
    ranks(2).run(saves_that_overlap, tmp_path)


class Rowwise(torch.optim.Optimizer):
    """Its state is by row, in a list, and not all of it belongs to a parameter."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.state["all"] = {"steps": 0}

    @torch.no_grad()
    def step(self):
        self.state["all"]["steps"] += 1
        for p in (p for p in self.param_groups[0]["params"] if p.grad is not None and p.ndim == 2):
            past = self.state[p].setdefault("past", [p.grad.clone()])
            self.state[p]["rows"] = rows = p.grad.square().sum(1, keepdim=True) + self.state[p].get("rows", 1)
            p.sub_((p.grad + past[0]) / rows.sqrt() / (10 * self.state["all"]["steps"]))


def state_of_any_shape(folder):
    plain, first, second = net(), parallel(net(), **FSDP), parallel(net(seed=1), **TENSOR)
    for make in (Rowwise, lambda model: torch.optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3))):
        first.load_state_dict(plain.state_dict())
        train(plain, make(plain), [batch(0), batch(1)])
        train(first, optimizer := make(first), [batch(0)])
        average = {name: [p.detach() * 0.5] for name, p in first.named_parameters()}
        sw.save(folder, first, optimizer, extra=average)
        loaded = sw.load(folder, second, optimizer := make(second))
        assert_same(loaded, {name: [whole(x)] for name, [x] in average.items()}, 0)
        train(second, optimizer, [batch(1)])
        assert_same(sw.full_state_dict(second), dict(plain.state_dict()))
    with pytest.raises(sw.ShardwrightError, match="differ in DTensor 0 of extra"):
        sw.save(folder, first, extra=None if dist.get_rank() else average)


def test_dtensors_in_extra_and_optimizer_state_of_any_shape_resume_under_another_plan(ranks, tmp_path):
    ranks(2).run(state_of_any_shape, tmp_path)


def saved(folder):
    for name, model in (("good", net()), ("foreign", net(hidden=30))):
        sw.save(folder / name, parallel(model, **FSDP), torch.optim.SGD(model.parameters()))


def bad_checkpoints(folder, messages):
    model = parallel(net(seed=1), **FSDP)
    optimizer = adamw(model)
    train(model, optimizer, [batch()])
    before = sw.full_state_dict(model)
    for name, message in messages.items():
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.load(folder / name, model, optimizer)
        assert_same(sw.full_state_dict(model), before, 0)
        assert optimizer.state
    with pytest.raises(sw.ShardwrightError, match="not parallelized"):
        sw.load(folder / "good", net())


def wrong_arguments(folder):
    model, rank = parallel(net(), **FSDP), dist.get_rank()
    for function in (sw.save, sw.save_weights, sw.load):
        with pytest.raises(sw.ShardwrightError, match="differ in the folder"):
            function(folder / f"rank{rank}", model)
        with pytest.raises(sw.ShardwrightError, match="The folder is a NoneType"):
            function(None if rank else folder, model)
        with pytest.raises(sw.ShardwrightError, match=r"file can't be made|file holds no checkpoint"):
            function(folder / "file", model)
    for function in (sw.save, sw.load):
        with pytest.raises(sw.ShardwrightError, match="optimizer is a dict"):
            function(folder, model, {"step": 1})
        with pytest.raises(sw.ShardwrightError, match="differ in the optimizer"):
            function(folder, model, adamw(model) if rank else None)


def test_wrong_arguments_are_refused_and_write_nothing(ranks, tmp_path):
    (tmp_path / "file").write_text("kept")
    ranks(2).run(wrong_arguments, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_bad_checkpoint_leaves_the_model_as_it_was(ranks, tmp_path):
    ranks(2).run(saved, tmp_path)
    damages = {
        "truncated": ("*/__1_0.distcp", lambda data: data[:-9]),
        "flipped": ("*/__0_0.distcp", lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:]),
        "unreadable": (manifest.MANIFEST, lambda data: data[:20]),
        "newer": (manifest.MANIFEST, lambda data: json.dumps(json.loads(data) | {"version": 2}).encode()),
    }
    for name, (pattern, damage) in damages.items():
        [file] = shutil.copytree(tmp_path / "good", tmp_path / name).glob(pattern)
        file.write_bytes(damage(file.read_bytes()))
    messages = dict.fromkeys(damages, "damaged") | {
        "newer": "has version 2",
        "foreign": r"another model: up.weight is \[30, 10\] there",
        "good": "another optimizer: SGD",
        "absent": "holds no checkpoint",
    }
    ranks(2).run(bad_checkpoints, tmp_path, messages)

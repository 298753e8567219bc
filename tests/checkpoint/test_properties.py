"""Whatever the model, the plans and the failure, a folder holds every element of one save."""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.checkpoint import export
from shardwright.checkpoint.chunks import flaw
from shardwright.checkpoint.files import contents
from tests.checkpoint.trees import everything, fill, job
from tests.support.writes import copying_at_each_write, failing_write

RECIPES = ("fsdp", "tensor", "data")


def attempts(save, rank):
    """Run `save` with that rank's first write failing, then its second, and so on. Yields whether it said so."""
    for number in itertools.count():
        with failing_write(number if dist.get_rank() == rank else None) as made:
            try:
                save()
                failed = False
            except sw.ShardwrightError as error:
                assert "disk full" in str(error)
                failed = True
        counts = [0] * dist.get_world_size()
        dist.all_gather_object(counts, len(made))
        yield failed
        if counts[rank] <= number:
            return


def expected(seed, step):
    fill(*(plain := job(seed)), step)
    return plain


def listed(state):
    """Ties have only their first name in files, so each distinct tensor is listed once."""
    firsts = {}
    for name, x in state.items():
        if torch.is_tensor(x):
            firsts.setdefault((x.data_ptr(), x.stride()) if x.numel() else name, (name, x.tolist()))
    return dict(firsts.values()) | {name: repr(x) for name, x in state.items() if not torch.is_tensor(x)}


def exported(folder):
    others = torch.load(folder / export.EXTRA_STATE) if (folder / export.EXTRA_STATE).exists() else {}
    assert (folder / "tokenizer.json").read_text() == "the user's"
    return listed({name: x.whole({}).clone() for name, x in contents(folder).items()} | others)


def save_both_ways(seed, recipe, folder):
    fill(*(sharded := job(seed, recipe)), 1)
    sw.save(folder / "run", *sharded, extra=1)
    sw.save_weights(folder / "export", sharded[0])
    return sharded


def resume(seed, recipe, folder, step):
    sharded = job(seed, recipe)
    assert sw.load(folder / "run", *sharded) == step
    assert everything(*sharded) == everything(*expected(seed, step))


def save(seed, recipe, folder):
    save_both_ways(seed, recipe, folder)


def with_tokenizer(folder):
    (folder / "export").mkdir()
    (folder / "export" / "tokenizer.json").write_text("the user's")
    return folder


@pytest.mark.parametrize("seed", range(7))
def test_a_random_tree_resumes_under_another_plan_and_is_exported_whole(ranks, tmp_path, seed):
    draw = random.Random(seed)
    sizes, recipes = draw.sample([1, 2, 3], 2), draw.sample(RECIPES, 2)
    ranks(sizes[0]).run(save, seed, recipes[0], with_tokenizer(tmp_path))
    ranks(sizes[1]).run(resume, seed, recipes[1], tmp_path, 1)
    assert exported(tmp_path / "export") == listed(expected(seed, 1)[0].state_dict())


def failing_saves(seed, folder):
    sharded, steps, outcomes = save_both_ways(seed, "fsdp", folder), itertools.count(2), set()
    plain, last, step = job(seed), 1, 1

    def save():
        sw.save(folder / "run", *sharded, extra=step)

    for rank in range(dist.get_world_size()):
        fill(*sharded, step := next(steps))
        for failed in attempts(save, rank):
            fill(*sharded, 0)
            found = sw.load(folder / "run", *sharded)
            assert found in ((last, step) if failed else (step,))
            fill(*plain, found)
            assert everything(*sharded) == everything(*plain)
            outcomes.add((failed, found == step))
            last = found
            fill(*sharded, step := next(steps))
    assert {(True, False), (False, True)} <= outcomes
    return last


@pytest.mark.parametrize("seed", [2])
def test_a_save_that_fails_at_any_write_leaves_itself_or_the_last(ranks, tmp_path, seed):
    last, _ = ranks(2).run(failing_saves, seed, tmp_path)
    ranks(3).run(resume, seed, "tensor", tmp_path, last)
    assert len(list((tmp_path / "run").iterdir())) == 2


def failing_exports(seed, folder, sizes):
    """The earlier export and the new one may each be one file, or several with an index."""
    sharded, place = save_both_ways(seed, "fsdp", folder), folder / "export"
    old, new = (listed(expected(seed, step)[0].state_dict()) for step in (1, 2))

    def write(step, where=place):
        fill(*sharded, step)
        with mock.patch.object(export, "FILE_BYTES", sizes[step - 1]):
            sw.save_weights(where, sharded[0])

    write(1)
    with contextlib.nullcontext() if dist.get_rank() else copying_at_each_write(place, folder / "killed"):
        write(2)
    killed = sorted((folder / "killed").iterdir())
    found = [exported(copy) for copy in killed]
    assert found == [old] * found.count(old) + [new] * found.count(new) and old in found and new in found
    dist.barrier()
    with mock.patch("shardwright.checkpoint.staging.job_name", return_value="0" * 32):
        for copy in killed[found.count(old) - 1 :][:2]:  # the next job tidies up
            write(2, copy)
            assert exported(copy) == new and {x.name for x in copy.iterdir()} == {x.name for x in place.iterdir()}
            assert not any(x.is_symlink() for x in copy.iterdir())
    write(1)
    for failed in attempts(lambda: write(2), 0):
        found = exported(place)
        assert found in ((old, new) if failed else (new,))
        dist.barrier()
        if found == new:
            write(1)


@pytest.mark.parametrize(("seed", "sizes"), [(2, (1 << 30, 500)), (0, (500, 500)), (1, (500, 1 << 30))])
def test_an_export_that_fails_or_is_killed_at_any_write_leaves_itself_or_the_last(ranks, tmp_path, seed, sizes):
    ranks(2).run(failing_exports, seed, with_tokenizer(tmp_path), sizes)


def pieces(draw, box):
    dim = draw.randrange(len(box))
    if len(box[dim]) < 2 or draw.random() < 0.2:
        return [box]
    cut = draw.randrange(1, len(box[dim]))
    halves = [(*box[:dim], side, *box[dim + 1 :]) for side in (box[dim][:cut], box[dim][cut:])]
    return [piece for half in halves for piece in pieces(draw, half)]


def test_the_proof_of_a_tiling_agrees_with_counting():
    draw = random.Random(0)
    for _ in range(500):
        shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
        boxes, others = (pieces(draw, tuple(map(range, shape))) for _ in range(2))
        boxes = boxes[draw.randint(0, 1) :] + draw.sample(others, draw.randint(0, 1))
        counts = torch.zeros(shape)
        for box in boxes:
            counts[tuple(slice(side.start, side.stop) for side in box)] += 1
        found = flaw(shape, boxes)
        assert (found is None) == bool((counts == 1).all())
        if found:
            named = counts[tuple(slice(*map(int, x.split(":"))) for x in found.split("[")[1].split("]")[0].split(","))]
            assert named.numel() and (named == 0 if "lacks" in found else named > 1).all()
    assert flaw([], [()]) is None and flaw([0, 3], []) is None and flaw([], []) and flaw([2], [(range(3),)])

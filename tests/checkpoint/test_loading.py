"""A load runs the model's own code, as PyTorch's does, and none from the files."""

import json
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.checkpoint import manifest, modules
from shardwright.checkpoint.files import contents
from tests.checkpoint.trees import Leaf, Remembering, X, converting, everything, fill
from tests.support.compare import compute_bound, whole


def job(model, step):
    sw.parallelize(model, (X,), cluster=compute_bound(dist.get_world_size()), recipe={"fsdp": "dp"})
    fill(model, optimizer := torch.optim.SGD(model.parameters(), lr=0, momentum=0.5), step)
    return model, optimizer


class Newer(Leaf):
    """Its `count` has become a longer `counts`."""

    _version = 2

    def __init__(self, hidden):
        super().__init__(hidden)
        del self.count
        self.register_buffer("counts", torch.zeros(2))
        self.events = []
        self.register_load_state_dict_post_hook(lambda module, keys: module.events.append("loaded"))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.events.append(metadata["version"])
        if metadata["version"] < 2:
            state[f"{prefix}counts"] = state.pop(f"{prefix}count").repeat(2)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def migrate(folder):
    old, new = job(Leaf(5), 1), job(Newer(5), 2)
    sw.save(folder, torch.compile(old[0]), old[1])
    sw.load(folder, *new)
    assert new[0].events == [1, "loaded"] and new[0].counts.tolist() == [old[0].count.item()] * 2
    assert everything(*new)["tensors"][:-1] == everything(*old)["tensors"][:-1]
    Newer(5).load_state_dict(sw.full_state_dict(new[0]))
    sw.save(folder, job(torch.compile(Leaf(5), backend="eager"), 1)[0])
    sw.load(folder, (compiled := job(torch.compile(Leaf(5), backend="eager"), 2))[0])
    assert everything(*compiled)["tensors"] == everything(*old)["tensors"]


def test_a_module_upgrades_its_older_state(ranks, tmp_path):
    ranks(2).run(migrate, tmp_path)


def refusals(folder):
    def refused(saved, loaded, message):
        sw.save(folder, job(saved, 1)[0])
        before = everything(*(target := job(loaded, 2)))
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.load(folder, loaded)
        assert everything(*target) == before

    def build(quirk=lambda leaf: None, hidden=5):
        quirk(leaf := Remembering(hidden))
        return leaf

    def failing(leaf):
        leaf.register_load_state_dict_post_hook(lambda *_: None if dist.get_rank() == 0 else 1 / 0)

    def tie(leaf):
        leaf.down.weight = leaf.up.weight

    one_way = converting("kernel", torch.neg)
    refused(build(one_way), build(one_way), "doesn't take its state dict")
    refused(build(), build(hidden=2), r"another model: up.weight is \[5, 4\] there")
    refused(build(), build(failing), "division by zero")
    refused(build(hidden=4), build(tie, 4), "ties up.weight to down.weight, but they differ")


def test_a_load_that_fails_part_way_is_undone_on_every_rank(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path)


def views_and_gaps(folder):
    one, other = (job(Leaf(5), step)[0] for step in (1, 2))
    for model in (one, other):
        model.register_buffer("row", model.up.weight.detach()[1])
    sw.save(folder, one, extra="whole")
    with (
        mock.patch.object(modules, "part_of", lambda x: modules.Part(tuple(x.shape), [])),
        pytest.raises(sw.ShardwrightError, match=r"lacks the elements .*\(2 tensors are not whole\)"),
    ):
        sw.save(folder, one)
    assert sw.load(folder, other) == "whole" and whole(other.row).equal(whole(one.up.weight)[1])


def test_a_view_is_saved_whole_and_a_save_with_a_gap_is_not_committed(ranks, tmp_path):
    ranks(2).run(views_and_gaps, tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def foreign_files(folder):
    model, code = job(Leaf(2), 1)[0], MakesFolder(folder / "ran")

    def refused(name, change, message):
        sw.save(folder, model)
        listing = json.loads((folder / manifest.MANIFEST).read_text())
        change(file := folder / listing["folder"] / name)
        listing["files"][name] = manifest._fingerprint(file)
        (folder / manifest.MANIFEST).write_text(json.dumps(listing))
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.load(folder, model)
        assert not code.path.exists()

    def overwrite_start(file):
        with file.open("r+b") as stream:
            torch.save(code, stream)

    def redirect(file):
        file.write_bytes(file.read_bytes().replace(b"__0_0.distcp", b"../outside.x"))

    refused(".metadata", lambda file: file.write_bytes(pickle.dumps(code)), "not a checkpoint's index")
    refused("record.pt", lambda file: torch.save(code, file), "more than plain data")
    refused("__0_0.distcp", overwrite_start, "Can't read")
    refused(".metadata", redirect, "outside its folder")
    refused("../outside", lambda file: file.touch(), "outside its folder")


def test_reading_runs_no_code_and_stays_in_the_folder(ranks, tmp_path):
    ranks(1).run(foreign_files, tmp_path)
    (index := tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(sw.ShardwrightError, match="outside its folder"):
        contents(index)

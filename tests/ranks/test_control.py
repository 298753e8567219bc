"""Ranks that are out of step, or of which one fails, all stop soon and say the same."""

import contextlib
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright import torch_private
from shardwright.capture import Call
from shardwright.ranks import agreement, channel, control, world
from shardwright.ranks.world import World
from tests.runtime.small import FSDP, assert_same, batch, gradients, net, pair, parallel
from tests.support.pool import Pool, RankError


def refused_alike(message, action):
    with pytest.raises(sw.ShardwrightError, match=message) as error:
        action()
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(error.value))
    assert len(set(messages)) == 1


def out_of_step(folder):
    (plain, model), odd = pair(**FSDP), dist.get_rank() == 1

    def loss():
        return model(**batch())["loss"]

    for activity, action in {
        "run backward": loss().backward,
        "save a checkpoint": lambda: sw.save(folder, model),
        "load a checkpoint": lambda: sw.load(folder, model),
        "export the weights": lambda: sw.save_weights(folder, model),
        "gather the state dict": lambda: sw.full_state_dict(model),
        "use all of a sharded tensor": lambda: model.up.weight.norm().item(),
        "set up a model": lambda: parallel(net()),
    }.items():
        refused_alike(
            f"ranks 0 and 2 are about to call the model; rank 1 is about to {activity}", action if odd else loss
        )
    assert not list(folder.iterdir())
    refused_alike("differ in the call that backward is for", [loss(), loss()][odd].backward)
    refused_alike("Ranks [01] and [12] differ in the gradient of output 0", (loss() * (1 + odd)).backward)
    with model.no_sync() if odd else contextlib.nullcontext():
        refused_alike("differ in no_sync", loss().backward)
    output = model(**batch())
    refused_alike("differ in the outputs that the loss uses", [output["loss"], output["logits"].sum()][odd].backward)
    weights = torch.rand(5, 7, 13, generator=torch.Generator().manual_seed(int(odd)))
    for read in (lambda x: x, lambda x: x.full_tensor(), lambda x: x.float().tanh()):
        output = model(**batch())
        total = output["loss"] + (read(output["logits"]) * weights).sum()
        refused_alike("differ in the gradient of a gathered output", total.backward)
    call, state = Call(plain.forward, (), batch()), {"scale": torch.full((4,), 2.0 + odd)}
    refused_alike("differ in the contents of scale", lambda: agreement.check_call(World(), "call", call, {}, 1, state))
    twin = parallel(net(), **FSDP)
    refused_alike("differ in the model that they call", lambda: (twin if odd else model)(**batch()))

    # A batch that is bad for all ranks can be skipped.
    with pytest.raises(IndexError):
        model(**batch() | {"ids": batch()["ids"] + 13})
    assert all(p.grad is None for p in model.parameters())
    loss().backward(), plain(**batch())["loss"].backward()
    assert_same(gradients(model), gradients(plain))


def test_ranks_that_are_out_of_step_say_who_does_what_and_can_go_on(ranks, tmp_path):
    ranks(3).run(out_of_step, tmp_path)


class Copying:
    """Stands for the event after a copy from a device."""

    is_done = False

    def query(self):
        return self.is_done

    def synchronize(self):
        self.is_done = True


def late_marks():
    rank, shared = dist.get_rank(), World().control
    channel = control.Control(shared.ranks, dist.PrefixStore("late", shared.store), 60)

    def mark(name, value, event=None):
        made = control.Mark(name, "Mend it", torch.tensor([value, value], dtype=torch.float64))
        made._copied = event
        return made

    many = [mark(f"tensor {index}", rank * (index == 37)) for index in range(40)]
    refused_alike("Ranks 0 and 2 differ in tensor 37. Mend it.$", lambda: channel.meet("call", marks=many))
    with mock.patch.object(control, "PATIENCE_SECONDS", 0.01), mock.patch.object(control.log, "warning") as warning:
        if rank == 0:
            shared.store.wait(["reminded"])  # which only a waiting rank's warning sets
        warning.side_effect = lambda *_: shared.store.set("reminded", "")
        channel.begin("save")
    slow = Copying() if rank == 1 else None
    channel.meet("call", marks=[mark("equal", 3), mark("slow", rank // 2, slow)])
    channel.meet("call", marks=[mark("equal", 4)])
    assert slow is None or not slow.is_done
    refused_alike("differ in slow.*in an earlier step", lambda: channel.begin("save"))
    refused_alike("can't go on.*differ in slow", lambda: channel.meet("call"))


def test_contents_on_a_device_are_compared_later_without_a_wait(ranks):
    ranks(3).run(late_marks)


@pytest.mark.parametrize("shape", [(), (1000,), (3, 7, 50), (400, 1)])
def test_gradients_clash_only_beyond_rounding_and_are_read_in_pieces(shape):
    def clash(*grads):
        bounds = torch.tensor([[mark.bounds() for mark in agreement._gradient_marks("", x)] for x in grads])
        return bool((bounds[..., 0].amax(0) > bounds[..., 1].amin(0)).any())

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(agreement, "PIECE", 64):
        assert max(piece.numel() for piece in agreement._pieces(torch.atleast_1d(x))) <= 64
        assert not clash(x, x * (1 + 1e-4)) and not clash(x / 0, x / 0)
        assert not clash(torch.ones(shape), torch.ones(()).expand(shape))
        assert clash(x, -x) and clash(x, x * 1.05) and clash(x, x / 0) and clash(torch.ones(shape), -torch.ones(shape))
        assert clash(x, x.flatten().roll(1).view(shape)) == bool(shape)


def faults_in_turn(folder):
    """Each fault ends a job, so the ranks start another."""
    rank, ids = dist.get_rank(), torch.arange(18).view(6, 3) % 8

    def job(name, recipe):
        dist.destroy_process_group()
        dist.init_process_group("gloo", (folder / name).as_uri(), rank=rank, world_size=3)
        model = nn.Sequential(nn.Embedding(8, 6), nn.Linear(6, 6))
        return parallel(model, {"input": ids}, recipe={recipe: "dp"}, timeout=60)

    model, bad, start = job("token", "data"), ids.clone(), time.monotonic()
    bad[-1, -1] = 8
    cause = "Rank 2 failed as it tried to call the model: IndexError"
    with pytest.raises(IndexError) if rank == 2 else pytest.raises(sw.ShardwrightError, match=cause):
        model(input=bad).sum().backward()
    assert time.monotonic() - start < 30
    for later in (lambda: model(input=ids), lambda: sw.save(folder / "run", model)):
        with pytest.raises(sw.ShardwrightError, match=f"can't go on. {cause}"):
            later()

    model = job("killed", "fsdp")
    sw.save(folder / "run", model, extra="whole")
    if rank == 1:
        dist.checkpoint.FileSystemWriter.write_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sw.ShardwrightError, match="because rank 1 died"):
        sw.save(folder / "run", model)
    (folder / f"passed{rank}").touch()


@pytest.mark.slow
def test_the_others_name_a_rank_that_raises_in_a_step_or_is_killed_while_saving(tmp_path):
    with contextlib.closing(Pool(3, timeout=120)) as pool, pytest.raises(RankError, match="Rank 1 died"):
        pool.run(faults_in_turn, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("passed*")) == ["passed0", "passed2"]
    [data] = (tmp_path / "run").glob("save-*")
    assert data.name in (tmp_path / "run/checkpoint.json").read_text()
    assert torch.load(data / "record.pt")["extra"] == "whole"


def timeouts():
    usual = torch_private.timeout_seconds(dist.group.WORLD, torch.device("cpu"))
    try:
        ranks = World(timeout=4321)
        groups = [*map(ranks.groups(mesh := sw.Mesh(a=2, b=2)), [(0,), (1,), (0, 1)])]
        groups = [*(group.process_group for group in groups), *ranks.device_mesh(mesh).get_all_groups()]
        assert {torch_private.timeout_seconds(group, ranks.device) for group in groups} == {4321}
    finally:
        World(timeout=usual)


def test_a_timeout_holds_from_the_start_and_for_new_groups(ranks):
    ranks(4).run(timeouts)


@pytest.mark.parametrize(
    ("gpus", "may_share", "backend", "told"),
    [
        (["", ""], "0", "gloo", "the CPU"),
        (["a", "b"], "0", "nccl", "GPUs"),
        (["a", ""], "0", "gloo", "rank 1 sees no GPU"),
        (["a", "a"], "0", "gloo", "share 1 GPU. Start one rank for each"),
        (["a", "a"], "1", "nccl", "GPUs"),
    ],
)
def test_the_backend_follows_which_gpu_each_rank_has(monkeypatch, gpus, may_share, backend, told):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", may_share)
    chosen, where = world._choose_backend(gpus)
    assert chosen == backend and told in where


def test_a_rank_connects_to_a_few_others_and_its_failure_reaches_all(monkeypatch):
    """The ranks are threads, as only from 6 on are there some that never talk."""
    size, store, own, count = 12, dist.HashStore(), threading.local(), lambda: len(os.listdir("/dev/fd"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv(channel.LAZY, "1")  # which the threads would take back from each other
    monkeypatch.setattr(dist, "get_rank", lambda: own.rank)

    def on_all(action):
        def run(rank):
            own.rank = rank
            return action(rank)

        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(run, range(size)))

    def talk(rank):
        channel = control.Control(list(range(size)), store, 30)
        assert channel.gather(rank) == list(range(size)) and channel.broadcast(rank) == 0
        return channel

    def fail(rank):
        if rank == 7:
            return channels[rank].end("Rank 7 broke")
        with pytest.raises(sw.ShardwrightError, match="Rank 7 broke"):
            channels[rank].meet("call")
        return None

    before, start = count(), time.monotonic()
    channels = on_all(talk)
    assert count() - before < size * (size - 1)  # which would be the sockets alone
    monkeypatch.setattr(channel.pending, "ROLL_CALL_SECONDS", 0)
    on_all(fail)
    assert time.monotonic() - start < 25


def refusing_while_one_prepares():
    own = World.of(None).control
    with pytest.raises(sw.ShardwrightError, match="out of step"):
        if dist.get_rank():
            own.meet("do one thing")
        with own.preparing("call the model"):
            own.meet("do another")
    own.meet("go on")


def test_a_refusal_that_all_ranks_have_raised_is_not_told_again(ranks):
    ranks(2).run(refusing_while_one_prepares)

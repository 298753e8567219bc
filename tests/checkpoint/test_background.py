"""Saves that go on while the job trains."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.checkpoint import saving
from tests.runtime.small import FSDP, TENSOR, assert_same, batch, net, parallel, train

WRITE = "torch.distributed.checkpoint.FileSystemWriter.write_data"


def job(seed=0, options=FSDP):
    model = parallel(net(seed=seed), **options)
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


@contextlib.contextmanager
def held_back():
    """The writing starts when this ends."""
    go, write = threading.Event(), saving.write_parts
    with mock.patch.object(saving, "write_parts", lambda *args: go.wait() and write(*args)):
        try:
            yield
        finally:
            go.set()


def train_meanwhile(folder):
    (model, optimizer), (other, others) = job(), job(1, TENSOR)
    sw.save(folder / "first", model, optimizer, wait=False)  # whose copy is used again
    train(model, optimizer, [batch(0)])
    sw.load(folder / "first", other, others)
    assert_same(sw.full_state_dict(other), dict(net().state_dict()), 0)
    extra = {"seen": torch.ones(1)}
    with held_back():
        future = sw.save(folder, model, optimizer, extra=extra, wait=False)
        extra["seen"] += 1
        train(model, optimizer, [batch(1)])
        assert not future.done() and not (folder / "checkpoint.json").exists()
        dist.barrier()
    assert sw.load(folder, other, others) == {"seen": 1} and future.done()
    train(other, others, [batch(1)])
    assert_same(sw.full_state_dict(other), sw.full_state_dict(model))


def test_it_saves_the_moment_of_its_call_and_a_load_waits_for_it(ranks, tmp_path):
    ranks(2).run(train_meanwhile, tmp_path)


def copied_bytes(folder):
    model, optimizer = job(options={"recipe": {"data": "dp"}})
    train(model, optimizer, [batch(0)])
    with mock.patch.object(saving, "copied_to_host", wraps=saving.copied_to_host) as copy:
        sw.save(folder, model, optimizer, wait=False).result()
    whole = sum(x.nbytes for x in model.buffers()) + sum(
        x.nbytes * (1 + 2 * (x in optimizer.state)) for x in model.parameters()
    )
    return sum(x.nbytes for part in copy.call_args.args[0].values() for _, x in part.blocks) / whole


def test_replicas_share_the_copying(ranks, tmp_path):
    shares = ranks(2).run(copied_bytes, tmp_path)
    assert sum(shares) == pytest.approx(1) and min(shares) > 0.2


def fail_on_one_rank(folder):
    model, _ = job()
    sw.save(folder, model, extra=1)
    for askers in ((), (0,), (0, 1)):
        with mock.patch(WRITE, side_effect=OSError("disk full")) if dist.get_rank() else contextlib.nullcontext():
            concurrent.futures.wait([future := sw.save(folder, model, extra=2, wait=False)])
        if dist.get_rank() in askers:
            with pytest.raises(sw.ShardwrightError, match="disk full"):
                future.result()
        if len(askers) < 2:
            with pytest.raises(sw.ShardwrightError, match=r"background save .* disk full"):
                sw.save(folder, model, extra=3)
        assert sw.load(folder, model) == 1 and len(list(folder.iterdir())) == 2
    with pytest.raises(sw.ShardwrightError, match="differ in wait="):
        sw.save(folder, model, wait=bool(dist.get_rank()))


def test_a_failure_is_raised_on_every_rank_until_all_have_seen_it(ranks, tmp_path):
    ranks(2).run(fail_on_one_rank, tmp_path)


def end_during_a_save(rank, folder, how):
    def write(*args):
        ended.wait()
        if how == "failed":
            raise OSError("disk full")
        own(*args)
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    (model, _), own, ended = job(), saving.write_parts, threading.Event()
    sw.save(folder / "run", model, extra="earlier")
    saving.write_parts = write
    sw.save(folder / "run", model, extra="later", wait=False)
    dist.destroy_process_group()
    ended.set()


def resumed(folder):
    return sw.load(folder, job()[0])


@pytest.mark.parametrize(("how", "status"), [("well", 0), ("failed", 1), ("killed", -signal.SIGKILL)])
def test_a_job_may_end_during_a_save(ranks, tmp_path, how, status):
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=end_during_a_save, args=(rank, tmp_path, how)) for rank in range(2)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [status] * 2
    finally:
        for process in processes:
            process.kill()
    assert ranks(2).run(resumed, tmp_path / "run") == ["earlier" if status else "later"] * 2

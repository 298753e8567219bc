"""With batch="local", one rank may do without the others what it may under DDP."""

import contextlib
import copy
import gc
import io
import time
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwright as sw
from shardwright.comm.pending import recording
from shardwright.ranks import roll_call
from shardwright.tensors.fetching import Fetcher
from tests.runtime import test_local
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_local import DATA, Net, own_rows, roomy_twins, twins, usual
from tests.support import emulated_gpu
from tests.support.compare import whole
from tests.support.pool import Pool


def step(model, number=0):
    usual(model.train(), own_rows(number)).backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()


def compare(scripts, options, build=Net):
    """What each script returns on each rank, and the weights after one more step."""
    models = twins(options, build().double())
    for script in scripts:
        found = []
        for model in models:
            figures = script(model, model.module, dist.get_rank())
            step(model, 1)
            found.append({script.__name__: (figures, sw.full_state_dict(model.module))})
        assert_same(*found)


def evaluating(model, net, rank):
    """The others wait in a barrier, and then at their next call."""
    figures = []
    for wait in (dist.barrier, lambda: step(model)):
        step(model)
        if rank == 0:
            with recording() as traffic, torch.inference_mode():
                figures += [net.eval()(own_rows(3)), net.layers(own_rows(4))]
            assert not traffic
        wait()
    return figures


def evaluating_unevenly(model, net, rank):
    with torch.no_grad():
        total = sum(net.eval()(own_rows(batch))[0].sum() for batch in range(1 + rank))
    dist.all_reduce(total)
    return total


def evaluating_with_gradients(model, net, rank):
    x, figures = own_rows(5).requires_grad_(), []
    if rank == 1:
        kept = net.eval()(x)[0].sum()
        figures += [kept, net(x)[0], *torch.autograd.grad(kept, x)]
    with model.no_sync():
        usual(model.train(), own_rows(6)).backward()
    return figures


def logging(model, net, rank):
    weight, figures = net.head.weight, []
    if rank == 0:
        figures += [weight.norm().item(), (2 * weight).square().sum(0), weight[1:].T.tolist(), whole(weight).clone()]
        figures += [safetensors.torch.load(safetensors.torch.save(net.state_dict()))]
        figures += [weight.detach().numpy().copy(), sw.full_state_dict(net), copy.deepcopy(net.state_dict())]
    return [figures, whole(weight.detach().clone())]


def averaging(model, net, rank):
    means = [p.detach().clone() for p in net.parameters()] if rank == 0 else []
    for number in range(2):
        step(model, number)
        with torch.no_grad():
            for mean, p in zip(means, net.parameters(), strict=False):
                mean.lerp_(p, 0.3)
    return list(map(whole, means))


def swapping(model, net, rank):
    """All keep an average, which the first puts in the weights' place to evaluate it."""
    weights, figures = list(net.parameters()), []
    means = [0.5 * p.detach() for p in weights]
    for put in (lambda p, x: p.data.copy_(x), lambda p, x: setattr(p, "data", x)):
        if rank == 0:
            saved = [p.detach().clone() for p in weights]
            for tensors in (means, saved):
                for p, x in zip(weights, tensors, strict=True):
                    put(p, x)
                with torch.no_grad():
                    figures.append(net.eval()(own_rows(2)))
        step(model)
    return figures


def merging_and_unmerging(model, net, rank):
    if rank == 0:
        change = net.extra.weight.detach()[:5] @ net.extra.weight.detach()
        net.head.weight.data += change
        torch.save(net.state_dict(), file := io.BytesIO())
        net.head.weight.data[:] -= change
        return torch.load(io.BytesIO(file.getvalue()), "cpu")
    return {}


def with_copies(model, net, rank):
    teacher, first = copy.deepcopy(net).eval(), copy.deepcopy(net) if rank == 0 else None
    part, mean = copy.deepcopy(net.layers), AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    assert hasattr(teacher.head.weight, "full_tensor") == hasattr(net.head.weight, "full_tensor")
    for number in range(2):
        step(model, number)
        mean.update_parameters(net)
    figures = [teacher(own_rows(1)), part(own_rows(2)), mean.eval()(own_rows(3))]
    if first:
        usual(first, own_rows(4)).backward()
        with torch.no_grad():
            for old, new in zip(teacher.parameters(), net.parameters(), strict=True):
                old.lerp_(new, 0.5)
        torch.save(net, file := io.BytesIO())
        assert b"shardwright" not in file.getvalue()
        figures += [
            gradients(first),
            torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)(own_rows(5).cpu()),
        ]
        figures += [teacher(own_rows(1))]
    return figures


def unloading(model, net, rank):
    """On every rank, as peft does once it has merged its adapters."""
    wrapped, net.layers[0] = net.layers[0], nn.Sequential(net.layers[0])
    with torch.no_grad():
        figures = net(own_rows(0))
    net.layers[0] = wrapped
    return figures


CALLS = (evaluating, evaluating_unevenly, evaluating_with_gradients, with_copies, unloading)
ARITHMETIC = (logging, averaging, swapping, merging_and_unmerging)


@pytest.mark.parametrize(
    ("size", "options", "scripts"),
    [(2, DATA, CALLS), (3, FSDP, CALLS + ARITHMETIC), (4, GRID, (evaluating, merging_and_unmerging))],
)
def test_work_on_one_rank_gives_ddps_numbers(ranks, size, options, scripts):
    ranks(size).run(compare, scripts, options)


class WithTable(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(3))


def with_buffers():
    compare([evaluating], DATA, WithTable)
    compare([evaluating], FSDP, lambda: Net(nn.BatchNorm1d))


def reading_before_the_step(model, net, rank):
    optimizer, figures = torch.optim.SGD(net.parameters(), 0.1), []
    usual(model.train(), own_rows(2)).backward()
    if rank == 0:
        figures += [p.norm().item() for p in net.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    return figures


def reading_in_a_closure(model, net, rank):
    """Lightning runs its training step and most hooks there."""
    optimizer, figures = torch.optim.SGD(net.parameters(), 0.1), []

    def closure():
        optimizer.zero_grad()
        usual(model.train(), own_rows(2)).backward()
        if rank == 0:
            figures.extend(p.norm().item() for p in net.parameters())

    optimizer.step(closure)
    optimizer.step(closure=closure)
    optimizer.zero_grad()
    return [figures, [p.norm().item() for p in net.parameters() if rank == 0]]


def resetting_momentum_apart(model, net, rank):
    """Each rank does it alone, as when one is very late."""
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    for number in range(3):
        usual(model.train(), own_rows(number)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for turn in range(dist.get_world_size() * (number == 0)):
            for state in optimizer.state.values() if rank == turn else ():
                state["momentum_buffer"].zero_()
            dist.barrier()
    return []


def saving_what_the_others_have_dropped(model, net, rank):
    """As at the end of a script's `main`."""
    optimizer, file = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), io.BytesIO()
    usual(model.train(), own_rows(2)).backward()
    optimizer.step()
    optimizer.zero_grad()
    halves = [p.detach() / 2 for p in net.parameters()]
    if rank:
        del optimizer, halves
        gc.collect()
    dist.barrier()
    if rank:
        return []
    torch.save([halves, optimizer.state_dict()["state"]], file)
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


@pytest.mark.parametrize(
    "script",
    [reading_before_the_step, reading_in_a_closure, resetting_momentum_apart, saving_what_the_others_have_dropped],
)
def test_work_on_one_rank_around_an_optimizer_gives_ddps_numbers(ranks, script):
    ranks(2).run(compare, [script], FSDP)


def evaluating_checkpoints(model, net, rank):
    """All load each, and the first evaluates it."""
    state, figures = copy.deepcopy(sw.full_state_dict(net)), []
    for scale in (2, 3, 1):
        net.load_state_dict({name: scale * x for name, x in state.items()})
        if rank == 0:
            with torch.no_grad():
                figures.append(net.eval()(own_rows(2)))
    return figures


def test_writes_on_all_ranks_wait_for_a_lone_rank_each_time_round(ranks):
    ranks(2).run(compare, [evaluating_checkpoints], FSDP)


def test_an_evaluation_on_one_rank_leaves_the_buffers_to_follow_ddp(ranks):
    ranks(2).run(with_buffers)


def all_together(model, net, rank):
    with mock.patch.object(Fetcher, "whole", side_effect=AssertionError):
        time.sleep(0.8 * rank)
        with torch.no_grad():
            return [net.eval()(own_rows(0)), whole(net.head.weight.clone().mul_(2))]


def late(model, net, rank):
    """So late that each rank does by itself what all do."""
    state = {name: 2 * x for name, x in sw.full_state_dict(net).items()}
    with mock.patch.object(roll_call.RollCall, "all_are_here", impatient):
        time.sleep(0.6 * rank)
        net.load_state_dict(state)
        time.sleep(10 * roll_call.IDLE_SECONDS * rank)  # the threads take up to four looks to stand in
        usual(model.eval(), own_rows(1)).backward()
    return copy.deepcopy(gradients(net))


def impatient(self, subject, seconds=None, usual=roll_call.RollCall.all_are_here):
    return usual(self, subject, 0.01)


def with_a_late_rank():
    compare([all_together], TENSOR)
    with mock.patch.object(Fetcher, "whole", autospec=True, side_effect=Fetcher.whole) as fetch:
        compare([late], FSDP)
    return fetch.called


def test_a_late_rank_is_waited_for_and_a_very_late_one_changes_no_number(ranks):
    assert ranks(2).run(with_a_late_rank) == [True, True]


def waiting_for_a_device():
    """On NCCL a collective returns at once, and the host stops at whatever next needs the device."""
    ddp, model = twins(FSDP)
    calls, store, start = model.head.weight.sharding.control.roll_call, dist.group.WORLD.get_group_store(), time.time()
    with (
        mock.patch.object(calls, "_is_on_host", False),
        mock.patch.object(roll_call.torch_private, "collectives_begun", lambda _: dist.get_rank()),
    ):
        if dist.get_rank() == 0:
            with torch.no_grad():
                assert_same(model(own_rows(0)), ddp.module(own_rows(0)))
            store.set("evaluated", "")
        while not store.check(["evaluated"]):
            time.sleep(0.01)
    assert time.time() - start < roll_call.PATIENCE_SECONDS


def test_a_rank_that_has_begun_a_later_collective_is_not_waited_for(ranks):
    ranks(2).run(waiting_for_a_device)


def keeping_a_change(how):
    model = twins(FSDP)[1]
    weight, other = model.head.weight, 2 * model.head.weight.detach()
    if dist.get_rank() == 0:
        weight.data = {"sharded": other, "plain": torch.ones(5, 6).double()}[how]
    with pytest.raises(sw.ShardwrightError, match="what they wrote into a sharded tensor"):
        model(own_rows(0))


@pytest.mark.parametrize("how", ["sharded", "plain"])
def test_a_change_that_one_rank_keeps_stops_the_next_call(how):
    with contextlib.closing(Pool(2)) as pool:
        pool.run(keeping_a_change, how)


def accumulating_unevenly(model, net, rank):
    figures = []
    for calls in (1 + rank, 4 - rank, 2):
        model.zero_grad()
        for number in range(calls):
            with model.no_sync() if number < calls - 1 else contextlib.nullcontext():
                usual(model, own_rows(number)).backward()
        figures.append(copy.deepcopy(gradients(net)))
    return figures


def unevenly(options, make):
    ddp, model = make(options, Net(nn.BatchNorm1d).double()) if make is twins else make(options)
    assert_same(*(accumulating_unevenly(each, each.module, dist.get_rank()) for each in (ddp, model)))


@pytest.mark.parametrize(
    ("size", "options", "make"), [(2, DATA, twins), (3, FSDP, twins), (2, FSDP, roomy_twins), (2, TENSOR, roomy_twins)]
)
def test_ranks_may_accumulate_different_numbers_of_calls(ranks, size, options, make):
    ranks(size).run(unevenly, options, make)


def training_a_copy():
    found = []
    for model in twins(DATA):
        step(twin := copy.deepcopy(model.module))
        found.append({name: whole(p) for name, p in twin.named_parameters()})
    assert_same(*found)

    ddp, model = twins(FSDP)
    twin = copy.deepcopy(model.module)
    with pytest.raises(sw.ShardwrightError, match="so is one of its copy"):
        step(twin)
    twin.zero_grad()
    twin.require_backward_grad_sync = True
    step(twin), step(ddp)
    assert_same(sw.full_state_dict(twin), sw.full_state_dict(ddp.module))


def test_a_copy_has_gradients_of_its_own_unless_it_is_told_to_average(ranks):
    ranks(2).run(training_a_copy)


def optimizer_first(batch):
    found, x = [], torch.ones(4, 6).double().cumsum(1)
    for is_sharded in (False, True):
        model = Net().double()
        weights = list(model.parameters())
        optimizer = torch.optim.AdamW([{"params": weights[:3], "lr": 0.1}, {"params": weights[3:6]}])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for number in range(3):
            if number == 1:
                model = parallel(model, {"x": x}, batch=batch, **FSDP) if is_sharded else model
                assert optimizer.state[model.layers[0][0].weight]["step"] == 1
                from_the_old_list = torch.optim.SGD(weights[6:], 0.1)
            usual(model, x).backward()
            optimizer.step(), scheduler.step(), number and from_the_old_list.step()
            model.zero_grad()
        found.append(sw.full_state_dict(model))
    assert_same(*found, 1e-7)
    assert optimizer.state[model.layers[0][0].weight]["exp_avg"].is_split


@pytest.mark.parametrize("batch", ["global", "local"])
def test_an_optimizer_and_a_scheduler_from_before_the_line_go_on(ranks, batch):
    ranks(2).run(optimizer_first, batch)


def on_gpus():
    """Where DDP can't look for unused weights."""
    scripts = (evaluating, evaluating_unevenly, with_copies, averaging, swapping, merging_and_unmerging)
    scripts += (reading_in_a_closure, saving_what_the_others_have_dropped)
    with (
        mock.patch.dict(globals(), own_rows=lambda step, rows=own_rows: rows(step).cuda()),
        mock.patch.dict(globals(), usual=lambda model, x: model(x, extra=True)[0].square().mean()),
        mock.patch.object(test_local, "DistributedDataParallel", lambda x, **_: nn.parallel.DistributedDataParallel(x)),
    ):
        compare(scripts, FSDP, lambda: Net().cuda())


@pytest.mark.slow
@pytest.mark.skipif(not emulated_gpu.IS_POSSIBLE, reason=emulated_gpu.NEEDS)
def test_on_gpus(gpus):
    gpus.run(on_gpus)

"""The tensors that whole steps really keep alive, against `memory`."""

import contextlib
import copy
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from benchmarks.live import LiveTensors, local_bytes
from shardwright.cost.specs import Device
from shardwright.ranks import agreement
from shardwright.tensors.sharded import ShardedTensor
from tests.runtime.small import FSDP, assert_same, gradients, parallel
from tests.support.compare import compute_bound, whole

WIDTH = 96
SCALARS = 1.01  # the forecast leaves out counts of steps and the ranks' messages, which a GPU's host would hold
LOCAL = {"batch": "local"}


class Live(LiveTensors):
    """Sees the shards too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return NotImplemented if ShardedTensor in types else super().__torch_dispatch__(operator, types, args, kwargs)


@contextlib.contextmanager
def measuring():
    """The ranks compare a sample of each input, which takes a fixed megabyte or so: more than all else here."""
    with mock.patch.object(agreement, "SAMPLES", 16), Live() as live:
        yield live


class Layer(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Branching(Layer):
    def forward(self, x):
        return x if x.sum().isnan() else super().forward(x)


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=12, is_opaque=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.is_opaque = nn.ModuleList(layer(WIDTH, WIDTH) for _ in range(depth)), is_opaque

    def forward(self, x):
        if self.is_opaque:
            x.detach().numpy()
        for layer in self.layers:
            x = layer(x)
        return x.float().square().mean()


class Reading(Net):
    """One forward reads every weight, and changes one long after it has read it."""

    def forward(self, x):
        x.detach().numpy()
        first, alias = self.layers[0].bias, self.layers[1].bias.data
        for layer in self.layers[2:]:
            x = F.linear(x, layer.weight, layer.bias).tanh()
        first.data.add_(1), alias.add_(1)
        return (x + self.layers[0].bias * self.layers[1].bias).square().mean()


def rows(count, dtype=torch.float32):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count)).to(dtype)


def asked_for(error):
    return int(re.search(r"needs? ([\d,]+) bytes", str(error))[1].replace(",", ""))


def least(model, x, **options):
    with pytest.raises(sw.ShardwrightError, match="No plan fits") as caught:
        parallel(model, {"x": x}, memory=1, **options)
    return asked_for(caught.value)


def peak(model, x, **options):
    """Of two steps, so that the optimizer's state is there. The second accumulates, plainly and under no_sync."""
    optimizer, plainly = torch.optim.AdamW(model.parameters(), **options), contextlib.nullcontext
    model(x=x).backward()
    optimizer.zero_grad()
    with measuring() as live:
        for contexts in ([plainly], [plainly, plainly, model.no_sync, model.no_sync, plainly]):
            for context in contexts:
                with context():
                    model(x=x).backward()
            optimizer.step()
            optimizer.zero_grad()
    return live.peak + local_bytes(model) + x.nbytes


def assert_refused(model, x, words):
    with pytest.raises(torch.OutOfMemoryError, match=words) as caught:
        model(x=x)
    assert isinstance(caught.value, sw.ShardwrightError)
    return asked_for(caught.value)


def at_the_least(options, count, dtype):
    x = rows(count, dtype)
    memory = least(Net().to(dtype), x, **options)
    model = parallel(Net().to(dtype), {"x": x}, memory=memory, **options)
    return max(peak(model, x), peak(model, x, foreach=True)) / memory


@pytest.mark.parametrize(
    ("options", "count", "dtype"),
    [
        ({"recipe": {"data": "dp"}}, 8, torch.float32),
        ({"recipe": {"data": "dp"}, "recompute": "none", "micro_batches": 1}, 256, torch.float32),
        ({"recipe": {"data": "dp"}} | LOCAL, 128, torch.float32),
        ({"recipe": {"tensor": "tp"}, "micro_batches": 1}, 256, torch.float32),
        (FSDP, 8, torch.float32),
        (FSDP | LOCAL, 128, torch.float32),
        ({"recipe": {"pipeline": "pp"}, "micro_batches": 4}, 8, torch.bfloat16),
        ({"recipe": {"pipeline": "pp"}, "micro_batches": 4}, 256, torch.float32),
        ({"recipe": {"pipeline": "pp"}, "micro_batches": 16}, 1024, torch.float32),
    ],
)
def test_whole_steps_stay_within_the_least_limit(ranks, options, count, dtype):
    assert 0.9 < max(ranks(2).run(at_the_least, options, count, dtype)) <= SCALARS


def optimizers_agree():
    kinds = ("Adam", "AdamW", "Adafactor", "RMSprop", "Adagrad", "SGD")
    plain = Net(depth=4).double()
    model = parallel(copy.deepcopy(plain), {"x": rows(4).double()}, **FSDP)
    for kind in kinds:
        options = {"lr": 0.01, "foreach": True, "weight_decay": 0.1} | ({"momentum": 0.9} if kind == "SGD" else {})
        for each in (plain, model):
            optimizer = getattr(torch.optim, kind)(each.parameters(), **options)
            for _ in range(2):
                optimizer.zero_grad()
                each(x=rows(4).double()).backward()
                optimizer.step()
        assert_same(list(map(whole, model.parameters())), list(plain.parameters()))

    def calls(each, kind, kernel, **options):
        with mock.patch.object(torch, kernel, wraps=getattr(torch, kernel)) as called:
            kind(each.parameters(), **options).step()
        return called.call_count

    foreach = [(kind, "_foreach_mul_") for kind in (torch.optim.AdamW, torch.optim.Adafactor)]
    assert all(calls(model, *pair, foreach=True) >= 2 * calls(plain, *pair, foreach=True) for pair in foreach)
    assert calls(plain, torch.optim.AdamW, "_foreach_addcdiv_", foreach=True) == 1
    assert calls(model, torch.optim.AdamW, "_fused_adamw_", fused=True) == 1


def test_only_sharded_foreach_steps_go_in_pieces_and_give_the_same_numbers(ranks):
    ranks(2).run(optimizers_agree)


def errors_in_bf16(options):
    class Pooling(Net):
        def forward(self, x, shift):
            return self.layers[0](x + shift).sum(0).float().square().mean()

    plain, x, found = Pooling(depth=1).bfloat16(), rows(128, torch.bfloat16) + 1, []
    shifts = [torch.zeros(1, WIDTH, dtype=dtype, requires_grad=True) for dtype in (torch.float32, x.dtype, x.dtype)]
    model = parallel(copy.deepcopy(plain), {"x": x, "shift": shifts[2]}, micro_batches=64, **options)
    for each, shift in zip((copy.deepcopy(plain).float(), plain, model), shifts, strict=True):
        each(x=x.to(shift.dtype), shift=shift).backward()
        found.append([*gradients(each).values(), shift.grad])
    assert all(grad.dtype == torch.bfloat16 for grad in found[2])
    return max((ours - exact).norm() / (theirs - exact).norm() for exact, theirs, ours in zip(*found, strict=True))


@pytest.mark.parametrize("options", [{"recipe": {"data": "dp"}}, FSDP])
def test_micro_batches_in_bf16_are_as_precise_as_the_plain_model(ranks, options):
    assert max(ranks(2).run(errors_in_bf16, options)) < 2


def later_batches(options):
    memory = int(1.05 * least(Net(depth=4), rows(256), micro_batches=1, **options))
    model = parallel(Net(depth=4), {"x": rows(16)}, memory=memory, **options)
    large = rows(16 if "batch" in options and dist.get_rank() == 0 else 2048)
    for _ in range(2):
        assert assert_refused(model, large, "predicted to need") > memory
    assert peak(model, rows(256)) <= SCALARS * memory
    with torch.no_grad():
        assert_refused(model, rows(20_000), "predicted to need")


@pytest.mark.parametrize("options", [FSDP, FSDP | LOCAL | {"recompute": "none"}])
def test_a_later_batch_that_is_too_large_is_refused_on_all_ranks_and_the_job_goes_on(ranks, options):
    ranks(2).run(later_batches, options)


def with_only_a_small_device():
    device = Device(1e8, int(1.1 * least(Net(depth=2), rows(8), **FSDP)), 1e11)
    cluster = sw.Cluster(1, 2, device, compute_bound(2).link)
    sw.parallelize(Net(depth=2), (rows(8),), cluster=cluster, **FSDP)(rows(2048)).backward()


def test_without_a_limit_a_later_batch_runs(ranks):
    ranks(2).run(with_only_a_small_device)


def plain_at_the_least(options, count):
    x = rows(count)
    memory = least(Net(Branching), x, **options)
    return peak(parallel(Net(Branching), {"x": x}, memory=memory, **options), x, foreach=True) / memory


@pytest.mark.parametrize(("options", "count"), [({}, 4), ({}, 512), (LOCAL, 512)])
def test_the_forecast_covers_plain_python(ranks, options, count):
    assert 0.7 < max(ranks(2).run(plain_at_the_least, options, count)) <= SCALARS


def unseen(options, is_at_first):
    """The plan has seen none of the activations that plain Python, or the programs that it calls, will keep."""
    x, small = rows(8 if options and dist.get_rank() else 512), {"x": rows(8)}
    memory = 2 * least(Net(is_opaque=is_at_first), rows(8), **FSDP | options)

    def built(memory):
        model = parallel(Net(is_opaque=is_at_first), small, memory=memory, **FSDP | options)
        model.is_opaque = True
        return model

    model = built(memory)
    enough = assert_refused(model, x, r"plain Python.* in (layers|the model).*numpy")
    with measuring() as live:
        assert assert_refused(model, x, "plain Python") == enough
    assert live.peak + 3 * local_bytes(model) <= memory
    assert peak(model, small["x"]) <= memory
    return peak(built(enough), x) / enough


@pytest.mark.parametrize(("options", "is_at_first"), [({}, True), (LOCAL, False)])
def test_a_plain_call_is_refused_with_the_bytes_that_would_do(ranks, options, is_at_first):
    assert 0.6 < max(ranks(2).run(unseen, options, is_at_first)) <= SCALARS


def reading(options, in_autocast):
    plain, x = Reading(depth=24), rows(2)
    memory = int(1.05 * least(plain, x, **options))
    model = parallel(copy.deepcopy(plain), {"x": x}, memory=memory, **options)
    with torch.autocast("cpu", cache_enabled=False) if in_autocast else contextlib.nullcontext():
        for each in (model, plain):
            each(x=x).backward()
        assert_same(gradients(model), gradients(plain), 1e-6)
        assert_same(list(map(whole, model.parameters())), list(plain.parameters()))
        return peak(model, x) / memory


def keeping_all_weights():
    """With no limit of the user's, under a plan that gathers nothing again."""
    x, data = rows(8), {"recipe": {"data": "dp"}} | LOCAL
    device = Device(1e8, int(1.2 * least(Net(), x, **data)), 1e11)
    model = sw.parallelize(Net(), (x,), cluster=sw.Cluster(1, 2, device, compute_bound(2).link), **data)
    model.is_opaque = True
    with measuring() as live:
        model(x)
    return live.peak / local_bytes(model)


def test_a_later_fallback_gathers_weights_again_where_all_would_not_fit(ranks):
    assert max(ranks(2).run(keeping_all_weights)) < 0.5


@pytest.mark.parametrize(("options", "in_autocast"), [({}, False), (LOCAL, True)])
def test_a_forward_that_reads_every_weight_holds_only_a_few(ranks, options, in_autocast):
    assert max(ranks(2).run(reading, options, in_autocast)) <= SCALARS

"""The branches for CUDA and NCCL, on fake tensors and a fake process group: calls, devices and shapes, not numbers."""

import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardwright import torch_private
from shardwright.capture import Call, Target, capture_call
from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.cost import probes
from shardwright.graph.ir import DEVICE
from shardwright.layout.mesh import Mesh
from shardwright.lowering.program import Program
from shardwright.ops import fused, kernels
from shardwright.ops.bands import Band, Documents
from shardwright.ops.rms_norm import rms_norm_backward
from shardwright.ranks.control import Control
from tests.ops.timeline import Calls, aten
from tests.support.compare import solution_for

GPU = torch.device("cuda", 0)


class WithoutDeviceGuards(torch.overrides.TorchFunctionMode):
    """A few of Tensor's methods switch devices, which a build for the CPU can't. Their operators don't."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__getitem__ and args[0].is_cuda:
            x, slices = args
            for dim, cut in enumerate(slices if isinstance(slices, tuple) else [slices]):
                x = aten.slice(x, dim, cut.start, cut.stop)
            return x
        operators = {torch.Tensor.copy_: aten.copy_, torch.Tensor.contiguous: aten.contiguous}
        return operators.get(function, function)(*args, **(kwargs or {}))


@pytest.fixture
def calls():
    """Each operator, with its arguments."""
    seen = []
    with FakeTensorMode(), WithoutDeviceGuards(), Calls(lambda op, args, *_: seen.append((op, args))):
        yield seen


@pytest.fixture
def group():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield Group.of(dist.group.WORLD)
    dist.destroy_process_group()


def sent(calls):
    return [op.__name__ for op, _ in calls if "c10d" in str(op)]


def test_ragged_shards_take_one_collective_each_and_stay_on_the_device(group, calls):
    sizes, x = [3, 3, 3, 1], torch.empty(10, 4, dtype=torch.int16, device=GPU)
    mine = collectives.reduce_scatter(group, x, 0, sizes).wait()
    whole = collectives.all_gather(group, mine, 0, sizes).wait()
    assert [(y.shape, y.dtype, y.device) for y in (mine, whole)] == [((n, 4), torch.int16, GPU) for n in (3, 10)]
    assert sent(calls) == ["_reduce_scatter_base_", "_allgather_base_"]
    assert [args[0].dtype for op, args in calls if "c10d" in str(op)] == [torch.int32, torch.uint8]


def test_an_all_to_all_is_one_collective(group, calls):
    result = collectives.all_to_all(group, torch.empty(2, 5, device=GPU), 1, [2, 2, 1, 0], 0, [2, 2, 2, 2]).wait()
    assert (result.shape, result.device, sent(calls)) == ((8, 2), GPU, ["alltoall_base_"])


def test_an_exchange_is_one_batch_without_empty_messages(group, calls):
    x, nothing = torch.empty(2, 5, device=GPU), torch.empty(0, device=GPU)
    with mock.patch.object(dist, "batch_isend_irecv", return_value=[]) as batch:
        group.exchange({0: x, 2: x, 3: nothing}, {0: x, 2: x, 3: x})
    [[operations], _] = batch.call_args
    expected = [("irecv", 0), ("irecv", 2), ("irecv", 3), ("isend", 0), ("isend", 2)]
    assert batch.call_count == 1 and [(one.op.__name__, one.peer) for one in operations] == expected
    assert all(one.tensor.device == GPU and one.tensor.is_contiguous() for one in operations)


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter"])
def test_buffers_live_until_the_wait_which_does_not_block_the_host(group, kind):
    """NCCL's wait makes the stream wait for an event. With a timeout, the host would wait too."""
    buffers, waits = [], []

    def start(*tensors):
        buffers.extend(map(weakref.ref, tensors))
        return [SimpleNamespace(wait=lambda *timeout: waits.append((timeout, all(b() is not None for b in buffers))))]

    with FakeTensorMode(), WithoutDeviceGuards(), mock.patch.object(group, kind, start):
        x = torch.empty(2, 3 if kind == "all_gather" else 10, device=GPU)
        arriving = getattr(collectives, kind)(group, x, 1, [3, 3, 3, 1])
        del x
        gc.collect(0)
        arriving.wait()
    assert waits == [((), True)] and buffers[1]() is None


def test_nccls_groups_are_aborted_in_one_group_call(group):
    control, record = Control([0, 1, 2, 3], None, 1.0), mock.Mock()
    groups = [mock.Mock(abort=record.abort, _get_backend=lambda device: record) for _ in range(2)]
    control.groups.update(dict.fromkeys(groups, GPU))
    control._hang_up()
    assert [name for name, *_ in record.method_calls] == ["_group_start", "abort", "abort", "_group_end"]


KERNELS = {
    SDPBackend.CUDNN_ATTENTION: aten._scaled_dot_product_cudnn_attention,
    SDPBackend.FLASH_ATTENTION: aten._flash_attention_forward,
    SDPBackend.MATH: aten._scaled_dot_product_efficient_attention,
    "band": aten._flash_attention_forward,
    "mask": aten._scaled_dot_product_efficient_attention,
}


@pytest.mark.parametrize("choice", KERNELS, ids=str)
def test_a_tile_goes_to_the_kernel_that_pytorch_picks_but_no_mask_to_cudnn(calls, monkeypatch, choice):
    picked = SDPBackend.CUDNN_ATTENTION if isinstance(choice, str) else choice
    monkeypatch.setattr(torch_private, "attention_backend", lambda *args: picked)
    q, k = (torch.empty(2, 7, heads, 8, dtype=torch.bfloat16, device="meta").transpose(1, 2) for heads in (4, 2))
    bias, edges = q.new_zeros(2, 1, 1, 7) if choice == "mask" else None, q.new_empty(4, dtype=torch.int32)
    band = Band([Documents(edges, edges, 5, True, 2, 0)], False) if choice == "band" else None
    call = fused.choose_call(q, k, k, bias, band, fused.Options(True, 1.0, 0.1))
    out, lse = call.forward(q, k, k, bias)
    shapes = [x.shape for x in (out, lse, *call.backward(out, q, k, k, out, lse, bias))]
    assert shapes == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]
    [operands] = [args for op, args in calls if op is KERNELS[choice]]
    assert operands[1].numel() == (q if choice in (SDPBackend.MATH, "mask") else k).numel()
    assert [x for x in operands if isinstance(x, float)] == [0.1]


@pytest.mark.parametrize(("choice", "heads"), [(SDPBackend.CUDNN_ATTENTION, 2), (SDPBackend.MATH, 4)])
def test_operands_are_changed_only_where_the_stock_call_would_build_all_scores(calls, monkeypatch, choice, heads):
    monkeypatch.setattr(torch_private, "attention_backend", lambda *args: choice)
    q, k = torch.empty(2, 4, 8, 7, device=GPU).mT, torch.empty(2, 2, 7, 8, device=GPU)
    q, k, v, _ = fused.stock_operands(q, k, k, None, True, 0.0)
    assert (q.stride(3), k.shape[1], v.shape[1]) == (1, heads, heads)


class ForOneGpu(torch.nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            h = super().forward(x) + torch.ones(4, device="cuda:0", dtype=torch.bfloat16)
            return h, h.softmax(-1)


def test_a_model_may_name_its_gpu_and_gets_that_devices_autocast(monkeypatch):
    for name in ("is_available", "is_bf16_supported", "is_initialized"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, **kwargs: True)
    model = ForOneGpu(4, 4).requires_grad_(False)
    with torch.no_grad():
        graph = capture_call(Target(model, device=GPU), Call(model.forward, (torch.ones(2, 4),), {})).graph
    assert not graph.plain and [output.dtype for output in graph.outputs] == [torch.bfloat16, torch.float32]
    assert [node["device"] for node in graph.nodes if node.op is aten.ones.default] == [DEVICE]


def test_a_gpus_latency_is_timed_by_events_behind_queued_work(monkeypatch):
    order, probe = [], probes.Probe(Group((), 1, 0), torch.device("cpu"))
    event = SimpleNamespace(record=lambda: order.append("event"), synchronize=lambda: None, elapsed_time=lambda _: 0.2)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(probe, "_seconds", lambda *actions, trials: [1e-4, 3e-3])
    monkeypatch.setattr(probe, "_random", lambda *shape: torch.ones(1, 1))
    with Calls(lambda op, *_: op is aten.mm and order.append("product")):
        assert probe._seconds_on_device(lambda: order.append("send")) == pytest.approx(2e-4 / probes.QUEUED)
    assert order == ["product", "product", "send", "event", *["send"] * probes.QUEUED, "event"] * probes.TRIALS


def test_a_seed_for_dropout_is_drawn_without_the_device(calls, monkeypatch):
    offsets = [0]
    generator = SimpleNamespace(initial_seed=lambda: 7, get_offset=lambda: offsets[-1], set_offset=offsets.append)
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    assert kernels.draw_seed(GPU) != kernels.draw_seed(GPU) and offsets == [0, 4, 8] and not calls


@pytest.mark.parametrize("is_possible", [False, True])
def test_pytorch_says_whether_flash_can_take_bands(calls, monkeypatch, is_possible):
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda question: is_possible)
    q = torch.empty(2, 4, 7, 8, dtype=torch.bfloat16, device=GPU)
    assert fused.takes_bands(q, q, 0.1) == is_possible


def test_an_rms_norm_is_lowered_to_the_fused_operators():
    solution = solution_for(torch.nn.RMSNorm(8), (torch.ones(2, 3, 8),), mesh=Mesh(x=1))
    routines = (program := Program(solution, 0)).forward((0,)), program.backward((0,)).routine
    assert [routine.nodes[0].op for routine in routines] == [torch_private.fused_rms_norm, rms_norm_backward]


def test_an_rms_norms_gradient_takes_the_fused_kernel(calls):
    x, weight = torch.empty(2, 3, 8, device=GPU), torch.empty(8, device=GPU)
    gradients = rms_norm_backward(x, x, [8], torch.empty(2, 3, 1, device=GPU), weight, True)
    assert [g.shape for g in gradients] == [x.shape, weight.shape]
    assert calls[-1][0] is torch_private.fused_rms_norm_backward.overloadpacket

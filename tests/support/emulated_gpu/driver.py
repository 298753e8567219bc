"""What `torch.cuda` says of the emulated GPU."""

import contextlib
import ctypes
import time
from types import SimpleNamespace

import torch

from tests.support.emulated_gpu.graphs import Graph

GPU = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    name="Emulated H100",
    major=9,
    minor=0,
    total_memory=79 << 30,
    multi_processor_count=132,
    uuid="emulated",
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


class Generator:
    """The CPU's, which the kernels draw from, with the offset that a GPU's has."""

    offset = 0

    def __getattr__(self, name):
        return getattr(torch.default_generator, name)

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


class Stream(torch.Stream):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, GPU)


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, GPU)

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


def install(library):
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": PROPERTIES,
        "cudart": SimpleNamespace(cudaHostRegister=lambda *args: 0, cudaHostUnregister=lambda *args: 0),
        "current_stream": Stream(),
        "default_stream": Stream(),
        "is_current_stream_capturing": False,
        **dict.fromkeys(["stream", "device"], contextlib.nullcontext()),
        **dict.fromkeys(["set_device", "set_stream", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
        "set_sync_debug_mode": None,
        **dict.fromkeys(["memory_allocated", "memory_reserved"], 0),
        "max_memory_allocated": 1,  # nothing is counted, but callers divide by it
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    import torch._dynamo  # which would look for the rest of a CUDA build

    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    vars(torch.cuda).update(_initialized=True, default_generators=(Generator(),), Stream=Stream, Event=Event)
    vars(torch.cuda).update(CUDAGraph=Graph, graph=lambda graph, **options: graph)
    torch.cuda.random.device_count = torch.cuda.device_count
    torch.cuda.random.current_device = torch.cuda.current_device
    torch.backends.cuda.can_use_flash_attention = lambda question: question.query.dtype.itemsize == 2
    torch.distributed.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP has no timer for the device
    resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device != GPU:
            return resize(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def clone(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_, clone

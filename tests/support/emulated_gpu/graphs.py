"""CUDA graphs: a replay runs the device's operators again on the same memory, and none of the host's work."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.emulated_gpu.counting import tensors_in, waits


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        result = op(*args, **(kwargs := kwargs or {}))
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        if any(x.is_cuda for x in (*given, *made)) and not op.is_view:
            if waits(op, args, kwargs, made) or any(x.is_cpu and x.ndim for x in given):
                raise RuntimeError(f"{op} is not permitted when stream is capturing")
            self._calls.append((op, args, kwargs, made))
        return result

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, made in self._calls:
            result = op(*args, **kwargs)
            for work in (x for x in tree_leaves(result) if isinstance(x, torch.ScriptObject)):
                dist.Work.unbox(work).wait()
            for old, new in zip(made, tensors_in(result), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

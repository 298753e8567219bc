"""What one rank's host does in a stretch of work."""

import collections
import sys

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
# Which argument a collective sends, and what share of it a ring of n ranks does.
SENT = {
    "_allgather_base_": (1, lambda n: n - 1),
    "allgather_": (1, lambda n: n - 1),
    "allgather_into_tensor_coalesced_": (1, lambda n: n - 1),
    "all_gather_into_tensor": (0, lambda n: n - 1),
    "_reduce_scatter_base_": (0, lambda n: n - 1),
    "reduce_scatter_tensor_coalesced_": (0, lambda n: n - 1),
    "alltoall_base_": (1, lambda n: (n - 1) / n),
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_", "all_reduce"], (0, lambda n: 2 * (n - 1) / n)),
    **dict.fromkeys(["broadcast_", "reduce_", "reduce_scatter_tensor"], (0, lambda n: (n - 1) / n)),
    "send": (0, lambda n: 1),
    "barrier": (0, lambda n: 0),
}
SILENT = ("recv_", "wait_tensor", "_wrap_tensor_autograd")


class Counts(TorchDispatchMode):
    """Of operators on plain tensors. One on a subclass, such as a DTensor, counts as those that it leads to."""

    def __init__(self, block, vocabulary):
        super().__init__()
        self._block, self._vocabulary = block.__code__, vocabulary
        self.operators, self.collectives = collections.Counter(), collections.Counter()
        self.kernels = self.waits = self.bytes = 0
        self.plain_blocks = set()  # those whose own Python ran
        self.made_logits = self.traced = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.traced |= FakeTensor in types
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if op is aten.detach.default or op.namespace == "profiler":  # autograd detaches only because a mode is on
            return result
        name, given, made = op.overloadpacket.__name__, tensors_in((args, kwargs)), tensors_in(result)
        self.operators[name] += 1
        if "c10d" in op.namespace:
            self._note_collective(name, args)
        elif any(x.is_cuda for x in (*given, *made)):
            self.kernels += not (op.is_view or "empty" in name or name == "_unsafe_view")
            self.waits += waits(op, args, kwargs or {}, made)
        self.made_logits |= any(x.ndim == 3 and x.shape[2] == self._vocabulary for x in made)
        frame = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code is self._block:
                self.plain_blocks.add(id(frame.f_locals["self"]))
        return result

    def _note_collective(self, name, args):
        if name not in SILENT:
            place, share = SENT[name]
            boxed = (dist.ProcessGroup.unbox(x) for x in args if isinstance(x, torch.ScriptObject))
            group = next(boxed, None) or args[-1]
            group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
            self.collectives[name] += 1
            self.bytes += round(sum(x.nbytes for x in tensors_in(args[place])) * share(group.size()))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def waits(op, args, kwargs, made):
    """Whether the host needs the device's result before it can go on."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        return made[0].is_cpu and not (kwargs.get("non_blocking") or args[2:] == (True,))
    return op.overloadpacket in WAITS

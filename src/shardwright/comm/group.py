"""The only calls into torch.distributed that move tensors during a step."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Reduction = Literal["sum", "max"]
# The backends lack these types. They are moved as bytes, and reduced in the wider type.
WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}


class Waitable(Protocol):
    def wait(self) -> object: ...


class Group:
    """The ranks that differ only on some mesh axes. Every tensor given to it is contiguous.

    While planning it has no process group, and only says where a rank stands.
    """

    def __init__(
        self, axes: tuple[str, ...], size: int, index: int, process_group: dist.ProcessGroup | None = None
    ) -> None:
        self.axes = axes
        self.size = size
        self.index = index
        self.process_group = process_group

    @classmethod
    def of(cls, process_group: dist.ProcessGroup, axes: tuple[str, ...] = ()) -> "Group":
        return cls(axes, process_group.size(), process_group.rank(), process_group)

    def __repr__(self) -> str:
        return "+".join(self.axes) or f"{self.size} ranks"

    def prefers_sends(self, tensor: Tensor) -> bool:
        """Gloo's own gather and reduce-scatter take three times as long as plain sends."""
        return tensor.device.type == "cpu"

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> Sequence[Waitable]:
        """Send to and receive from peers, by their index, in one batch so that NCCL can't deadlock."""
        operations = [
            dist.P2POp(operation, _movable(tensor), group=self.process_group, group_peer=peer)
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Sequence[Waitable]:
        operation = dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX
        return [dist.all_reduce(tensor, operation, self.process_group, async_op=True)]

    def all_gather(self, whole: Tensor, piece: Tensor) -> Sequence[Waitable]:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in 2.13
        return [gather(_movable(whole), _movable(piece), self.process_group, async_op=True)]

    def reduce_scatter(self, piece: Tensor, whole: Tensor) -> Sequence[Waitable]:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return [scatter(piece, whole, group=self.process_group, async_op=True)]

    def all_to_all(self, into: Tensor, of: Tensor, received: list[int], sent: list[int]) -> Sequence[Waitable]:
        """Of flat tensors, with so many elements from each peer and for each."""
        scale = of.element_size() // _movable(of).element_size()
        received, sent = ([count * scale for count in counts] for counts in (received, sent))
        into, of = _movable(into), _movable(of)
        return [dist.all_to_all_single(into, of, received, sent, self.process_group, async_op=True)]

    def broadcast(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        return [dist.broadcast(_movable(tensor), group=self.process_group, group_src=root, async_op=True)]

    def reduce(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        return [dist.reduce(tensor, group=self.process_group, group_dst=root, async_op=True)]


def _movable(tensor: Tensor) -> Tensor:
    is_known = tensor.dtype not in WIDER and tensor.dtype != torch.uint64
    return tensor if is_known else tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)

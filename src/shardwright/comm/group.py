"""The only calls into torch.distributed that move tensors during a step."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch.distributed as dist
from torch import Tensor

Reduction = Literal["sum", "max"]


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
            dist.P2POp(operation, tensor, group=self.process_group, group_peer=peer)
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Sequence[Waitable]:
        operation = dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX
        return [dist.all_reduce(tensor, operation, self.process_group, async_op=True)]

    def all_gather(self, whole: Tensor, piece: Tensor) -> Sequence[Waitable]:
        return [dist.all_gather_into_tensor(whole, piece, self.process_group, async_op=True)]

    def reduce_scatter(self, piece: Tensor, whole: Tensor) -> Sequence[Waitable]:
        return [dist.reduce_scatter_tensor(piece, whole, group=self.process_group, async_op=True)]

    def broadcast(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        return [dist.broadcast(tensor, group=self.process_group, group_src=root, async_op=True)]

    def reduce(self, tensor: Tensor, root: int) -> Sequence[Waitable]:
        return [dist.reduce(tensor, group=self.process_group, group_dst=root, async_op=True)]

"""Between whole tensors, a rank's shards and DTensors."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardwright.comm import collectives
from shardwright.comm.pending import explaining_failure
from shardwright.comm.routes import Box, select
from shardwright.layout.layout import Layout, Shape, as_chunked, local_shape, split_dims
from shardwright.layout.mesh import Coordinates, Mesh, peers
from shardwright.rules.strategy import Groups

Block = tuple[Box, Tensor]


class Sharding:
    """One tensor's layout on this rank. `view` is its shape as a DTensor: factored, where Shard needs that."""

    def __init__(self, shape: Shape, layout: Layout, mesh: Mesh, here: Coordinates, device_mesh: DeviceMesh) -> None:
        self.shape, self.layout, self.mesh, self.here, self.device_mesh = shape, layout, mesh, here, device_mesh
        self.view, self._dims = as_chunked(shape, layout, mesh)
        self.placements = tuple(Replicate() if dim is None else Shard(dim) for dim in self._dims)
        self.local_shape = local_shape(shape, layout, mesh, here)
        self._local_view = tuple(map(len, self.box(here)))
        self._strides = tuple(math.prod(self.view[dim + 1 :]) for dim in range(len(self.view)))

    def box(self, rank: Coordinates) -> Box:
        """What a rank holds of the view."""
        sides = [range(size) for size in self.view]
        for dim, parts, index in zip(self._dims, self.mesh.shape, rank, strict=True):
            if dim is not None:
                step = -(-len(sides[dim]) // parts)
                sides[dim] = sides[dim][index * step : (index + 1) * step]
        return tuple(sides)

    def blocks(self, local: Tensor) -> list[Block]:
        """This rank's shard as boxes of the original tensor, each with the view of `local` that holds it."""
        if not local.numel():
            return []
        local, factors, runs = local.view(self.local_shape), list(zip(self.view, self.box(self.here), strict=True)), []
        for size in self.shape:
            indices, covered = [0], 1
            while covered < size:
                extent, side = factors.pop(0)
                indices, covered = [index * extent + i for index in indices for i in side], covered * extent
            runs.append(_runs(indices))
        return [
            (tuple(there for there, _ in sides), select(local, tuple(here for _, here in sides)))
            for sides in itertools.product(*runs)
        ]

    def cut(self, whole: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """This rank's shard of anything that can be sliced like the original tensor. Only the shard is read."""
        local = torch.empty(self._local_view, dtype=dtype, device=device)
        for box, block in self.blocks(local):
            block.copy_(select(whole, box) if box else whole[...])
        return local

    def wrap(self, local: Tensor, partial: tuple[int, ...] = ()) -> DTensor:
        """`partial` has the axes over which a sum is still to be taken."""
        placements = [Partial() if axis in partial else placement for axis, placement in enumerate(self.placements)]
        local = local if local.shape == self._local_view else local.reshape(self._local_view)
        shape = torch.Size(self.view)
        return DTensor.from_local(local, self.device_mesh, placements, shape=shape, stride=self._strides)

    def from_first(self, whole: Tensor, groups: Groups, device: torch.device) -> Tensor:
        """This rank's shard of the first rank's tensor: scattered once, and then broadcast to its replicas."""
        dims = split_dims(self.layout)
        cut, copied = (tuple(a for a, dim in enumerate(dims) if (dim is None) == wanted) for wanted in (False, True))
        local, sends, receives = torch.empty(self._local_view, dtype=whole.dtype, device=device), {}, {}
        if not any(self.here):
            view = whole.detach().reshape(self.view)
            pieces = [select(view, self.box(peer)) for peer in peers(self.mesh, self.here, cut)]
            local.copy_(pieces[0])
            sends = {peer: piece.to(device).contiguous() for peer, piece in enumerate(pieces) if peer}
        elif not any(self.here[axis] for axis in copied):
            receives = {0: local}
        with explaining_failure("broadcast", groups(cut), "the first weights"):
            for work in groups(cut).exchange(sends, receives):
                work.wait()
        return collectives.broadcast(groups(copied), local, local.shape, 0).wait()


def _runs(indices: list[int]) -> list[tuple[range, range]]:
    """Each stretch of consecutive indices, and where it lies in the list."""
    starts = [i for i, index in enumerate(indices) if i == 0 or index != indices[i - 1] + 1]
    return [
        (range(indices[a], indices[b - 1] + 1), range(a, b)) for a, b in itertools.pairwise([*starts, len(indices)])
    ]

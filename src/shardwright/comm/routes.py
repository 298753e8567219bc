"""Which box of a local tensor goes to each peer, and where each peer's box lands."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[range, ...]


def select(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(side.start, side.stop) for side in box)]


@dataclass(frozen=True)
class Boxes:
    """One box per peer, in a tensor seen as having `shape`."""

    shape: Shape
    boxes: tuple[Box, ...]

    @classmethod
    def along(cls, shape: Sequence[int], dim: int, sizes: Sequence[int]) -> "Boxes":
        """Consecutive boxes of the given sizes; `shape[dim]` is replaced by their sum."""
        whole = tuple(range(size) for size in shape)
        ends = itertools.accumulate(sizes)
        boxes = [(*whole[:dim], range(end - n, end), *whole[dim + 1 :]) for n, end in zip(sizes, ends, strict=True)]
        return cls((*shape[:dim], sum(sizes), *shape[dim + 1 :]), tuple(boxes))

    @classmethod
    def whole(cls, shape: Sequence[int], peers: int) -> "Boxes":
        return cls(tuple(shape), (tuple(range(size) for size in shape),) * peers)

    @functools.cached_property
    def counts(self) -> list[int]:
        return [math.prod(map(len, box)) for box in self.boxes]

    @functools.cached_property
    def even_dim(self) -> int | None:
        """The dimension of which they are the equal parts, in order, if there is one."""
        peers = len(self.boxes)
        cuts = (Boxes.along(self.shape, dim, [size // peers] * peers) for dim, size in enumerate(self.shape))
        return next((dim for dim, cut in enumerate(cuts) if cut == self), None)

    def stacked(self, tensor: Tensor) -> Tensor:
        """A view with the peers as its first dimension, for boxes that are even."""
        dim = self.even_dim
        assert dim is not None
        parts = torch.unflatten(tensor, dim, (len(self.boxes), len(self.boxes[0][dim])))
        return parts.movedim(dim, 0) if dim else parts

    @functools.cached_property
    def consecutive(self) -> bool:
        """Whether the boxes lie one after another in memory, so that no packing is needed."""
        strides = [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]
        position = 0
        for box, count in zip(self.boxes, self.counts, strict=True):
            if count:
                first = sum(side[0] * stride for side, stride in zip(box, strides, strict=True))
                last = sum(side[-1] * stride for side, stride in zip(box, strides, strict=True))
                if (first, last) != (position, position + count - 1):
                    return False
                position += count
        return position == math.prod(self.shape)


@dataclass(frozen=True)
class Route:
    """One tensor's part in a gather, a reduce-scatter or an all-to-all."""

    sends: Boxes
    receives: Boxes
    shape: Shape  # of the result

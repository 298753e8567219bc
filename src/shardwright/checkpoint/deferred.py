"""Tensors whose initialisation is noted and not run, so that any part of one can be made without the rest."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.checkpoint.chunks import within
from shardwright.comm.routes import Box, select

Result = TypeVar("Result")
aten = torch.ops.aten
CELL, CELL_SIDE = 1 << 16, 256  # each cell of a fixed grid has its own seed, so that values don't depend on the plan
OVERWRITING = (aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default)
# They reach a tensor's memory with no operator.
ESCAPES = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.__dlpack__, Tensor.apply_)


class Write(NamedTuple):
    box: Box
    apply: Callable[[Tensor], object]


class Deferred:
    """What has been written to a tensor. Slicing it gives those values, and NaN where nothing was written."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # its memory stays untouched, and so costs nothing
        self._whole = tuple(map(range, tensor.shape))
        self._writes: list[Write] = []
        self._seed = 0
        self.is_complete = False

    def note(self, view: Tensor, apply: Callable[[Tensor], object], overwrites: bool) -> bool:
        """Only a write to a box can be noted."""
        box = self._box(view)
        if overwrites and box == self._whole:
            self._writes, self.is_complete = [], True
        if box is not None:
            self._seed = self._seed if self._writes else int(torch.randint(2**62, (), device="cpu"))
            self._writes.append(Write(box, apply))
        return box is not None

    def __getitem__(self, slices: Any) -> Tensor:
        return self.fill(self.tensor.new_empty(self.tensor[slices].shape), slices)

    def fill(self, part: Tensor, slices: Any = ...) -> Tensor:
        box = self._whole if slices is ... else tuple(side[cut] for side, cut in zip(self._whole, slices, strict=True))
        sides = _cell_sides(self.tensor.shape)
        counts = [-(-size // n) for size, n in zip(self.tensor.shape, sides, strict=True)]
        corners = (range(side.start // n * n, side.stop, n) for side, n in zip(box, sides, strict=True))
        with torch.random.fork_rng(devices=[]):
            for corner in itertools.product(*corners):
                cell = tuple(side[i : i + n] for side, i, n in zip(self._whole, corner, sides, strict=True))
                values = part.new_full([len(side) for side in cell], math.nan)
                # The generator keeps only 32 bits of a seed, so hashed seeds would repeat in a large tensor.
                number = np.ravel_multi_index([i // n for i, n in zip(corner, sides, strict=True)], counts)
                torch.default_generator.manual_seed(self._seed + int(number))
                for write in self._writes:
                    write.apply(select(values, within(cell, write.box)))
                select(part, within(box, cell)).copy_(select(values, within(cell, box)))
        return part

    def _box(self, view: Tensor) -> Box | None:
        if not view.numel() or view.dtype != self.tensor.dtype:
            return None
        first = int(view.storage_offset())
        last = first + sum((size - 1) * step for size, step in _extents(view))
        ends = np.unravel_index([first, last], self.tensor.shape)
        box = tuple(range(start, stop + 1) for start, stop in ends)
        is_whole = view.numel() == self.tensor.numel() == last + 1
        return box if is_whole or _extents(view) == _extents(select(self.tensor, box)) else None


class Deferring(torch_private.TorchDispatchMode):
    """Notes elementwise writes to some empty tensors. Any other use of one fills it, and from then on it is plain.

    Without `tensors`, those are all the floating-point ones that `torch.empty` makes under it.
    """

    def __init__(self, tensors: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self._pending: dict[Any, Deferred] = {}
        self._takes_new = tensors is None
        for tensor in tensors or ():
            self._take(tensor)

    def _take(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.is_cpu and tensor.numel() > CELL:
            self._pending[tensor.untyped_storage()] = Deferred(tensor)
        elif tensor.is_floating_point():
            tensor.detach().fill_(math.nan)
        return tensor

    def covers(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._pending

    def run(self, initialise: Callable[[], Result]) -> Result:
        with _Escapes(self), self:
            return initialise()

    def result(self, tensor: Tensor) -> Tensor | Deferred:
        deferred = self._pending[tensor.untyped_storage()] if self.covers(tensor) else None
        if deferred and deferred.is_complete and deferred.tensor.is_set_to(tensor):
            return deferred
        self.realise(tensor)
        return tensor.detach()

    def realise(self, structure: object) -> None:
        for tensor in filter(self.covers, torch_private.tree_tensors(structure)):
            deferred = self._pending.pop(tensor.untyped_storage())
            deferred.fill(deferred.tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._takes_new and op is aten.empty.memory_format:
            return self._take(op(*args, **kwargs))
        tensors = torch_private.tree_tensors((args, kwargs))
        if len(tensors) == 1 and self.covers(target := tensors[0]) and kwargs.get("generator") is None:
            if op.is_view:
                return op(*args, **kwargs)
            in_place = torch_private.mutates(op) and args and args[0] is target
            is_elementwise = op in OVERWRITING or (in_place and torch.Tag.pointwise in op.tags)
            deferred = self._pending[target.untyped_storage()]
            if is_elementwise and deferred.note(target, lambda x: op(x, *args[1:], **kwargs), op in OVERWRITING):
                return target
        self.realise(tensors)
        return op(*args, **kwargs)


class _Escapes(TorchFunctionMode):
    def __init__(self, deferring: Deferring) -> None:
        super().__init__()
        self._deferring = deferring

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in ESCAPES:
            self._deferring.realise(args)
        return function(*args, **(kwargs or {}))


def _extents(x: Tensor) -> list[tuple[int, int]]:
    return sorted((size, step) for size, step in zip(x.shape, x.stride(), strict=True) if size > 1)


def _cell_sides(shape: torch.Size) -> list[int]:
    """Cells are square, so that a split of rows and a split of columns both skip most of them."""
    sides: list[int] = []
    for dim in reversed(range(len(shape))):
        sides.insert(0, min(shape[dim], CELL // math.prod(sides), CELL_SIDE if dim else CELL))
    return sides

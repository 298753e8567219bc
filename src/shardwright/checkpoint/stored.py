"""Tensors that are read a box at a time, also after a library has merged, split or transposed them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.routes import Box, select

aten = torch.ops.aten
Cache = dict[Any, Any]  # open files and whole tensors, kept for as long as one reader needs them
Reader = Callable[[Cache, Box], Tensor]


class Stored(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Reader
    sources: frozenset[str]  # the names of the tensors from which it is read

    def whole(self, cache: Cache) -> Tensor:
        return self.read(cache, tuple(map(range, self.shape)))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Something to slice. Opening the file for each tensor lets go of the pages that were read."""
        cache: Cache = {}
        yield _Sliceable(self, cache)
        cache.clear()


class _Sliceable:
    def __init__(self, stored: Stored, cache: Cache) -> None:
        self._stored, self._cache = stored, cache

    def __getitem__(self, slices: Any) -> Tensor:
        if slices is ...:
            return self._stored.whole(self._cache)
        box = tuple(range(size)[side] for size, side in zip(self._stored.shape, slices, strict=True))
        return self._stored.read(self._cache, box)


def converted(
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], given: Mapping[str, Stored]
) -> dict[str, Stored]:
    """What `convert` makes of the tensors. It runs on `meta`, so nothing is read yet."""
    outlines = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in given.items()}
    with torch.no_grad(), _Recorder({id(outlines[name]): (outlines[name], x) for name, x in given.items()}) as recorder:
        results = convert(dict(outlines))
    return {name: recorder.known[id(x)][1]._replace(name=name) for name, x in results.items()}


class _Recorder(torch_private.TorchDispatchMode):
    def __init__(self, known: dict[int, tuple[Tensor, Stored]]) -> None:
        super().__init__()
        self.known = known  # holds each outline, so that its id stays its own

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = op(*args, **(kwargs or {})), kwargs or {}
        operands = [self.known[id(x)][1] for x in torch_private.tree_flatten((args, kwargs))[0] if id(x) in self.known]
        if not operands:
            return result
        if torch_private.mutates(op):
            raise NotImplementedError(f"{op} changes a tensor in place")
        args, kwargs = torch_private.tree_map_only(Tensor, lambda x: self.known.get(id(x), (x, x))[1], (args, kwargs))
        outputs = [result] if isinstance(result, Tensor) else result
        sources = frozenset[str]().union(*(x.sources for x in operands))
        for x, read in zip(outputs, _readers(op, args, kwargs, outputs), strict=True):
            self.known[id(x)] = x, operands[0]._replace(shape=tuple(x.shape), dtype=x.dtype, read=read, sources=sources)
        return result


def _readers(op: Any, args: Any, kwargs: Any, outputs: Sequence[Tensor]) -> list[Reader]:
    """An operator that only moves boxes passes the request on. Any other runs on whole tensors."""
    first, rest = args[0], args[1:]
    if op in (aten.clone.default, aten.detach.default, aten.alias.default):
        return [first.read]
    if op is aten.transpose.int:
        return [functools.partial(_transposed, first, *rest)]
    if op in (aten.cat.default, aten.stack.default) and all(isinstance(x, Stored) for x in first):
        dim = (rest[0] if rest else 0) % outputs[0].ndim
        return [functools.partial(_stacked if op is aten.stack.default else _joined, first, dim)]
    if op in (aten.split.Tensor, aten.split_with_sizes.default):
        dim = (rest[1] if rest[1:] else 0) % outputs[0].ndim
        starts = itertools.accumulate((x.shape[dim] for x in outputs[:-1]), initial=0)
        return [functools.partial(_shifted, first, dim, start) for start in starts]

    def read(index: int, cache: Cache, box: Box) -> Tensor:
        if read not in cache:
            result = op(*_wholes(args, cache), **{name: _wholes(x, cache) for name, x in kwargs.items()})
            cache[read] = [result] if isinstance(result, Tensor) else result
        return select(cache[read][index], box)

    return [functools.partial(read, index) for index in range(len(outputs))]


def _wholes(value: Any, cache: Cache) -> Any:
    if isinstance(value, Stored):
        return value.whole(cache).contiguous()
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return [_wholes(x, cache) for x in value] if isinstance(value, list | tuple) else value


def _transposed(x: Stored, one: int, other: int, cache: Cache, box: Box) -> Tensor:
    sides = list(box)
    sides[one], sides[other] = box[other], box[one]
    return x.read(cache, tuple(sides)).transpose(one, other)


def _stacked(parts: Sequence[Stored], dim: int, cache: Cache, box: Box) -> Tensor:
    return torch.stack([parts[index].read(cache, (*box[:dim], *box[dim + 1 :])) for index in box[dim]], dim)


def _joined(parts: Sequence[Stored], dim: int, cache: Cache, box: Box) -> Tensor:
    pieces, start = [], 0
    for part in parts:
        if side := range(max(box[dim].start - start, 0), min(box[dim].stop - start, part.shape[dim])):
            pieces.append(part.read(cache, (*box[:dim], side, *box[dim + 1 :])))
        start += part.shape[dim]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def _shifted(x: Stored, dim: int, start: int, cache: Cache, box: Box) -> Tensor:
    return x.read(cache, (*box[:dim], range(box[dim].start + start, box[dim].stop + start), *box[dim + 1 :]))

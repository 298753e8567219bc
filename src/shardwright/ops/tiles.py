"""Cut the plane of queries and keys into tiles that one kernel call can take."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwright.ops.bands import Band
from shardwright.ops.masks import Mask

# The longest side of a tile that takes memory for every pair. Accelerators need larger tiles to hide their launches.
CPU_SIDE = 512
ACCELERATOR_SIDE = 2048


class Tile(NamedTuple):
    """If its mask is causal, a tile is a square on the diagonal, where all kernels agree on what causal means."""

    queries: range
    keys: range
    mask: Mask
    band: Band | None = None  # the same mask, for a kernel to apply


def dense_side(device: torch.device) -> int:
    return CPU_SIDE if device.type == "cpu" else ACCELERATOR_SIDE


def cut_into_tiles(
    mask: Mask, queries: range, keys: range, side: int, fused: bool, banded_rows: int = 0
) -> Iterator[Tile]:
    """Cover what is visible. Only tiles with a dense mask, or without a `fused` kernel, need to be small.

    `banded_rows` is the size of the batch if the kernel takes bands.
    """
    if not queries or not keys or mask.hides_all(queries, keys):
        return
    mask = mask.within(queries, keys)
    if banded_rows and mask.terms and queries == keys and (band := mask.band(queries, banded_rows)):
        yield Tile(queries, keys, mask, band)
        return
    dense = not fused or mask.dense
    if mask.causal and queries != keys:
        diagonal = range(max(queries.start, keys.start), min(queries.stop, keys.stop))
        left, below = range(keys.start, diagonal.start), range(diagonal.stop, queries.stop)
        parts = [(diagonal, left), (diagonal, diagonal), (below, keys)]
    elif dense and len(queries) > side and len(queries) >= len(keys):
        parts = [(half, keys) for half in halves(queries)]
    elif dense and len(keys) > side:
        parts = [(queries, half) for half in halves(keys)]
    else:
        parts = []
        yield Tile(queries, keys, mask)
    for part in parts:
        yield from cut_into_tiles(mask, *part, side, fused, banded_rows)


def halves(span: range) -> tuple[range, range]:
    middle = span.start + len(span) // 2
    return range(span.start, middle), range(middle, span.stop)

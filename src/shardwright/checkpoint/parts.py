"""torch.distributed.checkpoint over blocks of tensors in their original shapes.

Its own planners would store a factored parameter in its factored shape, which no other plan could read, and its own
reader would run any code in the checkpoint's index.
"""

import io
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from shardwright import torch_private
from shardwright.checkpoint.chunks import Chunk, chunks_in, flaw, read_chunks, within
from shardwright.comm.routes import select
from shardwright.errors import ShardwrightError, refusing
from shardwright.ranks.world import World
from shardwright.tensors.sharded import ShardedTensor
from shardwright.tensors.shards import Block, Sharding


class Part(NamedTuple):
    """What this rank holds of a tensor."""

    shape: tuple[int, ...]
    blocks: list[Block]


def part_of(x: Tensor) -> Part:
    """Of a plain tensor, or a sharded one that has blocks. They are its own memory."""
    if isinstance(x, ShardedTensor):
        return Part(tuple(x.shape), x.sharding.blocks(torch_private.local_tensor(x).detach()))
    return Part(tuple(x.shape), [(tuple(map(range, x.shape)), x.detach())] if x.numel() else [])


def empty_on_cpu(shape: tuple[int, ...], dtype: torch.dtype, sharding: Sharding | None) -> Tensor:
    local = torch.empty(sharding.local_shape if sharding else shape, dtype=dtype, device="cpu")
    return sharding.wrap(local) if sharding else local


def write_parts(folder: Path, parts: dict[str, Part], world: World) -> None:
    """Each block is written by one of the ranks that hold it. The first rank must name every tensor."""

    def prove() -> None:
        if found := _first_flaw([(name, part.shape) for name, part in parts.items()], chunks_in(metadata)):
            raise ShardwrightError(
                f"Can't write {folder}: {found}. Give every rank the same model. Any earlier checkpoint is whole."
            )

    try:
        with world.control.running("write a checkpoint"):
            writer, group = dcp.FileSystemWriter(folder), world.everyone.process_group
            metadata = dcp.save({}, storage_writer=writer, planner=_Writing(parts), process_group=group)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise ShardwrightError(f"Can't write {folder}: {cause!r}. Any earlier checkpoint is whole.") from error
    world.from_first(prove)


def read_into(folder: Path, tensors: list[tuple[str, Tensor]]) -> None:
    """Fill the tensors, however those of these names were cut when they were written. Needs no other rank."""
    chunks = read_chunks(folder)
    if found := _first_flaw([(name, tuple(x.shape)) for name, x in tensors], chunks):
        raise ShardwrightError(
            f"{folder.parent} is incomplete: {found}. Shardwright 0.1 saved only rank 0's shard of a weight that "
            "state_dict() renames. Load another checkpoint, or start from an export."
        )
    for name, tensor in tensors:
        blocks = part_of(tensor).blocks
        for chunk in chunks.get(name, ()):
            if shared := [(box, block) for box, block in blocks if all(within(box, chunk.box))]:
                stored = _read(folder, chunk)
                for box, block in shared:
                    select(block, within(box, chunk.box)).copy_(select(stored, within(chunk.box, box)))


def _first_flaw(shapes: list[tuple[str, tuple[int, ...]]], chunks: dict[str, list[Chunk]]) -> str | None:
    flaws = [f"{name} {x}" for name, shape in shapes if (x := flaw(shape, [c.box for c in chunks.get(name, ())]))]
    return flaws[0] + f" ({len(flaws)} tensors are not whole)" * (len(flaws) > 1) if flaws else None


def _read(folder: Path, chunk: Chunk) -> Tensor:
    with refusing(f"Can't read {folder / chunk.file}", "Load an earlier checkpoint."):
        with (folder / chunk.file).open("rb") as file:
            file.seek(chunk.offset)
            stored = torch.load(io.BytesIO(file.read(chunk.length)), map_location="cpu", weights_only=True)
        if stored.shape != tuple(map(len, chunk.box)):
            raise ValueError(f"a block has the shape {list(stored.shape)}, which is not the index's")
    return stored.detach()


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, parts: dict[str, Part]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = parts
        self._blocks = {
            MetadataIndex(name, [side.start for side in box]): block
            for name, part in parts.items()
            for box, block in part.blocks
        }

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, block in self._blocks.items():
            chunk = ChunkStorageMetadata(torch.Size(index.offset or ()), block.shape)
            data = TensorWriteData(chunk, TensorProperties(block.dtype), torch.Size(self._parts[index.fqn].shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._blocks[write_item.index].contiguous()

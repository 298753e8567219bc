"""torch.distributed.checkpoint over blocks of tensors in their original shapes.

Its own planners would store a factored parameter in its factored shape, which no other plan could read.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwright.errors import ShardwrightError
from shardwright.ranks.world import World
from shardwright.tensors.shards import Block


class Part(NamedTuple):
    """What this rank holds of a tensor."""

    shape: tuple[int, ...]
    blocks: list[Block]


def write_parts(folder: Path, parts: dict[str, Part], world: World) -> None:
    """Each block is written by one of the ranks that hold it."""
    try:
        with world.control.running("write a checkpoint"):
            writer, group = dcp.FileSystemWriter(folder), world.everyone.process_group
            dcp.save({}, storage_writer=writer, planner=_Writing(parts), process_group=group)
    except dcp.CheckpointException as error:
        raise ShardwrightError(f"Can't write {folder}: {_cause(error)}. Any earlier checkpoint is whole.") from error


def read_parts(folder: Path, parts: dict[str, Part]) -> None:
    """Fill the blocks, however the tensors were cut when they were written. Needs no other rank."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*single process")
            dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_Reading(parts), no_dist=True)
    except dcp.CheckpointException as error:
        raise ShardwrightError(f"Can't read {folder}: {_cause(error)}. Load an earlier checkpoint.") from error


def _cause(error: dcp.CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])


def _indexed(parts: dict[str, Part]) -> dict[MetadataIndex, Tensor]:
    return {
        MetadataIndex(name, [side.start for side in box]): block
        for name, part in parts.items()
        for box, block in part.blocks
    }


def _chunk(index: MetadataIndex, block: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(index.offset or ()), block.shape)


class _Writing(dcp.DefaultSavePlanner):
    def __init__(self, parts: dict[str, Part]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts, self._blocks = parts, _indexed(parts)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, block in self._blocks.items():
            shape = torch.Size(self._parts[index.fqn].shape)
            data = TensorWriteData(_chunk(index, block), TensorProperties(block.dtype), shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._blocks[write_item.index].contiguous()


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, parts: dict[str, Part]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = _indexed(parts)

    def create_local_plan(self) -> LoadPlan:
        stored, items = self.metadata.state_dict_metadata, []  # type: ignore[union-attr]
        for index, block in self._blocks.items():
            items += create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [_chunk(index, block)])  # type: ignore[arg-type]
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self._blocks[read_item.dest_index])

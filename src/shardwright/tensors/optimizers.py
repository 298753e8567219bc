"""A foreach optimizer makes temporaries for all of its tensors at once. Sharded ones are handed to it in pieces."""

import math
from collections.abc import Sequence
from typing import Any

from shardwright import torch_private
from shardwright.cost.update import piece_bytes
from shardwright.tensors.sharded import ShardedTensor


def pieces(parameters: Sequence[Any]) -> list[list[int]]:
    """Their places, by piece. All ranks cut alike, whatever each holds, as an update may need collectives."""
    if not any(isinstance(x, ShardedTensor) for x in parameters):
        return [list(range(len(parameters)))]
    by_stage: dict[object, dict[int, int]] = {}
    for place, x in enumerate(parameters):
        by_stage.setdefault(isinstance(x, ShardedTensor) and x.sharding.holder, {})[place] = _largest_shard(x)
    found: list[list[int]] = []
    for sizes in by_stage.values():
        most, room = piece_bytes(list(sizes.values())), -1
        for place, size in sizes.items():
            if size > room:
                found.append([])
                room = most
            found[-1].append(place)
            room -= size
    return found


def _largest_shard(x: Any) -> int:
    if not isinstance(x, ShardedTensor):
        return x.numel() * x.itemsize
    sharding = x.sharding
    first = [0] * len(sharding.here)
    if sharding.holder:
        first[sharding.holder[0]] = sharding.holder[1]
    return math.prod(map(len, sharding.box(tuple(first)))) * x.itemsize


torch_private.step_in_pieces(pieces)

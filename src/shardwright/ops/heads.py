"""Ulysses' exchange: from all heads of a rank's tokens to all tokens of a rank's heads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.comm.group import Group
from shardwright.layout.mesh import chunk_sizes
from shardwright.ops.differentiable import Handle, start_all_to_all

HEADS, TOKENS = 1, 2


@dataclass(frozen=True)
class HeadSplit:
    """Query heads are split by torch.chunk's rule, and a key or value head goes once to each rank that uses it."""

    group: Group
    heads: int
    kv_heads: int

    @property
    def sizes(self) -> list[int]:
        return chunk_sizes(self.heads, self.group.size)

    def query_heads(self, index: int) -> range:
        return range(sum(self.sizes[:index]), sum(self.sizes[: index + 1]))

    def start_queries(self, q: Tensor, tokens: Sequence[int]) -> Handle:
        return start_all_to_all(q, HEADS, self.sizes, TOKENS, tokens, self.group)

    def start_keys(self, x: Tensor, tokens: Sequence[int]) -> Handle:
        """For keys or values. The gradients of a head that went to several ranks add up in the indexing."""
        needed = [sorted(set(self._used(index))) for index in range(self.group.size)]
        outgoing = [head for heads in needed for head in heads]
        x = x if len(outgoing) == self.kv_heads else _take(x, outgoing)
        return start_all_to_all(x, HEADS, [len(heads) for heads in needed], TOKENS, tokens, self.group)

    def regroup(self, x: Tensor) -> Tensor:
        """Kernels need equal groups, so repeat the keys or values that arrived if this rank's groups are unequal."""
        used = self._used(self.group.index)
        if len({used.count(head) for head in used}) <= 1:
            return x
        return _take(x, [head - used[0] for head in used])

    def _used(self, index: int) -> list[int]:
        """The key head of each of a rank's query heads."""
        return [head * self.kv_heads // self.heads for head in self.query_heads(index)]


def _take(x: Tensor, heads: Sequence[int]) -> Tensor:
    """Indexing by a list would copy the list to the device, and wait for that."""
    each = x.split(1, HEADS)
    return torch.cat([each[head] for head in heads] or [x[:, :0]], HEADS)

"""What an optimizer's step holds besides the weights, their gradients and its state."""

import heapq
from collections.abc import Sequence

PIECES = 32  # that a foreach step is cut into: each is long enough to fill a GPU, and costs a few launches


def piece_bytes(shards: Sequence[int]) -> int:
    """The most that a foreach step works on at once."""
    return max(max(shards, default=0), sum(shards) // PIECES)


def temporary_bytes(shards: Sequence[int]) -> int:
    """Of AdamW, which has the last denominator while it makes the next: by foreach in one go, and by a loop in two."""
    largest, second = heapq.nlargest(2, (*shards, 0, 0))
    return max(2 * piece_bytes(shards), 2 * largest + second)

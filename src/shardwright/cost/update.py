"""The optimizer that plans are made for, AdamW: its state, its traffic and its temporaries."""

import heapq
from collections.abc import Sequence

MOMENTS = 2  # each as large as its weight
STATE_COPIES = 2 + MOMENTS  # with the weight and its gradient
ACCESSES = (MOMENTS, MOMENTS), (1, 0), (1, 1)  # a step's reads and writes: of the moments, the gradient and the weight
UPDATE_PASSES = sum(map(sum, ACCESSES))
PIECES = 32  # that a foreach step is cut into: each is long enough to fill a GPU, and costs a few launches


def with_state(weight: int, is_trained: bool) -> int:
    """Of a weight of so many bytes, with its gradient and its moments."""
    return weight * (STATE_COPIES if is_trained else 1)


def piece_bytes(shards: Sequence[int]) -> int:
    """The most that a foreach step works on at once."""
    return max(max(shards, default=0), sum(shards) // PIECES)


def temporary_bytes(shards: Sequence[int]) -> int:
    """A step has the last denominator while it makes the next: by foreach in one go, and by a loop in two."""
    largest, second = heapq.nlargest(2, (*shards, 0, 0))
    return max(2 * piece_bytes(shards), 2 * largest + second)

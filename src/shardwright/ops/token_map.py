"""The distinct tokens of a call that matter, and where each lies in the caller's rows. It is made on the host."""

from typing import NamedTuple

import numpy as np

LEAST_SHARED = 8  # tokens of a prefix. A shorter one, such as a common first token, only cuts attention into more tiles


class TokenMap(NamedTuple):
    """Rows that begin alike form a tree, and the list has its tokens depth first."""

    places: np.ndarray  # of each listed token, in the flattened rows
    columns: np.ndarray  # and in its row
    ends: np.ndarray  # where in the list the tokens that can see it end
    slots: np.ndarray  # for each place in the flattened rows, its token in the list, or a stand-in from its own row


def token_map(read: np.ndarray, shown: np.ndarray, causal: bool, contents: np.ndarray | None) -> TokenMap:
    """The first two have a flag for each token: whether its results are read, and whether attention shows it.

    `contents` [rows, positions, n] is all in which one row differs from another, if equal prefixes have equal results.
    """
    (rows, length), column = read.shape, np.arange(read.shape[1])
    precedes_a_reader = np.logical_or.accumulate(read[:, ::-1], 1)[:, ::-1]
    live = read | (shown & (precedes_a_reader if causal else precedes_a_reader[:, :1]))
    # A row that nothing reads still gets a stand-in of its own, as another row's might be NaN.
    live[np.arange(rows), shown.argmax(1)] |= ~live.any(1)
    order, shared = np.arange(rows), np.zeros(rows, int)
    if contents is not None:
        order = np.array(sorted(order, key=lambda row: contents[row].tobytes()))
        alike = np.logical_and.accumulate((contents[order[1:]] == contents[order[:-1]]).all(2), 1)
        shared[1:] = alike.sum(1) * ((alike & live[order[1:]]).sum(1) >= LEAST_SHARED)
    # In that order of rows, a token belongs to the first row that has it.
    live, row, is_own = live[order], np.arange(rows)[:, None], column >= shared[:, None]
    owner = np.maximum.accumulate(row * is_own, 0) * length + column
    listed = np.zeros(rows * length, bool)
    listed[owner[live]] = True
    counts, tokens = listed.cumsum(), np.flatnonzero(listed)
    later_owners = np.where(np.roll(is_own, -1, 0), row, rows - 1)
    last_sharer = np.minimum.accumulate(later_owners[::-1], 0)[::-1].ravel()[tokens]
    slots = np.where(live, counts[owner] - 1, 0)
    slots = np.where(live, slots, slots.max(1, keepdims=True))[order.argsort()]
    places = order[tokens // length] * length + tokens % length
    return TokenMap(places, tokens % length, counts[(last_sharer + 1) * length - 1], slots.ravel())

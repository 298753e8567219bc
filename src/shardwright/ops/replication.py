"""A rank whose experts are too popular replicates the busiest on all, and their tokens then stay where they are."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.group import Group

TOLERATED = 1.25  # times the mean load


def choose_replicated(counts: Tensor, sizes: Sequence[int], least: float) -> list[int]:
    """From each rank's choices of each expert, on the host. Replicating must spare the owner at least so many rows."""
    totals, starts = counts.sum(0), list(itertools.accumulate(sizes, initial=0))
    loads, replicated = torch.stack([part.sum() for part in totals.split(list(sizes))]), []
    while loads.max() > TOLERATED * loads.sum() / len(sizes):
        owner = int(loads.argmax())
        spared = (totals - counts[owner])[starts[owner] : starts[owner + 1]]
        if not len(spared) or spared.max() <= max(least, 0):
            break
        replicated.append(expert := starts[owner] + int(spared.argmax()))
        loads += counts[:, expert]
        loads[owner] -= totals[expert]
        totals[expert] = 0
    return sorted(replicated)


class Replicas(NamedTuple):
    """The replicated experts come after a rank's own, in the rows and in a bias."""

    group: Group
    own: Tensor  # which of this rank's are replicated
    sizes: Sequence[int]  # how many each rank shares
    tables: Mapping[str, Tensor]

    def joined(self, name: str, table: Tensor) -> Tensor:
        return torch.cat([table, self.tables[name]])

    def add_owed(self, owed: Tensor, total: Callable[[], Tensor]) -> Tensor:
        """What all ranks found for the replicated experts, sent while this one makes the gradient of its own."""
        arriving = collectives.reduce_scatter(self.group, owed, 0, self.sizes)
        return total().index_add_(0, self.own, arriving.wait())


def replicate(group: Group, sizes: Sequence[int], replicated: Sequence[int], tables: Mapping[str, Tensor]) -> Replicas:
    spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    by_rank = [[expert - start for expert in replicated if start <= expert < stop] for start, stop in spans]
    own, counts = torch.tensor(by_rank[group.index], dtype=torch.int64), list(map(len, by_rank))
    own = own.to(next(iter(tables.values())).device, non_blocking=True)
    arriving = {name: collectives.all_gather(group, x.index_select(0, own), 0, counts) for name, x in tables.items()}
    return Replicas(group, own, counts, {name: pending.wait() for name, pending in arriving.items()})

"""Send each token once to every rank that has one of its experts, and sum what comes back."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.collectives import Arriving
from shardwright.comm.group import Group
from shardwright.ops.grouped import sum_rows


class Trip(NamedTuple):
    group: Group
    tokens: Tensor  # this rank's that leave, rank after rank
    total: int  # of its tokens
    sends: Sequence[int]
    receives: Sequence[int]


def _tally(chosen: Tensor, experts: int) -> Tensor:
    """Unlike bincount, it doesn't wait for the device. A number past the last expert chooses none."""
    flat = chosen.flatten().clamp(max=experts).long()
    return flat.new_zeros(experts + 1).index_add_(0, flat, torch.ones_like(flat))[:experts]


def loads(chosen: Tensor, experts: int, mine: range) -> list[int]:
    """For tokens that stay, how many chose each of this rank's experts."""
    return _tally(chosen, experts)[mine.start : mine.stop].tolist()


@functools.cache
def _ends(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), device=device)


def route(chosen: Tensor, group: Group, sizes: tuple[int, ...]) -> tuple[Trip, list[int]]:
    """Also how many of all ranks' tokens chose each expert here. Rank i has `sizes[i]` experts."""
    owners = torch.bucketize(chosen.contiguous(), _ends(sizes, chosen.device), right=True)
    wanted = chosen.new_zeros(group.size + 1, len(chosen), dtype=torch.bool).scatter_(0, owners.T, True)[:-1]
    counts = torch.cat([wanted.sum(1), _tally(chosen, sum(sizes))])
    everyones = collectives.all_gather(group, counts[None], 0, [1] * group.size).wait().cpu()  # the one wait
    tokens, by_expert = everyones[:, : group.size], everyones[:, group.size :].sum(0)
    sends, receives = tokens[group.index].tolist(), tokens[:, group.index].tolist()
    leaving = wanted.flatten().argsort(descending=True, stable=True)[: sum(sends)] % max(len(chosen), 1)
    return Trip(group, leaving, len(chosen), sends, receives), by_expert.split(sizes)[group.index].tolist()


def send(trip: Trip, *tensors: Tensor) -> list[Arriving]:
    leaving = (x.index_select(0, trip.tokens) for x in tensors)
    return [collectives.all_to_all(trip.group, x, 0, trip.sends, 0, trip.receives) for x in leaving]


def receive(flight: Sequence[Arriving]) -> list[Tensor]:
    return [arriving.wait() for arriving in flight]


def send_back(trip: Trip, *tensors: Tensor) -> list[Arriving]:
    return [collectives.all_to_all(trip.group, x, 0, trip.receives, 0, trip.sends) for x in tensors]


def collect(flight: Sequence[Arriving], trip: Trip, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    pairs = zip(receive(flight), dtypes, strict=True)
    return [sum_rows(x, trip.tokens, trip.total).to(dtype) for x, dtype in pairs]

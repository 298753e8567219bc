"""Check, before every call, that all ranks are about to do the same. Otherwise they would hang or be wrong."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.capture import Call
from shardwright.comm.buckets import reduce_bucket
from shardwright.errors import ShardwrightError
from shardwright.ops.differentiable import all_gather
from shardwright.runtime.world import World

SAMPLES = 1 << 16  # elements of each input whose order is compared
ROUNDING = 1e-2  # of a gradient's length
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def digest(description: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(description).encode(), digest_size=7).digest())


def check_call(world: World, call: Call, tensors: list[Tensor], mode: dict[str, int], origin: int) -> bool:
    """One small all-reduce. Returns whether all ranks have the same program for the call; `origin` is 0 for none."""
    if world.size == 1:
        return bool(origin)
    contents = sum((_checksum(x) * (2 * i + 1) for i, x in enumerate(tensors)), torch.tensor(0, device=world.device))
    known = torch.tensor([origin, digest((call.key(), call.shapes, mode))], device=world.device)
    mine = torch.cat([known, contents.view(1)])
    *extremes, any_refused = _largest(world, torch.cat([mine, ~mine, mine.new_zeros(1)]))
    largest, least = extremes[:3], [~mark for mark in extremes[3:]]  # the maximum of ~x is the minimum of x
    if any_refused:
        world.together(lambda: None)
    if largest[1:] != least[1:]:
        inputs = list(zip(call.names, tensors, strict=True))
        facts: dict[str, Any] = {f"the mode ({name})": value for name, value in mode.items()}
        facts |= {"the mode (grad enabled)": call.grad_enabled}
        facts |= {"the inputs' names and order": call.names}
        facts |= {f"the shape or type of {name}": (list(x.shape), x.dtype, x.requires_grad) for name, x in inputs}
        facts |= {"the arguments that aren't tensors": call.key()[1:]}
        facts |= {f"the contents of {name}": f"checksum {int(_checksum(x))}" for name, x in inputs}
        require_equal(
            world, facts, "Give every rank the same whole batch, or pass batch='per-rank' and rows of one shape"
        )
    return largest[0] == least[0] != 0


def check_gradients(world: World, grads: Sequence[Tensor | None]) -> None:
    """Every rank must have computed the same loss from the whole outputs, but for rounding."""
    if world.size == 1:
        return
    marks = torch.zeros(len(grads), 2, device=world.device)  # each gradient's length, and one projection of it
    for mark, grad in zip(marks, grads, strict=True):
        if grad is not None:
            flat = (torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).flatten().float()
            mark[0], mark[1] = flat.norm(), flat @ torch.arange(len(flat), device=flat.device).sin()
    both = reduce_bucket(world.everyone, [torch.stack([marks, -marks])], "max", module="the start of backward")
    largest, negated_least = both.wait()[0]
    if (largest + negated_least > ROUNDING * largest[:, :1]).any():
        raise ShardwrightError(
            "The ranks computed different losses from the model's outputs, so their weights would drift apart. "
            "The outputs are the whole batch's on every rank: use the same targets on all, or under "
            "batch='per-rank', pass the targets to forward and compute the loss there."
        )


def call_or_refuse(world: World, make: Callable[[], Call]) -> Call:
    """A rank that refuses a call still joins the others' check of it, so that they refuse too."""
    try:
        return make()
    except ShardwrightError:
        _largest(world, torch.ones(7, dtype=torch.int64, device=world.device))
        return world.together(make)


def _largest(world: World, marks: Tensor) -> list[int]:
    return reduce_bucket(world.everyone, [marks], "max", owned=True, module="the start of a call").wait()[0].tolist()


def require_equal(world: World, facts: dict[str, Any], fix: str) -> None:
    first, *others = world.gather(facts)
    for rank, theirs in zip(world.ranks[1:], others, strict=True):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ShardwrightError(
                    f"The ranks differ in {name}: rank {world.ranks[0]} has {first.get(name)}, and rank {rank} has "
                    f"{theirs.get(name)}. {fix}."
                )


def _checksum(x: Tensor) -> Tensor:
    """A sum sees a change in any element, and a weighted sample sees a change of their order."""
    bits = x.detach().contiguous().as_strided([x.numel()], [1]).view(BITS[x.element_size()])
    sample = bits[:: (len(bits) // SAMPLES) | 1].long()
    return bits.sum(dtype=bits.dtype) + (sample * torch.arange(2, 2 * len(sample) + 2, 2, device=x.device)).sum()


def concatenate_rows(world: World, call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """The whole batch from each rank's own rows. Inputs without the batch's first dimension stay as they are."""
    everyones = world.gather({name: list(x.shape) for name, x in zip(call.names, tensors, strict=True)})
    rows = [Counter(shape[0] for shape in shapes.values() if shape).most_common(1) for shapes in everyones]
    sizes = [common[0][0] if common else 0 for common in rows]
    gathered = []
    for name, x in zip(call.names, tensors, strict=True):
        shapes = [theirs.get(name) for theirs in everyones]
        is_rows = all(shape == [size, *x.shape[1:]] for shape, size in zip(shapes, sizes, strict=True))
        if any(list(theirs) != call.names for theirs in everyones) or not is_rows:
            gathered.append(x)  # if it differs between the ranks, the check of the call says so
        else:
            gathered.append(all_gather(x, 0, sizes, world.everyone, "slice"))
    return gathered

"""What the ranks compare before a call and before its backward. If they differed, they would hang or be wrong."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright.capture import Call
from shardwright.ops.differentiable import all_gather
from shardwright.ranks.control import Control, Mark, Span, digest
from shardwright.ranks.world import World, control_of

__all__ = [
    "are_equal",
    "bounds_of_write",
    "check_backward",
    "check_call",
    "checksum",
    "compare_gradient",
    "concatenate_rows",
    "digest",
    "note_write",
    "require_equal",
]

SAMPLES = 1 << 16  # elements of each input whose order is compared
PIECE, SIDE = 1 << 24, 1 << 18  # the most elements of a gradient that are read at a time, and rows or columns
PROJECTIONS = 3  # each misses a difference about one time in a hundred
ROUNDING = 1e-2  # of a gradient's length
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
PRIME = (1 << 52) - 47  # a float holds any remainder
BACKWARD = "run backward"
SAME_CALL = (
    "Make the same calls on every rank, in the same order and mode, with the same whole batch. Under batch='per-rank', "
    "only the rows may differ: pad the other dimensions to one size, or pass batch='local'"
)
SAME_BATCH = "Give every rank the same whole batch, or pass batch='per-rank'"
SAME_STATE = "Give it the same value on every rank, as with torch.distributed.broadcast"
SAME_BACKWARD = "Run the same backward on every rank"
SAME_LOSS = (
    "They computed different losses from the model's outputs, so their weights would drift apart. The outputs are the "
    "whole batch's on every rank: use the same targets on all, or under batch='per-rank', pass the targets to forward "
    "and compute the loss there"
)


def check_call(
    world: World, what: str, call: Call, facts: Mapping[str, Any], origin: int, state: Mapping[str, Tensor] = {}
) -> bool:
    """One meeting. Returns whether all ranks have the same program for the call; `origin` is 0 for none.

    `what` names the entry point, as in "call the model". The contents of `state` are compared, as the inputs' are.
    """
    if world.size == 1:
        return bool(origin)
    world.control.for_backward.clear()
    with world.control.preparing(what):
        inputs = dict(zip(call.names, call.tensors, strict=True))
        facts = {"the model that they call": f"number {world.number}", **facts}
        facts |= {"the mode (grad enabled)": call.grad_enabled, "the inputs' names and order": call.names}
        for name, x in (*inputs.items(), *state.items()):
            facts[f"the shape or type of {name}"] = list(x.shape), x.dtype, x.requires_grad
        facts["the arguments that aren't tensors"] = call.key()[1:]
        marks = [Mark(f"the contents of {name}", SAME_BATCH, checksum(x)) for name, x in inputs.items()]
        marks += [Mark(f"the contents of {name}", SAME_STATE, checksum(x)) for name, x in state.items()]
    origins = world.control.meet(what, facts, SAME_CALL, marks=marks, number=origin)
    return origins.least == origins.most != 0


def check_backward(
    world: World,
    what: str,
    grads: Sequence[Tensor | None],
    is_whole: Sequence[bool],
    facts: Mapping[str, Any],
    number: int = 0,
) -> Span:
    """One meeting, which gives the span of the ranks' numbers. Whole outputs' gradients may differ only in rounding."""
    if world.size == 1:
        return Span(number, number)
    marks, world.control.for_backward = world.control.for_backward, []
    with world.control.preparing(what):
        reached = [index for index, grad in enumerate(grads) if grad is not None]
        for index, grad in enumerate(grads):
            if grad is not None and is_whole[index]:
                marks += _gradient_marks(f"the gradient of output {index}", grad)
    facts = {**facts, "the outputs that the loss uses": reached}
    return world.control.meet(what, facts, SAME_BACKWARD, marks=marks, number=number)


def compare_gradient(mesh: DeviceMesh, whole: Tensor) -> None:
    """For the gradient of a split output that has been gathered, before each rank keeps only its part of it."""
    if mesh.size() > 1:
        control_of(mesh).for_backward += _gradient_marks("the gradient of a gathered output", whole)


def are_equal(control: Control, state: Mapping[Any, Tensor], more: object = None) -> bool:
    """For where a difference is no fault. The host waits for the device."""
    if not state and more is None:
        return True
    described = [(name, x.shape, x.dtype, checksum(x.to_dense())[0].item()) for name, x in state.items()]
    span = control.meet("compare what each rank has", number=digest((described, more)))
    return span.least == span.most


def note_write(control: Control, numbers: tuple[Any, ...], wholes: Sequence[Tensor]) -> None:
    """Into shards. The next meeting compares the numbers, and the whole operands but for rounding."""
    control.writes = hash((control.writes, len(wholes), *(x for x in numbers if x == x)))  # NaN hashes by its address
    for x in wholes:
        if x.numel() and not x.is_meta:
            control.written[x.device] = control.written.get(x.device, 0) + bounds_of_write(x)


def bounds_of_write(x: Tensor) -> Tensor:
    return _bounds(x, max(torch.finfo(x.dtype).eps, 1e-5) if x.is_floating_point() else 1e-5).sum(0).double()


def require_equal(world: World, facts: Mapping[str, Any], fix: str) -> None:
    world.control.require_equal(facts, fix)


def _gradient_marks(name: str, grad: Tensor) -> list[Mark]:
    return [Mark(name, SAME_LOSS, pair) for pair in _bounds(grad, ROUNDING)] if grad.numel() else []


def _bounds(grad: Tensor, rounding: float) -> Tensor:
    """Ranges around its length, and around some projections of it."""
    grad = grad.detach().to_dense()
    grad = torch.atleast_1d((torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad).squeeze())
    if grad.numel() == 1:  # as a loss's is, on nearly every step
        slack = (grad := grad.double()).abs() * (rounding / 2)
        return torch.cat([grad - slack, grad + slack]).where(grad.isfinite(), -1)[None]
    across, down, between = _weights(grad.device)
    lengths, projections = [], []
    with torch.autocast(grad.device.type, enabled=False):
        for piece in _pieces(grad):
            matrix = piece.float().reshape(-1, piece.shape[-1])
            lengths.append(torch.linalg.vector_norm(matrix))
            projections.append((matrix @ across[: matrix.shape[1]] * down[: len(matrix)]).sum(0))
    length = torch.linalg.vector_norm(torch.stack(lengths), dim=0, keepdim=True)
    sums = torch.cat([length, (torch.stack(projections) * between[: len(projections)]).sum(0)])
    slack = length * (rounding / 2)
    return torch.stack([sums - slack, sums + slack], 1).where(sums.isfinite().all(), -1)  # overflows are all alike


def _pieces(x: Tensor) -> Iterator[Tensor]:
    """Views, cut by the shape alone so that strides make no difference."""
    for columns in x.split(SIDE, -1):
        row, most = math.prod(columns.shape[1:]), min(PIECE, SIDE * columns.shape[-1])
        if row <= most:
            yield from columns.split(most // row)
        else:
            for part in columns:
                yield from _pieces(part)


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Three tables of random numbers, none near zero, that are the same on every rank."""
    drawn = torch.empty(3, SIDE, PROJECTIONS, dtype=torch.float32, device="cpu")
    drawn.uniform_(-1, 1, generator=torch.Generator("cpu").manual_seed(0))
    return ((drawn + drawn.sign()) / 1.7).to(device, non_blocking=True)


def checksum(x: Tensor) -> Tensor:
    """A sum sees a change in any element, and a weighted sample sees a change of their order."""
    bits = x.detach().contiguous().as_strided([x.numel()], [1]).view(BITS[x.element_size()])
    sample = bits[:: (len(bits) // SAMPLES) | 1].long() % PRIME  # or an even weight would shift a sign out
    total = bits.sum(dtype=bits.dtype) + (sample * torch.arange(2, 2 * len(sample) + 2, 2, device=x.device)).sum()
    return (total % PRIME).double().repeat(2)


def concatenate_rows(world: World, call: Call, tensors: list[Tensor], what: str = "call the model") -> list[Tensor]:
    """The whole batch from each rank's own rows. Inputs without the batch's first dimension stay as they are."""
    everyones = world.gather({name: list(x.shape) for name, x in zip(call.names, tensors, strict=True)}, what)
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

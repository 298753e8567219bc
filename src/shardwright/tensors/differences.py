"""Numbers and whole operands may differ between ranks, and the shards of one tensor can't.

Where each rank has a call of its own, a result of such operands is that rank's, whole and plain. A write of them into
shards can't be right: it is noted, and the ranks compare their notes when they next meet.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import are_equal, note_write
from shardwright.tensors.alone import step
from shardwright.tensors.arguments import Args, Kwargs, mapped, tensors_in, written_in
from shardwright.tensors.averaging import OF_COPIES, is_own
from shardwright.tensors.sharded import ShardedTensor, as_whole

aten = torch.ops.aten
Handler = Callable[[Any, Args, Kwargs, Args], Any]
NUMBERS = (int, float, bool, complex)
GATHERING_TERMS = (aten.add.Tensor, aten.clone.default, aten._to_copy.default)  # as autograd does
CLEARING = (aten.zero_.default, aten._foreach_zero_.default)
UNSYNCED = (
    "This writes a gradient from a backward under no_sync, which is each rank's own, into a tensor that the ranks "
    "share. Under DDP their copies would drift apart. Run the last forward and backward of a step outside no_sync. "
    + OF_COPIES
)


def minding_differences(handler: Handler, on_shards: bool = False) -> Handler:
    """`on_shards` says that the handler gives split results for split operands, without a meeting."""

    def handle(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
        ours = _sharded(written_in(written, args, kwargs) or tensors_in(args, kwargs))
        if not ours or ours[0].sharding.mesh.size == 1:
            return handler(op, args, kwargs, written)
        averaging, is_backward = ours[0].sharding.averaging, torch_private.is_in_backward()
        operands = _sharded(tensors_in(args, kwargs)) if averaging and (averaging.is_due or is_backward) else []
        if averaging and not is_backward and op not in CLEARING:
            for x in operands:
                averaging.check_readable(x)
        splits = (x for x in ours if x.sharding.split_axes or (x._view and x.is_split))
        split = next(splits, None) if written or (on_shards and averaging) else None
        numbers, wholes = ((), []) if split is None else _unshared(args, kwargs)
        has_own = any(map(is_own, operands))
        if has_own and split is not None and written:
            raise ShardwrightError(UNSYNCED)
        is_stepping = step.is_running and not (is_backward or torch.is_grad_enabled())
        # Ranks with calls of their own add up their gradients in different ways.
        is_noted = (written or is_stepping) and (not is_backward or (averaging and (numbers or wholes)))
        is_asked = split is not None and (numbers or wholes) and not (written or is_stepping)
        if is_asked and not are_equal(ours[0].sharding.control, dict(enumerate(wholes)), repr(numbers)):
            return op(*mapped(as_whole, args), **{name: mapped(as_whole, x) for name, x in kwargs.items()})
        result = handler(op, args, kwargs, written)
        if split is not None and is_noted:
            note_write(split.sharding.control, numbers, wholes)
        if averaging and not written and (has_own or (is_backward and op not in GATHERING_TERMS)):
            return mapped(_as_own, result)
        return result

    return handle


def _sharded(tensors: Iterable[Any]) -> list[ShardedTensor]:
    return [x for x in tensors if type(x) is ShardedTensor]


def _unshared(args: Args, kwargs: Kwargs) -> tuple[tuple[Any, ...], list[Tensor]]:
    """The numbers and the whole tensors. In lists, only those beside a split one count, and no counts of steps."""
    numbers, wholes = list[Any](), list[Any]()
    for x in (*args, *kwargs.values()):
        if type(x) in NUMBERS:
            numbers.append(x)
        elif type(x) is not list:
            wholes.append(x)
        elif x and type(x[0]) in NUMBERS:
            numbers += x
        elif x and x is not args[0] and type(args[0]) is list and isinstance(x[0], Tensor):
            pairs = zip(x, args[0], strict=False)
            unlike = ((a, b) for a, b in pairs if a.ndim and getattr(a, "sharding", 0) is not getattr(b, "sharding", 1))
            wholes += [y for pair in unlike if any(map(_is_split, pair)) for y in pair]
    return tuple(numbers), [part for part in map(_whole_part, wholes) if part is not None]


def _is_split(x: Any) -> bool:
    return type(x) is ShardedTensor and x.is_split


def _whole_part(x: Any) -> Tensor | None:
    if type(x) is ShardedTensor:
        return x._local_tensor if x.is_whole or x.is_own_term else None
    return x if type(x) in (Tensor, torch.nn.Parameter) else None


def _as_own(x: Any) -> Tensor:
    """A term of a gradient that stayed sharded would pass for the same on all ranks."""
    return x._local_tensor if type(x) is ShardedTensor and x.is_whole else x

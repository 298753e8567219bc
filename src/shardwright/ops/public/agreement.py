"""One small exchange, after which all ranks know the same facts and so refuse bad input together."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.errors import ShardwrightError

AnyGroup = dist.ProcessGroup | Group | None

_MESSAGE_BYTES = 1024


def as_group(group: AnyGroup) -> Group:
    """None is the default group, as in torch.distributed, or this process alone if none has been started."""
    if group is None:
        group = dist.group.WORLD or Group((), 1, 0)
    if isinstance(group, Group):
        return group
    if not isinstance(group, dist.ProcessGroup):
        raise ShardwrightError(
            f"`group` is {group!r}. Pass a process group that this rank belongs to, such as mesh.get_group(name)."
        )
    return Group.of(group)


def agree(call: str, group: Group, device: torch.device, own: Any = None, **same: object) -> list[Any]:
    """Every rank's `own`, having checked that the ranks are in the same call with the `same` arguments."""
    facts = {"the function": call} | {f"`{name}`": str(value) for name, value in same.items()}
    messages = share(group, device, [facts, own])
    require_same(call, [facts for facts, _ in messages])
    return [own for _, own in messages]


def share(group: Group, device: torch.device, value: Any) -> list[Any]:
    """Every rank's `value`, as JSON gives it back."""
    text = json.dumps(value, separators=(",", ":")).encode()
    texts = _gather_text(group, device, text, _MESSAGE_BYTES) if group.size > 1 else [text]
    return [json.loads(text) for text in texts]


def require_same(call: str, facts: Sequence[dict[str, str]]) -> None:
    for name, first in facts[0].items():
        for rank, other in enumerate(facts):
            if other.get(name) != first:
                raise ShardwrightError(
                    f"{call}: {name} is {first} on rank 0 of the group, but {other.get(name)} on rank {rank}. "
                    "It must be the same on all of them."
                )


def describe(x: Tensor | None, *ragged_dims: int) -> str:
    """What ranks must agree on. That includes the need for a gradient: otherwise one would be alone in backward."""
    if x is None:
        return "None"
    shape = ["*" if dim in ragged_dims or dim - x.dim() in ragged_dims else str(n) for dim, n in enumerate(x.shape)]
    gradient = " with a gradient" if x.requires_grad and torch.is_grad_enabled() else ""
    return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(shape)}]{gradient}"


def check_dim(call: str, name: str, dim: int, x: Tensor) -> None:
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ShardwrightError(f"{call}: {name}={dim!r} is out of range for a tensor of {x.dim()} dimensions.")


def check_choice(call: str, name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ShardwrightError(f"{call}: {name} is {value!r}. Use {' or '.join(map(repr, choices))}.")


def _gather_text(group: Group, device: torch.device, text: bytes, capacity: int) -> list[bytes]:
    """Messages have one size, so that no size has to be sent first. If one was cut short, all send more."""
    message = torch.frombuffer(bytearray(text.ljust(capacity, b"\0")[:capacity]), dtype=torch.uint8).to(device)
    rows = collectives.all_gather(group, message[None], 0, [1] * group.size).wait().cpu().numpy()
    if rows[:, -1].any():
        return _gather_text(group, device, text, 8 * capacity)
    return [row.tobytes().rstrip(b"\0") for row in rows]

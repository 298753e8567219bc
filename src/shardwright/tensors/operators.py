"""Which operators can act on shards. Every other one runs on whole tensors."""

import enum
import functools
from typing import Any, NamedTuple

import torch

from shardwright import torch_private

aten = torch.ops.aten
_FILLS = {"copy", "fill", "zero", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like"}
_FUSED_STEPS = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}
_FACTORIES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
# Applied to the shards' results, each gives the whole tensor's.
_REDUCTIONS = {
    *(op.default for op in (aten.sum, aten.max, aten.min, aten.any, aten.all, aten.linalg_vector_norm)),
    aten._foreach_norm.Scalar,
}


class Action(enum.Enum):
    COMPOSITE = enum.auto()
    ALIAS = enum.auto()
    VIEW = enum.auto()
    VIEW_IN_PLACE = enum.auto()
    FACTORY = enum.auto()
    ELEMENTWISE = enum.auto()
    ELEMENTWISE_LISTS = enum.auto()
    UNSCALE = enum.auto()
    REDUCTION = enum.auto()
    RANDOM = enum.auto()
    COLLECTIVE = enum.auto()
    WHOLE = enum.auto()


class Operator(NamedTuple):
    action: Action
    written: tuple[int | str, ...]  # the positions, or the keywords, of the arguments that it changes


@functools.cache
def describe(op: Any) -> Operator:
    if op.namespace == "c10d":  # whose schemas don't say what they change
        return Operator(Action.COLLECTIVE, () if op is torch.ops.c10d.send.default else (0,))
    arguments = enumerate(torch_private.schema(op).arguments)
    written = [a.name if a.kwarg_only else i for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return Operator(_action(op), tuple(written))


def _action(op: Any) -> Action:
    name = op.overloadpacket.__name__.removesuffix("_") if op.namespace == "aten" else ""
    if torch_private.is_composite(op):
        return Action.COMPOSITE
    if name in ("detach", "alias"):
        return Action.ALIAS
    if torch.Tag.inplace_view in op.tags:
        return Action.VIEW_IN_PLACE
    if op.is_view:
        return Action.VIEW
    if torch.Tag.nondeterministic_seeded in op.tags:
        return Action.RANDOM
    if name in _FACTORIES:
        return Action.FACTORY
    if op in _REDUCTIONS:
        return Action.REDUCTION
    if name == "_amp_foreach_non_finite_check_and_unscale":
        return Action.UNSCALE
    if name in _FUSED_STEPS or (name.startswith("_foreach_") and _is_elementwise(name.removeprefix("_foreach_"))):
        return Action.ELEMENTWISE_LISTS
    return Action.ELEMENTWISE if _is_elementwise(name) else Action.WHOLE


def _is_elementwise(name: str) -> bool:
    if name in _FILLS:
        return True
    # PyTorch's tag is missing from some overloads, and is on one of each of these, which are not elementwise.
    if name in ("max", "min", "equal") or not hasattr(aten, name):
        return False
    return any(torch.Tag.pointwise in op.tags for op in torch_private.overloads(getattr(aten, name)))

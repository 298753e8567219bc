"""Trainer's own compute_loss drops all but the loss. A call that returns nothing else can leave its padding out."""

import contextlib
from typing import Any

from torch import nn

from shardwright import torch_private
from shardwright.capture import Call
from shardwright.integrations.kinds import is_a, is_parallelized, overriding
from shardwright.runtime.entry import ATTRIBUTE, keeping


class OnlyLoss:
    """It comes just before Trainer among a trainer's classes."""

    def compute_loss(
        self: Any, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        entry = None if return_outputs or _reads_more(self) or _is_overheard(model) else vars(model)[ATTRIBUTE]
        with overriding(entry, keeps=_loss) if entry else contextlib.nullcontext():
            return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)  # type: ignore[misc]


def as_called(trainer: Any, args: Any, kwargs: Any) -> Any:
    """The `args` to plan for, which are a whole call if only its loss will be read."""
    kinds = (kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind) and kind is not OnlyLoss)
    is_stock = next(kinds).__module__ == "transformers.trainer" and not _reads_more(trainer)
    is_heard = torch_private.has_forward_hooks(trainer.model) or is_parallelized(trainer.model)
    return Call(keeping(trainer.model.forward, _loss), args, kwargs) if is_stock and not is_heard else args


def _reads_more(trainer: Any) -> bool:
    return trainer.label_smoother is not None or trainer.compute_loss_func is not None


def _is_overheard(model: nn.Module) -> bool:
    """Whether a hook, or a wrapper other than accelerate's, would see the outputs."""
    if (
        ATTRIBUTE not in vars(model)
        or any(map(torch_private.has_forward_hooks, (model, vars(model)[ATTRIBUTE].module)))
        or model.__class__.__call__ is not nn.Module.__call__
    ):
        return True
    forward, entry = vars(model)["forward"], vars(model)[ATTRIBUTE]
    if is_a(getattr(forward, "__wrapped__", None), "accelerate.utils.operations", "ConvertOutputsToFp32"):
        forward = vars(model).get("_original_forward")
    return forward is not entry.door or bool(entry.local and entry.local.wrapping.forward)


def _loss(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {"loss": outputs["loss"]} if "loss" in outputs else outputs
    return outputs[:1] if isinstance(outputs, tuple | list) else outputs

"""Equivalents of the functions of PyTorch that capture can't take, because they read data or hide an update."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.ops.grouped import grouped_product
from shardwright.rules.losses import ctc_losses


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    return losses if reduction == "none" else getattr(losses, reduction)()


def _torch_instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    own_statistics, momentum, *_ = options
    if own_statistics and mean is not None:
        observed = torch.var_mean(x.detach().flatten(2), -1)
        for running, new in zip((variance, mean), observed, strict=True):
            running.lerp_(new.mean(0).to(running.dtype), momentum)
        mean = variance = None
    return torch.instance_norm(x, weight, bias, mean, variance, *options)


def _instance_norm(x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, **options: Any) -> Tensor:
    rest = options["use_input_stats"], options["momentum"], options["eps"], False
    return _torch_instance_norm(x, weight, bias, running_mean, running_var, *rest)


def _gaussian_nll_loss(x: Tensor, target: Tensor, var: Any, full: bool, eps: float, reduction: str) -> Tensor:
    var = var if isinstance(var, Tensor) else torch.full_like(x, var)
    torch_private.check_all(ValueError, ~(var < 0), lambda: "gaussian_nll_loss is given a negative variance")
    var = var.unsqueeze(-1) if var.shape == x.shape[:-1] else var
    var = var.detach().clamp(min=eps) + (var - var.detach())
    return _reduce((var.log() + (x - target) ** 2 / var + full * math.log(2 * math.pi)) / 2, reduction)


def _ctc_loss(x: Tensor, targets: Tensor, *lengths: Any, blank: int, reduction: str, zero_infinity: bool) -> Tensor:
    x = x.float() if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64 else x  # as autocast does
    frames, labels = (torch.as_tensor(length, device=x.device).reshape(-1) for length in lengths)
    losses = ctc_losses(x if x.ndim == 3 else x.unsqueeze(1), targets, frames, labels, blank, zero_infinity)
    return _reduce((losses / labels.clamp(min=1) if reduction == "mean" else losses).reshape(x.shape[1:-1]), reduction)


def _lstm(*args: Any) -> tuple[Tensor, ...]:
    """Under export, torch 2.11 gives the final states a dimension too many."""
    y, *final = torch.lstm(*args)
    initial = next(arg for arg in args if isinstance(arg, tuple | list))
    return y, *(new.reshape(old.shape) for new, old in zip(final, initial, strict=True))


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    is_usual = (a.ndim, b.ndim, a.dtype) == (2, 3, b.dtype) and bias is None and out_dtype in (None, a.dtype)
    if is_usual and offs is not None:
        return grouped_product(a, b, offs)
    return torch_private.grouped_mm(a, b, offs, bias, out_dtype)


# A function of torch.nn.functional arrives here with all its options, by name.
SUBSTITUTES: dict[Any, Any] = {
    torch.instance_norm: _torch_instance_norm,
    F.instance_norm: _instance_norm,
    torch.lstm: _lstm,
    torch_private.grouped_mm: _grouped_mm,
    F.gaussian_nll_loss: _gaussian_nll_loss,
    F.ctc_loss: _ctc_loss,
}


class Substituting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return SUBSTITUTES.get(func, func)(*args, **(kwargs or {}))

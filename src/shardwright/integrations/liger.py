"""What Liger's kernels compute, in operators that have rules. The kernels write over their operands and gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _rms_norm(x: Tensor, weight: Any, eps: float, offset: float = 0.0, casting: Any = "llama", *how: Any) -> Any:
    if casting not in ("llama", "gemma") or len(how) > 2:  # which say where to write, and in which blocks
        return NotImplemented
    normed = F.rms_norm(x.float() if casting == "gemma" else x, x.shape[-1:], None, eps)
    if weight is not None:
        weight = weight.float() if casting == "gemma" or offset else weight
        normed = normed * (offset + weight if offset else weight)
    return normed.to(x.dtype)


def _swiglu(gate: Tensor, up: Tensor, before: float = 1.0, after: float = 1.0) -> Tensor:
    product = (F.silu(gate if before == 1 else gate * before) * up).to(gate.dtype)
    return product if after == 1 else product * after


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.gelu(gate, approximate="tanh") * up).to(gate.dtype)


def _rope(name: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Any = None, dim: int = 1) -> Any:
    """The kernel reads the first half of each table."""
    if name != "rope" or dim != 1 or cos.ndim != 3 or cos.shape[-1] != q.shape[-1]:
        return NotImplemented
    half = q.shape[-1] // 2
    cos, sin = (torch.cat([table.detach()[..., :half]] * 2, -1).unsqueeze(1) for table in (cos, sin))
    return tuple((x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).to(x.dtype) for x in (q, k))


def _head_loss(x: Tensor, weight: Tensor, target: Tensor, bias: Any, *options: Any) -> Any:
    if not 11 <= len(options) <= 14:
        return NotImplemented
    class_weights, ignored, z_scale, smoothing, reduction, cap, gives_z, _, *extras = options[:11]
    if class_weights is not None or z_scale or smoothing or gives_z or any(extras) or reduction == "none":
        return NotImplemented
    logits = F.linear(x, weight, bias).float()
    total = F.cross_entropy((logits / cap).tanh() * cap if cap else logits, target, None, None, ignored, None, "sum")
    return total if reduction == "sum" else total / (target != ignored).sum().clamp(min=1), None, None, None


LIGER: dict[tuple[str, str], Any] = {
    ("liger_kernel.ops.rms_norm:LigerRMSNormFunction", "apply"): _rms_norm,
    ("liger_kernel.ops.swiglu:LigerSiLUMulFunction", "apply"): _swiglu,
    ("liger_kernel.ops.geglu:LigerGELUMulFunction", "apply"): _geglu,
    ("liger_kernel.transformers.rope", "dispatch"): _rope,
    ("liger_kernel.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction", "apply"): _head_loss,
}

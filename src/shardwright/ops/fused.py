"""PyTorch's private attention operators: the only ones that give and take the log-sum-exp."""

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def can_fuse(q: Tensor, v: Tensor) -> bool:
    if q.device.type == "cpu":
        return q.shape[-1] == v.shape[-1]
    aligned = q.shape[-1] % 8 == 0 and v.shape[-1] % 8 == 0
    return q.is_cuda and torch.version.hip is None and q.dtype != torch.float64 and aligned


def fused_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. For a query that sees no key, both are zero."""
    if q.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_in_rows, (q, k, v)), 0.0, causal, attn_mask=bias, scale=scale
        )
    out, lse, _, _ = aten._scaled_dot_product_efficient_attention(
        *_efficient_operands(q, k, v, bias), True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


def fused_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bias: Tensor | None, causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """This tile's share of the gradients, given `out` and `lse` over all keys."""
    if q.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(_in_rows, (grad, q, k, v, out)), lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    lse = F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf).contiguous()  # it is read in blocks of 32
    no_seed = torch.zeros((), dtype=torch.int64)
    grad_q, grad_k, grad_v, _ = aten._scaled_dot_product_efficient_attention_backward(
        _by_token(grad), *_efficient_operands(q, k, v, bias), _by_token(out), lse, no_seed, no_seed, 0.0,
        [True, True, True, False], causal, scale=scale,
    )  # fmt: skip
    if k.shape[1] != q.shape[1]:
        grad_k, grad_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))
    return grad_q, grad_k, grad_v


def _in_rows(x: Tensor) -> Tensor:
    """The CPU kernel hands each head to BLAS as a row-major matrix, without checking."""
    return x if x.stride(3) == 1 and x.stride(2) >= x.shape[3] else x.clone(memory_format=torch.contiguous_format)


def _by_token(x: Tensor) -> Tensor:
    """The CUDA kernel assumes [B, S, H, D] in memory for some operands, and aligned strides for all."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient_operands(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
    """The CUDA kernel has no grouped heads, and takes a mask of full shape whose rows are aligned."""
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if bias is not None:
        keys = k.shape[2]
        bias = F.pad(bias.expand(-1, -1, -1, keys), (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)
    return _by_token(q), _by_token(k), _by_token(v), bias

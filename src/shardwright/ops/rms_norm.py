"""The gradient of an RMS norm as one operator. A GPU has a kernel for it, and Inductor sees through to its parts."""

import torch
from torch import Tensor

from shardwright import torch_private

NAME = "shardwright::rms_norm_backward"
torch.library.define(
    NAME, "(Tensor grad, Tensor x, int[] shape, Tensor scale, Tensor? weight, bool trains) -> Tensor[]"
)


@torch.library.impl(NAME, "CompositeImplicitAutograd")
def _gradients(
    grad: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Tensor | None, trains: bool
) -> list[Tensor]:
    """Of `x`, and if it `trains`, of the weight. `scale` is the inverse of the root mean square."""
    if x.is_cuda:
        return list(torch_private.fused_rms_norm_backward(grad, x, shape, scale, weight, [True, trains])[: 1 + trains])
    normal, wide = x * scale, grad.to(scale.dtype)
    products = wide * normal
    along = (products if weight is None else products * weight).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = torch.addcmul(wide if weight is None else wide * weight, normal, along, value=-1) * scale
    return [of_x.to(x.dtype), *([products.sum_to_size(shape).to(x.dtype)] if trains else [])]


rms_norm_backward = torch.ops.shardwright.rms_norm_backward.default

"""The gradient of an RMS norm as one operator. A GPU has a kernel for it, and Inductor sees through to its parts."""

import torch
from torch import Tensor

from shardwright import torch_private

NAME = "shardwright::rms_norm_backward"
torch.library.define(
    NAME, "(Tensor grad, Tensor x, int[] shape, Tensor scale, Tensor? weight, bool trains) -> Tensor[]"
)


def norm_gradients(
    grad: Tensor, x: Tensor, shape: list[int], scale: Tensor, weight: Tensor | None, trains: bool
) -> list[Tensor]:
    """Of `x`, and if it `trains`, of the weight. `scale` is the inverse of the root mean square."""
    if x.is_cuda:
        return list(torch_private.fused_rms_norm_backward(grad, x, shape, scale, weight, [True, trains])[: 1 + trains])
    normal, wide = x * scale, grad if grad.dtype == scale.dtype else grad.to(scale.dtype)
    products = wide * normal
    along = (products if weight is None else products * weight).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = torch.addcmul(wide if weight is None else wide * weight, normal, along, value=-1).mul_(scale)
    return [
        each if each.dtype == x.dtype else each.to(x.dtype)
        for each in (of_x, *([products.sum_to_size(shape)] if trains else []))
    ]


torch.library.impl(NAME, "CompositeImplicitAutograd", norm_gradients)
rms_norm_backward = torch.ops.shardwright.rms_norm_backward.default

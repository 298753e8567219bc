"""Autocast for blocks that send their operands before they multiply them."""

import torch
from torch import Tensor


def autocast_operand(x: Tensor) -> Tensor:
    """What autocast would make of an operand of a matrix product."""
    if torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x

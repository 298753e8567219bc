"""The host's copies of small tensors. A copy waits for the device, so several are made at once, and kept."""

import weakref

import numpy as np
import torch
from torch import Tensor

from shardwright import torch_private

_copies: dict[tuple[int, int], tuple[np.ndarray, weakref.ref[Tensor]]] = {}


def on_host(*tensors: Tensor) -> list[np.ndarray]:
    """A step hands the same objects to all that read them, and new ones in its next call."""
    keys = [(id(x), torch_private.version(x)) for x in tensors]
    if missing := {key: x for key, x in zip(keys, tensors, strict=True) if key not in _copies}:
        dtype = torch.float64 if any(x.is_floating_point() for x in missing.values()) else torch.int64
        flat = torch.cat([x.detach().flatten().to(dtype) for x in missing.values()]).cpu().numpy()
        pieces = np.split(flat, np.cumsum([x.numel() for x in missing.values()][:-1], dtype=int))
        for (key, x), piece in zip(missing.items(), pieces, strict=True):
            _copies[key] = piece.reshape(x.shape), weakref.ref(x, lambda _, key=key: _copies.pop(key, None))  # type: ignore[misc]
    return [_copies[key][0] for key in keys]


def places(flags: np.ndarray, device: torch.device) -> Tensor:
    """Of those that are set, in the flattened array."""
    return torch.from_numpy(np.flatnonzero(flags)).to(device, non_blocking=True)

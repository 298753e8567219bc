"""What a call does besides making its results: it checks values, and uses up random numbers. Each step repeats that."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import where


def note_check(recorder: Recorder, check: Callable[..., None], kind: type, condition: Any, message: Any) -> None:
    """In place of `torch._check` and its kin, which take a condition that depends on data on trust."""
    if torch_private.is_from_data(condition) and not recorder.is_paused:
        is_fixed = callable(message) and not getattr(message, "__closure__", True)  # or else it may read stand-ins
        text = message() if is_fixed else f"A check fails{where(traceback.extract_stack())}"
        recorder.note_effect(_raising(kind, str(text)), (torch.scalar_tensor(condition, dtype=torch.bool),), {})
    check(kind, condition, message)


@functools.lru_cache(maxsize=256)
def _raising(kind: type, text: str) -> Callable[[Tensor], None]:
    def require(holds: Tensor) -> None:
        if not holds:
            raise kind(text)

    return require

"""What a call does besides making its results: it checks values, and uses up random numbers. Each step repeats that."""

import functools
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported, where
from shardwright.graph.ir import Value
from shardwright.ops.isolation import Isolated
from shardwright.rules.custom import is_foreign


def note_check(recorder: Recorder, check: Callable[..., None], kind: type, condition: Any, message: Any) -> None:
    """In place of `torch._check` and its kin, which take a condition that depends on data on trust."""
    is_tensor = isinstance(condition, Tensor) and condition.dtype == torch.bool
    if (is_tensor or torch_private.is_from_data(condition)) and not recorder.is_paused:
        is_fixed = callable(message) and not getattr(message, "__closure__", True)  # or else it may read stand-ins
        text = message() if is_fixed else f"A check fails{where(traceback.extract_stack())}"
        holds = condition.all() if is_tensor else torch.scalar_tensor(condition, dtype=torch.bool)
        recorder.note_effect(_raising(kind, str(text)), (holds,), {})
    if not is_tensor or recorder.is_paused:  # from which PyTorch learns about sizes that depend on data
        check(kind, condition, message)


def check_results_are_used(recorder: Recorder, kept: Iterable[Value]) -> None:
    """A graph drops what nothing reads. Others' code may have been called for what it does beside."""
    entries = [entry for entry in recorder.trace if not entry.viewed]
    read = set(map(recorder.root, (*kept, *(operand for entry in entries for operand in entry.node.operands))))
    for node in (entry.node for entry in entries if entry.node.results and not entry.written):
        op = node.op.op if type(node.op) is Isolated else node.op
        if torch_private.schema(op) and is_foreign(op) and read.isdisjoint(node.results):
            raise Unsupported(f"it calls {op}, and uses none of its results", node.module)


@functools.lru_cache(maxsize=256)
def _raising(kind: type, text: str) -> Callable[[Tensor], None]:
    def require(holds: Tensor) -> None:
        if not holds:
            raise kind(text)

    return require

"""The tensors by which others' backward knows a weight. It may use their attributes, and add to their `grad` itself."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

NOTE = "stand_ins"  # on the node of the autograd.Function that made the first


class _Saved(list[Tensor]):
    """The reader holds it: through the stand-ins' own node, it would be a cycle that no collector sees."""


class StandIns:
    """One tensor, and those that autograd makes in its place when it has been saved through hooks."""

    def __init__(self, first: Tensor) -> None:
        self._attributes, self._first, self._saved = vars(first), weakref.ref(first), list[weakref.ref[_Saved]]()
        setattr(first.grad_fn, NOTE, self)
        _watch_saved_tensors()

    def note(self, x: Tensor, reader: Any) -> None:
        x.__dict__, saved = self._attributes, _Saved([x])
        vars(reader).setdefault("_saved_stand_ins", []).append(saved)
        self._saved.append(weakref.ref(saved))

    def take_gradients(self) -> list[Tensor]:
        tensors, found = [x for x in [self._first()] if x is not None], list[Tensor]()
        while self._saved:
            saved = self._saved.pop()() or _Saved()
            tensors += saved
            saved.clear()
        for x in tensors:
            with warnings.catch_warnings(action="ignore"):  # that it is no leaf
                if x.grad is not None and not x.retains_grad:
                    found.append(x.grad)
                    x.grad = None
        return found


def with_added(node: Any, grad: Tensor) -> Tensor:
    """The gradient that has reached the node of some stand-ins, and what was added to theirs."""
    stand_ins = getattr(node, NOTE, None)
    return sum(stand_ins.take_gradients(), grad) if stand_ins else grad


@functools.cache
def _watch_saved_tensors() -> None:
    unpack = inspect.getattr_static(BackwardCFunction, "saved_tensors").__get__

    def saved_tensors(context: Any) -> Sequence[Tensor | None]:
        for x in (tensors := unpack(context)):
            if x is not None and (stand_ins := getattr(x.grad_fn, NOTE, None)):
                stand_ins.note(x, context)
        return tensors

    BackwardCFunction.saved_tensors = property(saved_tensors)  # type: ignore[assignment]

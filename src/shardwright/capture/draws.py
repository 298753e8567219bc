"""Random decisions in Python. LayerDrop's `torch.rand([]) < 0.0` has one outcome, so a graph can hold it.

Each step still makes the draw, so that the generator moves as it would.
"""

import contextlib
import functools
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
DRAWS_IN_PYTHON = "it draws from Python's or NumPy's generator"


def _outcome(comparison: str, threshold: Any, low: float = 0.0, high: float = 1.0) -> bool | None:
    """Of comparing a draw from between the bounds, if all draws give the same."""
    if not isinstance(threshold, int | float) or low < threshold < high:
        return None
    return COMPARISONS[comparison]((low + high) / 2, threshold)


class _Draw:
    """Stands for a uniform number from Python or NumPy, and refuses every use that its value could change."""

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        self._bounds = sorted((low, high))

    def _compare(self, comparison: str, threshold: Any) -> bool:
        outcome = _outcome(comparison, threshold, *self._bounds)
        return self._refuse() if outcome is None else outcome

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unsupported(DRAWS_IN_PYTHON)

    def __lt__(self, threshold: Any) -> bool:
        return self._compare("lt", threshold)

    def __gt__(self, threshold: Any) -> bool:
        return self._compare("gt", threshold)

    __le__, __ge__ = __lt__, __gt__
    __bool__ = __float__ = __int__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


def _refuse_own_stream(*args: Any) -> NoReturn:
    raise Unsupported("it seeds its own random numbers")


class _ForegoneComparisons(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._draws: dict[int, Tensor] = {}  # holds the tensors, so that their ids stay unique
        self._outcomes: dict[int, tuple[Tensor, bool | None, Tensor]] = {}  # with the draw
        self._repeated: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), id(args[0]) if args else None
        if name == "__bool__" and first in self._outcomes:
            _, outcome, draw = self._outcomes[first]
            if outcome is None:
                raise Unsupported("it takes a branch at random, as LayerDrop does")
            if id(draw) not in self._repeated:
                self._repeated.add(id(draw))
                self._recorder.note_effect(
                    functools.partial(torch.rand, (), dtype=draw.dtype, device=draw.device), (), {}
                )
            return outcome
        if (kwargs or {}).get("generator") is not None:
            _refuse_own_stream()
        result = func(*args, **(kwargs or {}))
        if func is torch.rand and result.numel() == 1:
            self._draws[id(result)] = result
        elif first in self._draws and name.strip("_") in COMPARISONS:
            self._outcomes[id(result)] = result, _outcome(name.strip("_"), args[-1]), args[0]
        elif first is not None and (result is args[0] or name == "__setitem__"):  # perhaps changed in place
            self._draws.pop(first, None)
            self._outcomes.pop(first, None)
        return result


def _symbolic(recorder: Recorder, draw: Callable[..., Any], bounds: int) -> Callable[..., Any]:
    def symbolic(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) > bounds or recorder.is_paused:
            return draw(*args, **kwargs)
        recorder.note_effect(draw, args, {})
        return _Draw(*args)

    return symbolic


@contextlib.contextmanager
def without_random_decisions(recorder: Recorder) -> Iterator[None]:
    pythons, numpys = random.getstate(), np.random.get_state()
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, pythons)
        stack.callback(np.random.set_state, numpys)
        for module, name in ((random, "random"), (np.random, "random"), (np.random, "rand")):
            stack.enter_context(mock.patch.object(module, name, _symbolic(recorder, getattr(module, name), 0)))
        for module in (random, np.random):
            stack.enter_context(mock.patch.object(module, "uniform", _symbolic(recorder, module.uniform, 2)))
        stack.enter_context(mock.patch.object(torch, "manual_seed", _refuse_own_stream))
        stack.enter_context(_ForegoneComparisons(recorder))
        yield
        if random.getstate() != pythons or pickle.dumps(np.random.get_state()) != pickle.dumps(numpys):
            raise Unsupported(DRAWS_IN_PYTHON)

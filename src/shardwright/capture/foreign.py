"""Other libraries' kernels, which can't run on stand-ins. `integrations` names them, as "module:attribute"."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from shardwright import torch_private
from shardwright.capture.reach import reachable
from shardwright.capture.recorder import Recorder
from shardwright.graph.ir import Op

# What capture runs in a function's place, by its owner and name. It may decline by returning NotImplemented.
EQUIVALENTS: dict[tuple[str, str], Op] = {}
KERNELS: list[str] = []  # the classes of those that take tensors' addresses
CAST_OPERANDS: dict[type, int] = {}  # the argument of an autograd function's that it reads only in autocast's type


@contextlib.contextmanager
def equivalents() -> Iterator[None]:
    """For this thread alone, and of the libraries that have been imported."""
    with contextlib.ExitStack() as stack:
        for (path, name), equivalent in EQUIVALENTS.items():
            if original := getattr(owner := _imported(path), name, None):
                stand_in: Any = _either(equivalent, original)
                if getattr(original, "__self__", None) is owner:
                    stand_in = _for_class_alone(owner, name, stand_in)
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def _either(equivalent: Op, original: Op) -> Op:
    thread = threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            inspect.signature(equivalent).bind(*args, **kwargs)
        except TypeError:  # a version with an argument of unknown meaning
            return original(*args, **kwargs)
        result = equivalent(*args, **kwargs) if threading.get_ident() == thread else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return call


def _for_class_alone(owner: Any, name: str, stand_in: Op) -> Any:
    """A subclass inherits the class method, and may compute something else with it."""
    inherited = inspect.getattr_static(owner, name)

    def method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return (stand_in if cls is owner else inherited.__get__(None, cls))(*args, **kwargs)

    return classmethod(method)


def _imported(path: str) -> Any:
    module, *names = path.split(":")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(module))


def kernels_of(function: type) -> list[object]:
    kinds = tuple(filter(None, map(_imported, KERNELS)))
    return [x for x in reachable([function] if kinds else []) if isinstance(x, kinds)]


def launch(written: Iterable[Tensor]) -> None:
    """In place of a kernel. Only code that is one operator, and so runs again in each step, may have one."""
    if isinstance(recorder := torch_private.current_dispatch_mode(), Recorder):
        if not recorder.is_paused:
            raise recorder.refuse("it launches a kernel outside an autograd.Function or a custom operator")
        recorder.launches += 1
        for x in written:
            x.zero_()  # which is refused unless the function has made it

"""All that capture changes in PyTorch and in the interpreter, and only while the model's code runs."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.outside import is_bookkeeping, package_of, reads_outside
from shardwright.capture.refusal import Unsupported
from shardwright.capture.watch import Watch, as_looked_up, is_watched, same

GO_BETWEENS = {"numpy", *sys.stdlib_module_names}


class Handlers(NamedTuple):
    """The first three take the original, and then its arguments."""

    call_module: Callable[..., Any]
    apply_function: Callable[..., Any]
    check: Callable[..., None]
    check_repeatable: Callable[[str], None]
    refuse: Callable[[str], Exception]


class _Thread(threading.local):
    """The patches hold for the whole process, and must leave other threads alone."""

    handlers: Handlers

    def __init__(self) -> None:
        self.watches: list[Watch] | None = None  # empty during capture's own work


_thread = _Thread()


def is_capturing() -> bool:
    return _thread.watches is not None


def _on_event(frame: types.FrameType, event: str, argument: Any) -> None:
    if event == "call":
        name = frame.f_globals.get("__name__")
        if is_watched(name) and (name != "os" or _is_for_the_model(frame)):  # PyTorch reads the environment too
            for watch in _thread.watches or ():
                watch.start(frame)
        elif frame.f_code.co_varnames[:1] == ("self",) and _is_for_the_model(frame) and not is_bookkeeping(frame):
            for watch in _thread.watches or ():
                watch.start_method(frame)
    elif event == "c_call":
        if argument is print:
            raise Unsupported("it prints")
        if reads_outside(argument) and _is_for_the_model(frame) and not is_bookkeeping(frame):
            raise _thread.handlers.refuse(f"it calls {argument.__name__}, whose result may change unseen")


def _get_attribute(module: nn.Module, name: str) -> Any:
    # PyTorch looks into a module's dictionary for the one name that it was asked for.
    if _thread.watches and (name != "__dict__" or _is_models(sys._getframe(1))):
        sys.setprofile(None)
        try:
            for watch in _thread.watches or ():
                watch.read(module, name)
        finally:
            sys.setprofile(_on_event)
    found = object.__getattribute__(module, name)
    return as_looked_up(found) if _thread.watches else found


def _set_attribute(module: nn.Module, name: str, value: Any, set_attribute: Any = nn.Module.__setattr__) -> None:
    _get_attribute(module, "training")  # so that the watch knows the module before it changes
    for watch in _thread.watches or ():
        watch.guard(module, name)  # a write of the value that is there already shows only once that has changed
    is_known = _thread.watches and id(module) in _thread.watches[0].modules
    if (
        is_known
        and isinstance(value, Tensor | int | float)
        and type(value) is not bool
        and not same(getattr(module, name, None), value)
    ):
        _thread.handlers.check_repeatable(name)
    set_attribute(module, name, value)


def _is_models(frame: types.FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return is_watched(name) and not name.startswith("torch.")


def _is_for_the_model(frame: types.FrameType) -> bool:
    """Also if it asks through NumPy or the standard library, as isinstance does of an abstract class."""
    while frame.f_back and package_of(frame.f_globals.get("__name__")) in GO_BETWEENS:
        frame = frame.f_back
    return _is_models(frame)


@contextlib.contextmanager
def _profiling(watches: list[Watch]) -> Iterator[None]:
    before, outer, _thread.watches = sys.getprofile(), _thread.watches, watches
    sys.setprofile(_on_event if watches else None)
    try:
        yield
    finally:
        _thread.watches = outer
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)  # type: ignore[union-attr]


def unwatched() -> contextlib.AbstractContextManager[None]:
    """For capture's own work in the middle of the model's."""
    return _profiling([])


def _apply_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """An alias that the model makes of it may outlive the capture."""
    if not _thread.watches:
        return torch_private.apply_function(cls, *args, **kwargs)
    return _thread.handlers.apply_function(torch_private.apply_function, cls, *args, **kwargs)


def _function_attribute(cls: type, name: str) -> Any:
    """A function that is applied behind capture's back would lose its backward."""
    is_trained = name == torch_private.READ_BY_APPLY and _thread.watches and torch.is_grad_enabled()
    if is_trained and sys._getframe(1).f_code is not torch_private.apply_function.__code__:
        raise _thread.handlers.refuse(f"it keeps {cls.__name__}.apply out of capture's reach, and not the class itself")
    return type.__getattribute__(cls, name)


@contextlib.contextmanager
def running_model(watches: list[Watch], handlers: Handlers) -> Iterator[None]:
    call = getattr(nn.Module, torch_private.MODULE_CALL)

    def check(own: Callable[..., None], error_type: type, cond: Any, message: Any = None) -> None:
        (functools.partial(handlers.check, own) if _thread.watches else own)(error_type, cond, message)

    def call_module(*args: Any, **kwargs: Any) -> Any:
        return handlers.call_module(call, *args, **kwargs) if _thread.watches else call(*args, **kwargs)

    changes = [
        (_thread, "handlers", handlers),
        (nn.Module, "__getattribute__", _get_attribute),
        (nn.Module, "__setattr__", _set_attribute),
        (nn.Module, torch_private.MODULE_CALL, call_module),
        *((torch, name, functools.partial(check, getattr(torch, name))) for name in torch_private.CHECKS),
        (torch_private.FUNCTION_BASE, "apply", classmethod(_apply_function)),
        (type(torch.autograd.Function), "__getattribute__", _function_attribute),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in (*changes, *_passing_for_numbers()):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(torch_private.as_if_exporting())
        stack.enter_context(torch_private.compiling_nothing())
        stack.enter_context(torch_private.below_autograd())
        stack.enter_context(_profiling(watches))
        yield


def _passing_for_numbers() -> Iterator[tuple[type, str, Any]]:
    """The model must take the path that it does with plain numbers, even if it asks for one's type or text."""
    for symbolic, plain in ((torch.SymInt, int), (torch.SymFloat, float)):

        def get(number: Any, name: str, plain: type = plain) -> Any:
            is_asked = name == "__class__" and _is_for_the_model(sys._getframe(1))
            return plain if is_asked else object.__getattribute__(number, name)

        def text(number: Any, plain: type = plain, own: Any = symbolic.__repr__) -> str:
            return repr(plain(number)) if _is_for_the_model(sys._getframe(1)) else own(number)

        yield from ((symbolic, "__getattribute__", get), (symbolic, "__repr__", text))

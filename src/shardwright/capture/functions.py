"""Custom autograd functions, each call of which becomes one opaque operator. torch.export would drop its backward."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd import Function

from shardwright import torch_private
from shardwright.capture.gradients import Unsupported

FUNCTIONS: list[Callable[..., Any]] = []  # those that the running capture has met


@torch.library.custom_op("shardwright::autograd_function", mutates_args=())
def autograd_function(index: int, tensors: list[Tensor]) -> list[Tensor]:
    raise AssertionError("the importer replaces this operator")


@autograd_function.register_fake
def _(index: int, tensors: list[Tensor]) -> list[Tensor]:
    with torch.no_grad(), mock.patch.object(torch.autograd.function.FunctionCtx, "mark_dirty", _refuse_dirty):
        return [torch.empty_like(result) for result in FUNCTIONS[index](*tensors)]


def _refuse_dirty(*args: Any) -> None:
    raise Unsupported("an autograd.Function changes its input in place. Return a new tensor")


autograd_function.register_autograd(lambda ctx, grads: None)


def _opaque_apply(apply: Any) -> Any:
    def opaque(cls: Any, *args: Any, **kwargs: Any) -> Any:
        positions = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
        if _is_pytorchs(cls) or not torch.is_grad_enabled() or not any(args[i].requires_grad for i in positions):
            return apply.__get__(None, cls)(*args, **kwargs)
        others = [None if isinstance(arg, Tensor) else arg for arg in args]
        example: list[Any] = []  # the last result, with ... for each tensor

        def function(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(positions, tensors, strict=True))
            result = apply.__get__(None, cls)(
                *(given.get(index, other) for index, other in enumerate(others)), **kwargs
            )
            example[:] = [torch_private.tree_map_only(Tensor, lambda _: ..., result)]
            return [leaf for leaf in torch_private.tree_flatten(result)[0] if isinstance(leaf, Tensor)]

        function.__name__ = cls.__name__
        FUNCTIONS.append(function)
        results = iter(autograd_function(len(FUNCTIONS) - 1, [args[index] for index in positions]))
        return torch_private.tree_map_only(type(...), lambda _: next(results), example[0])

    return opaque


@contextlib.contextmanager
def opaque_functions(grad_was_enabled: Callable[[], bool]) -> Iterator[None]:
    """`grad_was_enabled` gives the mode that the model's code last set."""
    opaque, running = _opaque_apply(vars(Function)["apply"]), list[type]()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__ == "CheckpointFunction":  # what to recompute is the plan's choice
            return args[0](*args[2:])
        if _is_pytorchs(cls):
            return opaque(cls, *args, **kwargs)
        running.append(cls)
        try:
            return opaque(cls, *args, **kwargs)
        finally:
            running.pop()

    def redirected(cls: Any, forward: Callable[..., Any]) -> Any:
        """An alias such as `swish = Swish.apply` was made before `apply` was replaced, but it still looks this up."""

        @functools.wraps(forward)
        def through_apply(*args: Any, **kwargs: Any) -> Any:
            if running:
                return forward(*args, **kwargs)
            has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
            with torch_private.unseen_grad_mode(grad_was_enabled()):
                return apply(cls, *args[has_context:], **kwargs)

        return staticmethod(through_apply)

    forwards = {cls: cls.forward for cls in _subclasses(Function) if not _is_pytorchs(cls)}
    with contextlib.ExitStack() as stack:
        for cls, forward in forwards.items():
            stack.enter_context(mock.patch.object(cls, "forward", redirected(cls, forward)))
        stack.enter_context(mock.patch.object(Function, "apply", classmethod(apply)))
        yield


def _is_pytorchs(cls: type) -> bool:
    return cls.__module__.startswith("torch.")


def _subclasses(cls: Any) -> list[Any]:
    return [found for child in cls.__subclasses__() for found in (child, *_subclasses(child))]

"""Record what a small function does to meta tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Node, Op, Value
from shardwright.symbols import simplified

aten = torch.ops.aten


class Untraceable(Exception):
    """The function does something that a functional graph can't say."""


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Stand-ins have no values to check for NaN, and what they save is not for a checkpoint to count or to offload."""
    with torch.autograd.set_detect_anomaly(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


class Tracer(torch_private.TorchDispatchMode):
    """Under inference mode it sees composite operators whole; otherwise, the kernels that autograd calls."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._values: dict[int, tuple[Tensor, Value]] = {}  # holds the tensors, so that their ids stay unique
        self._aliased: set[int] = set()
        self._inside_leaf = False

    def track(self, tensor: Tensor) -> Value:
        value = Value(tuple(map(simplified, tensor.shape)), tensor.dtype)
        self._values[id(tensor)] = tensor, value
        return value

    def inputs(self, tensors: Iterable[Tensor]) -> list[Value]:
        tensors = list(tensors)
        self._aliased.update(map(id, tensors))
        return [self.track(tensor) for tensor in tensors]

    def value(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(self.value(item) for item in argument)
        if not isinstance(argument, Tensor):
            return simplified(argument)
        if id(argument) not in self._values:
            raise Untraceable("a tensor was made without an operator")
        return self._values[id(argument)][1]

    def record(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], run: Op) -> Any:
        arguments = self.value(args), {key: self.value(argument) for key, argument in kwargs.items()}
        self._inside_leaf = True
        try:
            returned = run(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            raise Untraceable(f"{op} can't run without data: {error}") from error
        finally:
            self._inside_leaf = False
        packed = isinstance(returned, list | tuple)
        results = [
            self.track(item) if isinstance(item, Tensor) else Value((0,), torch.uint8)  # a gradient not asked for
            for item in (returned if packed else [returned])
        ]
        if packed or isinstance(returned, Tensor):
            self.nodes.append(Node(op, *arguments, results, packed=packed))
        return returned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside_leaf or func.namespace == "prim":
            return func(*args, **kwargs)
        returned = self.record(self._functional(func, args), args, kwargs, func)
        if func.is_view and func is not aten.detach.default:
            self._aliased.update(map(id, [args[0], *(returned if isinstance(returned, list) else [returned])]))
        return returned

    def _functional(self, op: Any, args: tuple[Any, ...]) -> Op:
        """An update of a fresh tensor that nothing else views is the same as making a new one."""
        if not torch_private.mutates(op):
            return op
        functional = torch_private.out_of_place(op)
        if functional is None or torch_private.written_arguments(op) != ["self"] or id(args[0]) in self._aliased:
            raise Untraceable(f"{op} updates a tensor that has aliases")
        return functional


def leaf(like: Op) -> Callable[[Op], Op]:
    """Make a function one node in traces of meta tensors. `like` takes its arguments and gives its results' shapes."""

    def decorate(function: Op) -> Op:
        @functools.wraps(function)
        def op(*args: Any, **kwargs: Any) -> Any:
            tracer = torch_private.current_dispatch_mode()
            if isinstance(tracer, Tracer) and torch.is_inference_mode_enabled():
                return tracer.record(op, args, kwargs, like)
            return function(*args, **kwargs)

        return op

    return decorate

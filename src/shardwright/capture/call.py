"""One call of a module, flattened."""

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.state import own_attributes
from shardwright.errors import ShardwrightError
from shardwright.symbols import Number

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, slice, np.generic)


class Call:
    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
            raise ShardwrightError(
                f"args must be a tuple and kwargs a mapping, not {type(args).__name__} and {type(kwargs).__name__}. "
                "Write args=(x,) for one positional input, or kwargs=batch for a dictionary."
            )
        self.forward = forward
        self.grad_enabled = torch.is_grad_enabled()
        self.arguments = tuple(args), dict(kwargs or {})
        self._leaves, self._spec = torch_private.tree_flatten(self.arguments)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.numbers: list[Number] = [leaf for leaf in self._leaves if number_type(leaf)]
        # Once its tokens have been listed: the further inputs and sizes of a graph that runs on the list.
        self.token_map: list[Tensor] = []
        self.token_counts: tuple[int, ...] = ()

    @functools.cached_property
    def _leaf_names(self) -> list[str]:
        args, kwargs = self.arguments
        parameters = inspect.signature(self.forward).parameters.values()
        positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = [*(positional[i] if i < len(positional) else f"args.{i}" for i in range(len(args))), *kwargs]
        return [
            name + torch_private.keystr(path).translate(str.maketrans("[", ".", "]'"))
            for name, argument in zip(names, (*args, *kwargs.values()), strict=True)
            for path, _ in torch_private.tree_flatten_with_path(argument)[0]
        ]

    @property
    def names(self) -> list[str]:
        """Of the tensors, such as `input_ids` or `batch.image`."""
        return [name for name, leaf in zip(self._leaf_names, self._leaves, strict=True) if isinstance(leaf, Tensor)]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in self.tensors]

    def obstacle(self) -> str:
        """Why no graph can take these arguments, or nothing."""
        for index, leaf in enumerate(self._leaves):
            is_dense = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
            if is_dense and own_attributes(leaf):
                return f"its input {self._leaf_names[index]} has attributes of its own"
            if not is_dense and not isinstance(leaf, PLAIN):
                return f"its input {self._leaf_names[index]} is a {type(leaf).__name__}, and no dense tensor or number"
        return ""

    def key(self) -> tuple[Hashable, ...]:
        """Equal for calls that differ only in their numbers, and in their tensors' sizes and contents."""
        return self.grad_enabled, str(self._spec), self._firsts, *map(_describe, self._leaves)

    @functools.cached_property
    def _firsts(self) -> tuple[int, ...]:
        """For each tensor, its first place. A model may ask whether two of them are the same."""
        places: dict[int, int] = {}
        return tuple(places.setdefault(id(x), place) for place, x in enumerate(self.tensors))

    def with_tensors(self, tensors: Sequence[Tensor], numbers: Sequence[Number] | None = None) -> "Call":
        new_tensors = map(tensors.__getitem__, self._firsts)
        new_numbers = iter(self.numbers if numbers is None else numbers)
        leaves = [
            next(new_tensors) if isinstance(leaf, Tensor) else next(new_numbers) if number_type(leaf) else leaf
            for leaf in self._leaves
        ]
        return Call(self.forward, *torch_private.tree_unflatten(leaves, self._spec))

    def run(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self.with_tensors(tensors).arguments
        return self.forward(*args, **kwargs)


def number_type(value: Any) -> type | None:
    """Of what may become a variable of a graph."""
    return int if type(value) is int else float if isinstance(value, float) else None


def _describe(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.ndim, leaf.dtype, leaf.requires_grad
    return (
        repr(leaf) if isinstance(leaf, PLAIN) and not number_type(leaf) else (number_type(leaf) or type(leaf)).__name__
    )

"""One call of a model, flattened."""

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device)


class Call:
    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
            raise ShardwrightError(
                f"args must be a tuple and kwargs a mapping, not {type(args).__name__} and {type(kwargs).__name__}. "
                "Write args=(x,) for one positional input, or kwargs=batch for a dictionary."
            )
        self.forward = forward
        self.grad_enabled = torch.is_grad_enabled()
        self._arguments = tuple(args), dict(kwargs or {})
        self._leaves, self._spec = torch_private.tree_flatten(self._arguments)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        for index, leaf in enumerate(self._leaves):
            if type(leaf) not in (Tensor, torch.nn.Parameter) and not isinstance(leaf, PLAIN):
                raise ShardwrightError(
                    f"The input {self._leaf_names[index]!r} is a {type(leaf).__name__}, which can't be captured. Pass "
                    "plain tensors, numbers and strings, in tuples, lists or dictionaries. (For a cache of keys and "
                    "values, pass use_cache=False.)"
                )

    @functools.cached_property
    def _leaf_names(self) -> list[str]:
        args, kwargs = self._arguments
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

    def key(self) -> tuple[Hashable, ...]:
        """Equal for calls that differ only in their tensors' sizes and contents."""
        leaves = (
            (leaf.ndim, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else repr(leaf)
            for leaf in self._leaves
        )
        return self.grad_enabled, str(self._spec), *leaves

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Call":
        return Call(self.forward, *self._arguments_with(tensors))

    def run(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self._arguments_with(tensors)
        return self.forward(*args, **kwargs)

    def _arguments_with(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return torch_private.tree_unflatten(leaves, self._spec)

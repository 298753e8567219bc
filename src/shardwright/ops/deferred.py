"""A tensor that is computed when it is first read."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private

aten = torch.ops.aten
VIEW = aten.view.default  # autograd takes one of the same shape to find a tensor's node
CAST = aten._to_copy.default  # which a library applies to every output under mixed precision


class Deferred(Tensor):
    """To its holder it is the tensor itself. `make` must need no other rank, and nothing that may yet change."""

    __torch_function__ = torch_private.no_torch_function
    _make: "_Once"

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, make: Callable[[], Tensor]
    ) -> "Deferred":
        self = torch_private.wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._make = make if isinstance(make, _Once) else _Once(make, device)
        return self

    __init__ = object.__init__

    @property
    def maker(self) -> object:
        """What it was given as `make`, until that has been called."""
        return self._make._made

    @functools.cached_property
    def contents(self) -> Tensor:
        with torch.inference_mode(False):
            return self._make().detach()

    @classmethod
    @torch_private.outside_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = args[0] if args else None
        is_unread = isinstance(x, cls) and "contents" not in vars(x)
        if x is not None and is_unread and (op is aten.detach.default or (op is VIEW and x.shape == tuple(args[1]))):
            return cls(x.shape, x.dtype, x.device, x._make)
        if x is not None and is_unread and op is CAST and kwargs.keys() == {"dtype"} and x._make.is_due:
            return cls(x.shape, kwargs["dtype"], x.device, x._make.cast(kwargs["dtype"]))
        args, kwargs = torch_private.tree_map_only(cls, lambda each: each.contents, (args, kwargs or {}))
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags and isinstance(x, cls):
            torch_private.restride(x, result)
        return result

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor) -> None:
        other = Deferred(new.shape, new.dtype, new.device, new.detach)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._make, self.contents = other._make, new.contents.detach() if isinstance(new, Deferred) else other.contents

    # What reads memory without an operator.

    def tolist(self) -> Any:
        return self.contents.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def data_ptr(self) -> int:
        return self.contents.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.contents.untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._plain().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.contents.clone().requires_grad_(self.requires_grad))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> Tensor:
        return self.contents.detach().requires_grad_(self.requires_grad)


class _Once:
    """Aliases share the result, and what it is made from is let go."""

    def __init__(self, make: Callable[[], Tensor], device: torch.device) -> None:
        self._made: Tensor | Callable[[], Tensor] = make
        self._device, self._casts = device, weakref.WeakSet["_Once"]()

    @property
    def is_due(self) -> bool:
        return not isinstance(self._made, Tensor)

    def cast(self, dtype: torch.dtype) -> "_Once":
        """It is made no later than this one, whose holder may go on to change it."""
        self._casts.add(other := _Once(lambda: self().to(dtype, copy=True), self._device))
        return other

    def __call__(self) -> Tensor:
        if not isinstance(self._made, Tensor):
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                self._made = self._made()
            for other in list(self._casts):
                other()
        return self._made

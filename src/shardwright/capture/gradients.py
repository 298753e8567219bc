"""Keep what a model says about its gradients. torch.export alone drops no_grad and hooks."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright import torch_private

IN_PLACE = re.compile(r"(?!detach_).*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow)__")


class Unsupported(Exception):
    """Raised under the user's frames, so that the refusal can name their line."""


class ExplicitDetach(TorchFunctionMode):
    """Whatever is read under no_grad or through `.data` is detached, which the graph records."""

    def __init__(self) -> None:
        super().__init__()
        self._detached: set[torch.UntypedStorage] = set()  # memory that is also seen without its gradient
        self.grad_enabled = True  # as Python last set it: autograd turns it off, unseen, for a custom forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "_set_grad_enabled":
            self.grad_enabled = args[0]
        if name in ("register_hook", "retain_grad", "backward", "grad"):
            raise Unsupported(f"it calls {name}, and backward is compiled. Use a torch.autograd.Function instead")
        if (name, attribute) == ("__set__", "data"):
            raise Unsupported("it assigns to .data. Update parameters outside forward, and buffers with copy_")
        if (name, attribute) == ("__get__", "data") or (name == "detach" and args):
            return self._detach(args[0]) if args[0].requires_grad else args[0].detach()
        if name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad"):
            wanted = args[1] if args[1:] else (kwargs or {}).get("requires_grad", True)
            if isinstance(args[0], torch.nn.Parameter) and args[0].requires_grad != wanted:
                raise Unsupported("it freezes or thaws a parameter. Do that outside forward, or detach the parameter")
            return func(*args, **(kwargs or {}))
        if name == "__get__" and attribute not in ("T", "mT", "H", "mH", "real", "imag"):
            return func(*args, **(kwargs or {}))
        in_place = IN_PLACE.fullmatch(name) or (kwargs or {}).get("inplace")
        if in_place and args and isinstance(args[0], Tensor) and self._hides_change(args[0]):
            raise Unsupported(
                "it changes a tensor that needs a gradient behind autograd's back. Update parameters outside forward, "
                "and write a straight-through estimator as x + (y - x).detach()"
            )
        if torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        inputs, options = torch_private.tree_map_only(Tensor, self._detach, (args, kwargs or {}))
        result = func(*inputs, **options)
        return args[0] if args and result is inputs[0] else result  # as from a cast that has nothing to do

    def _detach(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._detached.add(tensor.untyped_storage())
        return tensor.detach()

    def _hides_change(self, tensor: Tensor) -> bool:
        return not torch.is_grad_enabled() if tensor.requires_grad else tensor.untyped_storage() in self._detached

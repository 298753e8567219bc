"""What a model says about its gradients other than by operators: hooks, `.grad` and `.data`."""

from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.capture.recorder import Recorder

TAKES_GRADIENTS = "takes gradients itself"
TRANSFORMS = f"{TAKES_GRADIENTS}, with torch.func"
OUTSIDE_OPERATORS = {
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook", "retain_grad"), "hooks into backward"),
    **dict.fromkeys(("backward", "grad"), TAKES_GRADIENTS),
    **dict.fromkeys(("numpy", "__array__", "data_ptr", "__dlpack__", "__repr__"), "reads a tensor's memory"),
}


class BesideOperators(TorchFunctionMode):
    """Sees what is done to tensors without the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        refuse, kwargs = self._recorder.refuse, kwargs or {}
        if torch_private.forbids_saved_tensor_hooks():
            raise refuse(f"it {TRANSFORMS}")
        if name in OUTSIDE_OPERATORS:
            raise refuse(f"it {OUTSIDE_OPERATORS[name]}, with {name}")
        if attribute == "grad" or (name, attribute) == ("__set__", "data"):
            raise refuse(f"it uses a tensor's .{attribute}")
        if name == "detach" or (name, attribute) == ("__get__", "data"):
            with mock.patch.object(self._recorder, "is_detaching", True):
                return self._recorder.stand_in(args[0] if args else kwargs["input"]).detach()
        if name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad"):
            wanted = args[1] if args[1:] else kwargs.get("requires_grad", True)
            if isinstance(args[0], torch.nn.Parameter) and args[0].requires_grad != wanted:
                raise refuse("it freezes or thaws a parameter")
        if name == "tolist":
            return self._recorder.stand_in(args[0]).tolist()
        return func(*args, **kwargs)

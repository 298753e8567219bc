"""What a model says about its gradients other than by operators: hooks, `.grad` and `.data`."""

from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Value, op_name

TAKES_GRADIENTS = "takes gradients itself"
TRANSFORMS = f"{TAKES_GRADIENTS}, with torch.func"
SAVING_NOTHING = {"add", "add_", "sub", "sub_", "cat", "copy_"}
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
                alias = self._recorder.stand_in(args[0] if args else kwargs["input"]).detach()
            if attribute == "data" and not self._recorder.is_paused:
                self._recorder.data_aliases.add(self._recorder.value(alias))
            return alias
        if name == "requires_grad_" or (name, attribute) == ("__set__", "requires_grad"):
            wanted = args[1] if args[1:] else kwargs.get("requires_grad", True)
            if isinstance(args[0], torch.nn.Parameter) and args[0].requires_grad != wanted:
                raise refuse("it freezes or thaws a parameter")
        if name == "tolist":
            return self._recorder.stand_in(args[0]).tolist()
        return func(*args, **kwargs)


def check_writes_to_data(recorder: Recorder, outputs: list[Value]) -> None:
    """Backward sees what is written through `.data` to a tensor that forward has saved. A graph's would not."""
    live, writers = set(map(recorder.root, outputs)), dict[Value, str]()
    for node, written, *_ in reversed(recorder.trace) if recorder.data_aliases else ():
        if any(x.requires_grad and recorder.root(x) in live for x in (*node.results, *written)):
            live.update(recorder.root(x) for x in node.operands if x.requires_grad)
            for saved in () if op_name(node.op) in SAVING_NOTHING else map(recorder.root, node.operands):
                if saved in writers:
                    name = saved.name or "a tensor"
                    raise Unsupported(f"it changes {name} through .data, and backward may read that", writers[saved])
        writers |= {recorder.root(x): node.module for x in written if x in recorder.data_aliases}

"""What forward leaves in a module's attributes. A graph can update a buffer; the rest must not matter later."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from shardwright import torch_private
from shardwright.capture.gradients import Unsupported
from shardwright.capture.state import SETTINGS, stand_in

aten = torch.ops.aten


class Attribute(NamedTuple):
    module: nn.Module
    key: str
    value: Any

    def assign(self, value: Any) -> None:
        """On the model's stand-in, where every tensor attribute is a buffer."""
        buffers = torch_private.own_tensors(self.module)[1]
        vars(self.module).pop(self.key, None)
        (buffers if isinstance(value, Tensor) or self.key in buffers else vars(self.module))[self.key] = value

    def assign_stand_in(self, mode: Any) -> None:
        self.assign(stand_in(self.value, mode).detach() if isinstance(self.value, Tensor) else self.value)


Attributes = dict[str, Attribute]


def attributes(model: nn.Module) -> Attributes:
    return {
        f"{prefix}.{key}".lstrip("."): Attribute(module, key, value)
        for prefix, module in model.named_modules()
        for key, value in (vars(module) | torch_private.own_tensors(module)[1]).items()
        if isinstance(value, Tensor) or type(value) in SETTINGS
    }


def _changes(model: nn.Module, before: Attributes) -> Iterator[tuple[str, Any, Attribute]]:
    for name, now in attributes(model).items():
        old = before[name].value if name in before else None
        if old is not now.value and (isinstance(old, Tensor) or isinstance(now.value, Tensor) or old != now.value):
            yield name, old, now


def settle(model: nn.Module, before: Attributes, outputs: list[Tensor]) -> tuple[list[Tensor], Attributes]:
    """Turn assignments to buffers into updates, as export drops them. Returns the outputs and the other changes."""
    updates, left = [], {}
    for name, old, now in _changes(model, before):
        new = now.value
        if isinstance(new, Tensor) and new.requires_grad and not new.ndim:
            raise Unsupported(f"it leaves a loss in {name}, where a graph can't put it. Return it from forward")
        if type(old) in (int, float):
            raise Unsupported(f"it changes {name}, which a graph would do once. Keep that in a buffer")
        if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape and not new.requires_grad:
            if not torch.can_cast(new.dtype, old.dtype):
                raise Unsupported(f"it assigns {new.dtype} to {name}, which is {old.dtype}. Create it as {new.dtype}")
            updates.append((old, new.clone()))
        else:
            left[name] = now
        if isinstance(old, Tensor):
            now.assign(old)
    outputs = [output.clone() if updates else output for output in outputs]  # which may be views of the old buffers
    for old, new in updates:
        old.copy_(new)
    return outputs, left


def check_next_call(first: ExportedProgram, second: ExportedProgram, left: Attributes, again: Attributes) -> None:
    """`second` starts from what `first` left. Caches, notes for the user and flags without effect are harmless."""
    buffers = {key: name.partition(".")[2] for key, name in second.graph_signature.inputs_to_buffers.items()}
    read = {
        buffers.get(node.name)
        for node in second.graph.find_nodes(op="placeholder")
        if any(user.target is not aten.copy.default for user in node.users)
    }
    tensors = {name for name, attribute in left.items() if isinstance(attribute.value, Tensor)}
    updated, next_updated = (
        {name.partition(".")[2] for name in program.graph_signature.buffers_to_mutate.values()}
        for program in (first, second)
    )
    is_state = bool(tensors & read & (next_updated | set(again)))
    differs = updated != next_updated - tensors if tensors else first.graph_module.code != second.graph_module.code
    if is_state or differs:
        raise Unsupported(
            f"it sets {', '.join([*left][:3])}, and its next call differs because of that. "
            "Call the model once before it is parallelized, or keep that state in a buffer of a fixed shape"
        )

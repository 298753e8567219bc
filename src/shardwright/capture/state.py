"""What a module holds, and data-free stand-ins for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private

SETTINGS = (bool, int, float, str, type(None))


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Tensors kept as ordinary attributes. They count as buffers."""
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_buffers(remove_duplicate=False)
    for prefix, module in model.named_modules():
        yield from ((f"{prefix}.{name}".lstrip("."), tensor) for name, tensor in plain_tensors(module).items())


def settings(model: nn.Module) -> dict[str, Any]:
    """The Python values that a graph has baked in, such as `training` and dropout's `p`."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in SETTINGS
    }


def stand_in(tensor: Tensor, mode: Any, in_bf16: bool = False) -> Tensor:
    with mode:
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, nn.Parameter):
            lowered = in_bf16 and empty.dtype == torch.float32
            return nn.Parameter(empty.bfloat16() if lowered else empty, tensor.requires_grad)
        return empty.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def without_data(model: nn.Module, mode: Any, in_bf16: bool) -> Iterator[None]:
    """Swap every tensor of the model for a fake one on the CPU, keeping ties, and put everything back afterwards."""
    tables = [table for module in model.modules() for table in (vars(module), *torch_private.own_tensors(module))]
    originals = [dict(table) for table in tables]
    held = [value for module in model.modules() for value in vars(module).values() if type(value) in (list, dict)]
    contents = [container.copy() for container in held]  # or an append would leave a stand-in there
    tensors = {id(value): value for table in tables for value in table.values() if isinstance(value, Tensor)}
    stand_ins = {key: stand_in(tensor, mode, in_bf16) for key, tensor in tensors.items()}
    try:
        for module in model.modules():
            parameters, buffers = torch_private.own_tensors(module)
            for table in (parameters, buffers):
                table.update({name: stand_ins[id(tensor)] for name, tensor in table.items() if tensor is not None})
            buffers.update({name: stand_ins[id(vars(module).pop(name))].detach() for name in plain_tensors(module)})
        yield
    finally:
        for container, content in zip(held, contents, strict=True):
            container.clear()
            (container.extend if type(container) is list else container.update)(content)
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)

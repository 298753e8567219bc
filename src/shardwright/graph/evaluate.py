"""The data of small values that depend on no input."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Value
from shardwright.symbols import Numbers, example, with_numbers


def evaluate(nodes: Iterable[Node], constants: Mapping[Value, Tensor], numbers: Numbers = example) -> Any:
    """Run the nodes on the CPU, and return what the last one does."""
    tensors, returned = dict(constants), None
    for node in nodes:
        args, kwargs = node.arguments(lambda value: tensors[value].cpu())
        args, options = with_numbers((args, tuple(kwargs.items())), numbers)
        kwargs = dict(options)
        returned = node.op(*args, **(kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})))
        tensors.update(zip(node.results, returned if node.packed else [returned], strict=True))
    return returned

"""The peak bytes of the tensors that a stretch of code keeps alive."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Counts each storage that an operator makes, until it is freed. It misses only scratch inside a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        known = self._sizes.keys() | map(id, _storages((args, kwargs)))
        for storage in _storages(result):
            if id(storage) not in known:
                self._sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, id(storage), None)
        self.peak = max(self.peak, sum(list(self._sizes.values())))
        return result


def _storages(structure: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(structure) if type(x) is torch.Tensor and not x.is_meta]


def local_bytes(model: torch.nn.Module) -> int:
    """Of this rank's shards of a parallelized model's parameters."""
    return sum(parameter.to_local().nbytes for parameter in model.parameters())

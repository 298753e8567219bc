"""`no_sync()`: replicas keep their own terms of a gradient, in a partial tensor, until a backward outside it."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Value
from shardwright.tensors.sharded import ShardedTensor


class Accumulation:
    def __init__(self) -> None:
        self.is_on = self._was_used = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in here leaves out the all-reduce of replicated parameters' gradients. The next one does it."""
        before, self.is_on, self._was_used = self.is_on, True, True
        try:
            yield
        finally:
            self.is_on = before

    def owed(self, parameters: Mapping[Value, tuple[Tensor, tuple[int, ...]]]) -> dict[Value, Tensor]:
        """The terms that wait for a sum over each parameter's axes.

        Any that are left out, as when a hook must see this backward's gradient alone, are summed when they are read.
        """
        owed = {}
        for value, (parameter, axes) in parameters.items() if self._was_used else ():
            grad = parameter.grad
            if not isinstance(grad, ShardedTensor) or torch_private.has_backward_hooks(parameter):
                continue
            if grad.partial == axes and torch_private.will_accumulate(parameter):
                owed[value] = torch_private.local_tensor(grad)
        return owed

"""Under batch="local" a gradient is each rank's own until it is averaged, and DDP lets a script see it before that.

Programs average as they go. A parameter whose own gradient is wanted gets that instead, whole and plain, and a hook
of ours averages it after the script's hooks have run.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.tensors.sharded import ShardedTensor, whole_tensor

if TYPE_CHECKING:
    from shardwright.tensors.shards import Sharding


class Averaging:
    def __init__(
        self,
        parameters: Mapping[str, Any],
        puts_off: Callable[[], bool],
        average: Callable[[str, Tensor], Tensor],
        is_apart: bool,
    ) -> None:
        """`average` takes a parameter's name and this rank's gradient, and gives the shards of the mean.

        `is_apart` says that no rank works on the call of another.
        """
        self._is_apart = is_apart
        self._parameters, self._puts_off, self._average = parameters, puts_off, average
        self._hooks: dict[int, list[Any]] = {}  # ours, by parameter
        self.is_due = False  # whether the last backward was under no_sync
        self._reduced: set[int] | None = None

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(p): name for name, p in reversed(list(self._parameters.items()))}

    def note_backward(self) -> None:
        self.is_due, self._reduced = self._puts_off(), None

    def keeps_own(self, sharding: "Sharding", partial: tuple[int, ...]) -> bool:
        """Whether a gradient with terms on these axes holds this rank's own, and nothing of any other's."""
        return (
            self.is_due
            and not torch_private.is_in_backward()
            and self._is_apart
            and math.prod(sharding.mesh.shape[axis] for axis in partial) == sharding.mesh.size
        )

    def is_watched(self, parameter: Tensor) -> bool:
        return id(parameter) in self._hooks

    def wants_own(self, parameter: Any) -> bool:
        """Within a function's backward. A plain gradient, as from before parallelize, is the rank's own too."""
        is_asked_for = torch_private.backward_names_inputs() and torch_private.is_asked_for(parameter)
        return parameter.has_hooks or is_asked_for or type(parameter.grad) is Tensor

    def watch(self, parameter: Tensor) -> None:
        """Put our hooks after all others."""
        if (name := self._names.get(id(parameter))) is None:
            return
        for hook in self._hooks.get(id(parameter), ()):
            hook.remove()
        self._hooks[id(parameter)] = [
            Tensor.register_hook(parameter, functools.partial(self._arriving, name)),
            Tensor.register_post_accumulate_grad_hook(parameter, self._arrived),
        ]

    def before_call(self) -> None:
        """With all ranks, which in a backward through plain Python are not in step."""
        for key in self._hooks:
            _gather_for_hooks(self._parameters[self._names[key]])

    def settle(self) -> None:
        """At the end of a backward, average the gradients that are still each rank's own."""
        for name in sorted(map(self._names.__getitem__, self._hooks)) if not self._puts_off() else ():
            if type(own := self._parameters[name].grad) is Tensor:
                self._parameters[name].grad = None
                self._parameters[name].grad = self._average(name, own)

    def check_readable(self, x: ShardedTensor) -> None:
        """While gradients are due, a rank can read its own only where it has kept all of it."""
        if self._reduced is None:
            grads = (p.grad for p in self._parameters.values() if isinstance(p.grad, ShardedTensor))
            self._reduced = {id(grad.writes) for grad in grads if not grad.is_own_term}
        if id(x.writes) in self._reduced and any(
            getattr(p.grad, "writes", 0) is x.writes for p in self._parameters.values()
        ):
            raise ShardwrightError(
                "This gradient is from a backward under no_sync, after which DDP would give each rank's own, and this "
                "plan keeps only their mean. Read or change it after the last backward, drop no_sync, or pass "
                "recipe={'data': 'dp'}."
            )

    def _arriving(self, name: str, grad: Tensor | None) -> Tensor | None:
        """A sharded gradient is the same on all ranks, and so its own mean."""
        parameter = self._parameters[name]
        if grad is None or torch_private.is_asked_for(parameter):
            return grad
        _gather_for_hooks(parameter)
        if _has_late_hooks(parameter) or type(parameter.grad) is Tensor:
            return whole_tensor(grad)
        is_mean = isinstance(grad, ShardedTensor) and (grad.partial or grad.is_like(parameter.sharding))
        return grad if is_mean else self._average(name, whole_tensor(grad))

    def _arrived(self, parameter: Tensor) -> None:
        if type(parameter.grad) is Tensor:
            torch_private.after_backward(self.settle)


def _has_late_hooks(parameter: Tensor) -> bool:
    """Of the script's, that run after accumulation. They must find all of `grad`, and may change it."""
    return torch_private.count_hooks(parameter)[1] > 1


def _gather_for_hooks(parameter: Tensor) -> None:
    if _has_late_hooks(parameter) and isinstance(parameter.grad, ShardedTensor):
        parameter.grad = whole_tensor(parameter.grad).clone()

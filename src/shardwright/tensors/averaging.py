"""Under batch="local" a gradient is each rank's own until it is averaged, and DDP lets a script see it before that.

An own gradient is a plain tensor, or under no_sync a program's term of the mean. Programs average as they go, unless
the script wants a parameter's own gradient. Then a hook of ours averages it, after the script's hooks have run.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.tensors.sharded import ShardedTensor, as_part, unchecked_whole, whole_tensor


class Step(Protocol):
    puts_off: bool

    @property
    def has_room(self) -> bool: ...


class Averaging:
    def __init__(
        self, parameters: Mapping[str, Any], step: Step, average: Callable[[str, Tensor | None], Tensor], is_apart: bool
    ) -> None:
        """`average` takes a parameter's name and a term to add to this rank's own gradient, and gives the mean."""
        self._parameters, self._step, self._average = parameters, step, average
        self.is_apart = is_apart  # no rank works on the call of another
        self.is_due = False  # whether the last backward was under no_sync
        self._hooks: dict[int, list[Any]] = {}  # ours, by parameter
        self._may_owe = True
        self._reduced: set[int] | None = None

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(p): name for name, p in reversed(list(self._parameters.items()))}

    def note_backward(self) -> None:
        self.is_due, self._reduced = self._step.puts_off, None
        self._may_owe |= self.is_due
        if self._may_owe and not self.is_due:
            torch_private.after_backward(self.settle)

    def is_watched(self, parameter: Tensor) -> bool:
        return id(parameter) in self._hooks

    def wants_own(self, parameter: Any) -> bool:
        """Within a function's backward."""
        is_asked_for = torch_private.backward_names_inputs() and torch_private.is_asked_for(parameter)
        return parameter.has_hooks or is_asked_for or type(parameter.grad) is Tensor

    def may_keep(self, parameter: Any) -> bool:
        """Whether its gradient can stay the rank's own after this backward."""
        has_room = self._step.has_room and not getattr(parameter.grad, "is_split", False)
        return self._step.puts_off and (has_room or not parameter.is_split)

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

    def before_call(self, is_plain: bool = False) -> None:
        """With all ranks. In a backward through plain Python they aren't in step, so no sum may wait for it."""
        for key in self._hooks:
            _gather_for_hooks(self._parameters[self._names[key]])
        for p in self._parameters.values() if is_plain and self._may_owe else ():
            if getattr(p.grad, "partial", ()) and not is_own(p.grad):
                p.grad.become(as_part(p.grad, p.sharding), p.sharding)

    def settle(self) -> None:
        """At the end of a backward outside no_sync, average the gradients that are still each rank's own."""
        if self._may_owe and not self._step.puts_off:
            self._may_owe = False
            for name in (name for name in self._names.values() if is_own(self._parameters[name].grad)):
                self._parameters[name].grad = self._average(name, None)  # which has taken the own one

    def check_readable(self, x: ShardedTensor) -> None:
        """While gradients are due, a rank can read its own only where it has kept all of it."""
        grads = (p.grad for p in self._parameters.values() if isinstance(p.grad, ShardedTensor))
        if self._reduced is None:
            self._reduced = {id(grad.writes) for grad in grads if not grad.is_own_term}
            self.check_readable(x)
        elif id(x.writes) in self._reduced and any(grad.writes is x.writes for grad in grads):
            raise ShardwrightError(
                "This gradient is from a backward under no_sync, after which DDP would give each rank's own, and this "
                "plan keeps only their mean. Read or change it after the last backward, drop no_sync, or pass "
                "recipe={'data': 'dp'}."
            )

    def _arriving(self, name: str, grad: Tensor | None) -> Tensor | None:
        """A sharded gradient is the same on all ranks and so its own mean, or else a term that a program has left."""
        parameter = self._parameters[name]
        if grad is None or torch_private.is_asked_for(parameter):
            return grad
        is_placed = isinstance(grad, ShardedTensor) and (grad.partial or grad.is_like(parameter.sharding))
        if _has_late_hooks(parameter) or type(parameter.grad) is Tensor or (self.may_keep(parameter) and not is_placed):
            if isinstance(parameter.grad, ShardedTensor):
                parameter.grad = whole_tensor(parameter.grad).clone()
            return whole_tensor(grad)
        return grad if is_placed else self._average(name, whole_tensor(grad))

    def _arrived(self, parameter: Tensor) -> None:
        if type(parameter.grad) is Tensor:
            self._may_owe = True
            self.note_backward()


def is_own(grad: Tensor | None) -> bool:
    return type(grad) is Tensor or getattr(grad, "is_own_term", False)


def _has_late_hooks(parameter: Tensor) -> bool:
    """Of the script's, that run after accumulation. They must find all of `grad`, and may change it."""
    return torch_private.count_hooks(parameter)[1] > 1


def _gather_for_hooks(parameter: Tensor) -> None:
    if _has_late_hooks(parameter) and isinstance(parameter.grad, ShardedTensor):
        parameter.grad = unchecked_whole(parameter.grad).clone()

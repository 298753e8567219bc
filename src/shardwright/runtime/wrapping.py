"""What DDP's wrapper does around a call, and its module doesn't: share buffers, and have gradients averaged."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwright import torch_private
from shardwright.capture.patches import is_capturing
from shardwright.runtime.buffers import Buffers
from shardwright.runtime.joining import Joining
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.requests import OnRequest

CALL = "call the model"


class Wrapping:
    def __init__(self, sharded: ShardedModel, requests: OnRequest) -> None:
        self._sharded, self._requests = sharded, requests
        self.buffers = Buffers(sharded)
        self.joining = Joining(sharded, requests, self.buffers)
        self.forward: Callable[..., Any] | None = None  # that the script has set on the wrapper
        self.own = torch_private.around_call(nn.Module())  # the wrapper's, in place of the model's
        self.is_used = self.is_bypassed = self._is_inside = False

    def use(self) -> None:
        """Until a script uses the wrapper, it may have dropped it, and the model stands for both."""
        model = self._sharded.model
        if not self.is_used and vars(model).get("module") is model:
            del vars(model)["module"]
        self.is_used = True

    def around_model(self) -> contextlib.AbstractContextManager[object]:
        """For a call of the model's own forward."""
        if not self.is_used:
            return self.around()
        return self._bypassing() if torch.is_grad_enabled() and not self._is_nested() else contextlib.nullcontext()

    @contextlib.contextmanager
    def _bypassing(self) -> Iterator[None]:
        self.is_bypassed = True
        try:
            with self._sharded.accumulation.no_sync():
                yield
        finally:
            self.is_bypassed = False

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """For a call of the wrapper."""
        if not self._is_nested():
            self._before()
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    def _is_nested(self) -> bool:
        return self._is_inside or self._sharded.plain.is_running or self._requests.is_in_backward or is_capturing()

    def _before(self) -> None:
        sharded, buffers, control = self._sharded, self.buffers, self._sharded.world.control
        syncs = torch.is_grad_enabled() and not sharded.accumulation.is_on
        if sharded.accumulation.is_uneven:
            buffers.are_due |= syncs
        elif not self.joining.notify(syncs):
            is_training = torch.is_grad_enabled() and sharded.model.training
            if not (is_training or torch_private.is_in_backward()):
                subject = sharded.world.number, CALL
                # DDP would wait for a rank that is slow, and a rank's own buffers would give other numbers.
                roll_call, patience = control.roll_call, control.seconds / 2
                if not buffers.are_owed() or (roll_call and not roll_call.all_are_here(subject, patience)):
                    buffers.are_due |= syncs
                    return
            buffers.share(CALL, source=sharded.world.size - 1 if self.joining.is_enabled else 0)
            buffers.are_due = syncs

    def sync_next_backward(self, outputs: object = None) -> None:
        self._requests.announce(is_on=False)

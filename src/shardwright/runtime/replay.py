"""A call made again as plain Python, for what a program's backward lacks: a graph, or one rank's own terms."""

import pickle
import random
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture import Call, Capture
from shardwright.capture.returned import Returned
from shardwright.capture.state import replaced
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.ops.isolation import Isolated
from shardwright.rules.registry import is_random
from shardwright.runtime.binding import Binding
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.output_hooks import Hook

NO_SECOND = "This call has no gradients of gradients, because"
NO_OTHERS = (
    "The ranks' losses reach different weights. Add the outputs that only others use to each loss, times zero. "
    "As it is, the call can't be made again for each rank's own gradient, because"
)
NO_OWN = "Other ranks computed some of this call, and it can't be made again for this rank's own gradient, because"
COPIED = 1 << 20  # bytes of a buffer


class Caller(Protocol):
    def capture_of(self, call: Call, binding: Binding) -> Capture | None: ...


def cannot_repeat(capture: Capture, has_drawn: bool = False) -> str:
    """Why a second run of the call would compute something else, or nothing."""
    if has_drawn or any(map(is_random, capture.graph.nodes)):
        return "it draws random numbers"
    graph = capture.graph
    if capture.settings or (graph.updates and not graph.dependents(set(graph.updated())).isdisjoint(graph.outputs)):
        return "it changes what it reads"
    return ""


def _draws_in_python() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _AsRead:
    """The weights and buffers that a call has read. Only a copy shows a write to a buffer's `.data`."""

    def __init__(self, binding: Binding) -> None:
        self._binding, self._writes = binding, _writes(binding)
        self._buffers = [slot.get() for slot in binding.only_read.values()]
        self._versions = torch_private.versions(self._buffers)
        self._copies = torch_private.clone_all([x for x in self._buffers if x.nbytes <= COPIED])

    def changed(self) -> str:
        """The name of one that has."""
        binding, copies = self._binding, iter(self._copies)
        for value, before, now in zip(binding.parameters, self._writes, _writes(binding), strict=True):
            if before != now:
                return binding.names[value]
        for (name, slot), x, version in zip(binding.only_read.items(), self._buffers, self._versions, strict=True):
            now = slot.get()
            if x.nbytes > COPIED:
                if now is not x or version != torch_private.version(x):
                    return name
            elif not torch.equal(*(y.flatten().contiguous().view(torch.uint8) for y in (now, next(copies)))):
                return name
        return ""


def _writes(binding: Binding) -> list[int]:
    return [x.writes[0] for x in binding.parameters.values()]


class Replay:
    def __init__(self, caller: Caller, call: Call, sharded: ShardedModel) -> None:
        self._caller, self._device = caller, sharded.world.device.type
        self._casting = torch.get_autocast_dtype(self._device), torch.is_autocast_enabled(self._device)
        self._has_drawn = False
        self._read: _AsRead | None = None
        self._versions = list(map(torch_private.version, call.tensors))
        # The limit counts what plain Python and its programs save, which their inputs need not be.
        self._call: Any = None if sharded.plain.is_running and sharded.summary.request.memory else call

    def note_forward(self, binding: Binding, has_drawn: bool) -> None:
        """Others' code may have drawn random numbers, though its graph doesn't show it."""
        self._has_drawn, self._read = has_drawn, _AsRead(binding) if torch.is_grad_enabled() else None

    def capture(self, binding: Binding, grads: Sequence[Tensor | None], refusal: str) -> Capture:
        """Asks no other rank."""
        if not self._call:
            raise ShardwrightError(f"{refusal} plain Python makes it under a limit on memory. Drop memory=.")
        with torch.autocast(self._device, *self._casting):
            capture = self._caller.capture_of(self._call, binding)
        if capture and (reason := cannot_repeat(capture, self._has_drawn)):
            raise ShardwrightError(
                f"{refusal} {reason}, and so can't be run again. With batch='local', give it an input that is a leaf "
                "and needs a gradient, as x.detach().requires_grad_() is: it then runs as plain Python."
            )
        if name := self._read and self._read.changed():
            raise ShardwrightError(f"{refusal} {name} has changed since. Change it after backward.")
        if not capture or self._versions != list(map(torch_private.version, self._call.tensors)):
            raise ShardwrightError(f"{refusal} the model or an input has changed since. Change it after backward.")
        if any(grad is not None and not is_whole for grad, is_whole in zip(grads, binding.are_whole, strict=True)):
            raise ShardwrightError(f"{refusal} the output is split. Return it without a loss, or pass batch='local'.")
        return capture

    def gradients(
        self,
        binding: Binding,
        capture: Capture,
        grads: Sequence[Tensor | None],
        with_graph: bool,
        hooks: dict[int, Hook],
        refusal: str,
    ) -> dict[Value, Tensor]:
        """Whole: those of the inputs, and of the parameters that this backward needs."""
        plain, graph = binding.sharded.plain, binding.executable.graph
        # Views and gathered weights are this call's alone, so nothing that came before it is differentiated here.
        inputs = [x.view_as(x) if x.requires_grad else x for x in self._call.tensors]
        updated = [capture.slots[value] for value in capture.graph.updated()]
        before = _draws_in_python()
        with (
            replaced([(slot, slot.get().clone()) for slot in updated]),
            torch.autocast(self._device, *self._casting),
            plain.noting_weights() as gathered,
        ):
            outputs = Returned(plain.run(self._call.with_tensors(inputs)), ()).tensors
        if before != _draws_in_python() and any(type(node.op) is Isolated for node in capture.graph.nodes):
            raise ShardwrightError(f"{refusal} a custom operator draws with `random` or NumPy. Draw with torch.")
        if not capture.returned or len(outputs) != len(capture.returned.tensors):
            raise ShardwrightError(f"{NO_SECOND} it returns an object from before the call. Return tensors.")
        for index, hook in hooks.items():
            outputs[index].register_hook(hook)
        reached = [(y, grad) for y, grad in zip(outputs, grads, strict=False) if grad is not None and y.requires_grad]
        needed = {id(x): value for value, x in binding.parameters.items() if torch_private.is_needed(x)}
        wanted: list[Any] = [pair for pair in zip(graph.inputs.values(), inputs, strict=False) if pair[1].requires_grad]
        wanted += [(needed[id(x)], edge) for x, edge in gathered if id(x) in needed]
        found: dict[Value, Tensor] = {}
        if reached and wanted:
            (ends, seeds), (values, sources) = zip(*reached, strict=True), zip(*wanted, strict=True)
            terms = torch.autograd.grad(ends, sources, seeds, create_graph=with_graph, allow_unused=True)
            for value, term in zip(values, terms, strict=True):
                if term is not None:
                    found[value] = found[value] + term if value in found else term
        return found

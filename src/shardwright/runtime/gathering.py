"""How plain code gets a whole weight from the shards, and how its gradient gets back."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.ranks.agreement import BACKWARD, check_backward
from shardwright.ranks.world import World
from shardwright.runtime.accumulation import Accumulation
from shardwright.tensors.averaging import Averaging
from shardwright.tensors.sharded import whole_tensor
from shardwright.tensors.shards import Sharding

DONE = 0
SERVE = "run plain Python on gathered weights"


class Gatherer:
    """For ranks that all run the same code on the same tensors."""

    def __init__(self, world: World, parameters: dict[str, Any], shardings: dict[str, Sharding]) -> None:
        self._world, self.parameters, self._shardings = world, parameters, shardings

    def gather(self, name: str) -> Tensor:
        """It may be the shard's own memory."""
        with torch.no_grad():
            return whole_tensor(self.parameters[name].detach())

    def land(self, name: str, grad: Tensor) -> Tensor:
        """A whole gradient, in its parameter's layout."""
        check_backward(self._world, BACKWARD, [grad], [True], {})
        return self._shard(name, grad)

    def note_result(self, result: Any) -> None:
        """Of the outermost plain call."""

    def catch_up(self) -> None:
        """Before all ranks do something else together."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All must take the same branches, so they draw as the first does. The others get their generators back."""
        device = self._world.device
        generators = [
            torch.default_generator,
            *([torch.cuda.default_generators[device.index]] if device.index is not None else []),
        ]
        streams: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            *map(_stream, generators),
        ]
        own = [pickle.dumps(get()) for get, _ in streams]
        firsts = self._world.control.broadcast(own)
        others = [
            (put, mine, first) for (_, put), mine, first in zip(streams, own, firsts, strict=True) if mine != first
        ]
        try:
            for put, _, first in others:
                put(pickle.loads(first))
            yield
        finally:
            for put, mine, _ in others:
                put(pickle.loads(mine))

    def _shard(self, name: str, whole: Tensor) -> Tensor:
        sharding = self._shardings[name]
        return sharding.wrap(sharding.cut(whole, self.parameters[name].dtype, whole.device))


def _stream(generator: torch.Generator) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return lambda: generator.get_state().numpy(), lambda state: generator.set_state(torch.from_numpy(state))


class OnRequest(Gatherer):
    """For ranks that each run their own. In each round all say what they want, and all help with each request.

    A rank that is done goes on helping until all are. One with no gradient for a request adds zeros.
    """

    def __init__(
        self,
        world: World,
        parameters: dict[str, Any],
        shardings: dict[str, Sharding],
        accumulation: Accumulation,
        is_apart: bool,
    ) -> None:
        super().__init__(world, parameters, shardings)
        self.is_in_backward = self.has_trained = False
        self.averaging = Averaging(parameters, lambda: accumulation.is_on, self._average, is_apart)
        for sharding in shardings.values():
            sharding.averaging = self.averaging
        self._names = ["", *shardings]  # a request is a name's number to gather it, and the negative for its gradient
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._has_shards = any(sharding.split_axes for sharding in shardings.values())

    def gather(self, name: str) -> Tensor:
        if not self._shardings[name].split_axes:
            return super().gather(name)
        self._join_backward()
        return self._round(self._numbers[name])[self._numbers[name]]

    def land(self, name: str, grad: Tensor) -> Tensor:
        self._join_backward()
        parameter = self.parameters[name]
        if self.averaging.wants_own(parameter):
            self.averaging.watch(parameter)
        return grad.to(parameter.dtype) if self.averaging.is_watched(parameter) else self._average(name, grad)

    def _average(self, name: str, grad: Tensor) -> Tensor:
        if self.is_in_backward:
            return self._round(-self._numbers[name], grad)[-self._numbers[name]]
        self._world.control.meet(f"average the gradient of {name}")
        self.averaging.note_backward()
        return self._mean(name, grad)

    @torch.no_grad()
    def _mean(self, name: str, term: Tensor) -> Tensor:
        term = term.to_dense().to(self.parameters[name].dtype)
        return self._shard(name, collectives.all_reduce(self._world.everyone, term).wait().div_(self._world.size))

    def note_result(self, result: Any) -> None:
        for x in torch_private.tree_flatten(result)[0]:
            if isinstance(x, Tensor) and x.grad_fn:
                self.has_trained = True
                x.register_hook(lambda grad: self._join_backward())

    def catch_up(self) -> None:
        while self.is_in_backward and self._round(DONE):
            pass

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.is_in_backward &= torch_private.is_in_backward()  # the last may have raised
        yield
        while self._has_shards and not self.is_in_backward and self._round(DONE):
            pass

    def _join_backward(self) -> None:
        def leave() -> None:
            self.catch_up()
            self.averaging.settle()
            self.catch_up()
            self.is_in_backward = False

        if torch_private.is_in_backward() and not self.is_in_backward:
            self.is_in_backward = True
            self.averaging.note_backward()
            torch_private.after_backward(leave)

    @torch.no_grad()
    def _round(self, request: int, grad: Tensor | None = None) -> dict[int, Tensor]:
        world, results = self._world, {}
        span = world.control.meet(SERVE, number=request)
        for number in sorted(({request} if span.least == span.most else set(world.gather(request))) - {DONE}):
            name = self._names[abs(number)]
            parameter = self.parameters[name]
            if number > 0:
                results[number] = super().gather(name)
                continue
            term = grad if number == request else None
            if term is None and type(parameter.grad) is Tensor:  # this rank's own, which is still to be averaged
                term, parameter.grad = parameter.grad, None
            term = torch.zeros(parameter.shape, dtype=parameter.dtype, device=world.device) if term is None else term
            results[number] = self._mean(name, term)
            if number != request:
                parameter.grad = results[number] if parameter.grad is None else parameter.grad + results[number]
        return results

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
from shardwright.ranks.agreement import BACKWARD, check_backward
from shardwright.ranks.world import World
from shardwright.tensors.sharded import landed, whole_tensor
from shardwright.tensors.shards import Sharding


class Gatherer:
    """For ranks that all run the same code on the same tensors."""

    is_alone = False  # whether this rank makes its present call without the others

    def __init__(self, world: World, parameters: dict[str, Any], shardings: dict[str, Sharding]) -> None:
        self._world, self.parameters, self._shardings = world, parameters, shardings

    @property
    def is_apart(self) -> bool:
        """Whether the others may be in no call."""
        return False

    @contextlib.contextmanager
    def fetching(self, is_alone: bool = True) -> Iterator[None]:
        before, self.is_alone = self.is_alone, is_alone
        try:
            yield
        finally:
            self.is_alone = before

    def gather(self, name: str) -> Tensor:
        """It may be the shard's own memory."""
        with torch.no_grad():
            return whole_tensor(self.parameters[name].detach())

    def put_back(self, parameter: Any, whole: Tensor) -> None:
        """What plain code may have changed."""
        local = torch_private.local_tensor(parameter).data
        local.copy_(parameter.sharding.cut(whole, local.dtype, local.device))

    def land(self, name: str, grad: Tensor) -> Tensor | None:
        """A whole gradient, in its parameter's layout."""
        check_backward(self._world, BACKWARD, [grad], [True], {})
        return landed(self._shardings[name], grad.to(self.parameters[name].dtype))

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


def _stream(generator: torch.Generator) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    def get() -> Any:
        with torch_private.outside_transforms():
            return generator.get_state().numpy()

    def put(state: Any) -> None:
        with torch_private.outside_transforms():
            generator.set_state(torch.from_numpy(state))

    return get, put

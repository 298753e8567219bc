"""Run what can't be captured: every rank does all of it, on weights that are gathered as it asks for them."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import Call
from shardwright.capture.patches import is_capturing
from shardwright.capture.precision import MixedPrecision
from shardwright.errors import ShardwrightError
from shardwright.runtime.agreement import check_backward
from shardwright.runtime.autograd import BACKWARD
from shardwright.runtime.shards import Sharding
from shardwright.runtime.tensors import ShardedTensor, whole_tensor
from shardwright.runtime.world import World


class Gathered(NamedTuple):
    parameter: Tensor
    sharding: Sharding
    whole: Tensor
    version: int  # of `whole`, when it last equalled the parameter


class Plain:
    def __init__(self, world: World, precision: str | None, regather: bool) -> None:
        self._world, self._in_bf16, self._regather = world, precision == "bf16", regather
        self._depth = 0
        self._gathered: dict[int, Gathered] = {}  # by the parameter, until the call that asked for it returns

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def lend(self, module: nn.Module, shardings: dict[str, Sharding]) -> None:
        """From now on, plain code that reads one of the module's parameters gets it whole."""
        torch_private.on_reading_parameter(module, lambda name, x: self._whole(name, x, shardings.get(name)))

    def run(self, call: Call) -> Any:
        outer = set(self._gathered)
        with contextlib.ExitStack() as stack:
            if not self._depth:
                stack.enter_context(_first_ranks_draws(self._world))
                stack.enter_context(MixedPrecision() if self._in_bf16 else contextlib.nullcontext())
            if self._regather and torch.is_grad_enabled() and not torch_private.has_saved_tensor_hooks():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()))
            self._depth += 1
            try:
                return call.forward(*call.arguments[0], **call.arguments[1])
            finally:
                self._depth -= 1
                for key in [key for key in self._gathered if key not in outer]:
                    _write_back(self._gathered.pop(key), unseen_too=True)

    def write_back(self) -> None:
        """What plain code has done to a weight, before a program reads its shards."""
        self._gathered = {key: _write_back(gathered, unseen_too=False) for key, gathered in self._gathered.items()}

    def _whole(self, name: str, parameter: Any, sharding: Sharding | None) -> Any:
        if not self._depth or parameter is None or is_capturing():
            return parameter
        if not sharding or not isinstance(parameter, ShardedTensor):
            raise ShardwrightError(f"{name} was added or replaced after parallelize. Change the model before it.")
        if id(parameter) not in self._gathered:
            dtype = torch.bfloat16 if self._in_bf16 and parameter.dtype == torch.float32 else parameter.dtype
            with torch.enable_grad():  # a later reader may want the gradient
                whole = _Gather.apply(parameter, sharding, dtype, self._world)
            self._gathered[id(parameter)] = Gathered(parameter, sharding, whole, torch_private.version(whole))
        return self._gathered[id(parameter)].whole

    def _pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Backward gathers a weight again, in place of keeping it."""
        memory = x.untyped_storage() if type(x) is Tensor and x.layout == torch.strided else None
        for parameter, _, whole, version in self._gathered.values():
            if whole.untyped_storage() is memory and torch_private.version(whole) == version:
                dtype, view = x.dtype, (x.shape, x.stride(), x.storage_offset())
                return _unless_changed(parameter, lambda x: _gather(x, dtype).as_strided(*view))  # noqa: B023
        return _unless_changed(x.detach(), lambda x: x)


def _unless_changed(x: Tensor, unpack: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    """Autograd leaves this check out for a tensor that was saved through hooks."""
    version = torch_private.version(x)

    def checked() -> Tensor:
        if torch_private.version(x) != version:
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return unpack(x)

    return checked


def _gather(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.no_grad():
        return whole_tensor(parameter.detach()).to(dtype, memory_format=torch.contiguous_format, copy=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, sharding: Sharding, dtype: torch.dtype, world: World) -> Tensor:
        ctx.arguments = sharding, parameter.dtype, world
        return _gather(parameter, dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sharding, dtype, world = ctx.arguments
        check_backward(world, BACKWARD, [grad := grad.to_dense()], [True], {})
        return sharding.wrap(sharding.cut(grad, dtype, grad.device)), None, None, None


def _write_back(gathered: Gathered, unseen_too: bool) -> Gathered:
    """A change through `.data` counts in no version. A narrower copy is written only if it is known to have changed."""
    parameter, sharding, whole, version = gathered
    if torch_private.version(whole) != version or (unseen_too and whole.dtype == parameter.dtype):
        local = torch_private.local_tensor(parameter).data
        local.copy_(sharding.cut(whole.detach(), local.dtype, local.device).view(local.shape))
    return gathered._replace(version=torch_private.version(whole))


@contextlib.contextmanager
def _first_ranks_draws(world: World) -> Iterator[None]:
    """All ranks must take the same branches. One whose generators were in another state gets that back."""
    generators: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        *(
            (lambda g=g: g.get_state().numpy(), lambda state, g=g: g.set_state(torch.from_numpy(state)))
            for g in (torch.default_generator, *torch.cuda.default_generators[world.device.index or 0 :][:1])
        ),
    ]
    own = [pickle.dumps(get()) for get, _ in generators]
    others = [
        (put, mine, first)
        for (_, put), mine, first in zip(generators, own, world.gather(own)[0], strict=True)
        if mine != first
    ]
    try:
        for put, _, first in others:
            put(pickle.loads(first))
        yield
    finally:
        for put, mine, _ in others:
            put(pickle.loads(mine))

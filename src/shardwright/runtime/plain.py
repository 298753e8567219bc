"""Run what can't be captured as it is, on weights that are gathered as it asks for them."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import Call
from shardwright.capture.patches import is_capturing
from shardwright.capture.precision import MixedPrecision
from shardwright.capture.state import own_attributes
from shardwright.errors import ShardwrightError
from shardwright.runtime.gathering import Gatherer
from shardwright.tensors.sharded import ShardedTensor, whole_tensor


class Gathered(NamedTuple):
    name: str
    parameter: ShardedTensor
    whole: Tensor
    holder: nn.Module
    version: int  # of `whole`, when it last equalled the parameter


class Plain:
    def __init__(self, gatherer: Gatherer, precision: str | None, regather: bool) -> None:
        """Without `regather` a weight is kept until the outermost call returns, and for backward."""
        self.gatherer, self._in_bf16, self._regather = gatherer, precision == "bf16", regather
        self._depth = 0
        self._gathered: dict[int, Gathered] = {}  # by the parameter

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def serve(self, module: nn.Module, names: dict[str, str]) -> None:
        """From now on, plain code that reads one of the module's parameters gets it whole. `names` are the model's."""
        torch_private.on_reading_parameter(module, lambda key, x: self._whole(module, key, names.get(key), x))

    def run(self, call: Call) -> Any:
        outer, is_outermost = len(self._gathered), not self._depth
        with contextlib.ExitStack() as stack:
            if is_outermost:
                stack.enter_context(self.gatherer.running())
                stack.enter_context(MixedPrecision() if self._in_bf16 else contextlib.nullcontext())
            if self._regather and torch.is_grad_enabled() and not torch_private.has_saved_tensor_hooks():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda unpack: unpack()))
            self._depth += 1
            try:
                result = call.forward(*call.arguments[0], **call.arguments[1])
            finally:
                self._depth -= 1
                while len(self._gathered) > outer and (is_outermost or self._regather):
                    _put_back(_write_back(self._gathered.popitem()[1], unseen_too=True))
        if is_outermost:
            self.gatherer.note_result(result)
        return result

    def write_back(self) -> None:
        """What plain code has done to a weight, before a program reads its shards."""
        self._gathered = {key: _write_back(gathered, unseen_too=False) for key, gathered in self._gathered.items()}

    def _whole(self, module: nn.Module, key: str, name: str | None, parameter: Any) -> Any:
        if not self._depth or parameter is None or is_capturing():
            return parameter
        if not name or parameter is not self.gatherer.parameters[name]:
            if torch_private.is_in_functional_call():
                return whole_tensor(parameter) if isinstance(parameter, ShardedTensor) else parameter
            raise ShardwrightError(
                f"{name or key} was added or replaced after parallelize. Change the model before it."
            )
        if id(parameter) not in self._gathered:
            dtype = torch.bfloat16 if self._in_bf16 and parameter.dtype == torch.float32 else parameter.dtype
            with torch.enable_grad():  # a later reader may want the gradient
                whole = _Gather.apply(parameter, self.gatherer, name, dtype)
            vars(whole).update(own_attributes(parameter))
            self._gathered[id(parameter)] = Gathered(name, parameter, whole, module, torch_private.version(whole))
        return self._gathered[id(parameter)].whole

    @torch_private.outside_dynamo
    def _pack(self, x: Tensor) -> Callable[[], Tensor]:
        """Backward gathers a weight again, in place of keeping it."""
        memory = x.untyped_storage() if type(x) is Tensor and x.layout == torch.strided else None
        for name, parameter, whole, _, version in self._gathered.values():
            if whole.untyped_storage() is memory and torch_private.version(whole) == version:
                dtype, view = x.dtype, (x.shape, x.stride(), x.storage_offset())
                return _unless_changed(parameter, lambda _: _copy(self.gatherer.gather(name), dtype).as_strided(*view))  # noqa: B023
        return _unless_changed(x.detach(), lambda x: x)


def _unless_changed(x: Tensor, unpack: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    """Autograd leaves this check out for a tensor that was saved through hooks."""
    version = torch_private.version(x)

    def checked() -> Tensor:
        if torch_private.version(x) != version:
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return unpack(x)

    return checked


def _copy(whole: Tensor, dtype: torch.dtype) -> Tensor:
    return whole.to(dtype, memory_format=torch.contiguous_format, copy=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, gatherer: Gatherer, name: str, dtype: torch.dtype) -> Tensor:
        ctx.gatherer, ctx.parameter_name = gatherer, name
        return _copy(gatherer.gather(name), dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gatherer.land(ctx.parameter_name, grad.to_dense()), None, None, None


def _put_back(gathered: Gathered) -> None:
    """Code that takes a weight off its module and returns it, as a parametrization does, leaves the whole one there."""
    parameters, buffers = torch_private.own_tensors(gathered.holder)
    for key in [key for key, x in parameters.items() if x is gathered.whole]:
        parameters[key] = gathered.parameter
    for key in [key for key, x in buffers.items() if x is gathered.whole]:
        if key == gathered.name.rpartition(".")[2]:
            del buffers[key]
            parameters[key] = gathered.parameter


def _write_back(gathered: Gathered, unseen_too: bool) -> Gathered:
    """A change through `.data` counts in no version. A narrower copy is written only if it is known to have changed."""
    _, parameter, whole, _, version = gathered
    if torch_private.version(whole) != version or (unseen_too and whole.dtype == parameter.dtype):
        local = torch_private.local_tensor(parameter).data
        local.copy_(parameter.sharding.cut(whole.detach(), local.dtype, local.device))
    return gathered._replace(version=torch_private.version(whole))

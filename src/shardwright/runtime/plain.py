"""Run what can't be captured as it is, on weights that are gathered as it asks for them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwright import torch_private
from shardwright.capture import Call
from shardwright.capture.gradients import TRANSFORMS
from shardwright.capture.patches import is_capturing
from shardwright.capture.precision import MixedPrecision
from shardwright.errors import ShardwrightError
from shardwright.ops.stand_ins import StandIns, with_added
from shardwright.runtime.budget import Budget, Claim
from shardwright.runtime.gathering import Gatherer
from shardwright.runtime.memory import OutOfMemoryError
from shardwright.runtime.requests import OnRequest
from shardwright.search.plain import GATHERED
from shardwright.search.summary import Summary
from shardwright.tensors.sharded import ShardedTensor, whole_tensor

NOTHING = torch.empty(0)
KEPT_SHARE = 0.25  # of the memory that the plan leaves. The rest is for activations, which it may not have seen


class Gathered(NamedTuple):
    name: str
    parameter: ShardedTensor
    whole: Tensor
    holder: nn.Module
    version: int  # of `whole`, when it last equalled the parameter
    depth: int  # of the call that asked for it
    claim: Claim | None


class Plain:
    def __init__(self, gatherer: Gatherer, summary: Summary, budget: Budget) -> None:
        self.gatherer, self._summary, self._budget = gatherer, summary, budget
        self._in_bf16 = summary.request.precision == "bf16"
        self._depth = 0
        self.reads = self.writes = 0  # of whole weights. A write through `.data` is not seen
        self._gathered: dict[int, Gathered] = {}  # by the parameter
        self._whole_bytes: dict[int, int] = {}  # by the parameter
        self._has_shards, self._holders = False, dict[str, nn.Module]()
        self.noted: list[tuple[Tensor, GradientEdge]] | None = None  # in a replay, which calls no program

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def serve(self, module: nn.Module, names: dict[str, str]) -> None:
        """From now on, plain code that reads one of the module's parameters gets it whole. `names` are the model's."""
        for x in module.parameters(recurse=False):
            self._whole_bytes[id(x)] = x.numel() * x.itemsize
            self._has_shards |= isinstance(x, ShardedTensor) and bool(x.sharding.split_axes)
        self._holders |= dict.fromkeys(names.values(), module)
        torch_private.on_reading_parameter(module, lambda key, x: self._whole(module, key, names.get(key), x))

    def run(self, call: Call, together: bool = False) -> Any:
        """`together` says that all ranks run a call now, though each has its own and may need no other."""
        budget, is_outermost, regathers = self._budget, not self._depth, self._regathers()
        outer, results = budget.module, list[Any]()
        with contextlib.ExitStack() as stack:
            if is_outermost:
                needs_others = self._has_shards and not self.gatherer.is_apart
                together |= needs_others or not isinstance(self.gatherer, OnRequest)
                stack.push(lambda failed, *_: results.clear() if failed else None)  # an error holds on to its frames
                stack.enter_context(budget.counting(call.tensors, together and not torch_private.is_in_backward()))
                stack.enter_context(self.gatherer.running())
                stack.enter_context(MixedPrecision() if self._in_bf16 else contextlib.nullcontext())
            may_hook = not (torch_private.has_saved_tensor_hooks() or torch_private.is_transforming())
            may_hook &= not any(TRANSFORMS in reason for reason in self._summary.plain.values())  # which refuse hooks
            if regathers and torch.is_grad_enabled() and may_hook:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda packed: packed[0]()))
            self._depth, budget.module = self._depth + 1, budget.path_of(getattr(call.forward, "__self__", None), outer)
            try:
                results.append(call.forward(*call.arguments[0], **call.arguments[1]))
            finally:
                self._depth, budget.module = self._depth - 1, outer
                for key in reversed(list(self._gathered)) if is_outermost or regathers else ():
                    if self._gathered[key].depth > self._depth:
                        _put_back(self._write_back(self._gathered.pop(key), unseen_too=True))
        if is_outermost:
            self.gatherer.note_result(results[0])
        return results.pop()

    @contextlib.contextmanager
    def noting_weights(self) -> Iterator[list[tuple[Tensor, GradientEdge]]]:
        """Each trained parameter that is gathered within, and where the gradient of its whole weight arrives."""
        self.noted = []
        try:
            yield self.noted
        finally:
            self.noted = None

    def read(self, name: str) -> Tensor:
        """As the running code would."""
        return getattr(self._holders[name], name.rpartition(".")[2])

    def write_back(self) -> None:
        """What plain code has done to a weight, before a program reads its shards."""
        self._gathered = {key: self._write_back(gathered, unseen_too=False) for key, gathered in self._gathered.items()}

    def _write_back(self, gathered: Gathered, unseen_too: bool) -> Gathered:
        """A change through `.data` counts in no version. A narrower copy is written only if known to have changed."""
        _, parameter, whole, _, version, *_ = gathered
        self.writes += torch_private.version(whole) != version
        is_copy = whole.untyped_storage() is not torch_private.local_tensor(parameter).untyped_storage()
        if is_copy and (torch_private.version(whole) != version or (unseen_too and whole.dtype == parameter.dtype)):
            self.gatherer.put_back(parameter, whole.detach())
        return gathered._replace(version=torch_private.version(whole))

    def _room(self) -> float:
        """For whole weights. It is the same on all ranks. Under the user's limit, training may need all there is."""
        return 0 if self._summary.request.memory and torch.is_grad_enabled() else self._spare

    @functools.cached_property
    def _spare(self) -> float:
        return KEPT_SHARE * (self._summary.request.limit - sum(self._summary.figures.memory.values()))

    def _regathers(self) -> bool:
        """Or else a weight is kept until the outermost call returns, and for backward."""
        return (self._summary.policy.regather and torch.is_grad_enabled()) or self._all_bytes > self._room()

    @property
    def only_reads(self) -> bool:
        """Whether a submodule's call would leave nothing to drop, save or count, as in generation."""
        return self._depth > 0 and not (torch.is_grad_enabled() or self._budget.is_counting or self._regathers())

    def has_room(self, copies: int) -> bool:
        """For all weights whole, so many times. The user's limit is counted call by call, and allows none."""
        return not self._summary.request.memory and copies * self._all_bytes <= self._spare

    @functools.cached_property
    def _all_bytes(self) -> int:
        return sum(self._whole_bytes.values())

    def _whole(self, module: nn.Module, key: str, name: str | None, parameter: Any) -> Any:
        if not self._depth or parameter is None or is_capturing():
            return parameter
        if not name or parameter is not self.gatherer.parameters[name]:
            if torch_private.is_in_functional_call() or isinstance(self.gatherer, OnRequest):
                return whole_tensor(parameter) if isinstance(parameter, ShardedTensor) else parameter
            raise ShardwrightError(f"{name or key} was added or replaced after parallelize. Call parallelize again.")
        self.reads += 1
        if id(parameter) not in self._gathered:
            dtype = torch.bfloat16 if self._in_bf16 and parameter.dtype == torch.float32 else parameter.dtype
            self._make_room(parameter.numel() * dtype.itemsize)
            copies = torch.is_grad_enabled() or self._has_shards or self._budget.is_counting
            with torch.enable_grad():  # a later reader may want the gradient
                whole = _Gather.apply(parameter, self.gatherer, name, dtype, copies)
            if self.noted is not None and whole.requires_grad:
                self.noted.append((parameter, get_gradient_edge(whole)))
            whole.__dict__ = vars(parameter)
            StandIns(whole) if whole.requires_grad else None
            version, claim = torch_private.version(whole), self._budget.claim(whole, is_weight=True)
            self._gathered[id(parameter)] = Gathered(name, parameter, whole, module, version, self._depth, claim)
        return self._gathered[id(parameter)].whole

    def _make_room(self, count: int) -> None:
        """One forward may read many weights. Those that its code has let go of are dropped, if they take too much."""
        if self._all_bytes <= (room := self._room()):
            return
        sizes = [count, *(gathered.whole.nbytes for gathered in self._gathered.values())]
        for key in list(self._gathered) if sum(sizes) > max(room, GATHERED * max(sizes)) else ():
            if torch_private.shares_memory(self._gathered[key].whole):
                continue
            whole = weakref.ref(self._write_back(self._gathered[key], unseen_too=True).whole)
            rest = self._gathered.pop(key)._replace(whole=NOTHING)
            if (held := whole()) is not None:
                self._gathered[key] = rest._replace(whole=held, version=torch_private.version(held))

    @torch_private.outside_dynamo
    def _pack(self, x: Tensor) -> tuple[Callable[[], Tensor], Claim | None]:
        """Backward gathers a weight again, in place of keeping it or autocast's copy of it."""
        memory = x.untyped_storage() if type(x) is Tensor and x.layout == torch.strided else None
        cast_from = memory is not None and torch_private.cast_from(x)
        for name, parameter, whole, _, version, *_ in self._gathered.values():
            is_copy = whole.untyped_storage() is memory or (
                cast_from and cast_from is whole.grad_fn and x.device == whole.device
            )
            if is_copy and torch_private.version(whole) == version:
                return self._again(name, parameter, whole.dtype, x), None
        claim = self._budget.claim(x)
        return _dropped if self._budget.is_passed else _unless_changed(x.detach(), lambda x: x), claim

    def _again(self, name: str, parameter: Tensor, first: torch.dtype, x: Tensor) -> Callable[[], Tensor]:
        dtype, view, was_alone = x.dtype, (x.shape, x.stride(), x.storage_offset()), self.gatherer.is_alone

        def gather(_: Tensor) -> Tensor:
            with self.gatherer.fetching(was_alone):
                return _copy(self.gatherer.gather(name), first).to(dtype).as_strided(*view)

        return _unless_changed(parameter, gather)


def _dropped() -> Tensor:
    raise OutOfMemoryError("This call has passed the limit on memory, and has saved nothing for backward.")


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
    def forward(ctx: Any, parameter: Tensor, gatherer: Gatherer, name: str, dtype: torch.dtype, copies: bool) -> Tensor:
        ctx.gatherer, ctx.parameter_name = gatherer, name
        whole = gatherer.gather(name)
        return _copy(whole, dtype) if copies else whole.data.to(dtype).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gatherer.land(ctx.parameter_name, with_added(ctx, grad.to_dense())), None, None, None, None


def _put_back(gathered: Gathered) -> None:
    """Code that takes a weight off its module and returns it, as a parametrization does, leaves the whole one there."""
    parameters, buffers = torch_private.own_tensors(gathered.holder)
    for key in [key for key, x in parameters.items() if x is gathered.whole]:
        parameters[key] = gathered.parameter
    for key in [key for key, x in buffers.items() if x is gathered.whole]:
        if key == gathered.name.rpartition(".")[2]:
            del buffers[key]
            parameters[key] = gathered.parameter

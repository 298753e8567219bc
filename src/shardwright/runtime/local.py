"""`batch="local"`: each rank's call is its own, and a parameter's gradient is the mean over the ranks.

The ranks of a model-parallel group divide each of their members' calls between them. With stages, those are the
micro-batches of one schedule. Only weights and their gradients pass between groups. If the groups' programs wouldn't
pass those in one order, all run plain Python.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import Call
from shardwright.capture.gradients import TAKES_GRADIENTS
from shardwright.capture.state import ambient
from shardwright.comm import collectives
from shardwright.ops.travel import Journey
from shardwright.ranks.agreement import BACKWARD
from shardwright.ranks.world import World
from shardwright.runtime.autograd import Run
from shardwright.runtime.balancing import Balancer, Capturing
from shardwright.runtime.binding import Binding
from shardwright.runtime.captures import Known
from shardwright.runtime.handover import gathered
from shardwright.runtime.joint import Joint, may_join
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.replay import Caller, Replay
from shardwright.runtime.requests import OnRequest
from shardwright.runtime.wrapping import Wrapping
from shardwright.tensors import alone

SAME_CALLS = "Call the same models in the same order on every rank"
TOO_LARGE = 2**48  # above the digest of any order


class Stateless(NamedTuple):
    """A call that does what one with a stateful argument would."""

    kwargs: dict[str, Any]
    finish: Callable[[Any], Any]  # from its result to the other's, or to None if it can't stand for that after all


STATELESS: list[Callable[[nn.Module, dict[str, Any]], Stateless | None]] = []


class Entry(Caller, Capturing, Protocol):
    path: str
    number: int
    module: nn.Module

    def accepts(self, call: Call) -> bool: ...

    def binding_for(self, call: Call, known: Known | None = None) -> Binding | None: ...


class LocalCalls:
    def __init__(self, sharded: ShardedModel, gatherer: OnRequest) -> None:
        self._sharded, self._gatherer, self._world, self._model_group = (
            sharded,
            gatherer,
            sharded.world,
            sharded.model_group,
        )
        self.has_whole_weights = not any(sharding.split_axes for sharding in sharded.shardings.values())
        self._balancer, self.wrapping = Balancer(sharded, gatherer.averaging), Wrapping(sharded, gatherer)

    def __call__(self, entry: Entry, call: Call) -> Any:
        with contextlib.nullcontext() if entry.path else self.wrapping.around_model():
            return self._call(entry, call)

    def _call(self, entry: Entry, call: Call) -> Any:
        plain, accumulation = self._sharded.plain, self._sharded.accumulation
        if plain.is_running and self._may_nest(entry, call) and self._gatherer.all_call(entry.number):
            plain.write_back()
            return self._run(entry, call)
        if plain.is_running or self._gatherer.is_in_backward:
            return plain.run(call)
        if self._gatherer.is_apart and call.grad_enabled:
            self._gatherer.announce(accumulation.is_on)
            return plain.run(call)
        if call.grad_enabled and entry.module.training and not self.wrapping.is_bypassed:
            alone.rejoin(self._sharded.parameters.values())
        elif self.has_whole_weights and not (call.grad_enabled or entry.module.training):
            return self._evaluate(entry, call)
        elif self.is_alone(entry.activity, call.grad_enabled):
            return self.run_alone(call)
        if is_new := call.grad_enabled and not torch_private.is_in_backward():
            self._gatherer.announce(accumulation.is_on)
        return self._run(entry, call, is_new)

    def _evaluate(self, entry: Entry, call: Call) -> Any:
        """On weights that are whole on every rank, where a program without gradients needs no other."""
        binding = entry.binding_for(call) if self._model_group.size == 1 and not call.obstacle() else None
        if not binding or not binding.fits:
            return self._sharded.plain.run(call)
        return self._serve(entry, [call], [binding], None)

    def while_reading(self, entry: Entry, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Plain Python that has the weights whole. A program would draw other random numbers than it does."""
        for rewrite in STATELESS:
            if (same := rewrite(entry.module, kwargs)) and self._model_group.size == 1:
                plain, call = self._sharded.plain, Call(forward, args, same.kwargs)
                binding = entry.binding_for(call)
                if binding and binding.fits and binding.is_pure:
                    plain.write_back()
                    weights = [plain.read(name).detach().to(dtype) for name, dtype, _ in binding.gathered]
                    if (result := same.finish(self._serve(entry, [call], [binding], weights or None))) is not None:
                        return result
        return forward(*args, **kwargs)

    def is_alone(self, *subject: object) -> bool:
        """For an evaluation, which the others need not make."""
        if torch_private.is_in_backward() or not (roll_call := self._world.control.roll_call):
            return False
        if are_here := roll_call.all_are_here((self._world.number, subject)):
            alone.rejoin(self._sharded.parameters.values())
        return not are_here

    def run_alone(self, call: Call) -> Any:
        if call.grad_enabled:
            self._gatherer.unannounced = self._sharded.accumulation.is_on
        with self._gatherer.fetching():
            return self._sharded.plain.run(call)

    def _may_nest(self, entry: Entry, call: Call) -> bool:
        """Whether plain Python's call of a submodule may run as a program. A leaf's would have nothing to overlap.

        A checkpoint's second run is plain, and must be like its first.
        """
        is_first_run = call.grad_enabled and not (torch_private.is_in_backward() or torch_private.is_checkpointed())
        return self._gatherer.are_together and is_first_run and any(True for _ in entry.module.children())

    def _run_plain(self, entry: Entry, call: Call) -> Any:
        """With all ranks. Code that may want gradients of gradients calls no program, which would have to run twice."""
        sharded, gatherer = self._sharded, self._gatherer
        self.wrapping.buffers.has_run_plain = True
        sharded.accumulation.drop_weights()  # which plain code may change, uncounted
        if sharded.plain.is_running:
            return sharded.plain.run(call)
        may_differentiate = any(x.requires_grad for x in call.tensors) or any(
            TAKES_GRADIENTS in reason for reason in sharded.summary.plain.values()
        )
        step = sharded.accumulation
        differentiating, putting_off = zip(*self._world.gather((may_differentiate, step.puts_off)), strict=True)
        if call.grad_enabled and len(set(putting_off)) > 1:  # some end the step with this call, and others go on
            step.is_uneven = step.puts_off = True
        if call.grad_enabled:
            gatherer.averaging.before_call(is_plain=True)
        is_all_plain = any(differentiating) or step.is_uneven or gatherer.averaging.wants_order
        gatherer.are_together = self._model_group.size == 1 and not is_all_plain
        try:
            with sharded.running(entry.activity):
                return sharded.plain.run(call, together=not step.is_uneven)
        finally:
            gatherer.are_together = False

    def _run(self, entry: Entry, call: Call, is_new: bool = False, may_travel: bool = True) -> Any:
        if is_new and self._gatherer.averaging.wants_order:
            return self._run_plain(entry, call)
        sharded, facts = self._sharded, {"the model that they call": self._world.number}
        # A checkpoint's second run must be like its first.
        may_travel &= not (
            sharded.plain.is_running or torch_private.is_in_backward() or torch_private.is_checkpointed()
        )
        may_travel &= not self.wrapping.is_bypassed  # whose gradients are the rank's own
        known, journey = self._balancer.arrange(entry, call, facts, SAME_CALLS) if may_travel else (None, None)
        with self._world.control.preparing(entry.activity):
            calls = self._calls_of_group(entry, call)
            bindings = [entry.binding_for(each, known) for each in calls]
        found = [binding for binding in bindings if binding]
        is_captured, puts_off = len(found) == self._model_group.size, is_new and sharded.accumulation.puts_off
        orders = [(binding.order_of_weights, binding.order_of_tokens(None, bool(journey))) for binding in found]
        order = hash((puts_off, may_join(found), *orders)) % TOO_LARGE if is_captured else 0
        order = order if all(binding.fits for binding in found) else TOO_LARGE
        keys = found[0].gathered if is_captured and self._model_group.size == 1 else []
        has_weights = sharded.accumulation.has_weights(keys)
        least, most = self._world.control.meet(entry.activity, facts, SAME_CALLS, number=2 * order + has_weights)
        are_alike = least // 2 == most // 2 != 0
        is_too_large, has_routes = most // 2 == TOO_LARGE, may_travel and sharded.routes_tokens
        if (journey and is_too_large) or ((journey or has_routes) and not (are_alike or is_too_large)):
            return self._run(entry, call, is_new, may_travel=False)
        if is_too_large:  # all must recompute alike, or they would pass weights in different orders
            sharded.accumulation.give_up_room()
            sharded.programs.recompute_all()
            return self._run(entry, call, is_new)
        if not are_alike:
            return self._run_plain(entry, call)
        if is_new:
            self._gatherer.averaging.before_call()
        with sharded.accumulation.weights(keys, all_have=bool(least % 2)) as weights:
            return self._serve(entry, calls, found, weights, journey)

    def _calls_of_group(self, entry: Entry, call: Call) -> list[Call]:
        """Or none, if some can't be captured."""
        model_group, is_possible = self._model_group, entry.accepts(call)
        if model_group.size == 1:
            return [call] * is_possible
        outline = call.with_tensors([torch.empty_like(x, device="meta") for x in call.tensors]) if is_possible else None
        needs = [x.requires_grad for x in call.tensors]
        mode = ambient(model_group.device)
        everyones = model_group.gather((outline.arguments, needs, mode) if outline else None, entry.activity)
        if not all(theirs and theirs[2] == mode for theirs in everyones):
            return []
        calls = []
        for member, (arguments, needs, _) in enumerate(filter(None, everyones)):
            theirs = call if member == model_group.rank else Call(call.forward, *arguments)
            arrived = [_from(model_group, member, x.detach(), x.shape, x.dtype) for x in theirs.tensors]
            given = [x.detach().requires_grad_(need) for x, need in zip(arrived, needs, strict=True)]
            calls.append(call if member == model_group.rank else theirs.with_tensors(given))
        return calls

    def _serve(
        self,
        entry: Entry,
        calls: list[Call],
        bindings: list[Binding],
        weights: list[Tensor] | None,
        journey: Journey | None = None,
    ) -> Any:
        model_group, sharded = self._model_group, self._sharded
        own = {model_group.rank: Replay(entry, calls[model_group.rank], sharded)}
        inputs = [
            [_Scaled.apply(x, self._world.size) if x.requires_grad else x for x in call.tensors] + call.token_map
            for call in calls
        ]
        wanted = [weight for binding in bindings for weight in binding.handover.weights]
        with sharded.running(entry.activity) if wanted else contextlib.nullcontext():
            heads = gathered(wanted, sharded)
        is_random = any(binding.executable.is_random for binding in bindings)
        with sharded.seeds.of_calls(model_group, is_random, own=model_group.rank) as seeds:
            sources = map(Binding.sources, bindings, inputs)
            joint = Joint(zip(bindings, seeds, sources, strict=True)) if may_join(bindings) else None
            runs = [
                Run(binding, own.get(member), sharded.plain.is_running, journey, (joint, member) if joint else None)
                for member, binding in enumerate(bindings)
            ]
            parts = [
                run.start(seed, given, weights, heads) for run, seed, given in zip(runs, seeds, inputs, strict=True)
            ]
        outputs = _Own.apply(model_group, self._world.size, list(map(len, parts)), joint, *itertools.chain(*parts))
        return runs[model_group.rank].result(outputs, calls[model_group.rank].tensors)


def _from(model_group: World, member: int, x: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    own = x if x is not None and member == model_group.rank else torch.empty(0, dtype=dtype, device=model_group.device)
    return collectives.broadcast(model_group.everyone, own, shape, member).wait() if model_group.size > 1 else own


class _Own(torch.autograd.Function):
    """Of all calls' outputs, this rank's. Backward gives each call its owner's gradients, as a share of the mean."""

    @staticmethod
    def forward(
        ctx: Any, model_group: World, ranks: int, counts: list[int], joint: Joint | None, *outputs: Tensor
    ) -> Any:
        owners = [member for member, count in enumerate(counts) for _ in range(count)]
        ctx.model_group, ctx.ranks, ctx.joint = model_group, ranks, joint
        ctx.outputs = [(member, x.shape, x.dtype) for member, x in zip(owners, outputs, strict=True)]
        own = [
            (x.detach(), x.requires_grad)
            for member, x in zip(owners, outputs, strict=True)
            if member == model_group.rank
        ]
        ctx.mark_non_differentiable(*(x for x, is_differentiable in own if not is_differentiable))
        ctx.set_materialize_grads(False)
        return tuple(x for x, _ in own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        model_group, own = ctx.model_group, iter(grads)
        if torch.is_grad_enabled():  # each rank then makes its own call again
            mine = (next(own) if member == model_group.rank else None for member, *_ in ctx.outputs)
            return None, None, None, None, *(None if grad is None else grad / ctx.ranks for grad in mine)
        reached = model_group.gather(tuple(grad is not None for grad in grads), BACKWARD)
        if ctx.joint and len(set(reached)) > 1:
            ctx.joint.disband()
        shares: list[Tensor | None] = []
        for (member, shape, dtype), is_reached in zip(ctx.outputs, itertools.chain(*reached), strict=True):
            grad = next(own) if member == model_group.rank else None
            shares.append(_from(model_group, member, grad, shape, dtype) / ctx.ranks if is_reached else None)
        return None, None, None, None, *shares


class _Scaled(torch.autograd.Function):
    """An input's gradient is that of its own rank's loss, and no mean."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad * ctx.factor, None

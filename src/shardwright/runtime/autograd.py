"""One call of a program, joined to autograd as a single node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.lowering.instructions import CHANGED_IN_PLACE, Seed
from shardwright.ops.travel import Journey
from shardwright.ranks.agreement import BACKWARD, check_backward
from shardwright.ranks.control import digest
from shardwright.runtime.binding import Binding
from shardwright.runtime.executable import Executable
from shardwright.runtime.gradients import Delivery, takes_own_terms
from shardwright.runtime.handover import Wholes
from shardwright.runtime.joint import Joint
from shardwright.runtime.output_hooks import NO_HOOK, Hook, OutputHooks
from shardwright.runtime.replay import NO_OTHERS, NO_OWN, NO_SECOND, Replay
from shardwright.tensors.averaging import is_whole

TWICE = "run backward by making the call again, as for create_graph"
Grads = Sequence[Tensor | None]


class Wanted(NamedTuple):
    """By some rank, of a backward."""

    own: frozenset[Value]  # the parameters whose gradient it needs as the rank's own
    replay: str  # if only that can serve, such as to run hooks on outputs: how its refusal begins


class Run:
    def __init__(
        self,
        binding: Binding,
        replay: Replay | None,
        is_nested: bool = False,
        journey: Journey | None = None,
        joint: tuple[Joint, int] | None = None,
    ) -> None:
        """Another rank's call has no `replay`. One that `is_nested` comes from plain Python that each runs alone."""
        self._binding, self._sharded, self._replay, self._is_mine = binding, binding.sharded, replay, bool(replay)
        self._requests = binding.sharded.requests if is_nested else None
        self._journey, self._joint = journey, joint
        self.differentiable = binding.executable.differentiable
        self._number = self._sharded.world.control.meetings
        self._saved: dict[Any, Any] = {}
        self._watched: list[Tensor] | None = None  # until backward has freed what was saved
        self._versions: list[int] = []
        self._hooks = OutputHooks(binding.executable, ())  # of the outputs that the caller gets
        self._likes: list[tuple[torch.Size, torch.dtype]] = []

    def start(
        self, seed: Seed, inputs: list[Tensor], weights: list[Tensor] | None = None, heads: Wholes | None = None
    ) -> Sequence[Tensor]:
        """This rank's part of each output. It has the whole weights of the `heads` whose logits are handed over."""
        parts = _Node.apply(self, (seed, weights, heads), *self._binding.sources(inputs))
        self._binding.owner.note_buffers()
        if self._replay:
            self._replay.note_forward(self._binding, bool(seed.drawn))
        if self._requests:
            self._likes = [(x.shape, x.dtype) for x in parts]
            self._requests.expect_backward(self._number, self)
        return parts

    def result(self, parts: Sequence[Tensor], inputs: list[Tensor]) -> Any:
        """What the module returns."""
        outputs = self._binding.as_outputs(parts)
        for part, output in zip(parts, outputs, strict=True):
            # A write to a DTensor doesn't count as one to its shard.
            if output is not part and part.requires_grad and self._watched is not None:
                self._watched.append(output.detach())
                self._versions.append(torch_private.version(output))
        self._hooks = OutputHooks(self._binding.executable, outputs)
        return self._binding.returned(outputs, inputs)

    def forward(
        self, seed: Seed, weights: list[Tensor] | None, heads: Wholes | None, tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        binding, executable = self._binding, self._binding.executable
        with self._sharded.running(binding.activity):
            if isinstance(executable, Executable):
                results, self._saved, watched = executable.forward(seed, binding.shardings, tensors, weights)
            else:
                joint, place = self._joint = self._joint or (Joint([(binding, seed, tensors)]), 0)
                results, self._saved, watched = joint.forward(place)
            self._journey.confirm() if self._journey else None
            results = binding.handover.outputs(results, heads if self._is_mine else None)
        self._watched, self._versions = watched, torch_private.versions(watched)
        return [result.detach() for result in results]  # a saved output would hold its own autograd node

    def backward(self, grads: Grads) -> list[Tensor | None]:
        """The gradient of each of the program's sources."""
        sharded = self._sharded
        hooks = self._hooks.take(sharded.world.size if sharded.requests else 1)
        if torch.is_grad_enabled():
            return self._again(grads, NO_SECOND, hooks)
        if self._requests:
            all_need_it = self._requests.all_run_backward(self._number)
        else:
            self._sharded.plain.gatherer.catch_up()
        with self._sharded.world.control.preparing(BACKWARD):
            self._check_can_run()
            takes_turns = self._requests or (sharded.requests and sharded.model_group.size > 1)
            self._hooks.check(grads, {} if takes_turns else hooks)
        grads = self._with_others(grads) if self._requests else grads
        own, replay = self._meet(grads, bool(self._requests and not all_need_it), bool(hooks))
        if replay:
            return self._again(grads, replay, hooks)
        if own and (self._journey or self._binding.routes_tokens):  # which has mixed the ranks' terms
            return self._again(grads, NO_OWN, hooks)
        if sharded.model_group.size == 1:  # or its ranks might come to different programs
            self._binding.owner.note_gradients(grads)
        if torch_private.backward_retains_graph():
            return self._differentiate(dict(self._saved), grads, own, self._is_mine)
        self._watched = self._replay = None
        return self._differentiate(self._saved, grads, own, self._is_mine)

    def _again(self, grads: Grads, refusal: str, hooks: dict[int, Hook]) -> list[Tensor | None]:
        """By making the call again as plain Python, as for create_graph=True. Its ranks need not all be here."""
        binding, sharded, requests = self._binding, self._sharded, self._sharded.requests
        control, gatherer = sharded.world.control, sharded.plain.gatherer
        if not self._is_mine:
            return [None] * len(binding.executable.sources)
        gatherer.catch_up() if not self._requests else None
        with_graph = torch.is_grad_enabled()
        with control.preparing(TWICE), torch.enable_grad():
            self._check_can_run()
            assert self._replay
            capture = self._replay.capture(binding, grads, refusal)
        if not self._requests:
            control.meet(TWICE)
            requests.averaging.before_call(is_plain=True) if requests else None
        with sharded.running(TWICE), torch.enable_grad():
            found: dict[Value, Any] = self._replay.gradients(binding, capture, grads, with_graph, hooks, refusal)
        gatherer.note_result(list(found.values()))
        for leaf in (leaf for leaf in binding.parameters if leaf in found):
            own = found[leaf] * sharded.world.size if requests else found[leaf]  # `grads` are shares of the mean
            found[leaf] = gatherer.land(binding.names[leaf], own.to_dense())
        return [found.get(value) for value in binding.executable.sources]

    def help(self) -> None:
        """With the weights that others' backward gathers. Its own results are dropped, as they might be NaN."""
        with self._sharded.world.control.preparing(BACKWARD):
            self._check_can_run()
        grads = self._with_others([None] * len(self._likes))
        self._differentiate(dict(self._saved), grads, self._meet(grads, all_own=True).own, is_mine=False)

    def _with_others(self, grads: Grads) -> Grads:
        """Zeros for the outputs that only other ranks' losses use."""
        world, reached = self._sharded.world, tuple(grad is not None for grad in grads)
        span = world.control.meet(BACKWARD, number=hash(reached) % 2**48)
        if span.least == span.most:
            return grads
        is_used = map(any, zip(*world.gather(reached), strict=True))
        return [
            torch.zeros(shape, dtype=dtype, device=world.device) if used and grad is None else grad
            for grad, used, (shape, dtype) in zip(grads, is_used, self._likes, strict=True)
        ]

    def _meet(self, grads: Grads, all_own: bool, has_hooks: bool = False) -> Wanted:
        binding, sharded, requests = self._binding, self._sharded, self._sharded.requests
        facts: dict[str, Any] = {"the call that backward is for": f"number {self._number}"}
        earlier = {value: x for value, x in binding.parameters.items() if x.grad is not None}
        kept = [binding.names[value] for value, x in earlier.items() if getattr(x.grad, "is_split", False)]
        facts |= {"no_sync": sharded.accumulation.puts_off, "which sharded gradients they have kept": digest(kept)}
        if not requests:
            check_backward(sharded.world, BACKWARD, grads, binding.are_whole, facts | {"outputs' hooks": has_hooks})
            return Wanted(frozenset(), NO_HOOK if has_hooks else "")
        reached = binding.executable.reached(grads)
        order = hash((binding.order(reached), binding.order_of_tokens(reached, bool(self._journey)))) % 2**46
        if self._requests or sharded.model_group.size > 1:  # where ranks can't each make their call again
            facts["a digest of the weights that their losses reach, and of the order of their transfers"] = order
        trained = binding.trained
        wanted = {binding.names[value] for value in (trained if all_own else requests.wanting_own(trained))}
        wanted |= {NO_HOOK} if has_hooks else set()
        ways = binding.executable.ways(reached)
        may_differ = any(
            is_whole(x.grad) and value in ways and not takes_own_terms(x, ways[value]) for value, x in earlier.items()
        )
        shared = grads if sharded.model_group.size > 1 else ()  # a rank that has its call alone may use any outputs
        number = 2 * order + (bool(wanted) or may_differ)
        span = check_backward(sharded.world, BACKWARD, shared, [False] * len(shared), facts, number)
        if span.least == span.most == 2 * order:
            return Wanted(frozenset(), "")
        requests.averaging.doubt_earlier()
        if span.least // 2 != span.most // 2:
            return Wanted(frozenset(), NO_OTHERS)
        wanted = wanted.union(*sharded.world.gather(wanted))
        own = frozenset(value for value in trained if binding.names[value] in wanted)
        return Wanted(own, NO_HOOK if NO_HOOK in wanted else "")

    def _differentiate(
        self, saved: dict[Any, Any], grads: Grads, own: frozenset[Value], is_mine: bool
    ) -> list[Tensor | None]:
        binding, sharded, executable = self._binding, self._sharded, self._binding.executable
        grads = binding.handover.gradients(grads)
        if self._joint and own:
            self._joint[0].disband()
        if self._joint and self._joint[0].defers(saved, grads):
            return [None] * len(executable.sources)
        if requests := sharded.requests:
            for leaf in own:
                requests.averaging.watch(binding.parameters[leaf])
            if not torch_private.backward_names_inputs():
                requests.averaging.note_backward()
                requests.averaging.mixing.is_mixed |= bool(self._journey) and requests.averaging.is_due
        # Plain Python adds its terms whenever a rank asks, so there can be no sum for which all must meet.
        accumulation = None if requests and requests.awaits_backward else sharded.accumulation
        with sharded.running(BACKWARD):
            delivery = Delivery(binding.parameters, executable.ways(executable.reached(grads)), own, accumulation)
            runner: Any = self._joint[0] if self._joint else executable
            found: dict[Value, Any] = runner.backward(saved, list(grads), delivery.stops, delivery.sums)
            self._journey.confirm() if self._journey else None
            for leaf in (leaf for leaf in binding.parameters if leaf in own and leaf in found) if own else ():
                whole = delivery.of_one_call(leaf, found[leaf], sharded.model_group.everyone.axes)
                found[leaf] = whole if is_mine else None
            delivery.deliver(found)
        return list(map(found.get, executable.sources))

    def _check_can_run(self) -> None:
        if self._watched is None:
            raise ShardwrightError("Backward has already run and freed this call. Pass retain_graph=True to the first.")
        if torch_private.versions(self._watched) != self._versions:
            raise ShardwrightError(CHANGED_IN_PLACE)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, given: tuple[Seed, Any, Any], *tensors: Tensor) -> Any:
        ctx.run, outputs = run, run.forward(*given, tensors)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in run.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch_private.outside_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.run.backward(grads)

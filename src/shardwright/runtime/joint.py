"""Calls whose micro-batches share a schedule, one gathering of the weights and one sum of their gradients.

Gradients are linear in a loss's own gradient. So a call that returns its loss runs backward too, each micro-batch's
right after its forward, and the user's `backward()` only scales and delivers. If backward comes another way, the call's
work is done again from its inputs and its seed, and later calls don't run ahead until the loss alone is used again.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Value
from shardwright.lowering.accumulation import Sum, Taps
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Outputs
from shardwright.pipeline.schedules import BACKWARD, BOTH, FORWARD
from shardwright.runtime.binding import Binding
from shardwright.runtime.executable import Sums
from shardwright.runtime.interpreter import Interpreter, execute
from shardwright.runtime.pipeline import Arguments, Grads, Pipeline


def may_join(bindings: Sequence[Binding]) -> bool:
    """Whether they can be the micro-batches of one schedule."""
    first, *others = (binding.executable for binding in bindings) if bindings else [None]
    if not (others and isinstance(first, Pipeline)) or len({binding.order_of_weights for binding in bindings}) > 1:
        return False
    return all(isinstance(other, Pipeline) and first.may_join(other) for other in others)


class Progress(NamedTuple):
    """What a call leaves for its backward."""

    place: int  # among the calls
    pipeline: Pipeline
    seed: Seed
    given: dict[Value, Tensor]
    tail: dict[Value, Any]


class Joint:
    """The first call to be asked for its forward runs them all, and the last to be asked for its backward does."""

    def __init__(self, calls: Iterable[tuple[Binding, Seed, Sequence[Tensor]]]) -> None:
        """Each has its program's sources."""
        self._calls = [Arguments(cast(Pipeline, each.executable), seed, each.shardings, x) for each, seed, x in calls]
        self._count, self._results = len(self._calls), dict[int, tuple[Any, ...]]()
        self._runs: list[Interpreter] = []  # until a backward has used them up
        self._ahead: Outputs | None = None  # whose backward has run already
        self._waiting: dict[int, tuple[Progress, Grads]] = {}

    def forward(self, place: int) -> tuple[Any, ...]:
        if self._calls:
            self._results = dict(enumerate(self._forward()))
        return self._results.pop(place)

    def _forward(self) -> Iterator[tuple[Any, ...]]:
        calls, self._calls = self._calls, []
        first, sums = calls[0].pipeline, dict[int, Sum]()
        givens = [call.pipeline.local_sources(call) for call in calls]
        weights = {first.places[value]: x for value, x in first.weights_as_used(calls[0].seed, givens[0]).items()}
        self._ahead = first.runs_ahead[0] if len({call.pipeline.runs_ahead[0] for call in calls}) == 1 else None
        keeps, runs = bool(self._ahead or (first.differentiable and first.pieces.keeps)), []
        for (pipeline, seed, *_), given in zip(calls, givens, strict=True):
            given |= {pipeline.sources[place]: x for place, x in weights.items()}
            runs.append(Interpreter(pipeline, seed, given, sums))
            if self._ahead:
                runs[-1].aim(pipeline.reaching(self._ahead), pipeline.unit_seeds(self._ahead, seed, given))
        execute(runs, BOTH if self._ahead else FORWARD, keeps)
        self._runs = runs * keeps
        for place, (call, given, run) in enumerate(zip(calls, givens, runs, strict=True)):
            outputs, tail, watched = call.pipeline.finish(call, given, run.take_joined())
            yield outputs, {None: Progress(place, call.pipeline, call.seed, given, tail)}, watched

    def disband(self) -> None:
        """From now on each backward runs alone, and so gives its own call's gradients."""
        if self._count > 1:
            self._count, self._runs = 1, []

    def defers(self, saved: dict[Any, Progress], grads: Grads) -> bool:
        """Whether this backward is left to a later call's."""
        if is_early := len(self._waiting) + 1 < self._count:
            self._waiting[saved[None].place] = saved[None], grads
            saved.clear()
        return is_early

    def backward(self, saved: dict[Any, Progress], grads: Grads, stops: Taps, earlier: Sums) -> dict[Value, Tensor]:
        """Its calls' losses must use the same outputs."""
        last = saved.pop(None)
        calls = [call for _, call in sorted((self._waiting | {last.place: (last, grads)}).items())]
        runs, self._runs, self._waiting, outputs = self._runs, [], {}, last.pipeline.reached(grads)
        is_scaled = outputs == last.pipeline.loss and _are_equal([each[outputs[0]] for _, each in calls])
        for progress, _ in calls:
            progress.pipeline.runs_ahead[0] = outputs if is_scaled and progress.pipeline.loss == outputs else None
        if runs and self._ahead and is_scaled:
            torch_private.scale_all([total.tensor for total in runs[0].sums.values()], grads[outputs[0]])
        else:
            is_kept, sums = bool(runs) and not self._ahead, dict[int, Sum]()
            runs = runs if is_kept else [Interpreter(each.pipeline, each.seed, each.given, sums) for each, _ in calls]
            for run, (progress, own) in zip(runs, calls, strict=True):
                run.aim(progress.pipeline.reaching(outputs), progress.pipeline.seeds(dict(progress.tail), own))
            execute(runs, BACKWARD if is_kept else BOTH, join=False)
        run = runs[[progress.place for progress, _ in calls].index(last.place)]
        return last.pipeline.deliver(run, last.pipeline.reaching(outputs), stops, earlier)


def _are_equal(numbers: Sequence[Any]) -> bool:
    """Several cost a wait for the device."""
    return len(numbers) == 1 or bool((torch.stack(list(numbers)) == numbers[0]).all())

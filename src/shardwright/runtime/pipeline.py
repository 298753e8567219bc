"""One rank's part of a staged step: what comes before and after its schedule, which `joint.py` runs."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.graph.ir import Value
from shardwright.graph.model import as_stored
from shardwright.layout.layout import REPLICATED, Held, Layout, unheld
from shardwright.layout.reshard import backward_path
from shardwright.lowering.accumulation import NONE, Taps
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Outputs
from shardwright.pipeline.pieces import Piece
from shardwright.runtime.executable import Executable, Sums, local_part
from shardwright.runtime.interpreter import Interpreter
from shardwright.runtime.stage import Stage
from shardwright.tensors.shards import Sharding

Grads = Sequence[Tensor | None]


class Arguments(NamedTuple):
    """Of a call's forward."""

    pipeline: "Pipeline"
    seed: Seed
    shardings: dict[Value, Sharding]
    tensors: Sequence[Tensor]


class Pipeline(Stage):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        pieces, masks, loss = self.pieces, self._masks, self.pieces.batching.linear_loss()
        self.loss = None if loss is None else (loss,)
        self.runs_ahead = [self.loss]  # which the copies for other sizes share
        self.reaching = functools.cache(lambda outputs: pieces.reached(outputs, masks))
        self._tied, self._way = pieces.tied(), functools.cache(self._find_way)
        self.gathered: list[tuple[Value, Layout]] = []  # none are kept from call to call

    def output_layout(self, value: Value) -> Layout:
        if value.node not in self.pieces.strategies:
            return self.solution.layout(value)
        if value not in self.pieces.joined:
            return self.pieces.batching.layout(value)[1:]
        stage = Held(self.pieces.joined[value] % self.peers.size)
        return tuple(stage if axis == self._axis else x for axis, x in enumerate(self.pieces.joining(value)[1:]))

    def reached(self, grads: Grads) -> Outputs:
        return tuple(index for index in self.differentiable if grads[index] is not None)

    def order_of_weights(self, model_group: set[str], outputs: Outputs | None = None) -> tuple[list[Value], Any]:
        """The weights that move, and the layouts from which each stage's transfers follow."""
        reached = None if outputs is None else self.reaching(outputs)
        moved = [value for value in self.pieces.weights if reached is None or value in reached]
        return moved, [self.pieces.layout(value)[1:] for value in moved]

    def ways(self, outputs: Outputs) -> dict[Value, list[Layout]]:
        reached = self.reaching(outputs)
        return {value: self._way(value) for value in self.pieces.weights if value in reached}

    def _find_way(self, value: Value) -> list[Layout]:
        stored, home = self.pieces.batching.layout(value)[1:], self.pieces.home(value)
        way = [*(step.source for step in backward_path(stored, self.pieces.layout(value)[1:])), stored]
        held_by = {} if home is None else {self._axis: Held(home)}
        return [tuple(held_by.get(axis, x) for axis, x in enumerate(layout)) for layout in way]

    def may_join(self, other: "Pipeline") -> bool:
        """Given that they use the same weights in the same layouts. An input's gradient can't wait for other calls."""
        has_inputs = any(x.requires_grad for each in (self, other) for x in each.graph.inputs.values())
        mine, theirs = ((each.links, each.differentiable, len(each.pieces.weights)) for each in (self, other))
        return not has_inputs and mine == theirs

    def local_sources(self, call: Arguments) -> dict[Value, Tensor]:
        """A second run reads inputs and buffers again, which their owners may change meanwhile."""
        pairs = zip(self.sources, call.tensors, strict=True)
        given = {value: local_part(x, call.shardings.get(value), self.device) for value, x in pairs}
        given |= {value: torch_private.snapshot(given[value]) for value in self.graph.buffers.values()}
        return given | {value: given[value].clone() for value in self.graph.inputs.values()}

    def weights_as_used(self, seed: Seed, given: dict[Value, Tensor]) -> dict[Value, Tensor]:
        """Those that aren't used as they are stored."""
        made = self._run("prologue", self._prologue, seed, given)[0]
        parcels = [(v, made.get(v, given[v]), self.pieces.as_used(v).dtype, a, b) for v, a, b in self._tied]
        return made | dict(self._exchange(parcels))

    def unit_seeds(self, loss: Outputs, seed: Seed, given: dict[Value, Tensor]) -> dict[Value, Tensor]:
        """For a gradient of 1, before the tail's operands are known."""
        zeros = {v: self.new(v, None, layout=self.pieces.joining(v)).zero_() for v in self._shared()}
        one = torch.ones((), dtype=self.graph.outputs[loss[0]].dtype, device=self.device)
        grads = [one if index in loss else None for index in range(len(self.graph.outputs))]
        return self.seeds(self._run("tail", self._tail, seed, given | zeros)[1], grads)

    def finish(self, call: Arguments, given: dict[Value, Tensor], joined: dict[Value, Tensor]) -> tuple[Any, ...]:
        """Runs the tail. Gives the outputs, what the tail has saved, and the tensors that must not change."""
        graph, pieces, callers = self.graph, self.pieces, dict(zip(self.sources, call.tensors, strict=True))
        for value in self._shared():
            own = joined[value] if value in joined else self.new(value, None, layout=pieces.joining(value))
            maker = pieces.joined[value] % self.peers.size
            joined[value] = collectives.broadcast(self.peers, own, own.shape, maker).wait()
        results, saved = self._run("tail", self._tail, call.seed, given | joined)
        for value, update in zip(graph.updated(), graph.updates.values(), strict=True):
            callers[value].copy_(results[update])
        results |= {
            value: joined[value] if value in joined else self._nothing(value)
            for value in graph.outputs
            if value in pieces.joined
        }
        read = {value for _, sources in pieces.contents for value in sources if value in pieces.weights}
        watched = [
            *(x for value, x in callers.items() if value in read),
            *(x for x in saved.values() if isinstance(x, Tensor)),
        ]
        return [results[value] for value in graph.outputs], saved, watched

    def _shared(self) -> list[Value]:
        return [value for value in self._tail.sources if value in self.pieces.joined]

    def _nothing(self, value: Value, layout: Layout | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's part of a tensor that another stage holds."""
        shape = self.shape(value, layout or self.pieces.joining(value), None)
        return torch.empty(0, *shape[1:], dtype=dtype or value.dtype, device=self.device)

    def _run(self, name: str, piece: Piece, seed: Seed, given: dict[Value, Tensor]) -> tuple[dict[Value, Tensor], Any]:
        results, saved, _ = self._programs[name].forward(seed, {}, [given[value] for value in piece.sources])
        return dict(zip(piece.results, results, strict=True)), saved

    def _differentiate(
        self, name: str, piece: Piece, saved: Any, grads: dict[Value, Any], stops: Taps = NONE, sums: Sums = NONE
    ) -> Any:
        program: Executable = self._programs[name]
        wholes = dict(zip(program.sources, piece.sources, strict=True))
        own_stops = {own: stops[value] for own, value in wholes.items() if value in stops}
        own_sums = {own: sums[value] for own, value in wholes.items() if value in sums}
        found = program.backward(saved, [grads.pop(value, None) for value in piece.results], own_stops, own_sums)
        return {wholes[value]: grad for value, grad in found.items()}

    def seeds(self, saved: dict[Value, Any], grads: Grads) -> dict[Value, Tensor]:
        given = {
            v: grad for v, grad in zip(self.graph.outputs, grads, strict=True) if grad is not None and v.requires_grad
        }
        return self._differentiate("tail", self._tail, saved, given) | given

    def _exchange(self, parcels: list[tuple[Value, Any, torch.dtype, int, int]]) -> list[tuple[Value, Tensor]]:
        """Each has a weight, the sender's tensor and its type, and the stages that it goes from and to."""
        arriving = [
            (value, target, collectives.send(self.peers, x, target))
            if source == self.stage
            else (value, target, collectives.receive(self.peers, self.new(value, None, dtype), source))
            for value, x, dtype, source, target in parcels
            if self.stage in (source, target)
        ]
        done = [(value, target, transfer.wait()) for value, target, transfer in arriving]
        return [(value, x) for value, target, x in done if target == self.stage]

    def deliver(
        self, run: Interpreter, reached: dict[Value, set[int]], stops: Taps, earlier: Sums
    ) -> dict[Value, Tensor]:
        """From the stages' sums to each source's gradient, as it is stored."""
        pieces, leaves = self.pieces, [value for value in self.sources if value in reached]
        returning = [
            (value, run.total(value) if reader == self.stage else None, pieces.as_summed(value).dtype, reader, home)
            for value, home, reader in self._tied
            if value in reached
        ]
        for value, term in self._exchange(returning):
            run.total(value).add_(term)
        sums = {value: run.take(value) for value in leaves if pieces.home(value) in (None, self.stage)}
        run.sums.clear()
        for value in (value for value in sums if pieces.home(value) is None and self.peers.size > 1):
            sums[value] = collectives.all_reduce(self.peers, sums[value]).wait()
        for value in (value for value in earlier if value in sums and value not in self._prologue.results):
            sums[value] = earlier[value][1].add_(sums[value])
        sums = self._differentiate("prologue", self._prologue, {}, sums, stops, earlier) | sums
        ends = {v: (REPLICATED, *unheld(self._way(v)[stops.get(v, -1)])) for v in leaves if v not in sums}
        return sums | {v: self._nothing(v, layout, as_stored(v).dtype) for v, layout in ends.items()}

"""Runs one stage's actions and messages, under any schedule."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shardwright.comm import collectives
from shardwright.comm.collectives import Arriving
from shardwright.graph.ir import Value
from shardwright.graph.model import as_stored
from shardwright.layout.layout import PARTIAL, Split
from shardwright.lowering.accumulation import Sum
from shardwright.lowering.instructions import Seed
from shardwright.ops.deferred import Deferred
from shardwright.ops.head import share_weights
from shardwright.ops.statistics import precise
from shardwright.pipeline.schedules import SENDS_IN_FLIGHT, Action, Kinds, Message
from shardwright.runtime.stage import Stage


def execute(calls: Sequence["Interpreter"], kinds: Kinds, keep: bool = True, join: bool = True) -> None:
    """The calls' micro-batches, one call's after another's, in one schedule.

    Without `keep` a forward saves nothing, and without `join` its results have been had before.
    """
    owners = [(call, own) for call in calls for own in range(call.stage.pieces.staging.micro_batches)]
    sending = deque[Arriving]()
    for item in calls[0].stage.schedule(kinds, len(owners)):
        action = item.source if isinstance(item, Message) else item
        call, own = owners[action.micro_batch]
        if isinstance(item, Message):
            sending += call.post(Message(action._replace(micro_batch=own), item.chunk))
            while len(sending) > SENDS_IN_FLIGHT:
                sending.popleft().wait()
        else:
            call.act(action._replace(micro_batch=own), keep, join)
    for send in sending:
        send.wait()


class Interpreter:
    """For one call."""

    def __init__(self, stage: Stage, seed: Seed, given: Mapping[Value, Tensor], sums: dict[int, Sum]) -> None:
        """`given` has the graph's sources, with the weights as chunks use them. Calls may share their `sums`."""
        self.stage, self._pieces, self._seed, self._given = stage, stage.pieces, seed, given
        self._joined: dict[Value, Tensor] = {}  # for the tail, from this stage's chunks
        self.sums = sums  # of the sources' gradients, by their places
        self._terms: dict[Value, list[Tensor]] = {}  # a running sum, or the deferred rows of each micro-batch
        self._saved: dict[tuple[int, int], dict[Value, Any]] = {}
        self._delayed: dict[tuple[int, int], Callable[[], object]] = {}
        self._mail: dict[Message, list[Tensor | Arriving]] = {}
        self._reached: Mapping[Value, set[int]] = {}
        self._seeds: Mapping[Value, Tensor] = {}

    def act(self, action: Action, keep: bool, join: bool) -> None:
        if action.kind == "forward":
            self._forward(action, keep, join)
        elif action.kind == "backward":
            self._backward(action)
        else:
            self._delayed.pop(action[1:], lambda: None)()

    def take_joined(self) -> dict[Value, Tensor]:
        joined, self._joined = self._joined, {}
        return joined | {value: self._together(value, self._terms.pop(value)) for value in list(self._terms)}

    def aim(self, reached: Mapping[Value, set[int]], seeds: Mapping[Value, Tensor]) -> None:
        """Before a backward. `seeds` has the gradients of what is joined for the tail."""
        self._reached, self._seeds = reached, seeds

    def total(self, value: Value) -> Tensor:
        found = self._sum(value)
        if found.is_empty:
            found.tensor, found.is_empty = found.tensor.zero_(), False
        return found.tensor

    def take(self, value: Value) -> Tensor:
        """The finished sum, rounded to the type of its source."""
        total = self.total(value)
        del self.sums[self.stage.places[value]]
        return total.to(as_stored(value).dtype)

    def _sum(self, value: Value) -> Sum:
        if (place := self.stage.places[value]) not in self.sums:
            self.sums[place] = Sum(self.stage.new(value, None, self._pieces.as_summed(value).dtype))
        return self.sums[place]

    def _contents(self, message: Message) -> list[Value]:
        (kind, chunk, _), other = message
        if kind == "forward":
            return list(self._pieces.links[chunk, other])
        return [value for value in self._pieces.links[other, chunk] if chunk in self._reached.get(value, ())]

    def post(self, message: Message) -> list[Arriving]:
        stage, stages = self.stage, self._pieces.staging.stages
        if message.chunk % stages != stage.peers.index:
            tensors: list[Any] = self._mail.pop(message)
            return [collectives.send(stage.peers, x, message.chunk % stages) for x in tensors]
        buffers = (stage.new(value, message.source.micro_batch) for value in self._contents(message))
        self._mail[message] = [collectives.receive(stage.peers, x, message.source.chunk % stages) for x in buffers]
        return []

    def _collect(self, action: Action) -> list[tuple[Value, Tensor]]:
        """What other chunks have sent for this action."""
        others = self.stage.neighbours(action.chunk, later=action.kind == "backward")
        messages = [Message(action._replace(chunk=other), action.chunk) for other in others]
        return [
            (value, x if isinstance(x, Tensor) else x.wait())
            for message in messages
            for value, x in zip(self._contents(message), self._mail.pop(message), strict=True)
        ]

    def _hand_on(self, action: Action, tensors: Mapping[Value, Tensor]) -> None:
        for other in self.stage.neighbours(action.chunk, later=action.kind == "forward"):
            self._mail[Message(action, other)] = [tensors[value] for value in self._contents(Message(action, other))]

    def _forward(self, action: Action, keep: bool, join: bool) -> None:
        stage, (_, chunk, micro_batch) = self.stage, action
        piece, program = stage.chunks[chunk], stage.program(chunk, micro_batch)
        arrived = dict(self._collect(action))
        given = [arrived[v] if v in arrived else self._source(v, micro_batch) for v in piece.sources]
        results, saved, _ = program.forward(self._seed._replace(micro_batch=micro_batch), {}, given)
        if keep:
            self._saved[chunk, micro_batch] = saved
        count = len(piece.results) - len(self._pieces.joined_by(chunk))
        self._hand_on(action, dict(zip(piece.results[:count], results, strict=False)))
        for value, x in zip(piece.results[count:], results[count:], strict=True) if join else ():
            self._join(value, x, micro_batch)

    def _source(self, value: Value, micro_batch: int) -> Tensor:
        """An input that needs a gradient is cut here. A chunk cuts the others by itself."""
        if value.node and isinstance((layout := self._pieces.layout(value))[0], Split):
            return self.stage.cut(value, layout, self._given[value], micro_batch)
        return self._given[value]

    def _join(self, value: Value, x: Tensor, micro_batch: int) -> None:
        layout, graph = self._pieces.joining(value), self._pieces.graph
        if any(value is graph.outputs[place] for place in graph.handed_over):  # which would hold a gathered weight
            return
        if layout[0] == PARTIAL and micro_batch:
            self._terms[value][0].add_(x)
        elif layout[0] == PARTIAL:
            self._terms[value] = [x.to(precise(x.dtype), memory_format=torch.contiguous_format, copy=True)]
        elif isinstance(x, Deferred) and isinstance(layout[0], Split):
            self._terms.setdefault(value, []).append(x)
            share_weights(x, cast(Deferred, self._terms[value][0]))
        elif isinstance(layout[0], Split):
            if not micro_batch:
                self._joined[value] = self.stage.new(value, None, layout=layout)
            self.stage.put(value, self._joined[value], x, micro_batch)
        elif not micro_batch:  # a chunk's result may show a source's memory
            self._joined[value] = x if isinstance(x, Deferred) else x.clone(memory_format=torch.contiguous_format)

    def _together(self, value: Value, terms: list[Tensor]) -> Tensor:
        stage, layout = self.stage, self._pieces.joining(value)
        if layout[0] == PARTIAL:
            return terms[0].to(value.dtype)

        def make() -> Tensor:
            whole = stage.new(value, None, layout=layout)
            for micro_batch, x in enumerate(terms):
                stage.put(value, whole, x, micro_batch)
            return whole

        return Deferred(stage.shape(value, layout, None), value.dtype, stage.device, make)

    def _seed_of(self, value: Value, micro_batch: int) -> Tensor | None:
        if (grad := self._seeds.get(value)) is None:
            return None
        if isinstance((layout := self._pieces.joining(value))[0], Split):
            return self.stage.cut(value, layout, grad, micro_batch)
        # Of a value that all micro-batches make alike, only the first's was used.
        return grad if layout[0] == PARTIAL or not micro_batch else torch.zeros_like(grad)

    def _backward(self, action: Action) -> None:
        stage, (_, chunk, micro_batch) = self.stage, action
        piece, program, terms = stage.chunks[chunk], stage.program(chunk, micro_batch), dict[Value, Tensor]()
        for value, x in self._collect(action):
            terms[value] = terms[value] + x if value in terms else x
        joined = self._pieces.joined_by(chunk)
        grads = [terms.pop(value, None) for value in piece.results[: len(piece.results) - len(joined)]]
        grads += [self._seed_of(value, micro_batch) for value in joined]
        wholes = dict(zip(program.sources, piece.sources, strict=True))
        found, rest = program.begin_backward(
            self._saved.pop((chunk, micro_batch)), grads, lambda v: self._sum(wholes[v])
        )
        gradients = {wholes[value]: grad for value, grad in found.items()}
        self._hand_on(action, gradients)
        for value in gradients.keys() & self._given.keys():
            rows = stage.rows(value, self._pieces.layout(value), self.total(value), micro_batch)
            rows.add_(gradients[value].reshape(rows.shape))
        if self._pieces.staging.zero_bubble:
            self._delayed[chunk, micro_batch] = rest

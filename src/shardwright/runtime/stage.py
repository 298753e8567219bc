"""One rank's programs in a staged step, and where its micro-batches' parts of a tensor lie."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from shardwright.backend.inductor import Fuser
from shardwright.graph.ir import Value
from shardwright.layout.layout import REPLICATED, Layout, Shape, Split, factored, held, local_shape, splits
from shardwright.layout.mesh import coordinates
from shardwright.lowering.program import Program
from shardwright.lowering.rank import Jobs
from shardwright.lowering.solution import Solution
from shardwright.pipeline.pieces import Piece, Pieces
from shardwright.pipeline.schedules import with_messages
from shardwright.rules.registry import is_random
from shardwright.rules.strategy import Groups
from shardwright.runtime.chunks import Chunk
from shardwright.runtime.executable import Executable
from shardwright.symbols import Number, Symbols, with_numbers

KEPT_SCHEDULES = 16


class Stage:
    def __init__(
        self,
        solution: Solution,
        rank: int,
        groups: Groups,
        device: torch.device,
        fuser: Fuser | None = None,
        symbols: Symbols | None = None,
    ) -> None:
        self.solution, self.graph, self.device, self.pieces = solution, solution.graph, device, Pieces(solution)
        pieces, graph, staging, mesh = self.pieces, self.graph, self.pieces.staging, solution.mesh
        self._axis = mesh.names.index(staging.axis) if staging.axis and staging.stages > 1 else None
        self.peers = groups(() if self._axis is None else (self._axis,))  # this rank's place in each stage
        self.stage, self._here, self.sources = self.peers.index, coordinates(mesh, rank), graph.sources()
        self.differentiable = graph.differentiable()
        self.is_random = any(is_random(node) or s.rule.opaque for node, s in solution.strategies.items())

        # Micro-batches of one size share a program, and only the last may be shorter.
        count, rows = staging.micro_batches, graph.rows()
        assert count == 1 or (count - 1) * ((rows + count - 1) // count) < rows, "no micro-batch is empty"
        self._like = [0] * (count - 1) + [0 if count == 1 or rows % count == 0 else count - 1]
        jobs = {micro_batch: Jobs() for micro_batch in self._like}

        def within(axes: tuple[int, ...]) -> Any:
            assert 0 not in axes, "micro-batches don't talk to each other"
            return groups(tuple(axis - 1 for axis in axes))

        def lowered(piece: Piece, micro_batch: int = 0, aliases: bool = True) -> Program:
            return Program(piece.solution, micro_batch * mesh.size + rank, within, jobs[micro_batch], aliases)

        def chunk(piece: Piece, micro_batch: int) -> Chunk:
            program = lowered(piece, micro_batch)
            return Chunk(program, device, fuser, symbols, sums=pieces.sums(piece), zero_bubble=staging.zero_bubble)

        self.chunks = {index: pieces.chunk(index) for index in range(self.stage, pieces.tail, staging.stages)}
        self._prologue, self._tail = pieces.prologue(self.stage), pieces.tail_piece()
        self._programs: dict[Any, Any] = {
            (i, micro_batch): chunk(p, micro_batch) for i, p in self.chunks.items() for micro_batch in jobs
        }
        self._programs["prologue"] = Executable(lowered(self._prologue), device, None, symbols)
        self._programs["tail"] = Executable(lowered(self._tail, aliases=False), device, None, symbols)
        self.numbers = self._programs["tail"].numbers
        self._masks = pieces.gradient_masks(jobs[0], rank, within)
        self.links = links = [link for link in sorted(pieces.links) if link[1] != pieces.tail]
        self.places, stage = {value: place for place, value in enumerate(self.sources)}, self.stage
        self.schedule = functools.lru_cache(KEPT_SCHEDULES)(
            lambda kinds, total: with_messages(replace(staging, micro_batches=total), stage, kinds, links)
        )

    def at(self, values: Sequence[Number]) -> Self:
        sized = copy.copy(self)
        sized._programs = {key: program.at(values) for key, program in self._programs.items()}
        sized.numbers = sized._programs["tail"].numbers
        return sized

    def neighbours(self, chunk: int, later: bool) -> list[int]:
        return [link[later] for link in self.links if link[not later] == chunk]

    def program(self, chunk: int, micro_batch: int) -> Chunk:
        return self._programs[chunk, self._like[micro_batch]]

    def shape(self, value: Value, layout: Layout, micro_batch: int | None) -> Shape:
        """Of this rank's part in one micro-batch, or with no `micro_batch`, in all together."""
        shape, layout = with_numbers((value.shape, layout), self.numbers)
        layout = (REPLICATED, *layout[1:]) if micro_batch is None else layout
        return local_shape(shape, layout, self.pieces.mesh, (micro_batch or 0, *self._here))

    def new(
        self, value: Value, micro_batch: int | None, dtype: torch.dtype | None = None, layout: Layout | None = None
    ) -> Tensor:
        shape = self.shape(value, layout or self.pieces.layout(value), micro_batch)
        return torch.empty(shape, dtype=dtype or value.dtype, device=self.device)

    def rows(self, value: Value, layout: Layout, together: Tensor, micro_batch: int) -> Tensor:
        """A view of one micro-batch's share, if the layout gives it one."""
        shape, layout = with_numbers((value.shape, layout), self.numbers)
        if not isinstance(layout[0], Split):
            return together
        view, positions = factored(shape, splits(layout))
        mine = held(layout, self.pieces.mesh, (micro_batch, *self._here))
        lengths = {positions[split]: len(indices) for split, indices in mine.items() if split != layout[0]}
        own, dim = mine[layout[0]], positions[layout[0]]
        return together.view([lengths.get(d, size) for d, size in enumerate(view)]).narrow(dim, own.start, len(own))

    def cut(self, value: Value, layout: Layout, together: Tensor, micro_batch: int) -> Tensor:
        """One micro-batch's share, in the shape that its programs take."""
        rows = self.rows(value, layout, together.contiguous(), micro_batch)
        return rows.reshape(self.shape(value, layout, micro_batch))

    def put(self, value: Value, together: Tensor, x: Tensor, micro_batch: int) -> None:
        rows = self.rows(value, self.pieces.joining(value), together, micro_batch)
        rows.copy_(x.reshape(rows.shape))

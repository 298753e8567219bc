"""A rank's forward, made on demand. The same code makes backward's recomputations."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from shardwright.graph.ir import Node, Value, inline, needed
from shardwright.graph.model import is_loss
from shardwright.layout.layout import PARTIAL, REPLICATED, Layout, Split, data_layout, replicated
from shardwright.layout.reshard import forward_path
from shardwright.lowering.instructions import Eager, Seeded
from shardwright.lowering.padding import Padding, list_of
from shardwright.lowering.rank import Job, Rank
from shardwright.lowering.rows import forward_over, live_rows
from shardwright.lowering.tables import send_rows_only
from shardwright.lowering.tasks import Local, Role, Task, after, in_stages
from shardwright.passes.flags import Flags
from shardwright.rules.registry import is_random, rules_for
from shardwright.rules.strategy import Choice, Cut, Strategy, cut_for, make_strategy


class Run(NamedTuple):
    job: Job
    values: dict[Value, Value]  # from those of the job's code to those of the program
    task: Task


class Rows(NamedTuple):
    """What forward leaves for backward to tell padding by."""

    of_outputs: dict[Node, Value]  # those of each product that any output depends on
    of_losses: dict[Node, Value]  # those that have a gradient, if it comes from losses alone
    real: dict[Hashable, tuple[Value, Value]]  # for each shape of tokens, a flag for all, and the rows that have it
    listed: list[Value]  # the shape of the list that backward probes

    def values(self) -> list[Value]:
        real = (value for pair in self.real.values() for value in pair)
        return [*self.of_outputs.values(), *self.of_losses.values(), *real, *self.listed]


class Forward:
    def __init__(self, rank: Rank, tasks: list[Task], again: bool = False) -> None:
        self.rank, self.solution, self.tasks = rank, rank.solution, tasks
        self._parts: dict[tuple[Value, Layout], Local] = {}
        self.gathered: dict[tuple[Value, Layout], Value] = {}  # the parameters that come from other ranks
        self.gathering: set[Node] = set()  # and what brings them
        self._runs: dict[Hashable, Run] = {}
        self._rows: dict[Node, Local] = {}  # that a product works on
        self._buckets = rank.parameter_buckets(again)

    def fetch(self, value: Value, layout: Layout, module: str) -> Local:
        """This rank's part of a value. Users that want the same layout share it."""
        use = value, data_layout(layout)
        if use not in self._parts:
            if value.node and value.node not in self.solution.strategies and value not in self.rank.given:
                self._parts[use] = self._make(value.node, value, use[1], module)
            elif self._cuts_micro_batches(layout) and not value.node:
                self._parts[use] = self._cut(*use, module)
            else:
                uses = self._buckets.get(use, [use])
                wholes, paths = [v for v, _ in uses], [forward_path(self.solution.layout(v), to) for v, to in uses]
                start, for_weights = len(self.tasks), value in self.rank.weights
                parts = [self.result(whole) for whole in wholes]
                cause = self.solution.cause(value, module)
                moved = self.rank.transfers.emit(wholes, parts, paths, cause, self.tasks, for_weights)
                self._parts.update(zip(uses, moved, strict=True))
                if for_weights and value in self.rank.given and any(step.communicates for step in paths[0]):
                    self.gathered.update(zip(uses, (part.value for part in moved), strict=True))
                    self.gathering.update(node for task in self.tasks[start:] for node in task.nodes)
        return self._parts[use]

    def live_rows(self) -> Rows:
        """It comes first in a step, when the host has no work queued, with all else that the host will want to read."""
        graph, planned, made = self.solution.graph, self.solution.strategies, Flags()
        padding = Padding(self.solution, list(filter(is_loss, graph.outputs)), made)
        of_losses = padding.uses()
        of_outputs = Padding(self.solution, [*graph.outputs, *graph.updates.values()], made, by_value=True).uses()
        # A wait in each micro-batch's backward would stall a pipeline.
        real = {} if self.rank.has_micro_batches else padding.real_tokens()
        wholes = {tokens: (value, replicated(self.solution.mesh)) for tokens, value in real.items()}
        flags = {use: self.fetch(*use, "") for use in (*of_outputs.values(), *of_losses.values(), *wholes.values())}
        places = ((node, s, i) for node, s in planned.items() for i in s.rule.implementation.read_on_host)
        read = ((node.operands[i], s.operands[i]) for node, s, i in places)
        others = [self.fetch(value, layout, "") for value, layout in read if value.node not in planned]
        rows = {use: Value(part.value.shape, torch.int64) for use, part in flags.items()}
        results = list(rows.values()) or [Value((0,), torch.uint8)]  # every node has one
        if flags or others:
            operands = (tuple(part.value for part in parts) for parts in (flags.values(), others))
            reading = Node(live_rows, operands, {}, results, packed=True)
            self.tasks.append(Task("light", [reading], after(*flags.values(), *others), ""))
        self._rows = {node: Local(rows[use], self.tasks[-1]) for node, use in of_outputs.items()}
        return Rows(
            {node: rows[use] for node, use in of_outputs.items()},
            {node: rows[use] for node, use in of_losses.items()},
            {tokens: (flags[use].value, rows[use]) for tokens, use in wholes.items()},
            [self.rank.given[value] for value in list_of(self.solution)],
        )

    def layouts(self, value: Value) -> list[Layout]:
        """Those in which the value has been fetched."""
        return [layout for fetched, layout in self._parts if fetched is value]

    def result(self, value: Value) -> Local:
        """The value as its node leaves it."""
        if value in self.rank.given:
            module = value.node.module if value.node else ""
            return self.rank.transfers.cast(Local(self.rank.given[value], None), value.dtype, module, self.tasks)
        assert value.node
        return _result(self.run(value.node, self.solution.strategies[value.node]), value.node, value)

    def run(self, node: Node, strategy: Strategy, for_saved: bool = False) -> Run:
        """`for_saved` may stop short of the results."""
        key = node, strategy.choices
        if key not in self._runs:
            job = self.rank.job(node, strategy)
            if node.operands and node.operands[0] in self.rank.tables:
                indices, start = self.fetch(node.operands[1], strategy.operands[1], node.module), len(self.tasks)
                self.fetch(node.operands[0], strategy.operands[0], node.module)
                send_rows_only(self.tasks[start:], indices)
            # A call with starred arguments would take C's stack too, which Python 3.12 limits.
            uses = zip(node.operands, strategy.operands, strict=True)
            operands = [self.fetch(value, layout, node.module) for value, layout in uses]
            values = dict(zip(job.code.operands, [operand.value for operand in operands], strict=True))
            if rows := self._rows.get(node):
                job, values[rows.value] = job._replace(code=forward_over(rows.value, job.code, node)), rows.value
            share = job.usual.remaking if for_saved else 1.0
            steps = needed(job.code.forward, job.code.kept) if share < 1 else job.code.forward
            nodes = inline(steps, values, node.module)
            if is_random(node) or strategy.rule.opaque:
                self._seed(nodes, node, strategy)
            seconds = share * (job.work.forward + job.work.exchanging / (2 if job.work.backward else 1))
            role: Role = "heavy" if strategy.rule.heavy else "light"
            task = Task(role, nodes, after(*operands, rows), node.module, seconds)
            task.traffic = list(job.exchanges[0][: -1 if share < 1 else None])  # the last brings the results
            self.tasks += in_stages(task, job.usual.departures, job.work.exchanging)
            self._runs[key] = Run(job, values, self.tasks[-1])
        return self._runs[key]

    def _make(self, node: Node, value: Value, layout: Layout, module: str) -> Local:
        """Compute only this rank's part of a value that needs no parameter, or failing that, all of it."""
        rule, index, mesh = rules_for(node)[0], node.results.index(value), self.solution.mesh
        choices: list[Choice] = [
            (isinstance(placement, Split) and cut_for(rule, len(node.operands) + index, placement)) or REPLICATED
            for placement in layout
        ]
        strategy = make_strategy(node, rule, tuple(choices), mesh)
        needs_place = self._cuts_micro_batches(layout) and getattr(choices[0], "name", None) in rule.contiguous
        if strategy and strategy.results[index] == layout and not needs_place:
            return _result(self.run(node, strategy), node, value)
        return self._cut(value, layout, module)

    def _cuts_micro_batches(self, layout: Layout) -> bool:
        return self.rank.has_micro_batches and isinstance(layout[0], Split)

    def _cut(self, value: Value, layout: Layout, module: str) -> Local:
        """From the whole value. One program serves many micro-batches, so it finds each one's rows as it runs."""
        transfers, source = self.rank.transfers, replicated(self.solution.mesh)
        part = self.fetch(value, source, module)
        if self._cuts_micro_batches(layout):
            source = layout[0], *source[1:]
            part = transfers.micro_batch_rows(value, part, source, self.rank.seed, module, self.tasks)
        return transfers.emit([value], [part], [forward_path(source, layout)], module, self.tasks)[0]

    def _seed(self, nodes: list[Node], source: Node, strategy: Strategy) -> None:
        shard = [
            index for index, choice in zip(self.rank.here, strategy.choices, strict=True) if isinstance(choice, Cut)
        ]
        for number, node in enumerate(nodes):
            if isinstance(node.op, Eager) or torch.Tag.nondeterministic_seeded in getattr(node.op, "tags", ()):
                by_micro_batch = self.rank.has_micro_batches and isinstance(strategy.choices[0], Cut)
                node.op = Seeded(node.op, hash((self.rank.positions[source], number, *shard)), by_micro_batch)
                node.set_arguments((self.rank.seed, *node.args), node.kwargs)


def _result(run: Run, node: Node, value: Value) -> Local:
    return Local(run.values[run.job.code.results[node.results.index(value)]], run.task)


class Replay(Forward):
    """Makes again what the first pass dropped: the insides of recomputed blocks, and gathered weights."""

    def __init__(self, first: Forward, tasks: list[Task]) -> None:
        super().__init__(first.rank, tasks, again=True)
        self.first, self._rows = first, first._rows
        self._leaving = first.rank.graph.leaving_blocks() if self.solution.policy.recomputes else set()

    def fetch(self, value: Value, layout: Layout, module: str) -> Local:
        return (self.first.fetch if self._is_kept(value, layout) else super().fetch)(value, layout, module)

    def _is_kept(self, value: Value, layout: Layout) -> bool:
        if value.node not in self.solution.strategies:
            return True
        if value in self.rank.weights and not self.rank.regathers(value):
            return any(step.communicates for step in forward_path(self.solution.layout(value), layout))
        return PARTIAL in self.solution.layout(value) and not self._is_dropped(value)

    def result(self, value: Value) -> Local:
        return super().result(value) if self._is_dropped(value) else self.first.result(value)

    def _is_dropped(self, value: Value) -> bool:
        assert value.node
        inside = self.solution.recomputes(value.node) and value not in self._leaving
        return inside or self.rank.regathers(value) or value in self.rank.given

"""A rank's backward: each node's traced gradient, and each reshard reversed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardwright.graph.ir import Node, Routine, Value, inline, needed
from shardwright.graph.model import as_stored, is_loss, parameter
from shardwright.layout.layout import Layout, data_layout, gradient_layout, largest_share, replicated
from shardwright.layout.reshard import Step, backward_path, forward_path, path
from shardwright.lowering.buckets import Buckets
from shardwright.lowering.forward import Forward, Replay, Rows
from shardwright.lowering.liveness import Ownership
from shardwright.lowering.local import zeros
from shardwright.lowering.padding import Padding
from shardwright.lowering.policy import GRADIENTS
from shardwright.lowering.rows import backward_over, probed_list, probed_rows
from shardwright.lowering.tables import send_rows_only
from shardwright.lowering.tasks import Local, Role, Task, after, in_stages
from shardwright.passes.flags import Flags
from shardwright.rules.strategy import Strategy
from shardwright.symbols import as_key

aten = torch.ops.aten
Leaving = tuple[Value, Local, Sequence[Step]]  # a parameter, its gradient so far, and the way to its storage


class Tap(NamedTuple):
    """A gradient somewhere on the way to its storage."""

    value: Value
    layout: Layout
    onward: list[Node]  # that take it to the next place, with the rest of its bucket


class BackwardPhase(NamedTuple):
    tasks: list[Task]
    routine: Routine  # from what forward saved and the outputs' gradients, to the gradients of `leaves`
    leaves: list[Value]
    saved: list[Value]
    taps: dict[Value, list[Tap]]


class Backward:
    def __init__(self, forward: Forward, seeds: dict[Value, Value], rows: Rows) -> None:
        """`seeds` has this rank's gradient for each output that got one."""
        known = rows.of_losses if all(map(is_loss, seeds)) else rows.of_outputs
        self._rows = {node: Local(value, None) for node, value in known.items()}  # that a product works on
        self.forward, self.rank, self.solution = forward, forward.rank, forward.solution
        self.tasks: list[Task] = []
        self.taps: dict[Value, list[Tap]] = {}  # of parameters and inputs
        self._tapped: set[Value] = set()
        self._replay = Replay(forward, self.tasks)
        self._buckets = Buckets[Leaving](self.solution)
        self._last_waits: list[Task] = []
        self._users: dict[Value, str] = {}  # the module that a value's reshard is put down to
        # Terms in the same layout are added before they travel, so that Q, K and V cost one all-reduce.
        self._terms: dict[Value, dict[Layout, Local]] = {
            output: {gradient_layout(self.solution.layout(output)): Local(seed, None)} for output, seed in seeds.items()
        }
        padding = Padding(self.solution, seeds, Flags(), may_probe=bool(rows.real or rows.listed))
        for node, strategy in reversed(self.solution.strategies.items()):
            if node.result is padding.probed and node.result in self._terms and (products := padding.after_probe()):
                self._probe(node, products, rows)
            if not self._terms.keys().isdisjoint(node.results):
                self._differentiate(node, strategy)
        for bucket in self._buckets.rest():
            self._reduce(bucket)
        self.tasks += self._last_waits

    def _probe(self, node: Node, products: dict[Node, bool], rows: Rows) -> None:
        """Finds the products' rows from this node's gradient."""
        probed, module, layout = node.result, node.module, self.solution.layout(node.result)
        total = self._total(probed, module)
        self._terms[probed] = {gradient_layout(layout): total}
        counted, with_real = results = [Value(total.value.shape[:2], torch.int64) for _ in range(2)]
        if rows.listed:
            finding, own = Node(probed_list, (total.value, *rows.listed), {}, results, module, packed=True), None
        else:
            real, real_rows = rows.real[as_key(probed.shape[:2])]
            steps = forward_path(replicated(self.solution.mesh), data_layout(layout))
            (own,) = self.rank.transfers.emit([real], [Local(real, None)], [steps], module, self.tasks)
            finding = Node(probed_rows, (total.value, own.value, real_rows), {}, results, module, packed=True)
        self.tasks.append(Task("light", [finding], after(total, own), module))
        for product, needs_real in products.items():
            self._rows[product] = Local(with_real if needs_real else counted, self.tasks[-1])

    def _differentiate(self, node: Node, strategy: Strategy) -> None:
        again, job = self.solution.recomputes(node), self.rank.job(node, strategy)
        values: dict[Value, Any] = {}
        needs = after(rows := self._rows.get(node))
        if rows:
            job, values[rows.value] = job._replace(code=backward_over(rows.value, job.code, node)), rows.value
        if job.usual.kept:
            # Whatever reads its results has been differentiated, and has run all of it again if need be.
            run = self._replay.run(node, strategy, for_saved=True) if again else self.forward.run(node, strategy)
            values, needs = values | run.values, [*needs, run.task]
        for index in job.usual.reads:
            operand = node.operands[index]
            source = self._replay if self.solution.replays(node) or self.rank.regathers(operand) else self.forward
            part = source.fetch(operand, strategy.operands[index], node.module)
            values[job.code.operands[index]] = part.value
            needs += after(part)
        # Others' backward may clip, so it gets the gradient of a rank's own loss, and not its share of the mean.
        fillers, ranks = [], self.rank.callers if strategy.rule.opaque else 1
        for result, seed in zip(node.results, job.code.seeds, strict=True):
            if seed and result in self._terms:
                total = self._scaled(self._total(result, node.module), ranks, node.module)
                values[seed] = total.value
                needs += after(total)
            elif seed and strategy.rule.eager:
                values[seed] = None
            elif seed:
                fillers.append(zeros(seed))

        # Activations' gradients first: the rest of backward waits for those, and not for the weights'.
        flowing = [index for index, gradient in enumerate(job.usual.gradients) if gradient]
        late = [index for index in flowing if node.operands[index] in self.rank.weights]
        stages = (
            [[i for i in flowing if i not in late], late]
            if strategy.rule.heavy and not strategy.rule.eager
            else [flowing]
        )
        remaining, stages = [*fillers, *job.code.backward], [stage for stage in stages if stage]
        for stage in stages:
            gradients = [gradient for index in stage if (gradient := job.code.gradients[index])]
            nodes = needed(remaining, gradients)
            remaining = [step for step in remaining if step not in nodes]
            seconds = (job.work.backward + job.work.exchanging / 2) / len(stages)
            role: Role = "heavy" if strategy.rule.heavy else "light"
            task = Task(role, inline(nodes, values, node.module), needs, node.module, seconds, stage is late)
            task.traffic = list(job.exchanges[1]) * (stage is stages[0])
            parts = in_stages(task, job.usual.departures, job.work.exchanging)
            self.tasks += parts
            task, needs = parts[-1], [part for part in parts if part.role == role]
            for index, gradient in zip(stage, gradients, strict=True):
                term = self._scaled(Local(values[gradient], task), 1 / ranks, node.module)
                self._contribute(node.operands[index], strategy.operands[index], term, node.module)

    def _scaled(self, term: Local, factor: float, module: str) -> Local:
        if factor == 1:
            return term
        node = Node(aten.mul.Tensor, (term.value, factor), {}, [Value.like(term.value)], module)
        self.tasks.append(Task("light", [node], after(term), module, self.solution.prices.passes(0)))
        return Local(node.result, self.tasks[-1])

    def _contribute(self, value: Value, used_as: Layout, term: Local, module: str) -> None:
        if value.node and value.node.op is parameter:  # which has one user, so that this term is all
            steps = backward_path(self.solution.layout(value), used_as)
            # Narrow terms that travel as they are, and are summed wide, give the same sum for half the bytes.
            # That takes a message between each two ranks, which only a host's own links carry as fast as a ring.
            if not (steps and steps[0].kind == "reduce_scatter" and self.solution.prices.is_within_host(steps[0].axes)):
                term = self.rank.transfers.cast(term, as_stored(value).dtype, module, self.tasks)
            if term.value in self._tapped:  # as both operands of a sum get, and each may be added to
                alias = Node(aten.alias.default, (term.value,), {}, [Value.like(term.value)], module)
                self.tasks.append(Task("light", [alias], after(term), module))
                term = Local(alias.result, self.tasks[-1])
            self._tapped.add(term.value)
            if value in self.rank.tables and steps[0].kind == "reduce_scatter":
                start = len(self.tasks)
                self._reduce([(value, term, steps)])
                send_rows_only(self.tasks[start:])
            elif bucket := self._buckets.add((value, term, steps), as_stored(value), steps, term.value.dtype):
                self._reduce(bucket)
            return
        terms, layout = self._terms.setdefault(value, {}), gradient_layout(used_as)
        terms[layout] = self._add(terms[layout], term, value, layout, module) if layout in terms else term
        self._users[value] = self.solution.cause(value, module)

    def _total(self, value: Value, module: str) -> Local:
        target, total = gradient_layout(self.solution.layout(value)), None
        for layout, term in self._terms.pop(value).items():
            steps, cause = path(layout, target), self._users.get(value, module)
            moved = self._move(value, term, steps, cause)
            total = self._add(total, moved, value, target, module) if total else moved
        assert total
        return total

    def _move(self, value: Value, term: Local, steps: Sequence[Step], module: str) -> Local:
        """What is computed from weights alone has its gradient summed as precisely as they do."""
        transfers, is_weight = self.rank.transfers, value in self.rank.weights
        widen = is_weight and self.rank.is_mixed and any("reduce" in step.kind for step in steps)
        wide = Value(value.shape, torch.promote_types(value.dtype, torch.float32)) if widen else value
        term = transfers.cast(term, wide.dtype, module, self.tasks)
        (moved,) = transfers.emit([wide], [term], [steps], module, self.tasks, is_weight)
        return transfers.cast(moved, value.dtype, module, self.tasks)

    def _add(self, a: Local, b: Local, value: Value, layout: Layout, module: str) -> Local:
        nominal = value.bytes * largest_share(layout, self.solution.mesh)
        node = Node(aten.add.Tensor, (a.value, b.value), {}, [Value.like(a.value)], module)
        self.tasks.append(Task("light", [node], after(a, b), module, self.solution.prices.passes(3 * nominal)))
        return Local(node.result, self.tasks[-1])

    def _reduce(self, bucket: list[Leaving]) -> None:
        wholes, terms, paths = zip(*bucket, strict=True)
        module, are_weights = wholes[-1].node.module, self.rank.weights.issuperset(wholes)
        stored, parts = [*map(as_stored, wholes)], list(terms)
        for steps in zip(*paths, strict=True):
            start = len(self.tasks)
            moved = self.rank.transfers.emit(stored, parts, [[step] for step in steps], module, self.tasks, are_weights)
            onward = [node for task in self.tasks[start:] for node in task.nodes]
            for whole, part, step in zip(wholes, parts, steps, strict=True):
                self.taps.setdefault(whole, []).append(Tap(part.value, step.source, onward))
            parts = moved
        for whole, part in zip(wholes, parts, strict=True):
            self.taps.setdefault(whole, []).append(Tap(part.value, gradient_layout(self.solution.layout(whole)), []))
        stays = GRADIENTS not in self.solution.policy.offload.kinds
        if stays and paths[0] and paths[0][-1].kind == "all_reduce":  # holds no memory but the gradient's own
            self._last_waits.append(self.tasks.pop())


def finishing(nodes: Sequence[Node], gradients: Sequence[Value]) -> list[Node]:
    """Optimizers and clipping write into gradients, so no two may share memory."""
    owns = Ownership(nodes, gradients).is_exclusive
    return [Node(aten.contiguous.default if owns(v) else copy, (v,), {}, [Value.like(v)]) for v in gradients]


def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)

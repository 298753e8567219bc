"""The programs that run a model's captures. Captures with equal graphs, as of equal layers, share them."""

import logging
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright.backend.inductor import Fuser
from shardwright.capture import Capture
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.ir import op_name, signature
from shardwright.graph.model import Graph
from shardwright.lowering.program import Program
from shardwright.lowering.sizes import with_symbols
from shardwright.lowering.solution import Solution
from shardwright.ranks.control import digest
from shardwright.ranks.world import World
from shardwright.rules.strategy import Groups
from shardwright.runtime.budget import Budget, Counted
from shardwright.runtime.executable import Executable
from shardwright.runtime.memory import OutOfMemoryError
from shardwright.runtime.pipeline import Pipeline
from shardwright.runtime.solving import follow_together
from shardwright.search.forks import prepare
from shardwright.search.search import Forecast
from shardwright.search.summary import Summary
from shardwright.symbols import Number, Symbols, with_numbers

log = logging.getLogger("shardwright")
KEPT = 64  # graphs, and programs for each
STRIKES = 3  # programs in a row that serve one size alone, after which a graph is lowered without its symbols
RECOMPUTING = (
    "A batch is predicted not to fit in memory under the plan, so every block is recomputed from now on. Plan for the "
    "largest batch to recompute only what it needs."
)


class Built(NamedTuple):
    origin: int  # numbers the programs that the ranks have built together
    executable: Executable | Pipeline
    serves: Callable[[Sequence[Number]], bool]
    fits: bool = True  # or else the model must recompute more before it runs, or refuse


class Programs:
    def __init__(
        self, world: World, rank: int, summary: Summary, groups: Groups, fuser: Fuser | None, budget: Budget
    ) -> None:
        """`world` has the ranks that run a program together, and `rank` is this one's place in the whole mesh."""
        self._rank, self._budget = rank, budget
        self._world, self._summary, self._groups, self._fuser = world, summary, groups, fuser
        self._shelves: dict[Hashable, list[Built]] = {}
        self._strikes = Counter[Hashable]()
        self._origin = self._dropped = 0
        self._refused: dict[int, str] = {}  # by origin, and with the reason until all ranks have been told

    def form(self, capture: Capture) -> tuple[Hashable, int]:
        """What decides a capture's programs, and a digest of it for other ranks to compare."""
        graph, stored = capture.graph, self._summary.parameters
        values = [*graph.sources(), *(result for node in graph.nodes for result in node.results)]
        place = {value: index for index, value in reversed(list(enumerate(values)))}
        calls = [(*signature(node)[1:], *map(place.get, node.operands)) for node in graph.nodes]
        ends = [tuple(map(place.get, some)) for some in (graph.outputs, graph.updates.values(), graph.updated())]
        sources = [(v.shape, v.dtype, v.requires_grad) for v in graph.sources()]
        layouts = [stored[value.name].layout for value in graph.parameters.values()]
        data: Any = (
            *calls,
            *ends,
            *sources,
            *layouts,
            graph.splits_outputs,
            graph.keeps_tokens,
            graph.probes,
            len(capture.symbols.variables),
        )
        data = with_numbers(data, str) if capture.symbols.variables else data
        constants = [tensor.tolist() for tensor in graph.constants.values()]
        operators = tuple(node.op for node in graph.nodes)
        return Form((operators, data)), digest(
            (list(map(op_name, operators)), data, constants, capture.read_by_functions)
        )

    def serving(self, form: Hashable, values: Sequence[Number]) -> list[Built]:
        """The newest first. Asks no other rank."""
        return [built for built in reversed(self._shelves.get(form, [])) if built.serves(values)]

    def is_current(self, origin: int) -> bool:
        return origin > self._dropped and origin not in self._refused

    def recompute_all(self) -> None:
        """With all the model's ranks, and for good, as the next large batch would need a program again.

        If some rank's batch would pass the user's limit even so, all refuse it, and nothing changes.
        """
        reasons, self._refused = self._refused.values(), dict.fromkeys(self._refused, "")
        if refusal := max(self._budget.world.gather(max(reasons, default=""))):
            raise OutOfMemoryError(refusal)
        if self._rank == 0:
            log.log(logging.INFO if self._summary.request.recompute == "frugal" else logging.WARNING, RECOMPUTING)
        self._summary = replace(self._summary, request=replace(self._summary.request, recompute="full"))
        self._shelves, self._dropped = {}, self._origin

    def agree_on(self, capture: Capture, form: Hashable, values: Sequence[Number]) -> Built:
        """With all ranks. A rank's conditions are its own, as its shards are."""
        found = self.serving(form, values)
        shared = set.intersection(*self._world.gather({built.origin for built in found}))
        if built := next((built for built in found if built.origin in shared), None):
            return built
        with no_garbage_collection(touches_tensors=False):
            graph = capture.graph.with_numbers(capture.numbers(values))
            return self.build(capture, form, values, *follow_together(self._world, graph, self._summary))

    @no_garbage_collection()
    def build(
        self,
        capture: Capture,
        form: Hashable,
        values: Sequence[Number],
        solution: Solution,
        forecast: Forecast = Forecast(),  # noqa: B008
    ) -> Built:
        """With all ranks. It serves inputs as much larger than these as the forecast has room for."""
        self._origin, room = self._origin + 1, forecast.room
        built = self._for_all_sizes(capture, form, values, solution, forecast) if values and room >= 1 else None
        if built is None:
            executable = self._world.together(lambda: self._executable(solution, forecast))
            built = Built(self._origin, executable, lambda others: repr(others) == repr(values), room >= 1)
        if forecast.refusal:
            self._refused[built.origin] = forecast.refusal
            return built
        shelf = self._shelves[form] = self._shelves.pop(form, [])[1 - KEPT :]
        shelf.append(built)
        if len(self._shelves) > KEPT:
            del self._shelves[next(iter(self._shelves))]
        return built

    def _for_all_sizes(
        self, capture: Capture, form: Hashable, values: Sequence[Number], solution: Solution, forecast: Forecast
    ) -> Built | None:
        if max(self._world.gather(self._strikes[form])) >= STRIKES:
            return None
        symbols, numbers = capture.symbols.moved(values)
        try:
            with symbols.reasoning():
                graph = self._prepared(capture.graph.with_numbers(numbers))
                executable = self._executable(with_symbols(solution, graph), forecast, symbols)
            fault = "an operator needs it as a plain number" if symbols.fixed() else ""
        except Exception as error:  # PyTorch's own formulas don't all take symbols
            log.debug("Lowering with symbols stopped", exc_info=True)
            fault = f"{type(error).__name__}: {error}".splitlines()[0]
        if not (fault := max(self._world.gather(fault))):
            del self._strikes[form]
            holds, has_room = symbols.test(), _no_larger(capture, values, forecast.room)
            return Built(self._origin, executable, lambda others: holds(others) and has_room(others))
        self._strikes[form] += 1
        if self._strikes[form] == STRIKES and self._world.is_first:
            log.warning("Each new size needs a new program, so pad batches to a few. The cause: %s", fault)
        return None

    def _prepared(self, graph: Graph) -> Graph:
        return prepare(graph, self._summary.as_precedent()).graph

    def _executable(
        self, solution: Solution, forecast: Forecast, symbols: Symbols | None = None
    ) -> Executable | Pipeline:
        if solution.staging:
            return Pipeline(solution, self._rank, self._groups, self._world.device, self._fuser, symbols)
        program = Program(solution, self._rank, self._groups)
        return Counted(program, self._world.device, self._fuser, symbols, budget=self._budget, working=forecast.working)


def _no_larger(capture: Capture, values: Sequence[Number], room: float) -> Callable[[Sequence[Number]], bool]:
    """Whether no input has grown by more than that factor."""
    shapes, numbers = tuple(value.shape for value in capture.graph.inputs.values()), capture.numbers
    most = [room * max(math.prod(shape), 1) for shape in with_numbers(shapes, numbers(values))]
    return lambda others: all(map(operator.le, map(math.prod, with_numbers(shapes, numbers(others))), most))


class Form:
    """A large key that is hashed once."""

    def __init__(self, data: Hashable) -> None:
        self._data, self._hash = data, hash(data)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Form) and other._data is not self._data and other._data == self._data:
            other._data = self._data  # so that the next comparison is quick
        return isinstance(other, Form) and other._data is self._data

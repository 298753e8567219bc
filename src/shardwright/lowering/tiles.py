"""A wide region as one node, which runs a slice of tokens at a time, and in backward makes each slice again.

It saves only its operands. So a block that is recomputed doesn't run it, unless something needs its result.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.backend.codegen import to_function
from shardwright.backend.reuse import reuse_buffers
from shardwright.graph.ir import DEVICE, Node, Routine, Value, needed, signature
from shardwright.layout.layout import REPLICATED, Shape
from shardwright.layout.mesh import coordinates
from shardwright.lowering.accumulation import Additions, Sum
from shardwright.lowering.instructions import Seed, Seeded, Sized, at_sizes, default_generator, run_share
from shardwright.lowering.liveness import is_eager, liveness
from shardwright.lowering.local import LocalCode, local_code
from shardwright.lowering.solution import Solution
from shardwright.offload.heap import trim_heap
from shardwright.ops.statistics import precise
from shardwright.passes.tiling import Region, wide_regions
from shardwright.rules.implementation import WrittenOut
from shardwright.rules.registry import is_random
from shardwright.rules.rule import all_whole
from shardwright.rules.strategy import Choice, Share, Strategy, planned_share, whole_share
from shardwright.symbols import Numbers, as_key, example, symbolic_in, with_numbers

aten = torch.ops.aten
LEAST_TOKENS = 256  # in a slice, so that its arithmetic outweighs reading the weights again
RANDOM = (torch.Tag.nondeterministic_seeded,)


class Member(NamedTuple):
    share: Share
    reads: tuple[int, ...]  # among the region's operands, and then the results so far
    dim: int  # of the tokens, in its result


@dataclass(frozen=True)
class Body:
    """What a rank does with one slice. Those of equal layers are equal."""

    key: Hashable
    members: tuple[Member, ...] = field(compare=False)
    dims: tuple[int | None, ...]  # of the tokens, in each operand
    trained: tuple[bool, ...]
    tiles: int
    place: tuple[int, ...]  # of the rank, among those that draw numbers of their own
    __name__ = "tiled"

    @classmethod
    def of(cls, members: Sequence[Member], *rest: Any) -> "Body":
        steps = [(signature(s.node), s.strategy.rule.name, s.strategy.choices, *more) for s, *more in members]
        return cls(as_key((*steps, members[0].share.mesh.shape, members[0].share.here)), tuple(members), *rest)

    def at(self, numbers: Numbers) -> "Body":
        members = [each._replace(share=at_sizes(each.share, numbers)) for each in self.members]
        return Body.of(members, self.dims, self.trained, self.tiles, self.place)

    @property
    def tags(self) -> tuple[torch.Tag, ...]:
        return RANDOM * any(is_random(member.share.node) for member in self.members)

    def __call__(self, *operands: Tensor) -> Tensor:
        found = list(operands)
        for share, reads, dim in self.members:
            if share.node.op is aten.reshape.default:
                shape = share.result_shapes[0]
                found.append(found[reads[0]].reshape(*shape[:dim], -1, *shape[dim + 1 :]))
            else:
                found += run_share(share, [found[index] for index in reads], DEVICE)
        return found[-1]

    def slices(self) -> Iterator[tuple[int, int]]:
        """Each one's start and length."""
        shape, dim = self.members[-1].share.result_shapes[0], self.members[-1].dim
        step = max(-(-shape[dim] // self.tiles), -(-LEAST_TOKENS * shape[dim] // max(math.prod(shape[:-1]), 1)))
        return ((start, min(step, shape[dim] - start)) for start in range(0, max(shape[dim], 1), max(step, 1)))


class Slice:
    """A body's routines for slices of one length. Both take a Seed and the operands."""

    def __init__(self, body: Body, shapes: Sequence[tuple[Shape, torch.dtype]], length: int) -> None:
        def sliced(shape: Shape, dim: int | None) -> Shape:
            return shape if dim is None else (*shape[:dim], length, *shape[dim + 1 :])

        described, (last, _, dim) = zip(shapes, body.dims, body.trained, strict=True), body.members[-1]
        operands = [Value(sliced(shape, at), dtype, trained) for (shape, dtype), at, trained in described]
        result = Value(sliced(last.result_shapes[0], dim), last.node.result.dtype, last.node.result.requires_grad)
        node = Node(body, operands, {}, [result])
        self.code: LocalCode = local_code(whole_share(node, all_whole(node)))
        code, seed = self.code, Value((0,), torch.uint8, name="seed")
        steps = [
            step.calling(Seeded(step.op, hash((number, *body.place)), True), (seed, *step.args), step.kwargs)
            if RANDOM[0] in getattr(step.op, "tags", ())
            else step
            for number, step in enumerate(dict.fromkeys([*code.forward, *code.backward]))
        ]
        self.forward = reuse_buffers(Routine([seed, *code.operands], needed(steps, code.results), code.results))
        # Backward also takes the result's gradient and a Sum for each operand without tokens. It gives the others'.
        flowing = [(term, at) for term, at in zip(code.gradients, body.dims, strict=True) if term]
        nodes = needed(steps, [term for term, _ in flowing])
        additions, totals = Additions(nodes), []
        for term in (term for term, at in flowing if at is None):
            totals.append(Value(term.shape, precise(term.dtype), name="sum"))
            additions.add(totals[-1], term, fuses=code.gradients.count(term) == 1)
        nodes = [*additions.first, *(each for step in nodes for each in additions.becomes[step])]
        inputs = [seed, *code.operands, *filter(None, code.seeds), *totals]
        self.backward = reuse_buffers(Routine(inputs, nodes, [term for term, at in flowing if at is not None]))
        self.sum_bytes = sum(total.bytes for total in totals if total.dtype != result.dtype)
        self.function: Callable[[bool, torch.device], Any] = functools.cache(
            lambda is_backward, device: to_function(self.backward if is_backward else self.forward, device)
        )


_slice = functools.lru_cache(maxsize=256)(Slice)


class Tiled(Sized):
    """Returns the result or, given its gradient, the operands' gradients. A last None stands for a slice's memory."""

    def __init__(self, body: Body, is_backward: bool) -> None:
        self.body, self.is_backward, self.__name__ = body, is_backward, "tiled_backward" if is_backward else "tiled"
        self.has_symbols = any(symbolic_in(signature(member.share.node)) for member in body.members)

    def at(self, sizes: Any) -> "Tiled":
        return Tiled(self.body.at(sizes.numbers), self.is_backward)

    def __call__(self, key: int | None, operands: Sequence[Tensor], grad: Tensor | None = None) -> list[Tensor | None]:
        body, (last, _, dim), device = self.body, self.body.members[-1], operands[0].device
        shapes, slices = tuple((tuple(x.shape), x.dtype) for x in operands), list(body.slices())
        if grad is None:
            made: list[Any] = [(torch.empty(last.result_shapes[0], dtype=last.node.result.dtype, device=device), dim)]
            types = [last.node.result.dtype]
        else:
            terms = zip(operands, body.dims, _slice(body, shapes, slices[0][1]).code.gradients, strict=True)
            flowing = [(x, at) for x, at, term in terms if term]
            made = [(x.new_empty(x.shape, dtype=precise(x.dtype) if at is None else x.dtype), at) for x, at in flowing]
            types = [x.dtype for x, _ in flowing]
        sums, wholes = [Sum(x) for x, at in made if at is None], [(x, at) for x, at in made if at is not None]
        given = [*zip(operands, body.dims, strict=True), *([] if grad is None else [(grad, dim)])]
        for index, span in enumerate(slices):
            trim_heap()
            seed = None if key is None else Seed(key, default_generator(device), [], index)
            run = _slice(body, shapes, span[1]).function(self.is_backward, device)
            parts = run([seed, *(x if at is None else x.narrow(at, *span) for x, at in given), *sums])
            for whole, at in wholes:
                whole.narrow(at, *span).copy_(parts.pop(0))
        return [*(x.to(dtype) for (x, _), dtype in zip(made, types, strict=True)), None]


def draw_key(*, device: torch.device) -> int:
    """Of the stream that it is run under, so that backward can draw the same numbers. It doesn't wait for a GPU."""
    torch.rand((), device=device)
    return default_generator(device).initial_seed()


vars(draw_key)["tags"] = RANDOM


def is_long_enough(solution: Solution) -> bool:
    """Whether some region has tokens for more than one slice."""
    regions = wide_regions(solution.graph, solution.strategies, solution.mesh)
    return any(math.prod(_share(solution, r.end, 0).result_shapes[0][:-1]) > LEAST_TOKENS for r in regions)


def tiled(solution: Solution, rank: int) -> Solution:
    """For one rank, with the same sources and outputs. The search and the reports go on reading the given graph."""
    if not solution.policy.tiles:
        return solution
    graph, copies, strategies = solution.graph, dict[Value, Value](), dict[Node, Strategy]()
    found = (
        (region, _as_one(solution, region, rank)) for region in wide_regions(graph, solution.strategies, solution.mesh)
    )
    becomes: dict[Node, tuple[Node, Strategy] | None] = {}
    for region, one in found:
        becomes |= dict.fromkeys(region.nodes) | {region.end: one} if one else {}
    for old, planned in solution.strategies.items():
        if not (pair := becomes.get(old, (old, planned))):
            continue
        node, strategy = pair
        if node is not old or not copies.keys().isdisjoint(node.operands):
            results = [Value.like(result, result.name) for result in old.results]
            node = Node(node.op, *node.arguments(lambda x: copies.get(x, x)), results, node.module, node.packed)
            copies.update(zip(old.results, results, strict=True))
        strategies[node] = strategy
    graph = replace(
        graph,
        nodes=[*(node for node in graph.nodes if node not in solution.strategies), *strategies],
        outputs=[copies.get(output, output) for output in graph.outputs],
        updates={name: copies.get(update, update) for name, update in graph.updates.items()},
    )
    return replace(solution, graph=graph, strategies=strategies)


def _share(solution: Solution, node: Node, rank: int) -> Share:
    return planned_share(node, solution.strategies[node], solution.mesh, rank)


def _as_one(solution: Solution, region: Region, rank: int) -> tuple[Node, Strategy] | None:
    """Nothing if a member can't be traced."""
    uses: dict[Hashable, tuple[Value, Any, int | None]] = {}
    reads: dict[Node, list[Hashable]] = {}
    for node, tokens in region.nodes.items():
        reads[node] = []
        for at, (x, layout) in enumerate(zip(node.operands, solution.strategies[node].operands, strict=True)):
            dim = tokens[at].dim if at in tokens else None
            reads[node].append(key := x if x.node in region.nodes else (x, as_key(layout), dim))
            uses |= {} if key is x else {key: (x, layout, dim)}
    places = {key: at for at, key in enumerate([*uses, *(result for node in region.nodes for result in node.results)])}
    operands, layouts, dims = zip(*uses.values(), strict=True)

    def body_of(rank: int) -> Body:
        members = [
            Member(
                _share(solution, node, rank),
                tuple(map(places.__getitem__, reads[node])),
                tokens[len(node.operands)].dim,
            )
            for node, tokens in region.nodes.items()
        ]
        place = tuple(coordinates(solution.mesh, rank)[axis] for axis in region.drawn_apart)
        return Body.of(members, dims, tuple(x.requires_grad for x in operands), solution.policy.tiles, place)

    end, bodies = region.end, {each: body_of(each) for each in {0, rank}}
    usual, node = bodies[0].at(example), Node(bodies[0], operands, {}, [Value.like(end.result)], end.module)
    if any(is_eager(step) for member in usual.members for step in local_code(member.share).forward):
        return None

    def passes(share: Share, parts: Sequence[Value], grad: Value) -> WrittenOut:
        body, first = bodies[rank if any(share.here) else 0], replace(share, here=coordinates(share.mesh, 0))
        shapes = zip(with_numbers(tuple(first.operand_shapes), example), (x.dtype for x in operands), strict=True)
        one = _slice(usual, tuple(shapes), next(usual.slices())[1])
        rooms = [
            Value((max(liveness(routine.nodes, routine.outputs)[0], default=0) + more,), torch.uint8, name="slice")
            for routine, more in ((one.forward, 0), (one.backward, one.sum_bytes))
        ]
        key, result = Value((0,), torch.uint8, name="key") if body.tags else None, Value.like(grad)
        gradients = [term and Value.like(part) for part, term in zip(parts, one.code.gradients, strict=True)]
        nodes = [
            *([Node(draw_key, (), {"device": DEVICE}, [key])] if key else []),
            Node(Tiled(body, False), (key, tuple(parts)), {}, [result, rooms[0]], packed=True),
            Node(Tiled(body, True), (key, tuple(parts), grad), {}, [*filter(None, gradients), rooms[1]], packed=True),
        ]
        return WrittenOut(nodes, result, gradients, remaking=0.0)

    # Its members' time, as arithmetic. Backward is priced at up to 2.5 times that, which covers the replay.
    seconds = sum(solution.prices.work(member.share).forward for member in usual.members)
    narrowest = min((x.dtype.itemsize for x in operands if x.dtype.is_floating_point), default=4)
    rule = all_whole(node).but(name="tiled", flops=seconds * solution.prices.device.rate(narrowest))
    choices: tuple[Choice, ...] = tuple(REPLICATED for _ in solution.mesh.shape)
    return node, Strategy(rule.implemented(backward=passes), choices, layouts, solution.strategies[end].results)

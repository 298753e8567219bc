"""What a rank's program calls besides PyTorch's operators."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwright import torch_private
from shardwright.comm.buckets import reduce_bucket, route_bucket, scatter_and_widen
from shardwright.comm.group import Group
from shardwright.comm.pending import CollectiveKind, Pending
from shardwright.comm.routes import Route
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Op, op_name, signature
from shardwright.layout.layout import Shape
from shardwright.layout.reshard import Step
from shardwright.offload.copies import Box, boxing
from shardwright.ops.isolation import Isolated
from shardwright.ops.stand_ins import StandIns, with_added
from shardwright.ops.written import Written
from shardwright.rules.registry import rules_for
from shardwright.rules.strategy import Share, Strategy
from shardwright.symbols import Numbers, example, symbolic_in, with_numbers

CHANGED_IN_PLACE = (
    "A parameter, input or output that backward needs was changed in place after forward. "
    "Step the optimizer after backward, and clone an output before changing it."
)


class Sized:
    """An instruction that holds sizes."""

    has_symbols: bool
    __name__: str

    def at(self, sizes: Any) -> Op:
        """The same, with the numbers that a table of sizes has for its symbols."""
        raise NotImplementedError


class Start(Sized):
    """Start a collective. Only `wait` accepts what it returns."""

    def __init__(
        self,
        kind: CollectiveKind,
        group: Group,
        moves: tuple[tuple[Shape, Step], ...],
        route: Callable[[Shape, Step], Route],
        module: str,
        for_weights: bool,
        dtype: torch.dtype,
    ) -> None:
        """`moves` has each tensor's whole shape and step. An all-reduce needs none. `dtype` is that of the results."""
        self.kind, self.group, self.moves, self.module, self.for_weights = kind, group, moves, module, for_weights
        self.in_place, self._route, self._dtype = False, route, dtype
        self.__name__, self.has_symbols = f"start_{kind}", bool(symbolic_in(moves))

    def at(self, sizes: Any) -> "Start":
        moves = with_numbers(self.moves, sizes.numbers)
        return Start(self.kind, self.group, moves, self._route, self.module, self.for_weights, self._dtype)

    @functools.cached_property
    def routes(self) -> list[Route]:
        """They have an entry for each peer, so planning does without them."""
        return [self._route(*move) for move in self.moves]

    def __call__(self, *tensors: Tensor) -> Pending[list[Tensor]]:
        if self.kind == "all_reduce":
            return reduce_bucket(self.group, tensors, owned=self.in_place, lasting=self.for_weights, module=self.module)
        if self.kind == "reduce_scatter" and all(x.dtype != self._dtype for x in tensors):
            return scatter_and_widen(self.group, tensors, self.routes, self._dtype, self.module)
        return route_bucket(self.kind, self.group, tensors, self.routes, self.module, self._dtype)


class Seed(NamedTuple):
    """One call's source of randomness. It is the same on all ranks."""

    number: int
    generator: torch.Generator  # the device's default one
    drawn: list[int]  # gets a key once any numbers have been drawn
    micro_batch: int = 0  # that is being run

    @contextlib.contextmanager
    def stream(self, key: int) -> Iterator[None]:
        """Random numbers that depend only on the call and the key. The user's own stream is left as it was."""
        state = self.generator.get_state()
        self.generator.manual_seed(hash((self.number, key)) % 2**63)
        fresh = None if self.drawn else self.generator.get_state()
        try:
            yield
            if fresh is not None and not torch.equal(fresh, self.generator.get_state()):
                self.drawn.append(key)
        finally:
            self.generator.set_state(state)


def default_generator(device: torch.device) -> torch.Generator:
    """The one that dropout would use."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class Seeded(Sized):
    """A random operator. Ranks with equal keys draw the same numbers, and so does a recomputation."""

    def __init__(self, op: Op, key: int, by_micro_batch: bool = False) -> None:
        self.op, self.key, self.by_micro_batch, self.__name__ = op, key, by_micro_batch, op_name(op)
        self.has_symbols = isinstance(op, Sized) and op.has_symbols

    def at(self, sizes: Any) -> "Seeded":
        return Seeded(sizes.instruction(self.op), self.key, self.by_micro_batch)

    def __call__(self, seed: Seed, *args: Any, **kwargs: Any) -> Any:
        with seed.stream(self.key + seed.micro_batch * self.by_micro_batch):
            return self.op(*args, **kwargs)


def rows_of_micro_batch(seed: Seed, x: Tensor, dim: int, step: int, length: int) -> Tensor:
    return x.narrow(dim, seed.micro_batch * step, length)


class Tape(NamedTuple):
    """Leaves and places in autograd's graph, so that it holds only what the implementation saves."""

    results: list[GradientEdge | None]
    operands: list[tuple[Tensor | GradientEdge, Callable[[], Tensor]]]  # each with a maker of its zero gradient
    saved: Sequence[Box] = ()  # if it was asked to keep that in boxes


class Pullback:
    """A Written function's tape."""

    def __init__(self, written: Written, saved: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self._backward, self.saved, self._wanted = written.backward, saved, wanted
        self._versions = torch_private.versions(saved)

    def __call__(self, grad: Tensor) -> list[Tensor]:
        if torch_private.versions(self.saved) != self._versions:
            raise ShardwrightError(CHANGED_IN_PLACE)
        return list(itertools.compress(self._backward(grad, *self.saved), self._wanted))


class _Unheld(torch.autograd.Function):
    """A tensor that needs a gradient and is no leaf, since the graph would keep a leaf alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class Eager(Sized):
    """Run a share under autograd. Returns the results, and then the tape that `differentiate` needs."""

    def __init__(self, share: Share) -> None:
        self.share, self.implementation, self.__name__ = (
            share,
            share.strategy.rule.implementation,
            op_name(share.node.op),
        )
        self.has_symbols, self._wanted = _has_symbols(share), [x.requires_grad for x in share.node.operands]

    def at(self, sizes: Any) -> "Eager":
        return Eager(at_sizes(self.share, sizes.numbers))

    def __call__(self, *tensors: Tensor, device: torch.device, in_boxes: bool = False) -> list[Any]:
        node, chooses = self.share.node, self.implementation.chooses
        if chooses and not (in_boxes or torch.is_grad_enabled() or torch_private.has_saved_tensor_hooks()):
            args, kwargs = (tensors, node.kwargs) if node.args == tuple(node.operands) else node.arguments_with(tensors)
            if type(written := chooses(self.share, *args, **kwargs)) is Written:
                result, *saved = written.forward(*args)
                return [result, Pullback(written, saved * node.result.requires_grad, self._wanted)]
        if self.share.strategy.rule.opaque and type(node.op) is not Isolated:
            tensors = tuple(x.contiguous() for x in tensors)
        # A mask stays the object that it is, by which attention finds the host's copy of it.
        operands = [
            x.detach().requires_grad_(v.requires_grad) if v.requires_grad or x.requires_grad else x
            for x, v in zip(tensors, node.operands, strict=True)
        ]
        if torch.is_inference_mode_enabled() or not any(value.requires_grad for value in node.results):
            with torch.no_grad():
                return [*(x.detach() for x in run_share(self.share, operands, device)), Tape([], [])]
        with torch.enable_grad(), boxing() if in_boxes else contextlib.nullcontext(()) as boxes:
            for index, x in enumerate(operands):
                if x.requires_grad and (in_boxes or not self.implementation.saves.operand(index)):
                    operands[index] = _Unheld.apply(x.new_empty(0).requires_grad_(), x.detach())
                    StandIns(operands[index]) if self.share.strategy.rule.opaque else None
            starts = [(x if x.is_leaf else get_gradient_edge(x), _zeros_like(x)) for x in operands if x.requires_grad]
            results = run_share(self.share, operands, device)
            wanted = [x for x, value in zip(results, node.results, strict=True) if value.requires_grad]
            ends = [get_gradient_edge(x) if x.requires_grad else None for x in wanted]
        return [*(x.detach() for x in results), Tape(ends, starts, boxes)]


def _zeros_like(x: Tensor) -> Callable[[], Tensor]:
    return functools.partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)


def _has_symbols(share: Share) -> bool:
    return bool(symbolic_in(signature(share.node)))


def at_example(share: Share) -> Share:
    """To price."""
    return at_sizes(share, example) if _has_symbols(share) else share


def at_sizes(share: Share, numbers: Numbers) -> Share:
    node, old = share.node.with_numbers(numbers), share.strategy
    rule = next((rule for rule in rules_for(node) if rule.name == old.rule.name), old.rule)  # a tiled node has its own
    strategy = Strategy(rule, *with_numbers((old.choices, old.operands, old.results), numbers))
    return replace(share, node=node, strategy=strategy)


def differentiate(tape: Tape | Pullback, *grads: Any) -> Sequence[Tensor]:
    if isinstance(tape, Pullback):
        return tape(*grads)
    pairs = [(result, grad) for result, grad in zip(tape.results, grads, strict=True) if result and grad is not None]
    if not pairs:
        return [zeros() for _, zeros in tape.operands]
    results, seeds = zip(*pairs, strict=True)
    found = torch_private.gradients_of(results, seeds, tuple([start for start, _ in tape.operands]))
    return [_with_written(grad, *operand) for grad, operand in zip(found, tape.operands, strict=True)]


def _with_written(grad: Tensor | None, start: Tensor | GradientEdge, zeros: Callable[[], Tensor]) -> Tensor:
    """Others' backward may add to a weight's `grad` by itself."""
    grad = zeros() if grad is None else grad.to_dense()
    if isinstance(start, GradientEdge):
        return with_added(start.node, grad)
    if start.grad is not None:
        grad, start.grad = grad + start.grad, None
    return grad


def run_share(share: Share, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    node, forward = share.node, share.strategy.rule.implementation.forward
    args, kwargs = node.arguments_with(operands)
    if kwargs.get("device"):
        kwargs["device"] = device
    returned = forward(share, *args, **kwargs) if forward else node.op(*args, **kwargs)
    return list(returned) if node.packed else [returned]

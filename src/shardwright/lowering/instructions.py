"""What a rank's program calls besides PyTorch's operators."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.comm.buckets import reduce_bucket, route_bucket
from shardwright.comm.group import Group
from shardwright.comm.pending import CollectiveKind, Pending
from shardwright.comm.routes import Route
from shardwright.graph.ir import Op, op_name
from shardwright.layout.layout import Shape
from shardwright.layout.reshard import Step
from shardwright.rules.strategy import Share


class Start:
    """Start a collective. Only `wait` accepts what it returns."""

    def __init__(
        self,
        kind: CollectiveKind,
        group: Group,
        moves: tuple[tuple[Shape, Step], ...],
        route: Callable[[Shape, Step], Route],
        module: str,
        for_weights: bool,
    ) -> None:
        """`moves` has each tensor's whole shape and step. An all-reduce needs none."""
        self.kind, self.group, self.moves, self.module, self.for_weights = kind, group, moves, module, for_weights
        self.in_place, self._route = False, route
        self.__name__ = f"start_{kind}"

    @functools.cached_property
    def routes(self) -> list[Route]:
        """They have an entry for each peer, so planning does without them."""
        return [self._route(*move) for move in self.moves]

    def __call__(self, *tensors: Tensor) -> Pending[list[Tensor]]:
        if self.kind == "all_reduce":
            return reduce_bucket(self.group, tensors, owned=self.in_place, lasting=self.for_weights, module=self.module)
        return route_bucket(self.kind, self.group, tensors, self.routes, self.module)


class Seed(NamedTuple):
    """One call's source of randomness. It is the same on all ranks."""

    number: int
    generator: torch.Generator  # the device's default one

    @contextlib.contextmanager
    def stream(self, key: int) -> Iterator[None]:
        """Random numbers that depend only on the call and the key. The user's own stream is left as it was."""
        state = self.generator.get_state()
        self.generator.manual_seed(hash((self.number, key)) % 2**63)
        try:
            yield
        finally:
            self.generator.set_state(state)


class Seeded:
    """A random operator. Ranks with equal keys draw the same numbers, and so does a recomputation."""

    def __init__(self, op: Op, key: int) -> None:
        self.op, self.key, self.__name__ = op, key, op_name(op)

    def __call__(self, seed: Seed, *args: Any, **kwargs: Any) -> Any:
        with seed.stream(self.key):
            return self.op(*args, **kwargs)


class Tape(NamedTuple):
    results: list[Tensor]
    leaves: list[Tensor]


class Eager:
    """Run a share under autograd. Returns the results, and then the tape that `differentiate` needs."""

    def __init__(self, share: Share) -> None:
        self.share, self.__name__ = share, op_name(share.node.op)

    def __call__(self, *tensors: Tensor, device: torch.device) -> list[Any]:
        node = self.share.node
        if self.share.strategy.rule.opaque:
            tensors = tuple(x.contiguous() for x in tensors)
        operands = [x.detach().requires_grad_(v.requires_grad) for x, v in zip(tensors, node.operands, strict=True)]
        with torch.set_grad_enabled(any(value.requires_grad for value in node.results)):
            results = run_share(self.share, operands, device)
        differentiable = [x for x, value in zip(results, node.results, strict=True) if value.requires_grad]
        return [*(x.detach() for x in results), Tape(differentiable, [x for x in operands if x.requires_grad])]


def differentiate(tape: Tape, *grads: Tensor) -> Sequence[Tensor]:
    pairs = [(result, grad) for result, grad in zip(tape.results, grads, strict=True) if result.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in tape.leaves]
    results, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(results, tape.leaves, seeds, retain_graph=True, materialize_grads=True)
    return [grad.to_dense() for grad in found]


def run_share(share: Share, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    node, local, remaining = share.node, share.strategy.rule.local, iter(operands)
    args, kwargs = node.arguments(lambda _: next(remaining))
    if kwargs.get("device"):
        kwargs["device"] = device
    returned = local(share, *args, **kwargs) if local else node.op(*args, **kwargs)
    return list(returned) if node.packed else [returned]

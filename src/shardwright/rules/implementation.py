"""How a rank runs its share of an operator: its forward, its backward, and what the one saves for the other."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardwright.comm.pending import Traffic
from shardwright.graph.ir import Node, Op, Value

if TYPE_CHECKING:
    from shardwright.rules.strategy import Share

Exchanges = tuple[Sequence[Traffic], Sequence[Traffic]]  # in forward and in backward


class Saves(NamedTuple):
    """By default, all that it reads and returns."""

    operands: Collection[int] | None = None
    results: Collection[int] | None = None
    more: Callable[["Share"], int] = lambda share: 0  # bytes

    def operand(self, index: int) -> bool:
        return self.operands is None or index in self.operands

    def result(self, index: int) -> bool:
        return self.results is None or index in self.results


class WrittenOut(NamedTuple):
    """Forward and backward in steps, as a trace would give them."""

    nodes: list[Node]
    result: Value
    gradients: list[Value | None]  # the operands'
    departures: Collection[Op] = ()  # the steps that leave a transfer in flight, so that other work may follow them
    remaking: float = 1.0  # the share of forward that yields what it saves, which is all that is recomputed


# "traced":   PyTorch's own formulas, recorded once. What can't be traced runs under autograd.
# "autograd": on each step, for code that reads data, chooses kernels by device or communicates.
# "opaque":   likewise, for others' code. It may draw numbers, clip gradients, and count on contiguous operands.
# A function writes it out, and forward's steps with it, from the local operands and the result's gradient.
Backward = Literal["traced", "autograd", "opaque"] | Callable[["Share", Sequence[Value], Value], WrittenOut]


class Implementation(NamedTuple):
    forward: Callable[..., Any] | None = None  # of the Share and the local arguments. By default, the operator itself
    backward: Backward = "traced"
    saves: Saves = Saves()  # under autograd. Steps that are traced or written out show it by what they read
    exchanges: Callable[["Share"], Exchanges] | None = None  # the collectives that it starts
    pipelined: bool = False  # whether they run under its own arithmetic
    # Called as `forward` is, it gives a function of the positional operands. A Written one spares autograd's tape.
    chooses: Callable[..., Callable[..., Any]] | None = None
    deferred: Collection[int] = ()  # the results that are made only if they are read, and take no memory until then
    read_on_host: Collection[int] = ()  # the operands that it takes `on_host`, which a step does as it begins
    owns_gradients: bool = False  # autograd gives new tensors, which nothing else keeps

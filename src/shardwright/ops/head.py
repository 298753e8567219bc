"""A model's head and its cross-entropy as one operation, over classes that may be split between ranks.

The loss is a sum, so its gradients are known up to a factor as soon as a chunk of rows has its logits. They are worked
out there and then, and no chunk is kept or made twice. Rows whose label is ignored are left out.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.comm.group import Group
from shardwright.ops.cross_entropy import exp_, pieces, place_of
from shardwright.ops.deferred import Deferred
from shardwright.ops.host import on_host, places
from shardwright.ops.statistics import largest, precise

LEAST_ROWS = 512  # in a chunk, so that its arithmetic outweighs reading the weight again
STATISTICS = 3  # that ranks exchange for a row: its largest logit, its sum of exponentials and its target's logit
CACHE_LINE = 128  # bytes, on a GPU; two of a CPU's
Step = tuple[Callable[..., Tensor], tuple[Any, ...]]  # an elementwise operator, and its other arguments
Chunk = tuple[Tensor, Tensor]  # rows, and the gradient of their products


def chunk_lengths(rows: int, width: int) -> list[int]:
    count = -(-rows // max(LEAST_ROWS, width // 2))
    return [(rows + index) // count for index in reversed(range(count))]


def in_spaced_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, into rows that start an odd number of cache lines apart.

    So they are aligned for any vocabulary, and one that is a power of two doesn't put them all in one set of the cache.
    """
    line = CACHE_LINE // x.dtype.itemsize
    lines = -(-len(weight) // line) | 1
    products = x.new_empty(len(x), lines * line)[:, : len(weight)]
    return torch.mm(x, weight.T, out=products) if bias is None else torch.addmm(bias, x, weight.T, out=products)


def finished(steps: Sequence[Step], products: Tensor) -> Tensor:
    return functools.reduce(lambda x, step: step[0](x, *step[1]), steps, products)


def logits_of(steps: Sequence[Step], *operands: Tensor) -> Tensor:
    return finished(steps, F.linear(*operands)).contiguous()


class Head(NamedTuple):
    steps: tuple[Step, ...]  # from the product to the logits, such as a cap
    dtype: torch.dtype  # of the logits
    ignored: int
    mine: range
    classes: int
    group: Group

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the rows' losses in at least float32, on every rank of the group, and this rank's logits."""
        return _HeadLoss.apply(x, weight, bias, target, self)

    def pulled_back(self, products: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
        """The products' gradient, given a function that writes over the logits with theirs."""
        if not self.steps:
            return gradient(products)
        with torch.enable_grad():
            logits = finished(self.steps, products := products.detach().requires_grad_())
        return torch.autograd.grad(logits, products, gradient(logits.detach().clone()))[0]


@dataclass
class _Habit:
    reads: bool = False  # whether the last logits were read. Then the next are made at once, which spares a product


@functools.cache
def _habit_of(shape: torch.Size, trains: bool) -> _Habit:
    return _Habit()


class _Logits:
    """Makes them from the operands as they were, whatever an optimizer has done since."""

    def __init__(self, head: Head, habit: _Habit, products: Tensor | None, *operands: Tensor | None) -> None:
        self._head, self._habit, self._products, self._was_read = head, habit, products, False
        self._operands: list[Any] = [torch_private.snapshot(x) for x in operands if x is not None and products is None]

    def __call__(self) -> Tensor:
        self._was_read = True
        steps, products = self._head.steps, self._products
        return logits_of(steps, *self._operands) if products is None else finished(steps, products).contiguous()

    def share_weights(self, other: "_Logits") -> None:
        if self._operands and other._operands:
            self._operands[1:] = other._operands[1:]

    def __del__(self) -> None:
        self._habit.reads = self._was_read


def share_weights(logits: Deferred, other: Deferred) -> None:
    """Of two micro-batches of a call, each of which may have gathered or cast them for itself."""
    if isinstance(logits.maker, _Logits) and isinstance(other.maker, _Logits):
        logits.maker.share_weights(other.maker)


class _Sweep:
    """One way through the counted rows. A chunk that has none still takes part in its exchange."""

    def __init__(self, head: Head, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
        self._head, self._weight, self._bias = head, weight, bias
        self._x, self._target = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1, 1)
        self._counted = places(on_host(target)[0] != head.ignored, x.device)
        self.total = x.new_zeros((), dtype=precise(head.dtype))

    def chunks(self, products: Tensor | None, trains: bool) -> Iterator[Chunk]:
        head, lengths = self._head, chunk_lengths(*self._x.shape)
        for end, length in zip(itertools.accumulate(lengths), lengths, strict=True):
            rows = self._counted[end - length : end]
            if products is None:
                chunk = in_spaced_rows(self._x.index_select(0, rows), self._weight, self._bias)
            else:
                chunk = products.flatten(0, -2).index_select(0, rows)
            count = functools.partial(self._count, target=self._target[rows], length=length)
            chunk = head.pulled_back(chunk, count) if trains else count(finished(head.steps, chunk))
            if trains and len(rows):
                yield rows, chunk
            del chunk

    def _count(self, logits: Tensor, target: Tensor, length: int) -> Tensor:
        """Adds the rows' losses to the total, and writes their gradient over the logits."""
        head, dtype = self._head, self.total.dtype
        own = logits.new_zeros(STATISTICS, length, 1, dtype=dtype)
        (top, sums, picked), (here, index) = own[:, : len(target)], place_of(target, head.mine, head.classes)
        if head.mine:
            picked.copy_(torch.where(here, logits.gather(1, index), 0))
        for rows in pieces(logits):
            piece = logits[rows].to(dtype)
            torch.clamp(largest(piece, 1), min=torch.finfo(dtype).min, out=top[rows])
            torch.sum(exp_(piece.sub_(top[rows])), 1, keepdim=True, out=sums[rows])
            if logits.dtype != dtype:
                logits[rows] = piece
        everyones = collectives.all_gather(head.group, own[None], 0, [1] * head.group.size).wait()
        tops, all_sums, all_picked = everyones[:, :, : len(target)].unbind(1)
        highest = tops.amax(0)
        whole = (all_sums * (tops - highest).exp()).sum(0)
        losses = whole.log() + (highest - all_picked.sum(0))
        self.total += losses.sum()
        logits.mul_((top - highest).exp() / whole)
        if head.mine:  # a probability near 1, less 1, would cancel
            logits.scatter_(1, index, torch.where(here, torch.expm1(-losses).to(logits.dtype), logits.gather(1, index)))
        return logits


class _Sums:
    """The gradients of `x`, the weight and the bias. Chunks are added up in at least float32."""

    def __init__(self, needs: tuple[bool, ...]) -> None:
        self._needs, self.terms = needs, dict[int, Tensor]()

    def add(self, chunks: Iterable[Chunk], x: Tensor, weight: Tensor) -> None:
        flat, dtype, terms = x.flatten(0, -2), precise(x.dtype), self.terms
        for rows, chunk in chunks:
            if self._needs[0]:
                terms[0] = terms[0] if 0 in terms else x.new_zeros(x.shape)
                terms[0].view(flat.shape).index_add_(0, rows, chunk @ weight)
            if self._needs[1] and 1 in terms and x.dtype == dtype:
                torch.addmm(terms[1], chunk.T, flat.index_select(0, rows), out=terms[1])
            elif self._needs[1]:
                self._add(1, chunk.T @ flat.index_select(0, rows))
            if self._needs[2]:
                self._add(2, chunk.sum(0, dtype=dtype))
            del chunk  # before the next is made

    def _add(self, index: int, term: Tensor) -> None:
        earlier = self.terms.get(index)
        self.terms[index] = term if earlier is None else earlier.to(precise(term.dtype)).add_(term)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, head: Head) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias, target)
        needs, sweep = ctx.needs_input_grad[:3], _Sweep(head, x, weight, bias, target)
        habit, sums = _habit_of(weight.shape, any(needs)), _Sums(needs)
        products = F.linear(x, weight, bias) if habit.reads else None
        chunks = sweep.chunks(products, any(needs))
        if products is None:  # or else the logits may get a gradient too, and the two share their products
            sums.add(chunks, x, weight)
        ctx.head, ctx.work, ctx.products = head, (sums, list(chunks)), products if head.steps else None
        logits = _Logits(head, habit, products, x, weight, bias)
        return sweep.total, Deferred((*target.shape, len(weight)), head.dtype, x.device, logits)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor | None, of_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, bias, target), head = ctx.saved_tensors, ctx.head
        sums, chunks = _Sums(ctx.needs_input_grad[:3]), iter(list[Chunk]())
        if of_total is not None:  # which uses the work up, so that a second backward does it again
            sums, made = ctx.work or (sums, _Sweep(head, x, weight, bias, target).chunks(None, True))
            factor = of_total.reshape(1)  # a GPU would round one without dimensions to the terms' type
            ctx.work, chunks = None, ((rows, chunk.mul_(factor)) for rows, chunk in made)
            for term in sums.terms.values():
                term.mul_(factor)
        if of_logits is not None:
            if head.steps:
                products = F.linear(x, weight, bias) if ctx.products is None else ctx.products
                of_logits = head.pulled_back(products, lambda logits, given=of_logits: given)
            whole = of_logits.flatten(0, -2)
            for number, (rows, chunk) in enumerate(chunks):
                whole = (whole if number else whole.clone()).index_add_(0, rows, chunk)
            chunks = iter([(torch.arange(len(whole), device=x.device), whole)])
        sums.add(chunks, x, weight)
        return *map(sums.terms.get, range(3)), None, None

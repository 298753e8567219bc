"""Losses, as a loss for each element and then a sum or a mean over the whole batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.comm.pending import Traffic, all_reduce_traffic
from shardwright.graph.ir import Node, Op, parameters
from shardwright.graph.tracer import leaf
from shardwright.ops import statistics
from shardwright.ops.cross_entropy import split_cross_entropy
from shardwright.ops.head import STATISTICS, Head, Step, chunk_lengths
from shardwright.rules.implementation import Exchanges, Saves
from shardwright.rules.products import rows
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Rule, dim_names, elementwise, from_labels, labelled
from shardwright.rules.strategy import Share

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)


def _reduce(losses: Tensor, reduction: int, count: Tensor | None = None) -> Tensor:
    if reduction == MEAN:
        total = statistics.precise(losses.dtype)
        return losses.mean() if count is None else (losses.sum(dtype=total) / count).to(losses.dtype)
    return losses.sum() if reduction == SUM else losses


def _reduced_apart(op: Op) -> Op:
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        defaults = {name: default for name, (_, default) in parameters(op).items()}
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if given["reduction"] == NONE:
            return NotImplemented
        return _reduce(op(*(given | {"reduction": NONE}).values()), given["reduction"])

    return rewritten


ELEMENTWISE = (
    *(aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.soft_margin_loss),
    *(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits),
)
for _loss in ELEMENTWISE:
    rule(_loss.default)(elementwise)
for _loss in (*ELEMENTWISE, aten.multi_margin_loss, aten.multilabel_margin_loss):
    rewrite(_loss.default)(_reduced_apart(_loss.default))


@rule(aten.multi_margin_loss.default, aten.multilabel_margin_loss.default)
def margin_loss(node: Node) -> Rule | list[Rule]:
    if node["self"].ndim != 2:
        return []
    flag_bytes = node.result.dtype.itemsize * (node["target"].ndim == 2)  # whether each class is a target
    saves = Saves(None, (), lambda share: math.prod(share.operand_shapes[0]) * flag_bytes)
    operands: list[list[str | None]] = [["rows", None], ["rows", None][: node["target"].ndim], [None]]
    return from_labels(node, operands[: len(node.operands)], ["rows"]).implemented(backward="autograd", saves=saves)


@leaf(like=lambda logits, target, ignored: logits.new_empty(target.shape, dtype=statistics.precise(logits.dtype)))
def cross_entropy(logits: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Each row's loss in at least float32, with the classes last."""
    raise AssertionError("the rule has its own local function")


@rule(cross_entropy)
def cross_entropy_rule(node: Node) -> Rule:
    logits, leading = node.operands[0], dim_names(node.result.ndim)

    def local(share: Share, local_logits: Tensor, target: Tensor, ignored: int) -> Tensor:
        classes = share.indices("classes", logits.shape[-1])
        return split_cross_entropy(local_logits, target, ignored, classes, logits.shape[-1], share.group("classes"))

    def exchanges(share: Share) -> Exchanges:
        row_bytes = math.prod(share.result_shapes[0]) * statistics.precise(logits.dtype).itemsize
        return [all_reduce_traffic(share.group("classes"), count * row_bytes) for count in (1, 2)], []

    def saved_bytes(share: Share) -> int:
        """For each row: its maximum and two sums, the target's index, and two flags."""
        return math.prod(share.result_shapes[0]) * (3 * node.result.dtype.itemsize + torch.int64.itemsize + 2)

    classes = frozenset({"classes"})
    factors = from_labels(node, [[*leading, "classes"], leading], leading)
    factors = factors.but(roles={"classes": "classes"}, contiguous=classes, combined=classes)
    return factors.implemented(local, "autograd", saves=Saves([0], (), saved_bytes), exchanges=exchanges)


def head_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int, steps: tuple[Step, ...]
) -> tuple[Tensor, Tensor]:
    """The sum of the rows' cross-entropies, and the logits that it is taken from."""
    raise AssertionError("the rule has its own local function")


@rule(head_loss)
def head_loss_rule(node: Node) -> Rule:
    (x, weight, *biases, target), (total, logits) = node.operands, node.results
    leading, classes = rows(target.ndim), frozenset({"n"})

    def local(share: Share, x: Tensor, part: Tensor, bias: Any, target: Tensor, ignored: int, steps: Any) -> Any:
        mine = share.indices("n", weight.shape[0])
        return Head(steps, logits.dtype, ignored, mine, weight.shape[0], share.group("n"))(x, part, bias, target)

    def lengths(share: Share) -> list[int]:
        return chunk_lengths(math.prod(share.operand_shapes[-1]), x.shape[-1])

    def exchanges(share: Share) -> Exchanges:
        group = share.group("n")
        row_bytes = STATISTICS * total.dtype.itemsize * (group.size - 1)
        return [Traffic("all_gather", group, length * row_bytes) for length in lengths(share)], []

    def working_bytes(share: Share) -> int:
        """A chunk, once more for each step, and a wider sum than the weight's gradient is."""
        (own, width), chunks = share.operand_shapes[1], lengths(share)
        is_wider = weight.requires_grad and weight.dtype != total.dtype and len(chunks) > 1
        chunk = max(chunks, default=0) * own * logits.dtype.itemsize * (1 + len(node["steps"]))
        return chunk + is_wider * own * width * total.dtype.itemsize

    labels: list[Sequence[str | None]] = [[*leading, None], ["n", None], *[("n",)] * len(biases), leading]
    return Rule(
        list(map(labelled, node.operands, labels)),
        [(), labelled(logits, [*leading, "n"])],
        flops=2 * math.prod(x.shape) * weight.shape[0],
        roles={"n": "classes"},
        contiguous=classes,
        combined=classes,
    ).implemented(
        local,
        "autograd",
        saves=Saves(None, (), working_bytes),
        exchanges=exchanges,
        deferred=[1],
        read_on_host=[len(node.operands) - 1],
        owns_gradients=True,
    )


def _classes_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1) if x.ndim > 2 else x


def _weighted(losses: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """The losses times their classes' weights, and what a mean divides by."""
    counted = target != ignored
    if weight is None:
        return losses, counted.sum()
    weights = weight[target.masked_fill(~counted, 0)] * counted
    return losses * weights, weights.sum()


@rewrite(aten.nll_loss_nd, aten.nll_loss.default, aten.nll_loss2d.default)
def nll_loss(x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, ignored: int = -100) -> Tensor:
    skipped = target == ignored
    picked = _classes_last(x).gather(-1, target.long().masked_fill(skipped, 0).unsqueeze(-1)).squeeze(-1)
    losses, count = _weighted(-picked.masked_fill(skipped, 0), target, weight, ignored)
    return _reduce(losses, reduction, count)


@rewrite(aten.cross_entropy_loss)
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = MEAN, ignored: int = -100, smoothing: float = 0.0
) -> Tensor:
    logits, soft = _classes_last(x), target.shape == x.shape
    if soft or smoothing:
        surprise = -logits.log_softmax(-1) if weight is None else -logits.log_softmax(-1) * weight
    if soft:
        probabilities = _classes_last(target) * (1 - smoothing) + smoothing / logits.shape[-1]
        return _reduce((surprise * probabilities).sum(-1), reduction)
    target = target.long().reshape(logits.shape[:-1])
    losses, count = _weighted(cross_entropy(logits, target, ignored).to(x.dtype), target, weight, ignored)
    if smoothing:
        losses = losses * (1 - smoothing) + surprise.mean(-1).masked_fill(target == ignored, 0) * smoothing
    return _reduce(losses, reduction, count)


@torch.library.custom_op("shardwright::ctc_losses", mutates_args=())
def ctc_losses(x: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int, finite: bool) -> Tensor:
    """Each example's loss. PyTorch's own operator reads the lengths even to find its shapes."""
    return torch.ctc_loss(x, targets, frames, labels, blank, NONE, finite)


def _keep_ctc_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs = inputs


def _ctc_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, targets, frames, labels, blank, finite = ctx.inputs
    with torch.enable_grad():
        losses = torch.ctc_loss(x := x.detach().requires_grad_(), targets, frames, labels, blank, NONE, finite)
    return *torch.autograd.grad(losses, x, grad), *[None] * 5


ctc_losses.register_fake(lambda x, *args: x.new_empty(x.shape[1]))
ctc_losses.register_autograd(_ctc_backward, setup_context=_keep_ctc_inputs)


@rule(ctc_losses)
def ctc_rule(node: Node) -> Rule | list[Rule]:
    if node["targets"].ndim != 2:  # joined end to end
        return []
    return from_labels(node, [[None, "rows", None], ["rows", None], ["rows"], ["rows"]], ["rows"]).implemented(
        backward="autograd"
    )

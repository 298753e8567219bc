"""Norms. Where the normalised dimensions are split, ranks exchange the statistics and not the activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.pending import all_reduce_traffic
from shardwright.graph.ir import Node, Value
from shardwright.graph.tracer import leaf
from shardwright.ops import statistics
from shardwright.ops.rms_norm import rms_norm_backward
from shardwright.rules.implementation import Exchanges, Saves, WrittenOut
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Rule, dim_names, elementwise, from_labels, labelled, named
from shardwright.rules.strategy import Share
from shardwright.symbols import symbolic_in

aten = torch.ops.aten


def _with_split_statistics(plain: Rule, dims: Sequence[int], local: Any, sums: tuple[int, int]) -> list[Rule]:
    """The stock kernel with `dims` whole, and `local`, which all-reduces so many `sums` in forward and backward."""
    names = [f"d{dim}" for dim in dims]

    def exchanges(share: Share) -> Exchanges:
        x = share.node.operands[0]
        count = math.prod(size for dim, size in enumerate(share.operand_shapes[0]) if dim not in dims)
        one = all_reduce_traffic(share.group(*names), count * statistics.precise(x.dtype).itemsize)
        return [one] * sums[0], [one] * sums[1] * x.requires_grad

    def saved_bytes(share: Share) -> int:
        """A wide copy of the input, another if a weight scales it, and a few numbers for each statistic."""
        x, shape = share.node.operands[0], share.operand_shapes[0]
        count = math.prod(size for dim, size in enumerate(shape) if dim not in dims)
        copies = 1 + any(weight.requires_grad for weight in share.node.operands[1:2])
        return (copies * math.prod(shape) + count) * statistics.precise(x.dtype).itemsize

    def forward(share: Share, *args: Any, **kwargs: Any) -> Any:
        return local(share.group(*names), *args, **kwargs)

    split = plain.but(
        name="split statistics", combined=frozenset(names), admits=lambda axes: any(axes.get(name) for name in names)
    ).implemented(forward, "autograd", saves=Saves(None, (), saved_bytes), exchanges=exchanges)
    return [plain.keep_whole(*names), split]


@rule(aten.layer_norm, aten.rms_norm)
def layer_norm(node: Node) -> list[Rule]:
    x, centred = node.operands[0], node.op is aten.layer_norm.default
    dims = range(x.ndim - len(node["normalized_shape"]), x.ndim)
    count = math.prod(node["normalized_shape"])
    eps = torch.finfo(statistics.precise(x.dtype)).eps if node["eps"] is None else node["eps"]

    def split(group: Any, x: Tensor, shape: Any, weight: Tensor | None = None, *rest: Any) -> Tensor:
        normal, _, _ = statistics.standardise(x, dims, count, group, eps, centred)
        return _affine(normal, weight, rest[0] if centred and rest else None).to(x.dtype)

    def fused(share: Share, operands: Sequence[Value], grad: Value) -> WrittenOut:
        """Traced without a GPU, it would fall into its parts."""
        (own, weight, *_), shape = (*operands, None), node["normalized_shape"]
        scale = Value((*own.shape[: dims.start], *[1] * len(dims)), statistics.precise(x.dtype))
        trains = any(value.requires_grad for value in node.operands[1:])
        made, gradients = [Value.like(own), scale], list(map(Value.like, operands[: 1 + trains]))
        forward = Node(torch_private.fused_rms_norm, (own, shape, weight, eps), {}, made, packed=True)
        backward = Node(rms_norm_backward, (grad, own, shape, scale, weight, trains), {}, gradients, packed=True)
        return WrittenOut([forward, backward], forward.result, [*gradients])

    whole, with_exchanges = _with_split_statistics(elementwise(node), dims, split, (2, 2) if centred else (1, 1))
    is_fusable = not centred and x.dtype.is_floating_point and all(value.dtype == x.dtype for value in node.operands)
    is_fusable = is_fusable and not symbolic_in(node["normalized_shape"])
    return [whole.implemented(backward=fused) if is_fusable else whole, with_exchanges]


@rule(aten.log_softmax.int, aten._log_softmax)
def log_softmax(node: Node) -> Rule | list[Rule]:
    if not node.result.ndim:
        return elementwise(node)
    dim = node["dim"] % node.result.ndim

    def split(group: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return statistics.log_softmax(x, dim, group).to(node.result.dtype)

    return _with_split_statistics(elementwise(node).but(roles={f"d{dim}": "classes"}), [dim], split, (2, 1))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _per_channel(vector: Tensor | None, x: Tensor) -> Any:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _statistics_like(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), *(x.new_empty(x.shape[1], dtype=statistics.precise(x.dtype)) for _ in range(2))


@leaf(like=_statistics_like)
def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    """The result in training, with the batch's mean and biased variance."""
    result, mean, inverse_deviation = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
    return result, mean.detach().to(statistics.precise(x.dtype)), _variance(x, inverse_deviation, eps)


def _variance(x: Tensor, inverse_deviation: Tensor, eps: float) -> Tensor:
    return (inverse_deviation.detach().to(statistics.precise(x.dtype)) ** -2 - eps).clamp(min=0)


@rule(batch_norm)
def batch_norm_rule(node: Node) -> list[Rule]:
    x = node.operands[0]
    names, dims = dim_names(x.ndim), [0, *range(2, x.ndim)]

    def split(group: Any, local: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
        normal, mean, variance = statistics.standardise(local, dims, math.prod(x.shape) // x.shape[1], group, eps)
        result = _affine(normal, _per_channel(weight, local), _per_channel(bias, local))
        return result.to(local.dtype), mean.detach().flatten(), variance.detach().flatten()

    operands, results = (
        [labelled(value, names if value.ndim > 1 else ["d1"]) for value in values]
        for values in (node.operands, node.results)
    )
    saves = Saves(None, (), lambda share: 2 * math.prod(share.result_shapes[1]) * node.results[1].dtype.itemsize)
    whole = Rule(operands, results).implemented(backward="autograd", saves=saves)
    return _with_split_statistics(whole, dims, split, (2, 2))


@rewrite(aten._native_batch_norm_legit_functional)
def batch_norm_with_updates(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, training: bool, momentum: float, eps: float
) -> Any:
    if not training:
        return *batch_norm_in_eval(x, weight, bias, mean, variance, momentum, eps), mean, variance
    result, batch_mean, batch_variance = batch_norm(x, weight, bias, eps)
    count = x.numel() // x.shape[1]
    observed = batch_mean.detach(), batch_variance.detach() * (count / (count - 1))
    updated = [old.lerp(new.to(old.dtype), momentum) for old, new in zip((mean, variance), observed, strict=True)]
    return result, batch_mean, batch_variance, *updated


@rewrite(aten._native_batch_norm_legit_no_training)
def batch_norm_in_eval(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Any:
    scale = _affine((variance + eps).rsqrt(), weight, None)
    result = _affine(x - _per_channel(mean, x), _per_channel(scale, x), _per_channel(bias, x))
    return result.to(x.dtype), mean, variance


@rewrite(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_updates(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return batch_norm(x, weight, bias, eps)


@rewrite(aten.batch_norm)
def batch_norm_of_any_mode(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    """Capture has already replaced the calls that update running statistics."""
    training, momentum, eps, _ = options
    if training:
        return batch_norm(x, weight, bias, eps)[0]
    return batch_norm_in_eval(x, weight, bias, mean, variance, momentum, eps)[0]


@rewrite(aten.instance_norm)
def instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
    own_statistics, momentum, eps, _ = options
    if own_statistics:
        return torch.group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm_in_eval(x, weight, bias, mean, variance, momentum, eps)[0]


@rule(aten.group_norm)
def group_norm(node: Node) -> Rule:
    x, groups = node.operands[0], node["num_groups"]
    members = x.shape[1] // groups
    channels = (named("groups", groups), named(None, members))
    batch, _, *image = labelled(x, ["batch", *[None] * (x.ndim - 1)])

    def local(share: Share, x: Tensor, groups: int, *args: Any) -> Tensor:
        return aten.group_norm.default(x, x.shape[1] // members, *args)

    def saved_bytes(share: Share) -> int:
        """A mean and a deviation for each group of each example."""
        return 2 * math.prod(share.operand_shapes[0][:2]) // members * statistics.precise(x.dtype).itemsize

    dims, saves = (batch, channels, *image), Saves(None, (), saved_bytes)
    return Rule([dims, *[(channels,)] * len(node.operands[1:])], [dims]).implemented(local, "autograd", saves=saves)


@rule(aten._weight_norm)
def weight_norm(node: Node) -> Rule:
    def norm_bytes(share: Share) -> int:
        return math.prod(share.operand_shapes[1]) * statistics.precise(node.result.dtype).itemsize

    ndim = node.result.ndim
    names = dim_names(ndim, whole=[dim for dim in range(ndim) if dim != node["dim"]])
    factors = from_labels(node, [names, names[: node.operands[1].ndim]], names)
    return factors.implemented(backward="autograd", saves=Saves(None, (), norm_bytes))

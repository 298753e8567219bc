"""Elementwise operators, casts, factories and random operators. Those that PyTorch tags pointwise need no entry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import DEVICE, Node, parameters
from shardwright.graph.model import fork, parameter
from shardwright.graph.tracer import leaf
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Rule, elementwise
from shardwright.rules.strategy import Share

aten = torch.ops.aten

UNTAGGED = (
    *(aten._to_copy, aten.detach, aten.floor_divide, aten.masked_fill, aten.where.self, aten.complex, aten.polar),
    *(aten.gelu, aten.glu_jvp, aten.hardswish, aten.hardsigmoid, aten.hardshrink, aten.hardtanh, aten.softshrink),
    *(aten.elu, aten.celu, aten.leaky_relu, aten.log_sigmoid, aten.mish, aten.softplus, aten.threshold),
    *(aten._prelu_kernel, aten.isclose, aten.native_dropout, aten.bernoulli, aten.poisson),
)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions


@leaf(like=torch.empty_like)
def channels_last(x: Tensor) -> Tensor:
    """The one order in memory that a graph keeps, as it decides a convolution's kernel."""
    return x.contiguous(memory_format=CHANNELS_LAST[x.ndim])


@leaf(like=torch.empty_like)
def kept_copy(x: Tensor) -> Tensor:
    """Of a tensor that the script may change before backward, or for the script to change."""
    return x.clone()


rule(parameter, fork, channels_last, kept_copy, *UNTAGGED)(elementwise)


@rewrite(aten.alias, aten.clone, aten.contiguous, aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj)
def unchanged(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Nothing in a graph is updated in place, so a copy is as good as the tensor."""
    return channels_last(x) if kwargs.get("memory_format") in CHANNELS_LAST.values() else x


@rewrite(aten.detach_)
def detach(x: Tensor) -> Tensor:
    return aten.detach.default(x)


@rewrite(aten._to_copy)
def cast(x: Tensor, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    x = unchanged(x, **placement)
    if dtype in (None, x.dtype):
        return x
    return aten._to_copy.default(x, dtype=dtype) if placement else NotImplemented


@rewrite(aten.copy)
def copy(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.dtype).expand(destination.shape)


@rewrite(aten.fill)
def fill(x: Tensor, value: Any) -> Tensor:
    return copy(x, value) if isinstance(value, Tensor) else full_like(x, value)


@rewrite(aten.dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return aten.native_dropout.default(x, p, True)[0] if train and p else x


@rewrite(aten.feature_dropout)
def feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return x * dropout(x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2)), p, train) if train and p else x


def _alpha_dropout(x: Tensor, p: float, draws: Sequence[int]) -> Tensor:
    """Dropped elements go to SELU's floor, and the mean and the variance are restored."""
    if p == 1:
        return x * 0
    floor = -1.7580993408473766
    kept = torch.rand(draws, device=DEVICE) >= p
    return (x.where(kept, floor) - floor * p) * ((floor**2 * p + 1) * (1 - p)) ** -0.5


@rewrite(aten.alpha_dropout)
def alpha_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _alpha_dropout(x, p, x.shape) if train and p else x


@rewrite(aten.feature_alpha_dropout)
def feature_alpha_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return _alpha_dropout(x, p, (*x.shape[:2], *[1] * (x.ndim - 2))) if train and p else x


@rewrite(aten.rrelu)
def rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Tensor:
    return x.where(x > 0, x * (lower + (upper - lower) * (torch.rand_like(x) if training else 0.5)))


@rule(aten.multinomial)
def multinomial(node: Node) -> Rule:
    return elementwise(node, whole=[-1]).implemented(backward="autograd")


# A factory that takes only its shape from a tensor is rewritten not to read it, so that each rank makes its own part.


@rewrite(aten.new_full)
def new_full(x: Tensor, size: Any, value: Any, *, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return torch.full(size, value, dtype=dtype or x.dtype, device=DEVICE)


@rewrite(aten.full_like)
def full_like(x: Tensor, value: Any, **options: Any) -> Tensor:
    return new_full(x, x.shape, value, **options)


def _register_constant_factories() -> None:
    for value, likes, news in (
        (0, (aten.zeros_like, aten.empty_like, aten.zero), (aten.new_zeros, aten.new_empty)),
        (1, (aten.ones_like,), (aten.new_ones,)),
    ):
        rewrite(*likes)(lambda x, value=value, **options: full_like(x, value, **options))
        rewrite(*news)(lambda x, size, value=value, **options: new_full(x, size, value, **options))
    for like, factory in ((aten.rand_like, torch.rand), (aten.randn_like, torch.randn)):
        rewrite(like.default)(lambda x, f=factory, dtype=None, **_: f(x.shape, dtype=dtype or x.dtype, device=DEVICE))


_register_constant_factories()
rule(aten.randint_like, aten.uniform, aten.normal_functional, aten.exponential, aten.cauchy)(elementwise)
rule(aten.log_normal, aten.geometric, aten.random)(elementwise)
rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)(elementwise)


def with_local_size(share: Share, *args: Any, **kwargs: Any) -> Tensor:
    """Call an operator whose `size` argument is the shape of its result."""
    position, _ = parameters(share.node.op)["size"]
    return share.node.op(*args[:position], share.result_shapes[0], *args[position + 1 :], **kwargs)


@rule(aten.full, aten.zeros, aten.ones, aten.empty, aten.rand, aten.randn, aten.randint, aten.normal.float_float)
def factory(node: Node) -> Rule:
    return elementwise(node).implemented(with_local_size)


@rule(aten.arange, aten.linspace, aten.eye, aten.scalar_tensor)
def table(node: Node) -> Rule:
    """Small enough to make whole and slice."""
    return elementwise(node, whole=range(node.result.ndim))

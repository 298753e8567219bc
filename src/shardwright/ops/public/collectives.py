"""Differentiable collectives. With `async_op=True` each gives a handle, whose `wait()` gives the result."""

from torch import Tensor

from shardwright.layout.mesh import chunk_sizes
from shardwright.ops import differentiable
from shardwright.ops.differentiable import GatherGrad, Handle, ReduceGrad
from shardwright.ops.public.agreement import AnyGroup, agree, as_group, check_choice, check_dim, describe


def all_to_all(
    x: Tensor, scatter_dim: int, gather_dim: int, group: AnyGroup, *, async_op: bool = False
) -> Tensor | Handle:
    """Split `scatter_dim` over the ranks by torch.chunk's rule, and concatenate what arrives along `gather_dim`."""
    call, group = "all_to_all", as_group(group)
    shapes = agree(
        call, group, x.device, x.shape, scatter_dim=scatter_dim, gather_dim=gather_dim, x=describe(x, gather_dim)
    )
    check_dim(call, "scatter_dim", scatter_dim, x)
    check_dim(call, "gather_dim", gather_dim, x)
    gather_sizes = [shape[gather_dim] for shape in shapes]
    if scatter_dim % x.dim() == gather_dim % x.dim():
        gather_sizes = [chunk_sizes(size, group.size)[group.index] for size in gather_sizes]
    scatter_sizes = chunk_sizes(x.shape[scatter_dim], group.size)
    handle = differentiable.start_all_to_all(x, scatter_dim, scatter_sizes, gather_dim, gather_sizes, group)
    return handle if async_op else handle.wait()


def all_gather(x: Tensor, dim: int, group: AnyGroup, *, grad: GatherGrad, async_op: bool = False) -> Tensor | Handle:
    """Concatenate the ranks' tensors, which may differ in length along `dim`.

    `grad` is "sum" if the ranks go on to do different work with the result, and "slice" if they do the same.
    """
    call, group = "all_gather", as_group(group)
    shapes = agree(call, group, x.device, x.shape, dim=dim, grad=grad, x=describe(x, dim))
    check_dim(call, "dim", dim, x)
    check_choice(call, "grad", grad, ("sum", "slice"))
    handle = differentiable.start_all_gather(x, dim, [shape[dim] for shape in shapes], group, grad)
    return handle if async_op else handle.wait()


def reduce_scatter(x: Tensor, dim: int, group: AnyGroup, *, async_op: bool = False) -> Tensor | Handle:
    """Sum over the ranks, and keep this rank's part of `dim` by torch.chunk's rule."""
    call, group = "reduce_scatter", as_group(group)
    agree(call, group, x.device, dim=dim, x=describe(x))
    check_dim(call, "dim", dim, x)
    handle = differentiable.start_reduce_scatter(x, dim, chunk_sizes(x.shape[dim], group.size), group)
    return handle if async_op else handle.wait()


def all_reduce(x: Tensor, group: AnyGroup, *, grad: ReduceGrad = "same", async_op: bool = False) -> Tensor | Handle:
    """Sum over the ranks.

    `grad` is "same" if the ranks go on to do the same work with the result, and "sum" if they do different work.
    """
    call, group = "all_reduce", as_group(group)
    agree(call, group, x.device, grad=grad, x=describe(x))
    check_choice(call, "grad", grad, ("same", "sum"))
    handle = differentiable.start_all_reduce(x, group, grad)
    return handle if async_op else handle.wait()

"""Embeddings, gathers and scatters."""

from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Value
from shardwright.graph.tracer import leaf
from shardwright.rules.implementation import Saves
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Rule, dim_names, from_labels, trailing
from shardwright.rules.strategy import Share
from shardwright.symbols import length

aten = torch.ops.aten


def _own_rows(index: Tensor, mine: range, extent: int) -> tuple[Tensor, Tensor]:
    """Local indices, and where another rank has the row. An index that no rank has stays out of range, and fails."""
    elsewhere = ((index >= 0) & (index < mine.start)) | ((index >= mine.stop) & (index < extent))
    return (index - mine.start).masked_fill(elsewhere, 0), elsewhere


@rule(aten.embedding.default)
def embedding(node: Node) -> Rule:
    (table, ids), padding = node.operands, node["padding_idx"]
    tokens = dim_names(ids.ndim)
    factors = from_labels(node, [["rows", "features"], tokens], [*tokens, "features"])

    def local(share: Share, weight: Tensor, ids: Tensor, *args: Any) -> Tensor:
        mine = share.indices("rows", table.shape[0])
        if length(mine) == table.shape[0]:
            return aten.embedding.default(weight, ids, padding, node["scale_grad_by_freq"])
        ids, elsewhere = _own_rows(ids, mine, table.shape[0])
        found = aten.embedding.default(weight, ids, padding - mine.start if mine.start <= padding < mine.stop else -1)
        return found.masked_fill(elsewhere.unsqueeze(-1), 0)

    if node["scale_grad_by_freq"]:  # counts each word over the whole batch
        factors = factors.keep_whole("rows", *filter(None, tokens))
    return factors.but(contiguous=frozenset({"rows"}), looks_up=True).implemented(local)


@leaf(like=lambda table, ids, offsets, *options: table.new_empty(len(offsets) - options[4], table.shape[1]))
def embedding_bag(table: Tensor, *args: Any) -> Tensor:
    return aten.embedding_bag(table, *args)[0]


@rewrite(aten.embedding_bag)
def only_the_bags(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    """The other results are for PyTorch's backward, and their shapes depend on the device."""
    defaults = (False, 0, False, None, False, None)
    return embedding_bag(table, ids, offsets, *options, *defaults[len(options) :]), offsets, offsets, offsets


@rule(embedding_bag)
def embedding_bag_rule(node: Node) -> Rule:
    def saved_bytes(share: Share) -> int:
        """Each id's bag, each bag's size, and for a maximum, where each was found."""
        bags, features = share.result_shapes[0]
        return (node.operands[1].shape[0] + (bags + 1) * (features + 2)) * torch.int64.itemsize

    others: list[list[str | None]] = [[None] * operand.ndim for operand in node.operands[1:]]
    factors = from_labels(node, [[None, "features"], *others], [None, "features"])
    return factors.but(looks_up=True).implemented(backward="autograd", saves=Saves(None, (), saved_bytes))


@rule(aten.one_hot)
def one_hot(node: Node) -> Rule:
    names = dim_names(node.operands[0].ndim)
    return from_labels(node, [names], [*names, None]).implemented(backward="autograd")


def _matching(node: Node, values: list[Value]) -> list[str | None]:
    """Names for the dimensions, other than the indexed one, in which all these tensors have the same size."""
    ndim = node.result.ndim
    return dim_names(ndim, [node["dim"], *(d for d in range(ndim) if len({value.shape[d] for value in values}) > 1)])


@rule(aten.gather.default)
def gather(node: Node) -> Rule | list[Rule]:
    x, index = node.operands
    if not x.ndim or x.ndim != index.ndim or node["sparse_grad"]:
        return []
    dim, names = node["dim"] % x.ndim, _matching(node, node.operands)

    def local(share: Share, source: Tensor, _: int, index: Tensor, **kwargs: Any) -> Tensor:
        if source.shape[dim] == x.shape[dim]:
            return source.gather(dim, index)
        index, elsewhere = _own_rows(index, share.indices("rows", x.shape[dim]), x.shape[dim])
        return source.gather(dim, index).masked_fill(elsewhere, 0)

    source, picks = ([*names[:dim], name, *names[dim + 1 :]] for name in ("rows", "picks"))
    return from_labels(node, [source, picks], picks).but(contiguous=frozenset({"rows"})).implemented(local)


@rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def scatter(node: Node) -> Rule | list[Rule]:
    if any(operand.ndim != node.result.ndim for operand in node.operands):
        return []
    names = _matching(node, node.operands)
    return from_labels(node, [names] * len(node.operands), names)


@rule(aten.index_select.default)
def index_select(node: Node) -> Rule:
    x, index = node.operands
    names = dim_names(x.ndim, whole=[node["dim"]])
    return from_labels(node, [names, ["picks"] * index.ndim], [name or "picks" for name in names])


@rule(aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce)
def index_update(node: Node) -> Rule:
    names = dim_names(node.result.ndim, whole=[node["dim"]])
    _, index, *source = node.operands
    return from_labels(node, [names, [None] * index.ndim, *(names[: value.ndim] for value in source)], names)


def _indexed(node: Node, picks: list[str | None]) -> tuple[list[str | None], list[str | None]]:
    """The names of an indexed tensor and of what is picked from it, by NumPy's rule for where the picks go."""
    dims = [dim for dim, index in enumerate(node["indices"]) if index is not None]
    names = dim_names(node.operands[0].ndim, whole=dims)
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    kept = [name for name in names if name]
    return names, [*kept[:at], *picks, *kept[at:]]


def _integer_indices(node: Node) -> list[Value]:
    indices = [index for index in node["indices"] if index is not None]
    return [] if any(index.dtype in (torch.bool, torch.uint8) for index in indices) else indices


@rule(aten.index.Tensor)
def index(node: Node) -> Rule | list[Rule]:
    if not (indices := _integer_indices(node)):
        return []
    picks: list[str | None] = [f"picks{dim}" for dim in range(max(index.ndim for index in indices))]
    names, picked = _indexed(node, picks)
    return from_labels(node, [names, *(trailing(picks, index) for index in indices)], picked)


@rewrite(aten.index_put.default)
def masked_assignment(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = values` needs no count of the mask, if each selected place gets the same."""
    *skipped, mask = indices
    rest = x.ndim - len(skipped) - mask.ndim if mask is not None and mask.dtype == torch.bool else -1
    if values.ndim > rest or any(index is not None for index in skipped):
        return NotImplemented
    values = values.to(x.dtype)
    return torch.where(mask.reshape((*mask.shape, *[1] * rest)), x + values if accumulate else values, x)


@rule(aten.index_put.default)
def index_put(node: Node) -> Rule | list[Rule]:
    if not (indices := _integer_indices(node)):
        return []
    names, picked = _indexed(node, [None] * max(index.ndim for index in indices))
    if node["values"].ndim > len(picked):
        return []
    return from_labels(node, [names, *([None] * i.ndim for i in indices), trailing(picked, node["values"])], names)

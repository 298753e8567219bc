"""From a trace to nodes that change nothing in place, written with operators that have rules."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.dynamic import DynamicRegions
from shardwright.capture.normalise import Normaliser
from shardwright.capture.recorder import Entry
from shardwright.capture.refusal import Unsupported
from shardwright.graph.ir import Node, Op, Value, op_name, parameters

aten = torch.ops.aten


class Functional:
    """A write gives the tensor that owns the memory a new value, and its views are then made again from that."""

    def __init__(self, trace: Iterable[Entry], nodes: list[Node]) -> None:
        self.nodes, self.dynamic, self._normaliser = nodes, DynamicRegions(nodes), Normaliser()
        self.effects: list[Node] = []
        self._now: dict[Value, Value] = {}
        self._parents: dict[Value, Entry] = {}
        self._views: dict[Value, list[Value]] = {}  # by the value that owns the memory
        for entry in trace:
            if entry.written:
                self._update(entry)
            elif not entry.node.results:
                self.effects.append(entry.node.calling(entry.node.op, *entry.node.arguments(self.now)))
            else:
                self._now.update(zip(entry.node.results, self._replay(entry), strict=True))
            if entry.viewed:
                self._parents.update(dict.fromkeys(entry.node.results, entry))
                self._views.setdefault(self.owner(entry.viewed), []).extend(entry.node.results)

    def now(self, tensor: Value) -> Value:
        """What a tensor of the trace holds at this point."""
        if tensor not in self._now and tensor in self._parents:
            entry = self._parents[tensor]
            self._now.update(zip(entry.node.results, self._replay(entry), strict=True))
        return self._now.get(tensor, tensor)

    def owner(self, tensor: Value) -> Value:
        while (entry := self._parents.get(tensor)) and entry.viewed:
            tensor = entry.viewed
        return tensor

    def _replay(self, entry: Entry) -> list[Value]:
        node = entry.node
        return self._emit(node.op, *node.arguments(self.now), node.results, node, node.packed, entry.number)

    def _emit(
        self,
        op: Op,
        args: Any,
        kwargs: Any,
        like: Iterable[Value],
        source: Node,
        packed: bool = False,
        number: Any = None,
    ) -> list[Value]:
        node = Node(op, args, kwargs, [Value(value.shape, value.dtype) for value in like], source.module, packed)
        static = self.dynamic.absorb(node, number)
        if static is node:
            return self._normaliser.emit(node, self.nodes)
        self.nodes += [static] if static else []
        return list(node.results)

    def _update(self, entry: Entry) -> None:
        node = entry.node
        args, kwargs = node.arguments(self.now)
        if node.op is aten.batch_norm.default:
            statistics = [Value(entry.written[0].shape, torch.promote_types(node.result.dtype, torch.float32))] * 2
            like, op = [node.result, *statistics, *entry.written], aten._native_batch_norm_legit_functional.default
            *results, mean, variance = self._emit(op, args[:8], {}, like, node, packed=True)
            changed = [mean, variance]
        else:
            positions = tuple(node.operands.index(tensor) for tensor in entry.written)
            twin = torch_private.out_of_place(node.op) if len(positions) == len(node.results) == 1 else None
            defaults = [node[name] for name in torch_private.positional_arguments(node.op)[len(args) :]]
            copy = Node(
                node.op, (*args, *defaults), kwargs, [Value(v.shape, v.dtype) for v in node.results], node.module
            )
            is_usual = torch_private.written_arguments(node.op) in (["self"], ["out"])
            if (
                twin
                and is_usual
                and not self.dynamic.touches(copy)
                and (new := self._normaliser.emit_twin(copy, twin, self.nodes))
            ):
                results = changed = new
            else:
                like = [*node.results, *entry.written]
                values = self._emit(_on_copies(node.op, positions), args, kwargs, like, node, packed=True)
                results, changed = values[: len(node.results)], values[len(node.results) :]
        self._now.update(zip(node.results, results, strict=False))
        for tensor, value in zip(entry.written, changed, strict=True):
            self._write(tensor, value, node)

    def _write(self, tensor: Value, new: Value, source: Node) -> None:
        owner = self.owner(tensor)
        view, whole = self.now(tensor), self.now(owner)
        while view is not whole:
            if not view.node:
                raise Unsupported(f"it calls {op_name(source.op)} on a view that can't be written", source.module)
            new, view = self._put_back(view, new, view.node, source), view.node.operands[0]
        for stale in self._views.get(owner, ()):
            self._now.pop(stale, None)
        self._now[owner] = new

    def _put_back(self, view: Value, new: Value, node: Node, source: Node) -> Value:
        """The operand of the node that made a view, once the view holds `new`."""
        parent, name = node.operands[0], op_name(node.op)
        call: tuple[Any, ...]
        if name == "detach":
            return new
        if name == "reshape":
            call = aten.reshape.default, new, parent.shape
        elif name == "permute":
            order = [dim % parent.ndim for dim in node["dims"]]
            call = aten.permute.default, new, tuple(order.index(dim) for dim in range(parent.ndim))
        elif name in ("slice", "select", "diagonal"):
            call = (
                getattr(aten, f"{name}_scatter").default,
                parent,
                new,
                *map(node.__getitem__, [*parameters(node.op)][1:]),
            )
        elif name in ("split_with_sizes", "unbind"):
            join = aten.stack.default if name == "unbind" else aten.cat.default
            call = join, tuple(new if part is view else part for part in node.results), node["dim"]
        else:
            raise Unsupported(f"it calls {op_name(source.op)} on the result of {name}", source.module)
        return self._emit(call[0], call[1:], {}, [parent], source)[0]


@functools.cache
def _on_copies(op: Op, positions: tuple[int, ...]) -> Op:
    """Any operator that writes, as one that returns its results and then the new contents of those operands."""

    def on_copies(*args: Any, **kwargs: Any) -> list[Tensor]:
        leaves, spec = torch_private.tree_flatten((args, kwargs))
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for position in positions:
            leaves[places[position]] = leaves[places[position]].clone()
        args, kwargs = torch_private.tree_unflatten(leaves, spec)
        results = [x for x in torch_private.tree_flatten(op(*args, **kwargs))[0] if x is not None]
        return [*results, *(leaves[places[position]] for position in positions)]

    on_copies.__name__ = op_name(op)
    return on_copies

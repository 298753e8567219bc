"""Values, the nodes that compute them, and straight-line routines."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwright import torch_private
from shardwright.symbols import Numbers, example, with_numbers

Op = Callable[..., Any]
# Graphs are device-neutral: this stands for whichever device the rank has.
DEVICE = torch.device("meta")
CAST, HALVES = torch.ops.aten._to_copy.default, (torch.bfloat16, torch.float16)


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    name: str = ""
    node: "Node | None" = field(default=None, repr=False)

    @classmethod
    def like(cls, tensor: "torch.Tensor | Value", name: str = "") -> "Value":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> int:
        """At the example's sizes, as it only serves to price things."""
        return math.prod(map(example, self.shape)) * self.dtype.itemsize

    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=DEVICE)


class Node:
    """One call. `packed` says that the operator returns a sequence, even if of one result."""

    __slots__ = ("args", "kwargs", "module", "op", "operands", "packed", "results")

    def __init__(
        self,
        op: Op,
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        results: Iterable[Value],
        module: str = "",
        packed: bool = False,
    ) -> None:
        self.op = op
        self.results = tuple(results)
        self.module = module
        self.packed = packed
        self.set_arguments(args, kwargs)
        for result in self.results:
            result.node = self

    def set_arguments(self, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), kwargs
        self.operands = values_in((self.args, tuple(kwargs.values())))

    def calling(self, op: Op, args: Iterable[Any], kwargs: Mapping[str, Any]) -> "Node":
        """A stand-in for this node in one routine. The results go on naming this one, for others that share them."""
        node = Node(op, args, kwargs, (), self.module, self.packed)
        node.results = self.results
        return node

    def copy(self, replace: Callable[[Value], Value]) -> "Node":
        """With results of its own, and each operand replaced."""
        results = [Value.like(result, result.name) for result in self.results]
        return Node(self.op, *self.arguments(replace), results, self.module, self.packed)

    def arguments(self, replace: Callable[[Value], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each operand replaced in order."""
        return map_values(self.args, replace), {key: map_values(arg, replace) for key, arg in self.kwargs.items()}

    def arguments_with(self, operands: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these in the operands' places."""
        remaining = iter(operands)
        return self.arguments(lambda _: next(remaining))

    def with_numbers(self, numbers: Numbers, value: Callable[[Value], Value] | None = None) -> "Node":
        """A copy with other numbers in place of its symbols. By default its values are copies too."""
        value = value or (lambda old: Value(with_numbers(old.shape, numbers), old.dtype, old.requires_grad, old.name))
        args, kwargs = self.arguments(value)
        args, options = with_numbers((args, tuple(kwargs.items())), numbers)
        return Node(self.op, args, dict(options), map(value, self.results), self.module, self.packed)

    def __getitem__(self, name: str) -> Any:
        """An argument, by its name in the operator's signature."""
        position, default = parameters(self.op)[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in parameters(self.op) else default

    def __repr__(self) -> str:
        return f"<{op_name(self.op)} in {self.module or 'the model'}>"

    @property
    def result(self) -> Value:
        return self.results[0]


class Routine(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


class Steps:
    """Writes calls of plain functions as nodes. Options are bound to the function, so they may be any objects."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def one(self, like: Value, function: Op, *args: Any, **options: Any) -> Value:
        return self._call([like], function, args, options, packed=False)[0]

    def several(self, likes: Iterable[Value], function: Op, *args: Any, **options: Any) -> tuple[Value, ...]:
        return self._call(likes, function, args, options, packed=True)

    def _call(
        self, likes: Iterable[Value], op: Op, args: Iterable[Any], options: dict[str, Any], packed: bool
    ) -> tuple[Value, ...]:
        is_bare = not options and not inspect.ismethod(op)  # `to_fx` would look a method up by its name
        bound = op if is_bare else functools.update_wrapper(functools.partial(op, **options), op, ["__name__"])
        self.nodes.append(Node(bound, args, {}, map(Value.like, likes), packed=packed))
        return self.nodes[-1].results


@functools.lru_cache(maxsize=4096)
def parameters(op: Op) -> dict[str, tuple[int, Any]]:
    """The position and default of each of an operator's parameters."""
    if schema := torch_private.schema(op):
        pairs = [(argument.name, argument.default_value) for argument in schema.arguments]
    else:
        pairs = [(name, parameter.default) for name, parameter in inspect.signature(op).parameters.items()]
    return {name: (position, default) for position, (name, default) in enumerate(pairs)}


def op_name(op: Op) -> str:
    return op.__name__.split(".")[0]


def wait(pending: Any) -> list[torch.Tensor]:
    """The operator that ends a collective, and gives the tensors that have arrived."""
    return pending.wait()


def is_view(node: Node) -> bool:
    """A gradient's formula may take one of a plain number, which shows no value."""
    return getattr(node.op, "is_view", False) and bool(node.operands)


def is_elementwise(node: Node) -> bool:
    """PyTorch tags them all but the cast."""
    return node.op is CAST or torch.Tag.pointwise in getattr(node.op, "tags", ())


def made_by(value: object, *ops: Op) -> Node | None:
    """The node that makes it, if it is a value that one of these operators makes."""
    return value.node if isinstance(value, Value) and value.node and value.node.op in ops else None


def root_of(value: Value) -> Value:
    """The value that this one is a view of, or else itself."""
    while value.node and is_view(value.node):
        value = value.node.operands[0]
    return value


def values_in(structure: tuple[Any, ...]) -> list[Value]:
    found = []
    for item in structure:
        if type(item) is Value:
            found.append(item)
        elif type(item) is tuple:
            found += values_in(item)
    return found


def map_values(structure: Any, replace: Callable[[Value], Any]) -> Any:
    """Sequences in arguments are always tuples."""
    if type(structure) is Value:
        return replace(structure)
    if type(structure) is tuple:
        return tuple([map_values(item, replace) for item in structure])
    return structure


def signature(node: Node) -> tuple[Hashable, ...]:
    """Equal for nodes that do the same work, so that repeated blocks share it."""
    return node.op, _describe(node.args), tuple(node.kwargs), _describe((*node.kwargs.values(), node.results))


def _describe(argument: Any) -> Hashable:
    if type(argument) is Value:
        return argument.shape, argument.dtype, argument.requires_grad
    if type(argument) is tuple:
        return tuple([_describe(item) for item in argument])
    return repr(argument) if isinstance(argument, bool | float) else argument  # 1, 1.0 and True differ


def inline(nodes: Iterable[Node], values: dict[Value, Value], module: str) -> list[Node]:
    """Copies of the nodes that read the given values; their results are added to `values`."""
    copies = []
    for node in nodes:
        results = [Value(result.shape, result.dtype, name=result.name) for result in node.results]
        copies.append(Node(node.op, *node.arguments(values.__getitem__), results, module, node.packed))
        values.update(zip(node.results, results, strict=True))
    return copies


def needed(nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that the outputs depend on, in order."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.results):
            kept.append(node)
            live.update(node.operands)
    return kept[::-1]


def as_rows(value: Value) -> Value:
    return Value((math.prod(value.shape[:-1]), value.shape[-1]), value.dtype)


def touching(nodes: Iterable[Node]) -> dict[Value, list[tuple[Node, int]]]:
    """For each value, the nodes that read or make it, and its place among their operands and results."""
    found: dict[Value, list[tuple[Node, int]]] = {}
    for node in nodes:
        for index, value in enumerate((*node.operands, *node.results)):
            found.setdefault(value, []).append((node, index))
    return found


def users(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """A node appears once for each time that it reads the value."""
    found: dict[Value, list[Node]] = {}
    for node in nodes:
        for operand in node.operands:
            found.setdefault(operand, []).append(node)
    return found

"""For which sizes of its inputs a model takes one path, by an export with symbols in place of some sizes."""

import builtins
import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from shardwright import torch_private
from shardwright.capture.call import Call
from shardwright.capture.export import export
from shardwright.layout.layout import Shape

SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
KNOW_SYMBOLS = {"torch", "sympy", "shardwright", *sys.stdlib_module_names}
Dims = tuple[tuple[int, ...], ...]  # of each input


class Region:
    """The calls that differ from one in the given dimensions alone, and for which forward does the same."""

    def __init__(self, model: nn.Module, call: Call, precision: str | None, dims: Dims) -> None:
        with _passing_for_numbers():
            program = export(model, call, precision == "bf16", dims).program
        self.constants = sum(spec.kind == InputKind.CONSTANT_TENSOR for spec in program.graph_signature.input_specs)
        given = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in given]
        self.dims = dims
        self._inputs = [[_expression(size) for size in x.shape] for x in inputs]
        graphs = (part.graph for part in program.graph_module.modules() if isinstance(part, fx.GraphModule))
        numbers = [x for graph in graphs for node in graph.nodes for x in _symbolic(node.meta.get("val"))]
        self._sizes = list(dict.fromkeys(_expression(x) for x in numbers if isinstance(x, torch.SymInt)))
        self._conditions = torch_private.size_conditions(numbers[0]) if numbers else []
        # A graph holds any other number that follows from the sizes as a constant, so it must keep its value.
        example = self._symbols([tuple(x.shape) for x in call.tensors])
        others = {_expression(x) for x in numbers if not isinstance(x, torch.SymInt)}
        self._fixed = {number: _value(number, example) for number in others}

    def sizes(self, shapes: Sequence[Shape]) -> list[int] | None:
        """Every size that forward computes from inputs of these shapes, or None if they are outside the region."""
        symbols = self._symbols(shapes)
        if any(size < 2 for size in symbols.values()):  # as export assumes, and a divisor might be zero
            return None
        sizes = [_value(size, symbols) for size in self._sizes]
        is_inside = (
            [tuple(_value(size, symbols) for size in shape) for shape in self._inputs] == list(shapes)
            and all(_value(condition, symbols) == sympy.true for condition in self._conditions)
            and all(_value(number, symbols) == value for number, value in self._fixed.items())
            and all(isinstance(size, int) or size.is_Integer for size in sizes)
        )
        return list(map(int, sizes)) if is_inside else None

    def _symbols(self, shapes: Sequence[Shape]) -> dict[Any, Any]:
        pairs = (pair for both in zip(self._inputs, shapes, strict=True) for pair in zip(*both, strict=True))
        return {size: sympy.Integer(n) for size, n in pairs if getattr(size, "is_Symbol", False)}


@contextlib.contextmanager
def _passing_for_numbers() -> Iterator[None]:
    """The model's code must take the path that it does with plain sizes, even if it asks for one's type or text."""
    real_isinstance, real_repr = isinstance, torch.SymInt.__repr__

    def is_models() -> bool:
        return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] not in KNOW_SYMBOLS

    def is_instance(x: Any, kinds: Any) -> bool:
        plain = SYMBOLIC.get(type(x))
        return real_isinstance(x, kinds) or (plain is not None and real_isinstance(plain(), kinds) and is_models())

    def text(size: torch.SymInt) -> str:
        return repr(int(size)) if is_models() else real_repr(size)  # int() makes the size's value a condition

    with mock.patch.object(builtins, "isinstance", is_instance), mock.patch.object(torch.SymInt, "__repr__", text):
        yield


def _symbolic(example: Any) -> list[Any]:
    leaves = torch_private.tree_flatten(example)[0]
    return [x for leaf in leaves for x in (leaf.shape if isinstance(leaf, Tensor) else [leaf]) if type(x) in SYMBOLIC]


def _expression(number: Any) -> Any:
    return number.node.expr if type(number) in SYMBOLIC else number


def _value(expression: Any, symbols: dict[Any, Any]) -> Any:
    return expression if isinstance(expression, int) else expression.xreplace(symbols)

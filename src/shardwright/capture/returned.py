"""What a call returns, as a form in which to put each step's tensors. It may be any object that can be pickled."""

import io
import pickle
import types
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.refusal import Unsupported, first_line
from shardwright.graph.ir import Node, Value
from shardwright.symbols import SYMBOLIC, Numbers, with_numbers

SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, nn.Module, *SYMBOLIC)


class Returned:
    def __init__(self, result: Any, existing: Container[int]) -> None:
        """Objects with `existing` ids were there before the call, and are not copied."""
        self.tensors: list[Tensor] = []
        self._shared: list[Any] = []
        # An output that shows another's memory, or an input's, is made from that tensor: its position and the views.
        self.views: dict[int, tuple[int, list[Node]]] = {}
        self.effects: list[tuple[Node, range]] = []  # each with its operands' places among the outputs
        numbers: dict[int, int] = {}

        def reference(thing: Any) -> int | None:
            if id(thing) not in numbers:
                if isinstance(thing, Tensor):
                    numbers[id(thing)] = len(self.tensors)
                    self.tensors.append(thing)
                elif torch_private.is_from_data(thing):
                    raise Unsupported("it returns a number read from a tensor")
                elif isinstance(thing, SHARED) or id(thing) in existing:
                    numbers[id(thing)] = ~len(self._shared)
                    self._shared.append(thing)
            return numbers.get(id(thing))

        file = io.BytesIO()
        try:
            type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(reference)})(file).dump(result)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise Unsupported(f"it returns something that can't be made again ({first_line(error)})") from error
        self._form = file.getvalue()

    def filled(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], numbers: Numbers) -> Any:
        for node, places in self.effects:
            args, kwargs = node.arguments_with(outputs[place] for place in places)
            node.op(*with_numbers(args, numbers), **kwargs)
        tensors, sources = list(outputs), [*outputs, *inputs]
        for index, (source, nodes) in self.views.items():
            tensors[index] = _viewed(sources[source], nodes, numbers)
        shared = [numbers(thing) if type(thing) in SYMBOLIC else thing for thing in self._shared]
        reader = _Reader(io.BytesIO(self._form))
        reader.things = [*tensors, *reversed(shared)]
        return reader.load()


class _Reader(pickle.Unpickler):
    things: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.things[number]


def _viewed(tensor: Tensor, nodes: list[Node], numbers: Numbers) -> Tensor:
    """The last node only says which value is wanted."""
    values: dict[Value, Tensor] = {nodes[0].operands[0]: tensor}
    for node in nodes:
        args, kwargs = node.arguments(values.__getitem__)
        returned = node.op(*with_numbers(args, numbers), **kwargs)
        values.update(zip(node.results, returned if node.packed else [returned], strict=True))
    return returned

"""Find the tensors that pins name."""

import fnmatch
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.graph.ir import Value
from shardwright.graph.model import Graph
from shardwright.layout.layout import REPLICATED, Layout, Placement, Split, nest
from shardwright.layout.mesh import Mesh, axis_index
from shardwright.search.request import Axes, Request


class Pinned(NamedTuple):
    pattern: str
    name: str
    axes: tuple[Axes, ...]  # for each dimension

    def layout(self, value: Value, mesh: Mesh) -> Layout:
        """The layout in which the axes chunk whole dimensions."""
        layout: list[Placement] = [REPLICATED] * len(mesh.shape)
        for dim, names in enumerate(self.axes):
            indices = [axis_index(mesh, name, f"The pin {self.pattern!r}") for name in names]
            axes = [axis for axis in indices if mesh.shape[axis] > 1]
            nested = nest(Split(dim, 1, value.shape[dim]), [mesh.shape[axis] for axis in axes])
            ragged = [axis for axis, split in zip(axes, nested, strict=True) if nested.count(split) > 1]
            if axes and value.shape[dim] < 2:
                raise ShardwrightError(f"{self} splits dimension {dim} of {list(value.shape)}. Pin a longer one.")
            if ragged != sorted(ragged):
                raise ShardwrightError(
                    f"{self} splits {value.shape[dim]} unevenly over {names}. Name those axes in the mesh's order."
                )
            for axis, split in zip(axes, nested, strict=True):
                layout[axis] = split
        return tuple(layout)

    def __str__(self) -> str:
        return f"The pin {self.pattern!r}" + (f" on {self.name}" if self.name != self.pattern else "")


def resolve_pins(graph: Graph, request: Request) -> dict[Value, Pinned]:
    """Pins were checked on the first batch. In another batch or mode, those that no longer apply are passed over."""
    pinned: dict[Value, Pinned] = {}
    read = {*graph.parameters.values(), *graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    for pattern, axes in request.pins.items():
        matches = list(_matches(graph, pattern, len(axes)))
        if not request.precedent and all(value not in read for _, value in matches):
            raise _no_effect(graph, pattern, [name for name, _ in matches])
        for name, value in matches:
            pin = Pinned(pattern, name, axes)
            if request.precedent and not (
                value.ndim == len(axes) and all(n > 1 for n, a in zip(value.shape, axes, strict=True) if a)
            ):
                continue
            if value.ndim != len(axes):
                raise ShardwrightError(
                    f"{pin} has {len(axes)} entries for the shape {list(value.shape)}. Give one for each dimension, "
                    "or narrow the pattern."
                )
            if pinned.setdefault(value, pin).axes != axes:
                other = pinned[value]
                raise ShardwrightError(
                    f"{pin} disagrees with the pin {other.pattern!r} on {other.name}, which is the same tensor. "
                    "Drop one, or make them equal."
                )
    return pinned


def _matches(graph: Graph, pattern: str, ndim: int) -> Iterator[tuple[str, Value]]:
    for name, value in (*graph.parameters.items(), *graph.inputs.items()):
        if fnmatch.fnmatchcase(name, pattern):
            yield name, value
    for name, calls in graph.module_outputs.items():
        if fnmatch.fnmatchcase(name, pattern):
            for values in filter(None, calls):
                yield name, ([value for value in values if value.ndim == ndim] or values)[-1]


def _no_effect(graph: Graph, pattern: str, matched: list[str]) -> ShardwrightError:
    if matched:
        return ShardwrightError(f"The pin {pattern!r} is on {matched[0]}, which nothing reads in this call. Drop it.")
    if graph.plain and not graph.outputs and not any(fnmatch.fnmatchcase(name, pattern) for name in graph.buffers):
        return ShardwrightError(
            f"The pin {pattern!r} matches no parameter, and this model runs as plain Python, where nothing else can be "
            f"pinned.{_near(pattern, list(graph.parameters))} Use names from named_parameters()."
        )
    if buffers := [name for name in graph.buffers if fnmatch.fnmatchcase(name, pattern)]:
        return ShardwrightError(f"The pin {pattern!r} is on {buffers[0]}, a buffer. Buffers are kept whole: drop it.")
    known = [*graph.parameters, *graph.inputs, *graph.module_outputs]
    return ShardwrightError(
        f"The pin {pattern!r} matches no parameter, input or module that runs.{_near(pattern, known)} "
        "Use names from named_parameters(), named_modules() or forward's arguments; * matches any text."
    )


def _near(pattern: str, known: list[str]) -> str:
    """Compare a pattern such as `*.up.wieght` with the same number of trailing parts of each name."""
    if not pattern.startswith("*"):
        return did_you_mean(pattern, known)
    parts = pattern.lstrip("*.").count(".") + 1
    return did_you_mean(pattern, sorted({"*." + ".".join(name.split(".")[-parts:]) for name in known}))

"""The user's options, checked."""

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardwright.cost.cluster import Cluster
from shardwright.cost.units import parse_bytes
from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.graph.model import Graph
from shardwright.layout.layout import Layout, Shape
from shardwright.layout.mesh import Mesh
from shardwright.limits import MAX_MICRO_BATCHES, check_limit
from shardwright.lowering.policy import Policy
from shardwright.lowering.staging import Staging

STYLES = ("data", "fsdp", "tensor", "ulysses", "ring", "2.5d", "expert", "pipeline")
APART = ("data", "fsdp", "expert")  # under which each rank can run its own call
# The styles that may have the same axis.
SHARING = (*({"fsdp", style} for style in ("ulysses", "ring", "expert")), {"data", "expert"})
AXES = {"2.5d": ([2, 3], "a row axis, a column axis and optionally a depth axis"), "pipeline": ([1], "one axis")}
USABLE_PERCENT = 92  # of a device's memory; the rest is for its context, NCCL's buffers and the allocator's slack
MAX_AXES = 4  # strategies multiply with each axis

Axes = tuple[str, ...]


class Decision(NamedTuple):
    """A product's or a look-up's implementation, and the factor that each axis splits."""

    implementation: str
    factors: tuple[str | None, ...]


@dataclass(frozen=True)
class Precedent:
    """What an earlier plan for the same model settled. It holds for any batch and mode."""

    storage: dict[str, Layout]
    decisions: dict[str, Decision]
    policy: Policy
    gap: float = 0.0
    staging: Staging | None = None
    inputs: dict[str, Shape] | None = None  # that it was made for, if it came from the user and so needs checking


@dataclass(frozen=True)
class Request:
    cluster: Cluster
    mesh: Mesh | None = None
    pins: dict[str, tuple[Axes, ...]] = field(default_factory=dict)
    search: bool = True
    recipe: dict[str, Axes] = field(default_factory=dict)
    memory: int | None = None
    recompute: Literal["auto", "none", "full", "frugal"] = "auto"
    precision: Literal["bf16"] | None = None
    micro_batches: int | None = None
    precedent: Precedent | None = None
    offload: str = "auto"  # or "none", or a folder

    @property
    def folder(self) -> str:
        return "" if self.offload in ("auto", "none") else self.offload

    @property
    def limit(self) -> int:
        return self.memory or self.cluster.device.memory * USABLE_PERCENT // 100

    @property
    def is_staged(self) -> bool:
        if self.precedent:
            return self.precedent.staging is not None
        return "pipeline" in self.recipe or (self.micro_batches or 1) > 1

    def stages_axis(self) -> str | None:
        if self.precedent:
            return self.precedent.staging.axis if self.precedent.staging else None
        return self.recipe.get("pipeline", (None,))[0]

    def model_parallel_axes(self, mesh: Mesh) -> tuple[int, ...]:
        """Under batch="local", the axes on which ranks divide one call. On the others each has its own."""
        # Experts need no group, unless a rank serves other calls in turn or cuts its own into micro-batches.
        is_alone = self.recipe.keys() <= set(APART) and not self.pins and not self.is_staged
        apart = APART if is_alone else STYLES[:2]
        dividing = {axis for style, axes in self.recipe.items() if style not in apart for axis in axes}
        dividing |= set(self.named_axes()) - {axis for style in apart for axis in self.recipe.get(style, ())}
        return tuple(axis for axis, name in enumerate(mesh.names) if name in dividing or name == self.stages_axis())

    def calls(self, graph: Graph, mesh: Mesh) -> int:
        """That one step of a program serves."""
        axes = self.model_parallel_axes(mesh) if graph.is_local and not graph.plain else ()
        return math.prod(mesh.shape[axis] for axis in axes)

    def named_axes(self) -> Axes:
        in_pins = (axis for pin in self.pins.values() for axes in pin for axis in axes)
        in_recipe = (axis for style in (*STYLES[:2], *reversed(STYLES[2:])) for axis in self.recipe.get(style, ()))
        return tuple(dict.fromkeys((*in_recipe, *in_pins)))


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Request that these options set. None means the default."""
    checks = {
        "mesh": _mesh,
        "cluster": _cluster,
        "pins": _pins,
        "search": _search,
        "recipe": _recipe,
        "memory": lambda value: parse_bytes(value, "memory"),
        "recompute": _recompute,
        "precision": _precision,
        "micro_batches": _micro_batches,
        "offload": _offload,
    }
    for name in options.keys() - checks.keys():
        raise ShardwrightError(
            f"Unknown option {name!r}.{did_you_mean(name, checks)} The planner's options are {', '.join(checks)}; "
            "the function's signature has its others. The model's own inputs go in args= or kwargs=."
        )
    return {name: checks[name](value) for name, value in options.items() if value is not None}


def _mesh(mesh: Any) -> Mesh:
    if not isinstance(mesh, Mesh):
        raise ShardwrightError(f"mesh is {mesh!r}. Pass a Mesh, such as sw.Mesh(dp=2, tp=4), or a torch DeviceMesh.")
    if sum(size > 1 for size in mesh.shape) > MAX_AXES:
        raise ShardwrightError(f"{mesh} has more than {MAX_AXES} axes longer than 1. Merge axes that have one use.")
    return mesh


def _cluster(cluster: Any) -> Cluster:
    if not isinstance(cluster, Cluster):
        raise ShardwrightError(f"cluster is {cluster!r}. Pass sw.Cluster.load(path), .preset(name) or .measure().")
    return cluster


def _search(search: Any) -> bool:
    if not isinstance(search, bool):
        raise ShardwrightError(f"search is {search!r}. Pass True or False.")
    return search


def _recompute(recompute: Any) -> str:
    if recompute not in ("auto", "none", "full", "frugal"):
        raise ShardwrightError(f"recompute is {recompute!r}. Pass 'auto', 'none', 'full' or 'frugal'.")
    return recompute


def _precision(precision: Any) -> str:
    if precision != "bf16":
        raise ShardwrightError(f"precision is {precision!r}. Pass 'bf16', or leave it out to keep the model's own.")
    return precision


def _micro_batches(count: Any) -> int:
    if type(count) is not int or count < 1:
        raise ShardwrightError(f"micro_batches is {count!r}. Pass a whole number of at least 1, or leave it out.")
    check_limit("micro_batches", count, MAX_MICRO_BATCHES)
    return count


def _offload(offload: Any) -> str:
    path = os.fspath(offload) if isinstance(offload, os.PathLike) else offload
    if not isinstance(path, str) or not path or "\0" in path:
        raise ShardwrightError(f"offload is {offload!r:.80}. Pass 'auto', 'none' or the path of a folder.")
    return path if offload in ("auto", "none") else os.path.abspath(os.path.expanduser(path))


def _axes(axes: Any, user: str) -> Axes:
    names = (axes,) if isinstance(axes, str) else () if axes is None else axes
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ShardwrightError(f"{user} has {axes!r} where an axis belongs. Give an axis's name or a tuple of names.")
    return tuple(names)


def _distinct(axes: list[str], user: str) -> None:
    for axis in axes:
        if axes.count(axis) > 1:
            raise ShardwrightError(f"{user} names the axis {axis!r} twice. An axis can have only one use there.")


def _pins(pins: Any) -> dict[str, tuple[Axes, ...]]:
    if not isinstance(pins, Mapping) or not all(isinstance(pattern, str) for pattern in pins):
        raise ShardwrightError(f"pins is {pins!r}. Map names to layouts, as in {{'*.up.weight': ('tp', None)}}.")
    checked = {}
    for pattern, pin in pins.items():
        if not isinstance(pin, tuple | list):
            raise ShardwrightError(f"The pin {pattern!r} is {pin!r}. Give a tuple with an axis or None per dimension.")
        checked[pattern] = tuple(_axes(axes, f"The pin {pattern!r}") for axes in pin)
        _distinct([axis for axes in checked[pattern] for axis in axes], f"The pin {pattern!r}")
    return checked


def _recipe(recipe: Any) -> dict[str, Axes]:
    if not isinstance(recipe, Mapping):
        raise ShardwrightError(f"recipe is {recipe!r}. Map styles to axes, as in {{'fsdp': 'dp', 'tensor': 'tp'}}.")
    checked = {style: _axes(axes, f"The recipe's {style!r}") for style, axes in recipe.items()}
    for style, axes in checked.items():
        if style not in STYLES:
            raise ShardwrightError(
                f"Unknown style {style!r} in the recipe.{did_you_mean(str(style), STYLES)} "
                f"The styles are {', '.join(STYLES)}."
            )
        counts, wanted = AXES.get(style, ([len(axes) or 1], "an axis"))
        if len(axes) not in counts:
            raise ShardwrightError(f"The recipe's {style!r} has the axes {axes}. Give it {wanted}.")
    for (one, axes), (other, others) in itertools.combinations(checked.items(), 2):
        _distinct([*axes, *others] if {one, other} not in SHARING else [], "The recipe")
    for axes in checked.values():
        _distinct(list(axes), "The recipe")
    return checked

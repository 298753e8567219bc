"""The meshes and recipes worth trying for a request."""

import itertools
import math
from collections.abc import Iterator

from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import Mesh
from shardwright.search.request import MAX_AXES, Request

MOST_STAGES = 16
Recipe = dict[str, tuple[str, ...]]
Narrowed = tuple[Recipe, Mesh]


def candidate_meshes(request: Request, rows: int) -> list[Mesh]:
    ranks, named = request.cluster.size, request.named_axes()
    if request.mesh:
        return [request.mesh]
    if named:
        shapes = list(_factorisations(ranks, len(named)))[:64] or [(1,) * len(named)] * (ranks == 1)
        if not shapes or len(named) > MAX_AXES:
            raise ShardwrightError(
                f"{ranks} ranks can't be laid out on the axes {', '.join(named)}. Pass a mesh, or name fewer axes."
            )
        return [Mesh(**dict(zip(named, shape, strict=True))) for shape in shapes]
    # An inner axis is worth taking far across hosts only where the batch is too small to fill the outer one.
    host, filled = request.cluster.devices_per_host, math.gcd(rows, ranks)
    pairs = [(outer, inner) for outer, inner in _factorisations(ranks, 2) if inner <= host or outer == filled]
    return [Mesh(x=ranks), *(Mesh(x=outer, y=inner) for outer, inner in pairs if request.search)]


def for_own_calls(meshes: list[Mesh], request: Request, has_experts: bool) -> list[Mesh]:
    """A second axis then only keeps weights within a host, or tokens among fewer ranks' experts."""
    host, (first, *others) = request.cluster.devices_per_host, meshes
    return [first, *(mesh for mesh in others if mesh.shape[1] == host or (has_experts and mesh.shape[1] < host))]


def three_axes(request: Request, rows: int) -> Iterator[Narrowed]:
    """A host innermost, and two axes across hosts. The outermost splits the batch, which keeps the search small."""
    hosts, host = request.cluster.hosts, request.cluster.devices_per_host
    splits = [(outer, middle) for outer, middle in _factorisations(hosts, 2) if rows % outer == 0 and host > 1]
    if splits:
        # Replicas of sharded groups of hosts; and where rows run out, all of them on one axis.
        outer, middle = min(splits, key=lambda pair: abs(pair[0] - pair[1]))
        yield {"data": ("x",)}, Mesh(x=outer, y=middle, z=host)
        if rows < hosts:
            outer, middle = max(splits)
            yield {"fsdp": ("x",)}, Mesh(x=outer, y=middle, z=host)


def usual_recipes(meshes: list[Mesh], has_experts: bool) -> Iterator[Narrowed]:
    """What a practised user would write for these meshes."""
    for mesh in meshes:
        *outer, inner = mesh.names
        for style in ("fsdp", "data") if mesh.size > 1 else ():
            if has_experts:
                yield {style: mesh.names, "expert": (inner,)}, mesh
            if not outer or len(meshes) == 1:
                yield {style: mesh.names}, mesh
            for within in ("tensor", "ulysses", "ring") if outer or style == "fsdp" else ():
                shared = (inner,) * (style == "fsdp" and within != "tensor")
                yield {name: axes for name, axes in ((style, (*outer, *shared)), (within, (inner,))) if axes}, mesh


def model_groups(meshes: list[Mesh]) -> Iterator[Narrowed]:
    """For ranks with calls of their own: groups that divide each, and shard the weights among themselves."""
    for mesh in (mesh for mesh in meshes if mesh.size > 1):
        *outer, inner = mesh.names
        replicas: Recipe = {"data": tuple(outer)} if outer else {}
        yield {**replicas, "tensor": (inner,)}, mesh
        for style in ("ulysses", "ring"):
            yield {**replicas, "fsdp": (inner,), style: (inner,)}, mesh


def pipelines(request: Request, rows: int, blocks: int, has_experts: bool) -> Iterator[Narrowed]:
    """Stages outermost, as they send the least. Within a host, the search or the experts have the innermost axis."""
    ranks, host = request.cluster.size, request.cluster.devices_per_host
    counts = [n for n in range(2, min(blocks, rows, MOST_STAGES) + 1) if ranks % n == 0]
    # Few stages make the least bubble, many hold the least, and one for each host keeps all else off the network.
    for stages in dict.fromkeys([*counts[:1], *(n for n in counts if n == ranks // host), *counts[-2:]]):
        inner = math.gcd(ranks // stages, host)
        axes = {"pp": stages, "x": ranks // stages // inner, "y": inner}
        mesh = Mesh(**{name: size for name, size in axes.items() if size > 1})
        outer: Recipe = {"fsdp": ("x",)} if "x" in mesh.names else {}
        within: Recipe = {"tensor": ("y",)} if outer and "y" in mesh.names else {}
        if has_experts and mesh.names[1:]:
            outer, within = {"fsdp": mesh.names[1:]}, {"expert": mesh.names[-1:]}
        yield {"pipeline": ("pp",), **outer, **within}, mesh


def _factorisations(ranks: int, count: int) -> Iterator[tuple[int, ...]]:
    divisors = [size for size in range(2, ranks + 1) if ranks % size == 0]
    for inner in itertools.product(divisors, repeat=count - 1):
        outer, rest = divmod(ranks, math.prod(inner))
        if outer > 1 and not rest:
            yield outer, *inner

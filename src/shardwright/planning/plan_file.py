"""Plans as JSON, one entry to a line so that they diff well. Reading one only ever builds plain data."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from shardwright.comm.pending import CollectiveKind
from shardwright.cost.cluster import Cluster
from shardwright.errors import ShardwrightError
from shardwright.files import write_text
from shardwright.graph.blocks import Block
from shardwright.graph.model import block_of
from shardwright.layout.layout import REPLICATED, Held, Layout, Split, canonical, holder
from shardwright.layout.mesh import Mesh, axis_index
from shardwright.limits import MAX_MICRO_BATCHES, check_limit
from shardwright.lowering.policy import ACTIVATIONS, KINDS, STATE, Offload, Policy
from shardwright.lowering.staging import Staging
from shardwright.prediction.simulator import Collective, Figures, Phase
from shardwright.search.request import Decision, Request, checked_options
from shardwright.search.summary import Placed, Summary

FORMAT, VERSION = "shardwright plan", 3
OPTIONS = ("pins", "search", "recipe", "memory", "recompute", "precision", "micro_batches", "offload")
Item = TypeVar("Item")


def write_plan(summary: Summary, path: str | os.PathLike[str]) -> None:
    try:
        write_text(path, _one_entry_a_line(to_json(summary)))
    except OSError as error:
        raise ShardwrightError(f"Can't write the plan to {path}: {error.strerror}. Choose another path.") from error


def read_plan(path: str | os.PathLike[str]) -> Summary:
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ShardwrightError(f"Can't read the plan {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise ShardwrightError(f"The plan {path} is damaged: {error}. Save it again from sw.plan.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ShardwrightError(f"{path} is not a Shardwright plan. Pass a file written by Plan.save.")
    if type(document.get("version")) is int and document["version"] > VERSION:
        raise ShardwrightError(
            f"The plan {path} has version {document['version']}, and this Shardwright reads up to {VERSION}. "
            "Upgrade Shardwright, or make the plan again with this one."
        )
    try:
        document = _migrated(document)
        summary = from_json(document)
        unknown = document.keys() - to_json(summary).keys()
        _require(not unknown, f"it has the unknown keys {sorted(unknown)}")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, ShardwrightError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ShardwrightError(f"The plan {path} is damaged: {fault}. Save it again from sw.plan.") from error
    return summary


def _migrated(document: dict[str, Any]) -> dict[str, Any]:
    if type(document["version"]) is int and document["version"] == 1:
        document = {"plain": {}, "blocks": [], "gap": 0.0, "assumptions": [], "pipeline": None} | document
        document["version"] = 2
    if type(document["version"]) is int and document["version"] == 2:
        if pipeline := document["pipeline"]:
            pipeline["zero_bubble"] = pipeline.pop("delays")
        document |= {"selective": pipeline.pop("lean") if pipeline else False, "version": 3}
    return {"tiles": 0, "offloaded": {}} | document


def to_json(summary: Summary) -> dict[str, Any]:
    names = summary.mesh.names

    def placed(tensors: dict[str, Placed]) -> dict[str, Any]:
        return {
            name: {
                "shape": shape,
                "split": {a: p._asdict() for a, p in zip(names, layout, strict=True) if isinstance(p, Split)},
            }
            | ({"stage": place[1]} if (place := holder(layout)) else {})
            for name, (shape, layout) in tensors.items()
        }

    return {
        "format": FORMAT,
        "version": VERSION,
        "mesh": list(zip(names, summary.mesh.shape, strict=True)),
        "cluster": summary.request.cluster.to_dict(),
        "options": {name: getattr(summary.request, name) for name in OPTIONS},
        "regather": summary.policy.regather,
        "selective": summary.policy.selective,
        "recomputed": summary.policy.blocks,
        "tiles": summary.policy.tiles,
        "offloaded": {
            kind: {"to": "folder" if kind in summary.policy.offload.disk else "host", "predicted_bytes": count}
            for kind, count in summary.figures.offloaded.items()
        },
        "pipeline": summary.staging and _pipeline(summary.staging, summary.stage_figures),
        "inputs": placed(summary.inputs),
        "parameters": placed(summary.parameters),
        "operators": {
            label: {"split": {axis: factor for axis, factor in zip(names, factors, strict=True) if factor}}
            | ({"implementation": implementation} if implementation else {})
            for label, (implementation, factors) in summary.decisions.items()
        },
        "replicated": summary.replicated,
        "plain": summary.plain,
        "blocks": [block._asdict() for block in summary.blocks],
        "gap": summary.gap,
        "assumptions": summary.assumptions,
        "predicted_seconds": summary.figures.seconds,
        "predicted_bytes": summary.figures.memory,
        "collectives": [dataclasses.asdict(collective) for collective in summary.figures.collectives],
    }


def _pipeline(staging: Staging, figures: Sequence[tuple[float, int]]) -> dict[str, Any]:
    """Each parameter's stage is in its own entry."""
    entries = {name: value for name, value in vars(staging).items() if name not in ("stages", "homes")}
    return entries | {"predicted_seconds_and_bytes": figures}


def _staging(document: dict[str, Any], mesh: Mesh) -> Staging | None:
    if (entry := document["pipeline"]) is None:
        return None
    stages = 1 if entry["axis"] is None else mesh.shape[axis_index(mesh, entry["axis"], "its pipeline")]
    chunks = tuple(tuple(_typed(name, str) for name in _typed(names, list)) for names in _typed(entry["chunks"], list))
    homes = {name: _typed(x["stage"], int) for name, x in document["parameters"].items() if "stage" in x}
    _require(bool(chunks) and len(chunks) % stages == 0, f"its {stages} stages can't share {len(chunks)} chunks evenly")
    _require(all(home < stages > 1 for home in homes.values()), "a parameter is on a stage that it doesn't have")
    _require(_typed(entry["micro_batches"], int) > 0, "it has no micro-batch")
    check_limit("micro_batches", entry["micro_batches"], MAX_MICRO_BATCHES)
    flags = _typed(entry["zero_bubble"], bool), _typed(entry["keeps"], bool), _typed(entry["unsplit"], str)
    return Staging(entry["axis"], stages, chunks, homes, entry["micro_batches"], *flags)


def from_json(document: dict[str, Any]) -> Summary:
    _require(document["version"] == VERSION, f"it has the version {document['version']!r}")
    mesh, cluster = Mesh(**dict(document["mesh"])), Cluster.from_dict(document["cluster"], "its cluster")
    _require(mesh.size <= cluster.size, f"{mesh} has more ranks than its cluster")
    request = Request(**checked_options({"mesh": mesh, "cluster": cluster} | document["options"]))

    staging = _staging(document, mesh)
    figures = document["pipeline"]["predicted_seconds_and_bytes"] if staging else ()
    idle = staging and staging.axis

    def by_axis(entry: dict[str, Any], read: Callable[[Any], Item], default: Any) -> tuple[Item, ...]:
        found = {axis_index(mesh, axis, "it"): read(value) for axis, value in entry["split"].items()}
        _require(idle not in entry["split"], f"it splits something over {idle!r}, which is its pipeline's axis")
        return tuple(found.get(axis, default) for axis in range(len(mesh.shape)))

    def placed(name: str, entry: dict[str, Any]) -> Placed:
        shape = tuple(_typed(extent, int) for extent in entry["shape"])
        layout: Layout = by_axis(
            entry, lambda split: Split(**{key: _typed(n, int) for key, n in split.items()}), REPLICATED
        )
        fits = all(
            p.dim < len(shape) and p.outer * p.size > 0 and shape[p.dim] % (p.outer * p.size) == 0 and ranks > 1
            for p, ranks in zip(layout, mesh.shape, strict=True)
            if isinstance(p, Split)
        )
        _require(fits and canonical(layout, mesh) == layout, f"the split of {name} doesn't fit its shape and the mesh")
        if "stage" in entry:
            _require(bool(idle and shape), f"{name} can't have a stage")
            layout = tuple(Held(entry["stage"]) if a == idle else p for a, p in zip(mesh.names, layout, strict=True))
        return Placed(shape, layout)

    def collective(entry: dict[str, Any]) -> Collective:
        _require(
            entry["phase"] in get_args(Phase) and entry["kind"] in get_args(CollectiveKind), f"{entry} is no collective"
        )
        axes = tuple(mesh.names[axis_index(mesh, axis, "it")] for axis in entry["axes"])
        figures = _typed(entry["bytes"], int), _typed(entry["module"], str), _typed(entry["seconds"], float)
        return Collective(entry["phase"], entry["kind"], axes, *figures)

    modules = [label.rpartition(": ")[0] for label in document["operators"]] + list(document["parameters"])
    blocks = set(map(block_of, modules)) - {""}
    for block in _typed(document["recomputed"], list):
        _require(block in blocks, f"it recomputes {block!r}, which is no block of its model")

    tiles, offload = _typed(document["tiles"], int), _offload(document["offloaded"], request)
    _require(not (staging and (tiles or offload.kinds)), "a plan with micro-batches can't tile or offload")

    return Summary(
        mesh,
        request,
        {name: placed(name, entry) for name, entry in document["parameters"].items()},
        {name: placed(name, entry) for name, entry in document["inputs"].items()},
        {
            label: Decision(
                _typed(entry.get("implementation", ""), str), by_axis(entry, lambda name: _typed(name, str), None)
            )
            for label, entry in document["operators"].items()
        },
        Policy(
            _typed(document["regather"], bool),
            _typed(document["selective"], bool),
            frozenset(document["recomputed"]),
            tiles,
            offload,
        ),
        Figures(
            {kind: _typed(seconds, float) for kind, seconds in document["predicted_seconds"].items()},
            {kind: _typed(count, int) for kind, count in document["predicted_bytes"].items()},
            [collective(entry) for entry in _typed(document["collectives"], list)],
            {kind: _typed(entry["predicted_bytes"], int) for kind, entry in document["offloaded"].items()},
        ),
        {label: _typed(reason, str) for label, reason in document["replicated"].items()},
        {module: _typed(reason, str) for module, reason in document["plain"].items()},
        tuple(
            Block(tuple(_typed(name, str) for name in _typed(entry["names"], list)), _typed(entry["operators"], int))
            for entry in _typed(document["blocks"], list)
        ),
        _typed(document["gap"], float),
        tuple(_typed(assumption, str) for assumption in _typed(document["assumptions"], list)),
        staging,
        tuple((_typed(seconds, float), _typed(peak, int)) for seconds, peak in figures),
    )


def _offload(entries: dict[str, Any], request: Request) -> Offload:
    has_host = request.cluster.host is not None and request.offload != "none"
    for kind, entry in entries.items():
        may_use_folder = bool(request.folder) and (kind in (STATE, ACTIVATIONS) or not has_host)
        is_possible = kind in KINDS and {"host": has_host, "folder": may_use_folder}.get(entry["to"], False)
        _require(is_possible, f"it can't offload {kind!r} to {entry['to']!r}")
    host, disk = (tuple(kind for kind, entry in entries.items() if entry["to"] == to) for to in ("host", "folder"))
    return Offload(host, disk, request.folder if disk else "")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A bad merge can leave a key twice, and JSON would quietly take the second."""
    entries: dict[str, Any] = {}
    for key, value in pairs:
        _require(key not in entries, f"it has {key!r} twice")
        entries[key] = value
    return entries


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _typed(value: Any, kind: type[Item]) -> Item:
    is_number = type(value) in (int, float)
    fits = (type(value) is kind or (is_number and kind is float)) and (not is_number or 0 <= value < math.inf)
    _require(fits, f"it has {value!r} in place of a valid {kind.__name__}")
    return value


def _one_entry_a_line(document: dict[str, Any]) -> str:
    def section(value: Any) -> str:
        if isinstance(value, dict) and value:
            return "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {section(value)}" for key, value in document.items()) + "\n}\n"

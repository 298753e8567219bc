"""From a model and options to a plan, in one process."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright.capture import Call, Capture, Target, capture_call
from shardwright.cost.cluster import Cluster
from shardwright.cost.measure import measure_alone
from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.graph.model import Graph
from shardwright.layout.mesh import Mesh
from shardwright.passes.packing import density
from shardwright.planning.plan import Plan, summary_of
from shardwright.search.forks import Prepared, prepare
from shardwright.search.request import Request, checked_options
from shardwright.search.search import Outcome, search
from shardwright.search.summary import Summary, summarise

log = logging.getLogger("shardwright")


def plan(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    batch: Literal["global", "local"] = "global",
    **options: Any,
) -> Plan:
    """Find the plan that `parallelize` would, without ranks or a GPU. The model and the inputs may be on `meta`.

    With `batch="local"` the example is one rank's call, and every rank has one like it.
    """
    if batch not in ("global", "local"):
        raise ShardwrightError(f"batch is {batch!r:.80}. Pass 'global' or 'local'; examples go in kwargs=.")
    request = make_request(model, options)
    with torch.enable_grad():
        target = Target(checked_model(model), precision=request.precision, is_local=batch == "local")
        capture = capture_call(target, call := Call(model.forward, args, kwargs), to_plan=True)
    summary, outcome = solve(prepare_example(capture, capture.graph, call, request), request)
    return Plan(summary, lambda: outcome)


def prepare_example(capture: Capture, graph: Graph, call: Call, request: Request) -> Prepared:
    """`graph` is the capture's, or a copy. A rank's own call is priced by its real tokens."""
    held = (capture.slots.get(value) for value in capture.graph.sources())
    given = {value: slot.get() for value, slot in zip(graph.sources(), held, strict=True) if slot}
    prepared = prepare(graph, request)
    if graph.is_local and not graph.plain:
        graph.density = density(graph, given | dict(zip(graph.inputs.values(), call.tensors, strict=True)))
    return prepared


@no_garbage_collection()
def solve(prepared: Prepared, request: Request) -> tuple[Summary, Outcome]:
    start = time.perf_counter()
    outcome = search(prepared, request)
    log.info(
        "Planned %d operators on %s in %.1f s", len(prepared.planned), outcome.problem.mesh, time.perf_counter() - start
    )
    return summarise(outcome, request), outcome


def checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ShardwrightError(f"The model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if isinstance(getattr(model, "plan", None), Plan):
        raise ShardwrightError("The model is already parallelized, and its plan is model.plan. Pass a plain model.")
    return model


def as_mesh(mesh: Any) -> Any:
    if not isinstance(mesh, DeviceMesh):
        return mesh
    names = mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)]
    return Mesh(**dict(zip(names, mesh.shape, strict=True)))


def make_request(model: nn.Module, options: Mapping[str, Any]) -> Request:
    options = dict(options)
    given, is_part = options.pop("plan", None), isinstance(options.get("mesh"), DeviceMesh)
    fields = checked_options(options | {"mesh": as_mesh(options.get("mesh"))})
    if given is not None:
        return _following(given, checked_model(model), fields)
    mesh: Mesh | None = fields.get("mesh")
    cluster = fields["cluster"] = fields.get("cluster") or _assumed_cluster(mesh)
    if mesh and (mesh.size > cluster.size if is_part else mesh.size != cluster.size):
        raise ShardwrightError(
            f"{mesh} has {mesh.size} ranks, and the cluster has {cluster.size} devices. Make the axes' sizes multiply "
            f"to {cluster.size}, or describe a cluster of {mesh.size}."
        )
    return Request(**fields)


def _following(given: Any, model: nn.Module, fields: dict[str, Any]) -> Request:
    if not isinstance(given, Plan | str | os.PathLike):
        raise ShardwrightError(f"plan is {given!r}. Pass a Plan, or the path of a file written by Plan.save.")
    summary = summary_of(given if isinstance(given, Plan) else Plan.load(given))
    if summary.request.folder and (folder := replace(summary.request, offload=fields.get("offload", "auto")).folder):
        offload = summary.policy.offload._replace(folder=folder)  # a folder may lie elsewhere on another machine
        request, policy = replace(summary.request, offload=folder), summary.policy._replace(offload=offload)
        summary = replace(summary, request=request, policy=policy)
    for name, value in fields.items():
        if value != getattr(summary.request, name):
            raise ShardwrightError(
                f"{name}={value!r} differs from the plan's {getattr(summary.request, name)!r}. "
                "Drop the option, or make the plan again with it."
            )
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters(remove_duplicate=False)}
    planned = {name: placed.shape for name, placed in summary.parameters.items()}
    for name in shapes | planned:
        if shapes.get(name) != planned.get(name):
            here, there = (
                list(shape) if shape is not None else "missing" for shape in (shapes.get(name), planned.get(name))
            )
            raise ShardwrightError(
                f"The plan is for another model: {name} is {there} in the plan and {here} in this model. "
                "Make a plan for this one with sw.plan."
            )
    return summary.as_precedent(checked=True)


def _assumed_cluster(mesh: Mesh | None) -> Cluster:
    """With no other rank to talk to, the mesh is taken to be copies of this machine's device on one host."""
    alone = measure_alone()
    return Cluster(1, mesh.size if mesh else 1, alone.device, alone.link)

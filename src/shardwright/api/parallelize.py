"""The one new line of a training script."""

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shardwright.api.additions import equip
from shardwright.api.changes import taking_changed_models
from shardwright.api.wrapper import wrapper_of
from shardwright.capture import PASS_INPUTS, Call, Target, capture_call
from shardwright.capture.state import named_buffers, named_tensors
from shardwright.checkpoint.libraries import LIBRARIES
from shardwright.checkpoint.loading import starting_values
from shardwright.checkpoint.weights import find_weights
from shardwright.cost.cluster import Cluster
from shardwright.errors import ShardwrightError
from shardwright.graph.garbage import no_garbage_collection
from shardwright.lowering.policy import PARAMETERS
from shardwright.offload.heap import limit_heap
from shardwright.passes.tokens import has_padding_mask
from shardwright.planning.cache import solve_or_recall
from shardwright.planning.plan import Plan
from shardwright.planning.planner import as_mesh, checked_model, make_request, prepare_example
from shardwright.ranks.agreement import SAME_CALL, require_equal
from shardwright.ranks.world import World
from shardwright.runtime.entry import whole_call
from shardwright.runtime.memory import check_tiers
from shardwright.runtime.model import ShardedModel
from shardwright.runtime.solving import solve_together
from shardwright.search.request import Request
from shardwright.search.search import search
from shardwright.symbols import example
from shardwright.tensors.aliases import find_aliases
from shardwright.tensors.parameters import broadcast_buffers, check_tensors, shard_parameters

log = logging.getLogger("shardwright")


@taking_changed_models
@no_garbage_collection()
def parallelize(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    compile: bool = False,
    batch: Literal["global", "per-rank", "local"] = "global",
    weights: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    **options: Any,
) -> nn.Module:
    """Shard a model over the job's ranks, in place, on a plan for calls like `model(*args, **kwargs)`.

    The result computes what the original does on one device, given the whole batch. Every rank must call this, and
    rank 0's weights and buffers win. If it refuses, it does so on every rank, and leaves the model as it was.

    `weights` is a hub name or a path of safetensors, from which each rank reads only its shards. What is on `meta` and
    not in them is initialised. `timeout` is how many seconds a rank waits for another before it gives up.
    """
    world = World.of(options.get("mesh"), timeout)
    with torch.enable_grad():
        call = world.together(lambda: _checked_call(model, args, kwargs, compile, batch, weights, timeout))
        request = _request(world, model, options | {"plan": plan})
        require_equal(world, _facts(model, request, batch), "Give every rank the same model and the same options")
        aliases = world.together(lambda: find_aliases(model))
        stored = world.together(lambda: {} if weights is None else find_weights(weights, model))
        sources = {f"whether {name} is read or initialised": True for name in (*stored, *_on_meta(model))}
        require_equal(world, sources, "Build the model on the same device, and pass the same weights, on every rank")
        call = whole_call(world, call, batch == "per-rank")
        target = Target(model, "", request.precision, world.device, batch == "local")
        if not target.is_local:
            shapes = {f"the shape of {name}": list(x.shape) for name, x in zip(call.names, call.tensors, strict=True)}
            require_equal(world, shapes, SAME_CALL)
        for library in LIBRARIES:
            library.set_up(model, call.arguments[1])
        capture = world.together(lambda: capture_call(target, call, to_plan=True))
        if capture.graph.plain and not any(call.arguments) and world.is_first:
            log.warning("The plan is made without seeing the model's work, and may be slow. %s", PASS_INPUTS)
        graph, solution = capture.graph.with_numbers(example), None
        if target.is_local:  # the plan is for the first rank's example
            prepared = world.together(lambda: prepare_example(capture, graph, call, request))
            summary = world.from_first(lambda: solve_or_recall(prepared, request)[0])
        else:
            summary, solution, prepared = solve_together(world, graph, request)

    world.together(lambda: check_tiers(summary, world.device))
    sharded = ShardedModel(model, world, summary, compile, batch)
    # Ranks that divide a call would have to agree on what it returns.
    if target.is_local and sharded.model_group.size == 1 and sharded.packs_tokens:
        sharded.asks_caller = any(world.gather(has_padding_mask(graph)))
    values = world.together(lambda: starting_values(model, sharded, stored))

    def shard(name: str, whole: Tensor) -> Tensor:
        sharding = sharded.shardings[name]
        local = values[name] if name in values else sharding.from_first(whole, sharded.groups, world.device)
        return sharding.kept(PARAMETERS, local)

    def gradient(name: str, whole: Tensor) -> Tensor:
        """As under DDP, a rank's own stays so until the next backward."""
        sharding = sharded.shardings[name]
        return (
            whole.to(world.device)
            if target.is_local
            else sharding.wrap(sharding.from_first(whole, sharded.groups, world.device))
        )

    shard_parameters(model, sharded.shardings, shard, gradient, aliases)
    broadcast_buffers(model, world, values, as_ddp=target.is_local)
    if summary.policy.is_short and world.device.type == "cpu":
        limit_heap(sharded, request.limit - summary.figures.memory[PARAMETERS])
    details = functools.cache(lambda: search(prepared, summary.as_precedent()))
    with torch.enable_grad():
        entry = equip(sharded, Plan(summary, details))
        # The first capture took a view of a weight for a tensor of its own.
        if (solution or sharded.model_group.size == 1) and not any(
            world.gather(bool(aliases) or isinstance(args, Call))
        ):
            entry.adopt(call, capture, solution)
    if world.rank == 0:
        log.info("%s", model.plan)
    return wrapper_of(model)


def _checked_call(
    model: nn.Module, args: Any, kwargs: Any, compile: Any, batch: Any, weights: Any, timeout: Any
) -> Call:
    for name in ("plan", "no_sync"):
        if hasattr(checked_model(model), name):
            raise ShardwrightError(f"The model has an attribute named {name}, which parallelize sets. Rename it.")
    if batch not in ("global", "per-rank", "local"):
        raise ShardwrightError(f"batch is {batch!r}. Pass 'global', 'per-rank' or 'local'; examples go in kwargs=.")
    if not isinstance(compile, bool):
        raise ShardwrightError(f"compile is {compile!r}. Pass True or False.")
    if not isinstance(weights, str | os.PathLike | None) or weights == "":
        raise ShardwrightError(f"weights is {weights!r:.80}. Pass a hub name, or the path of safetensors.")
    if timeout is not None and (type(timeout) not in (int, float) or not 0 < timeout < math.inf):
        raise ShardwrightError(f"timeout is {timeout!r}. Pass a positive number of seconds.")
    for library in LIBRARIES:
        library.make_plain(model)
    check_tensors(model)
    return args if isinstance(args, Call) else Call(model.forward, args, kwargs)  # a trainer may call only a part


def _on_meta(model: nn.Module) -> list[str]:
    return [name for name, tensor in (*model.named_parameters(), *named_buffers(model)) if tensor.is_meta]


def _request(world: World, model: nn.Module, options: dict[str, Any]) -> Request:
    def checked() -> Request:
        mesh = as_mesh(options.get("mesh"))
        if getattr(mesh, "size", world.size) != world.size:
            raise ShardwrightError(
                f"{mesh} has {mesh.size} ranks, and the job has {world.size}. Make the axes' sizes multiply to "
                f"{world.size}, or start {mesh.size} ranks with torchrun."
            )
        request = make_request(model, options if is_given else options | {"cluster": measured})
        ranks = request.mesh.size if request.mesh else request.cluster.size
        if ranks != world.size:
            raise ShardwrightError(
                f"The {'plan' if request.precedent else 'cluster'} is for {ranks} ranks, and the job has {world.size}. "
                f"Start {ranks} ranks, or make one for {world.size}."
            )
        return request

    is_given = options.get("cluster") is not None or options["plan"] is not None
    require_equal(world, {"whether a cluster or a plan is given": is_given}, "Give every rank the same options")
    measured = None if is_given else Cluster.measure(world.everyone.process_group)
    return world.together(checked)


def _facts(model: nn.Module, request: Request, batch: str) -> dict[str, Any]:
    tensors = named_tensors(model).items()
    facts: dict[str, Any] = {name: (list(x.shape), x.dtype, x.requires_grad) for name, x in tensors}
    facts |= {
        f"whether {name} has a gradient": True
        for name, x in model.named_parameters()
        if x.grad is not None and batch != "local"
    }
    options = {f"the option {name}": value for name, value in vars(request).items() if name != "precedent"}
    return facts | options | {"the option batch": batch}

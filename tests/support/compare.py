"""Run a model whole and sharded, with random output gradients, and compare everything."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwright as sw
from shardwright.capture import Call, Target, capture, capture_call
from shardwright.capture.state import named_buffers
from shardwright.comm.routes import select
from shardwright.cost.specs import Device, Link
from shardwright.layout.layout import factored, held, local_shape, splits
from shardwright.layout.mesh import coordinates
from shardwright.lowering.instructions import Seed
from shardwright.lowering.program import Program
from shardwright.planning.planner import make_request
from shardwright.runtime.executable import Executable
from shardwright.search.forks import prepare
from shardwright.search.search import search
from tests.support.simulated import simulate


def compute_bound(ranks):
    """Arithmetic is slow and links are nearly free, so that even a tiny model is worth splitting."""
    return sw.Cluster(1, ranks, Device(1e8, 1 << 40, 1e11), Link(1e11, 1e-8))


def shard_of(tensor, layout, mesh, rank):
    here, shape = coordinates(mesh, rank), tuple(tensor.shape)
    view, positions = factored(shape, splits(layout))
    sides = {positions[split]: indices for split, indices in held(layout, mesh, here).items()}
    box = tuple(sides.get(dim, range(size)) for dim, size in enumerate(view))
    return select(tensor.reshape(view), box).reshape(local_shape(shape, layout, mesh, here))


def solution_for(model, args=(), kwargs=None, **options):
    if "mesh" in options:
        options.setdefault("cluster", compute_bound(options["mesh"].size))
    request = make_request(model, options)
    graph = capture(model, Call(model.forward, args, kwargs), request.precision)
    return search(prepare(graph, request), request).solution


def tensors_in(structure):
    return list({id(leaf): leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.Tensor)}.values())


def random_grads(outputs):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(x.shape, generator=generator, dtype=x.dtype) if x.requires_grad else None for x in outputs]


def run_whole(model, args, kwargs):
    """The outputs, their random gradients, and by name each gradient and buffer. The model is left as it was."""
    model = copy.deepcopy(model)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (args, dict(kwargs or {}))
    )
    call = Call(model.forward, args, kwargs)
    outputs = tensors_in(model(*args, **kwargs))
    grads = random_grads(outputs)
    if pairs := [(x, grad) for x, grad in zip(outputs, grads, strict=True) if grad is not None]:
        torch.autograd.backward(*zip(*pairs, strict=True))
    leaves = dict(model.named_parameters(remove_duplicate=False)) | dict(zip(call.names, call.tensors, strict=True))
    return outputs, grads, {name: x.grad for name, x in leaves.items()}, dict(named_buffers(model))


def outside_tensors(model, call, graph):
    """Those that the model holds other than as buffers."""
    if not any(name.startswith("outside") for name in graph.buffers):
        return {}
    return {value.name: slot for value, slot in capture_call(Target(model), call).slots.items()}


def run_simulated(solution, model, args, kwargs, grads):
    """For each rank: its part of each output, of each gradient by value, and its buffers by name."""
    graph, mesh, call = solution.graph, solution.mesh, Call(model.forward, args, kwargs)
    named = dict(model.named_parameters(remove_duplicate=False)) | dict(named_buffers(model))
    named |= {name: slot.get() for name, slot in outside_tensors(model, call, graph).items()}
    wholes = {value: named[name] for name, value in (graph.parameters | graph.buffers).items()}
    wholes |= dict(zip(graph.inputs.values(), call.tensors, strict=True)) | graph.constants

    def on_rank(rank, group_of):
        groups = {}

        def group(axes):
            return groups.setdefault(axes, group_of(tuple(mesh.names[axis] for axis in axes)))

        step = Executable(Program(solution, rank, group), torch.device("cpu"))
        given = {v: shard_of(wholes[v].detach(), solution.layout(v), mesh, rank).clone() for v in step.sources}
        seeds = [
            None if grad is None else shard_of(grad, solution.layout(output), mesh, rank)
            for grad, output in zip(grads + [None] * len(graph.outputs), graph.outputs, strict=False)
        ]
        with torch.no_grad():
            outputs, saved, _ = step.forward(Seed(0, torch.default_generator, []), {}, list(given.values()))
            found = step.backward(saved, seeds)
        return outputs, found, {name: given[value] for name, value in graph.buffers.items()}

    return simulate(mesh, on_rank)


def assert_solution_matches(solution, model, args=(), kwargs=None, whole=None, tolerance=1e-9):
    """On simulated ranks. `whole` is run_whole's result, for callers that try many solutions."""
    outputs, grads, gradients, buffers = whole or run_whole(model, args, kwargs)
    graph, mesh = solution.graph, solution.mesh
    assert not graph.plain and len(graph.outputs) >= len(outputs)  # more, for a tensor that several outputs show

    def check(actual, expected, value, rank, name):
        part = shard_of(expected.detach(), solution.layout(value), mesh, rank)
        close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
        torch.testing.assert_close(actual, part, msg=lambda text: f"{name} on rank {rank}: {text}", **close)

    for rank, (parts, found, kept) in enumerate(run_simulated(solution, model, args, kwargs, grads)):
        for index, (part, output, value) in enumerate(zip(parts, outputs, graph.outputs, strict=False)):
            check(part, output, value, rank, f"output {index}")
        for name, value in (graph.parameters | graph.inputs).items():
            assert (value in found) == (gradients[name] is not None), f"whether {name} has a gradient"
            if value in found:
                check(found[value], gradients[name].to_dense(), value, rank, f"the gradient of {name}")
        for name, value in ((name, value) for name, value in graph.buffers.items() if "outside" not in name):
            check(kept[name], buffers[name], value, rank, f"the buffer {name}")


def assert_simulated_matches(model, args=(), kwargs=None, tolerance=1e-9, **options):
    solution = solution_for(model, args, kwargs, **options)
    assert_solution_matches(solution, model, args, kwargs, tolerance=tolerance)
    return solution


def assert_parallel_matches(model, args=(), kwargs=None, tolerance=1e-9, **options):
    """On real ranks, through the public API. Returns the parallelized model, with its gradients."""
    outputs, grads, gradients, buffers = run_whole(model, args, kwargs)
    if "plan" not in options:
        options.setdefault("cluster", compute_bound(torch.distributed.get_world_size()))
    model = sw.parallelize(model, args, kwargs, **options)
    actual = [whole(x) for x in tensors_in(model(*args, **(kwargs or {})))]
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(actual, outputs, **close)
    pairs = [(x, grad) for x, grad in zip(actual, grads, strict=True) if grad is not None]
    torch.autograd.backward(*zip(*pairs, strict=True))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    found = {name: None if p.grad is None else whole(p.grad) for name, p in parameters.items()}
    torch.testing.assert_close(found, {name: gradients[name] for name in parameters}, **close)
    torch.testing.assert_close(dict(named_buffers(model)), buffers, **close)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

"""Run a user's model sharded and whole, and compare everything that training depends on."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.api.parallelize import parallelize
from shardwright.capture import Call
from shardwright.capture.state import named_buffers
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.planning.planner import checked_model
from shardwright.ranks.world import World
from shardwright.runtime.entry import sharded_of, whole_call
from shardwright.tensors.parameters import broadcast_buffers, holder
from shardwright.tensors.sharded import whole_tensor

Results = dict[str, Tensor | None]


def verify(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> float:
    """Compare outputs, gradients and buffers, sharded against whole, on copies of the model. Every rank must call it.

    Prints and returns the largest error, relative to its tensor's largest element. Raises, naming the first tensor
    whose error is above `tolerance`: by default 1e-3, or 0.1 in 16 bits. The options are those of `parallelize`.
    """
    world = World.of(options.get("mesh"))
    call = world.together(lambda: _checked_call(model, args, kwargs, tolerance, options))
    with torch.enable_grad(), torch.random.fork_rng(devices=[world.device] * (world.device.type == "cuda")):
        sharded = parallelize(copy.deepcopy(model), args, kwargs, **options)
        whole, owner = _copy_from_first(model, world), sharded_of(sharded)
        inputs = whole_call(world, call, owner.per_rank)
        owner.per_rank = False  # both models get the concatenated batch
        expected, in_eval = world.together(lambda: _reference(whole, inputs, world.device))
        for name, _ in whole.named_parameters() if owner.requests else ():
            if (grad := expected.get(key := f"the gradient of {name}")) is not None:
                expected[key] = collectives.all_reduce(world.everyone, grad).wait() / world.size
        actual = _run(sharded.eval() if in_eval else sharded, inputs, world.device)

    is_coarse = owner.summary.request.precision or any(
        x.is_floating_point() and x.element_size() < 4 for x in model.parameters()
    )
    limit = tolerance or (0.1 if is_coarse else 1e-3)
    by_rank = world.gather(_errors(actual, expected, limit))
    errors = {name: max(theirs[name] for theirs in by_rank) for name in expected}
    worst = max(errors, key=errors.__getitem__)
    largest = f"The largest relative error is {errors[worst]:.1e}, in {worst}"
    if wrong := [name for name, error in errors.items() if error > limit]:
        raise ShardwrightError(
            f"On {owner.mesh}, {wrong[0]} differs from one device's by {errors[wrong[0]]:.1e}, above the tolerance of "
            f"{limit:g}; {len(wrong)} of {len(errors)} tensors differ. {largest}. Check any rule given to "
            "register_rule, and try model.double() to tell rounding from a fault."
        )
    if world.rank == 0:
        mode = ", in eval mode because dropout can't be compared" * in_eval
        print(
            f"All {len(errors)} outputs, gradients and buffers match on {owner.mesh}{mode}. {largest}.",
            flush=True,
        )
    return errors[worst]


def _checked_call(model: nn.Module, args: Any, kwargs: Any, tolerance: Any, options: dict[str, Any]) -> Call:
    tensors = (*checked_model(model).parameters(), *model.buffers())
    if options.get("weights") is not None or any(tensor.is_meta for tensor in tensors):
        raise ShardwrightError("verify runs the model whole too. Load its weights first, with fewer layers if need be.")
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance > 0):
        raise ShardwrightError(f"tolerance is {tolerance!r}. Pass a positive number, such as 1e-4.")
    return Call(model.forward, args, kwargs)


def _copy_from_first(model: nn.Module, world: World) -> nn.Module:
    whole = copy.deepcopy(model).to(world.device)
    whole.zero_grad()
    for parameter in whole.parameters():
        parameter.data = collectives.broadcast(world.everyone, parameter.data, parameter.shape, 0).wait()
    broadcast_buffers(whole, world)
    return whole


def _reference(model: nn.Module, call: Call, device: torch.device) -> tuple[Results, bool]:
    """One device's results, and whether they needed eval mode: shards would draw other random numbers."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    buffers = {name: x.clone() for name, x in named_buffers(model)}
    for in_eval in (False, True):
        state = generator.get_state()
        results = _run(model.eval() if in_eval else model, call, device)
        if torch.equal(generator.get_state(), state):
            return results, in_eval
        model.zero_grad()
        for name, x in buffers.items():
            setattr(*holder(model, name), x)
    raise ShardwrightError("The model draws random numbers even after eval(). Pass them in as inputs to verify it.")


def _run(model: nn.Module, call: Call, device: torch.device) -> Results:
    """Outputs, then gradients in the order in which backward reaches them, then buffers."""
    inputs = [x.detach().to(device, copy=True).requires_grad_(x.requires_grad) for x in call.tensors]
    names, call = call.names, copy.copy(call)
    call.forward = model
    returned = torch_private.tree_flatten_with_path(call.run(inputs))[0]
    outputs = {
        f"the output{torch_private.keystr(path)}": whole_tensor(x) for path, x in returned if isinstance(x, Tensor)
    }
    generator = torch.Generator().manual_seed(0)
    if trained := [x for x in outputs.values() if x.requires_grad]:
        torch.autograd.backward(trained, [torch.randn(x.shape, generator=generator).to(x) for x in trained])
    leaves = [*reversed(list(model.named_parameters())), *zip(names, inputs, strict=True)]
    gradients = {
        f"the gradient of {name}": None if x.grad is None else whole_tensor(x.grad)
        for name, x in leaves
        if x.requires_grad
    }
    return outputs | gradients | {f"the buffer {name}": x for name, x in named_buffers(model)}


def _errors(actual: Results, expected: Results, tolerance: float) -> dict[str, float]:
    # A gradient that is zero in exact arithmetic, like that of a key's bias, is rounding noise from larger terms.
    gradients = [_largest(x) for name, x in expected.items() if x is not None and name.startswith("the gradient")]
    floor = tolerance * max(gradients, default=0.0)
    return {name: _error(actual.get(name), x, floor * name.startswith("the gradient")) for name, x in expected.items()}


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float32 if expected.is_floating_point() else torch.float64)
    actual, expected = actual.detach().to(wide), expected.detach().to(wide)
    gaps = (actual - expected).masked_fill_((actual == expected) | (actual.isnan() & expected.isnan()), 0)
    return _largest(gaps) / (max(_largest(expected), floor) or 1.0) if gaps.isfinite().all() else math.inf


def _largest(x: Tensor) -> float:
    return x.detach().abs().nan_to_num(0, 0).max().item() if x.numel() else 0.0

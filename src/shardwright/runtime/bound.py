"""A step tied to a model's tensors, and joined to autograd as a single node."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Value
from shardwright.lowering.instructions import Seed
from shardwright.runtime.accumulation import Accumulation
from shardwright.runtime.agreement import check_backward
from shardwright.runtime.shards import Sharding
from shardwright.runtime.step import Step
from shardwright.runtime.world import World


class Bound(NamedTuple):
    step: Step
    origin: int  # numbers the programs that the ranks have built together
    holders: dict[Value, tuple[nn.Module, str]]  # of the parameters and buffers
    shardings: dict[Value, Sharding]  # of the parameters
    outputs: list[Sharding | None]
    world: World
    accumulation: Accumulation

    def __call__(self, seed: Seed, inputs: list[Tensor]) -> Any:
        graph = self.step.graph
        tensors = {value: getattr(module, attribute) for value, (module, attribute) in self.holders.items()}
        tensors |= self.step.constants | dict(zip(graph.inputs.values(), inputs, strict=True))
        parts = _Run.apply(self, seed, *(tensors[value] for value in self.step.sources))
        outputs = [sharding.wrap(x) if sharding else x for x, sharding in zip(parts, self.outputs, strict=True)]
        for part, output in zip(parts, outputs, strict=True):
            # A write to a DTensor doesn't count as one to its shard.
            if output is not part and (node := cast(Any, part.grad_fn)):
                node.versions.append((output.detach(), torch_private.version(output)))
        leaves = [constant if index is None else outputs[index] for index, constant in graph.returned]
        return torch_private.tree_unflatten(leaves, graph.returned_spec)

    def backward(self, saved: dict[Value, Any], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each of the step's sources."""
        step, shardings = self.step, self.shardings
        reductions = step.program.backward(step.reached(grads)).last_reductions.values()
        replicas = {leaf: axes for leaves, axes in reductions for leaf in leaves if leaf in shardings}
        parameters = {leaf: (getattr(*self.holders[leaf]), axes) for leaf, axes in replicas.items()}
        put_off = replicas if self.accumulation.is_on else {}
        owed = None if put_off else self.accumulation.owed(parameters)
        found = step.backward(saved, grads, owed)
        for leaf in owed or ():  # whose new gradients include them
            parameters[leaf][0].grad = None
        found |= {v: shardings[v].wrap(found[v], put_off.get(v, ())) for v in shardings if v in found}
        return [found.get(value) for value in step.sources]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Bound, seed: Seed, *tensors: Tensor) -> Any:
        ctx.call = bound.world.control.meetings
        with bound.world.control.running("call the model"):
            results, ctx.saved, watched = bound.step.forward(seed, bound.shardings, tensors)
        ctx.bound, ctx.versions = bound, [(tensor, torch_private.version(tensor)) for tensor in watched]
        outputs = tuple(result.detach() for result in results)  # a saved output would hold its own autograd node
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i not in bound.step.program.differentiable))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        bound, control = ctx.bound, ctx.bound.world.control
        with control.preparing("run backward"):
            _Run.check(ctx)
        facts = {"the call that backward is for": f"number {ctx.call}", "no_sync": bound.accumulation.is_on}
        check_backward(bound.world, "run backward", grads, [x is None for x in bound.outputs], facts)
        retains = torch_private.backward_retains_graph()
        ctx.versions = ctx.versions if retains else None
        with control.running("run backward"):
            return None, None, *bound.backward(dict(ctx.saved) if retains else ctx.saved, grads)

    @staticmethod
    def check(ctx: Any) -> None:
        if torch.is_grad_enabled():
            raise ShardwrightError("A parallelized model has no gradients of gradients. Drop create_graph=True.")
        if ctx.versions is None:
            raise ShardwrightError("Backward has already run and freed this call. Pass retain_graph=True to the first.")
        if any(torch_private.version(tensor) != version for tensor, version in ctx.versions):
            raise ShardwrightError(
                "A parameter, input or output that backward needs was changed in place after forward. "
                "Step the optimizer after backward, and clone an output before changing it."
            )

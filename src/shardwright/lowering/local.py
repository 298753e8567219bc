"""One node's work on one rank, forward and backward. Backward is PyTorch's own, traced from autograd."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import torch

from shardwright import symbols
from shardwright.graph.ir import DEVICE, Node, Op, Value, is_view, needed, signature
from shardwright.graph.tracer import Tracer, Untraceable, undisturbed
from shardwright.lowering.instructions import Eager, at_example, differentiate, run_share
from shardwright.rules.implementation import WrittenOut
from shardwright.rules.registry import RULES
from shardwright.rules.strategy import Share

aten = torch.ops.aten
# A trace sees contiguous tensors, and a step may not.
VIEWS_OF_STRIDES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
KEPT = 4096  # traces


@dataclass(frozen=True)
class LocalCode:
    operands: list[Value]
    forward: list[Node]
    results: list[Value]
    seeds: list[Value | None]  # the results' gradients
    backward: list[Node]
    gradients: list[Value | None]  # the operands'
    reads: list[int]  # the operands that backward needs
    kept: list[Value]  # what else it needs from forward
    departures: Collection[Op] = ()  # as in WrittenOut
    remaking: float = 1.0


_traces: dict[Hashable, LocalCode | None] = {}


def local_code(share: Share) -> LocalCode:
    if callable(backward := share.strategy.rule.implementation.backward):
        return _written(share, backward)
    # The same kernels run either way. Without a trace, only the fusion and the scheduling inside the node are lost.
    return (_trace_of(share) if backward == "traced" else None) or _eager(share)


def _trace_of(share: Share) -> LocalCode | None:
    """A search lowers many plans, and a model many calls, that have most of their work in common."""
    if symbols.is_reasoning():
        return _try_tracing(share)
    node, strategy = share.node, share.strategy
    rule = RULES.get(node.op), strategy.rule.name, strategy.choices, strategy.operands, strategy.results
    key = signature(node), rule, share.mesh.shape, share.here, torch.get_default_dtype()
    if key not in _traces:
        if len(_traces) >= KEPT:
            del _traces[next(iter(_traces))]
        _traces[key] = _try_tracing(share)
    return _traces[key]


def _try_tracing(share: Share) -> LocalCode | None:
    """It must not depend on the script's settings: ranks that traced under different ones would fall out of step."""
    try:
        with undisturbed(), torch.inference_mode(False), torch.enable_grad(), symbols.tracing():
            return _traced(share)
    except Untraceable:
        return None


def _values(share: Share) -> tuple[list[Value], list[Value]]:
    """The rank's operands and results."""
    operands = zip(share.operand_shapes, share.node.operands, strict=True)
    results = zip(share.result_shapes, share.node.results, strict=True)
    return [Value(shape, v.dtype) for shape, v in operands], [Value(shape, v.dtype) for shape, v in results]


def _traced(share: Share) -> LocalCode:
    node, tracer = share.node, Tracer()
    shards, _ = _values(share)
    tensors = [shard.meta().requires_grad_(v.requires_grad) for shard, v in zip(shards, node.operands, strict=True)]
    operands = tracer.inputs(tensors)
    with tracer:
        outputs = run_share(share, tensors, DEVICE)
    results = list(tracer.value(outputs))
    assert [result.shape for result in results] == share.result_shapes, f"the rule of {node} gives wrong shapes"

    flowing = [i for i, x in enumerate(outputs) if x.requires_grad and node.results[i].requires_grad]
    seed_tensors = [results[i].meta() for i in flowing]
    seeds = dict(zip(flowing, tracer.inputs(seed_tensors), strict=True))
    leaves = [i for i, x in enumerate(tensors) if x.requires_grad and flowing]
    ends, wanted = [outputs[i] for i in flowing], [tensors[i] for i in leaves]
    try:
        with tracer:
            found = torch.autograd.grad(ends, wanted, seed_tensors, allow_unused=True) if leaves else ()
    except RuntimeError as error:  # such as a missing derivative, which matters only if a gradient gets here
        raise Untraceable(str(error)) from error
    gradients = {i: tracer.value(grad) for i, grad in zip(leaves, found, strict=True) if grad is not None}

    nodes, same = _for_any_strides(tracer.nodes)
    results, gradients = [same.get(v, v) for v in results], {i: same.get(v, v) for i, v in gradients.items()}
    return _in_two_passes(nodes, operands, results, seeds, gradients)


def _written(share: Share, write: Callable[..., WrittenOut]) -> LocalCode:
    node = share.node
    operands, (seed,) = _values(share)
    nodes, result, made, departures, remaking = write(share, operands, seed)
    seeds = {0: seed} if node.result.requires_grad else {}
    gradients = {i: grad for i, grad in enumerate(made) if grad and seeds and node.operands[i].requires_grad}
    code = _in_two_passes(nodes, operands, [result], seeds, gradients)
    return replace(code, departures=departures, remaking=remaking)


def _in_two_passes(
    nodes: list[Node],
    operands: list[Value],
    results: list[Value],
    seeds: Mapping[int, Value],
    gradients: Mapping[int, Value],
) -> LocalCode:
    forward = needed(nodes, results)
    # Views of operands are made again in backward, so that a weight can be gathered again in place of being kept.
    views = set(operands)
    for step in forward:
        if is_view(step) and step.operands[0] in views:
            views.update(step.results)
    made = {result for step in forward for result in step.results} - views
    backward = needed([step for step in nodes if made.isdisjoint(step.results)], gradients.values())
    read = {operand for step in backward for operand in step.operands}
    return LocalCode(
        operands,
        forward,
        results,
        [seeds.get(i) for i in range(len(results))],
        backward,
        [gradients.get(i) for i in range(len(operands))],
        [i for i, operand in enumerate(operands) if operand in read],
        [result for step in forward for result in step.results if result in made & read],
    )


def _for_any_strides(traced: list[Node]) -> tuple[list[Node], dict[Value, Value]]:
    """Also drops detach, which means nothing outside autograd, and says what stands for its results."""
    nodes, same = [], dict[Value, Value]()
    for node in traced:
        node.set_arguments(*node.arguments(lambda value: same.get(value, value)))
        if node.op in VIEWS_OF_STRIDES:
            node.op, node.args = aten.reshape.default, (node.args[0], node.result.shape)
        if node.op in (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype):
            raise Untraceable(f"{node.op} depends on strides")
        unchanged = node.op is aten.reshape.default and node.result.shape == node.operands[0].shape
        if unchanged or node.op in (aten.detach.default, aten.alias.default):
            same[node.result] = node.operands[0]
        else:
            nodes.append(node)
    return nodes, same


def _eager(share: Share) -> LocalCode:
    node, differentiable = share.node, any(result.requires_grad for result in share.node.results)
    priced = at_example(share)
    saves = priced.strategy.rule.implementation.saves
    tape = Value((saves.more(priced) if differentiable else 0,), torch.uint8, name="tape")
    operands, results = _values(share)
    forward = [Node(Eager(share), operands, {"device": DEVICE}, [*results, tape], packed=True)]
    seeds = [Value.like(v) if whole.requires_grad else None for v, whole in zip(results, node.results, strict=True)]
    gradients = [
        Value.like(v) if w.requires_grad and any(seeds) else None for v, w in zip(operands, node.operands, strict=True)
    ]
    made = [*filter(None, gradients), Value((_panel_bytes(priced),), torch.uint8, name="panels")]
    backward = [Node(differentiate, [tape, *filter(None, seeds)], {}, made, packed=True)]
    return LocalCode(operands, forward, results, seeds, backward * any(seeds), gradients, [], [tape] * any(seeds))


def _panel_bytes(share: Share) -> int:
    """A pipeline holds the message that it works on and the next, for each of its groups."""
    largest: dict[tuple[str, ...], int] = {}
    for kind, group, sent in share.exchanges[1] if share.strategy.rule.implementation.pipelined else ():
        held = sent if kind == "permute" else sent * group.size // (group.size - 1)
        largest[group.axes] = max(largest.get(group.axes, 0), held)
    return 2 * sum(largest.values())


def zeros(like: Value) -> Node:
    return Node(aten.zeros.default, (like.shape,), {"dtype": like.dtype, "device": DEVICE}, [like])


def empty_code(share: Share, usual: LocalCode) -> LocalCode:
    """For a rank whose shard is empty, which many kernels refuse. All it adds to any sum is zero."""
    operands, results = _values(share)
    gradients = [grad and Value.like(operand) for operand, grad in zip(operands, usual.gradients, strict=True)]
    return replace(
        usual,
        operands=operands,
        forward=[zeros(result) for result in results],
        results=results,
        seeds=[seed and Value.like(result) for result, seed in zip(results, usual.seeds, strict=True)],
        backward=[zeros(gradient) for gradient in gradients if gradient],
        gradients=gradients,
    )

"""A mixture of experts: divided by tokens, by experts or by their width, or with the tokens sent to the experts."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.comm.pending import Traffic
from shardwright.graph.ir import Node, Steps, Value
from shardwright.ops import dispatch, experts
from shardwright.ops.experts import Activation
from shardwright.rules.implementation import Exchanges, WrittenOut
from shardwright.rules.registry import rule
from shardwright.rules.rule import OWN_ROUTES, Dim, Dims, Factor, Role, Rule, named
from shardwright.rules.strategy import Share
from shardwright.symbols import example

RATE = 0.8  # an estimate of a grouped product's rate, as a share of a large product's
ROOM = 1.5  # times its even load, for which a rank with only some of the experts keeps memory
UNRELIEVED = 1.25  # an estimate of the busiest rank's load over the mean, where it can't replicate its experts
MEMORY = f"memory has room for {ROOM} times a rank's even load"
# Operators that multiply [rows, k] by [groups, k, n], given where each group's rows end.
GROUPED_PRODUCTS = {"shardwright::grouped_product"}
OWN_TOKENS = "own tokens travel"
INDEX_BYTES = torch.int64.itemsize


def mixture(
    up: Tensor,
    x: Tensor,
    down: Tensor,
    chosen: Tensor,
    gates: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    *,
    activation: Activation,
    transposed: tuple[bool, bool],
) -> Tensor:
    """For each row of x, the sum over its chosen experts of `gate * (activation(x @ up) @ down)`."""
    raise AssertionError("each implementation has its own passes")


@rule(mixture)
def implementations(node: Node) -> list[Rule]:
    whole = _implementation(node, ("tokens",), "")
    staying = _implementation(node, ("tokens",), "experts").but(
        name="own experts",
        flops=whole.flops * UNRELIEVED,
        roles={"experts": "experts"},
        admits=lambda axes: bool(axes.get("experts")),
        assumes=f"the busiest rank's experts get {UNRELIEVED} times an even load; {MEMORY}",
    )
    # An axis can't split a factor of size 1, and in one call every rank would send the same token.
    travelling = [_travelling(node, ("tokens", "routes"), "tokens travel", "routes")] if node["x"].shape[0] > 1 else []
    own = _travelling(node, ("tokens",), OWN_TOKENS, OWN_ROUTES)
    return [whole, staying, *travelling, own] if node["up"].shape[0] > 1 else [whole, staying]


def _travelling(node: Node, token_names: tuple[str, ...], name: str, role: Role) -> Rule:
    return _implementation(node, token_names, "routes").but(
        name=name,
        roles={"routes": role},
        admits=lambda axes: bool(axes.get("routes")),
        assumes=f"tokens spread evenly over the experts; {MEMORY}",
    )


def _implementation(node: Node, token_names: tuple[str, ...], expert_name: str) -> Rule:
    activation, (count, inputs), outputs = node["activation"], node["x"].shape, node.result.shape[1]
    width = node["down"].shape[2 if node["transposed"][1] else 1]
    tokens, by_expert = (Factor(token_names, count),), (named(expert_name, node["up"].shape[0]),)
    narrow: Dim = (named("width", width),)
    sections: Dim = (named(None, activation.sections),)
    wide = narrow + sections if activation.interleaved else sections + narrow

    def whole(size: int) -> Dim:
        return (named(None, size),)

    def table(rows: Dim, columns: Dim, transposed: bool) -> Dims:
        return (by_expert, columns, rows) if transposed else (by_expert, rows, columns)

    choices = tokens, whole(node["chosen"].shape[1])
    dims: dict[str, Dims] = {
        "up": table(whole(inputs), wide, node["transposed"][0]),
        "x": (tokens, whole(inputs)),
        "down": table(narrow, whole(outputs), node["transposed"][1]),
        "chosen": choices,
        "gates": choices,
        "up_bias": (by_expert, wide),
        "down_bias": (by_expert, whole(outputs)),
    }
    return Rule(
        [factors for name, factors in dims.items() if node[name] is not None],
        [(tokens, whole(outputs))],
        flops=2 * math.prod(node["chosen"].shape) * width * (activation.sections * inputs + outputs),
        rate=RATE,
        contiguous=frozenset({expert_name}),
    ).implemented(
        backward=functools.partial(_passes, expert_name), exchanges=_exchanges if expert_name == "routes" else None
    )


def _reach(share: Share) -> float:
    """The chance that a token chooses one of the first rank's experts."""
    count, top = share.node["up"].shape[0], example(share.node["chosen"].shape[1])
    others = count - share.sizes("routes", count)[0]
    return 1 - (others / count if top == 1 else math.comb(others, top) / max(math.comb(count, top), 1))


def _exchanges(share: Share) -> Exchanges:
    node, group = share.node, share.group("routes")
    rows = share.result_shapes[0][0] * _reach(share) * (group.size - 1)
    x, chosen, gates = (node[name].shape[1] * node[name].dtype.itemsize for name in ("x", "chosen", "gates"))
    result = node.result.shape[1] * node["down"].dtype.itemsize
    counts = Traffic("all_gather", group, (group.size - 1) * (group.size + node["up"].shape[0]) * INDEX_BYTES)
    forward, backward = (
        [Traffic("all_to_all", group, round(rows * row)) for row in sent]
        for sent in ((x + chosen + gates, result), (result, x + gates))
    )
    return [counts, *forward], backward


def _opaque(size: int = 0) -> Value:
    return Value((size,), torch.uint8)


def _passes(expert_name: str, share: Share, operands: Sequence[Value], seed: Value) -> WrittenOut:
    """The values between its steps have the sizes for which memory is kept. The real ones depend on the data."""
    node, steps = share.node, Steps()
    up, x, down, chosen, gates, up_bias, down_bias = given = node.arguments_with(operands)[0]
    activation, transposed = node["activation"], dict(zip(("up", "down"), node["transposed"], strict=True))
    work = experts.Experts(activation, transposed, adds_last_bias=share.group("width").index == 0)
    count, group, travels = node["up"].shape[0], share.group("routes"), expert_name == "routes"
    mine, tokens = share.indices(expert_name, count), example(x.shape[0]) * group.size
    choices = math.ceil(tokens * example(chosen.shape[1]) * min(1, ROOM * len(mine) / count))
    rows = min(choices, math.ceil(tokens * min(1, ROOM * _reach(share))))
    wide, outputs = up.shape[1 if transposed["up"] else 2], seed.shape[1]

    def there(*values: Value) -> Sequence[Value]:
        if not travels:
            return values
        arrived = [Value((rows, value.shape[1]), value.dtype) for value in values]
        flight = steps.one(_opaque(sum(value.bytes for value in arrived)), dispatch.send, trip, *values)
        return steps.several(arrived, dispatch.receive, flight)

    def back(values: Sequence[Value], *likes: Value) -> Sequence[Value]:
        if not travels:
            return values
        flight = steps.one(_opaque(2 * sum(value.bytes for value in values)), dispatch.send_back, trip, *values)
        return steps.several(likes, dispatch.collect, flight, trip, dtypes=[like.dtype for like in likes])

    if travels:
        # Replicating sends a weight to each rank and its gradient back, and spares three products for each row.
        break_even = share.flops_per_byte(share.strategy.axes("routes")) * up.dtype.itemsize / 3
        options = {"group": group, "sizes": tuple(share.sizes("routes", count)), "break_even": break_even}
        trip = steps.one(_opaque(rows * INDEX_BYTES), dispatch.route, chosen, **options)
    own_x, own_chosen, own_gates = there(x, chosen, gates)
    indices = _opaque(3 * choices * INDEX_BYTES)
    if travels:
        tables = {"up": up, "down": down, "up_bias": up_bias, "down_bias": down_bias}
        names = [name for name, table in tables.items() if table]
        pairs = steps.one(indices, dispatch.pair_arrivals, trip, own_chosen, *map(tables.get, names), names=names)
    else:
        pairs = steps.one(indices, dispatch.pair_in_place, chosen, experts=count, mine=mine)
    hidden = steps.one(Value((choices, wide), up.dtype), work.widen, pairs, own_x, up, up_bias)
    second = hidden, own_gates, down, down_bias
    total = Value((rows, outputs), down.dtype) if travels else seed
    (result,) = back([steps.one(total, work.narrow, pairs, *second, dtype=total.dtype)], seed)

    (grad,) = there(steps.one(Value(seed.shape, down.dtype), experts.cast, seed, dtype=down.dtype))
    made = [hidden, own_gates, *(Value((choices, n), up.dtype) for n in (wide // activation.sections, outputs))]
    of_hidden, of_gates, active, of_rows = steps.several(made, work.narrow_backward, pairs, grad, *second)
    of_x = steps.one(own_x, work.widen_backward, pairs, of_hidden, own_x, up)
    of_x, of_gates = back([of_x, of_gates], x, gates)
    gradients = (
        steps.one(up, work.matrix_gradient, pairs, own_x, of_hidden, name="up"),
        of_x,
        steps.one(down, work.matrix_gradient, pairs, active, of_rows, name="down"),
        None,
        of_gates,
        up_bias and steps.one(up_bias, work.bias_gradient, pairs, of_hidden, name="up"),
        down_bias and steps.one(down_bias, work.bias_gradient, pairs, of_rows, name="down"),
    )
    flowing = [gradient for gradient, value in zip(gradients, given, strict=True) if value]
    widening = activation.sections * x.shape[1]
    return WrittenOut(
        steps.nodes, result, flowing, (dispatch.send, dispatch.send_back), widening / (widening + outputs)
    )

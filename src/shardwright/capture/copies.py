"""A graph drops clones, and makes equal tensors once. These are the copies that it must keep."""

import torch

from shardwright.capture.recorder import Entry, Recorder
from shardwright.graph.ir import Node, Value
from shardwright.ops.isolation import Isolated
from shardwright.rules.elementwise import kept_copy


def keep_copies(recorder: Recorder, outputs: list[Value]) -> None:
    _keep_clones(recorder, set(map(recorder.root, outputs)))
    _keep_scratch(recorder)


def _keep_clones(recorder: Recorder, returned: set[Value]) -> None:
    """Those between what backward may need and what the script can reach."""
    for node, *_ in recorder.trace:
        is_clone = node.op is torch.ops.aten.clone.default and node.result.dtype.is_floating_point
        is_usual = is_clone and not any(node.kwargs.values())
        if is_usual and (node.result in returned or recorder.is_source(node.args[0])):
            node.op, node.kwargs = kept_copy, {}


def _keep_scratch(recorder: Recorder) -> None:
    """What others' backward may leave figures in is a tensor of its own, and new in each call."""
    scratch = dict.fromkeys(
        recorder.root(x)
        for node, *_ in recorder.trace
        if type(node.op) is Isolated
        for x, operand in zip(node.operands, node.op.operands, strict=True)
        if operand.is_shared
    )
    copies: dict[Node | None, list[Entry]] = {}  # by the node that they follow
    for x in (x for x in scratch if x in recorder.constants or not recorder.is_source(x)):
        original, maker = Value.like(x), x.node
        if maker:
            maker.results, original.node = tuple(original if each is x else each for each in maker.results), maker
        else:
            recorder.constants[original] = recorder.constants.pop(x)
        copies.setdefault(maker, []).append(Entry(Node(kept_copy, (original,), {}, [x], maker.module if maker else "")))
    later = [each for entry in recorder.trace for each in (entry, *copies.get(entry.node, ()))]
    recorder.trace[:] = [*copies.get(None, ()), *later]

"""Hooks and retain_grad on an output that another is made from, as logits are beside their loss.

To autograd a program's outputs are siblings, so what flows from one to another passes no hook. Such hooks are held
back, and run in a replay of the call.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardwright import torch_private
from shardwright.errors import ShardwrightError
from shardwright.lowering.solution import held_for
from shardwright.runtime.executable import Executable
from shardwright.runtime.pipeline import Pipeline
from shardwright.tensors.sharded import ShardedTensor

NO_HOOK = "An output has a hook or retain_grad, and the call can't be made again for its gradient from inside, because"
NO_GRADIENT = (
    "Autograd is asked for the gradient of one of the model's outputs, through another that the model has made from "
    "it. Call retain_grad() on it before a backward() without inputs=, or compute the loss outside the model."
)
Hook = Callable[[Tensor], Tensor | None]
_found: Any = WeakIdKeyDictionary()  # by graph
LATER = "made from it"  # in a node's metadata: by output, the edges of those that are, which mustn't hold the node


class _Held(NamedTuple):
    output: Tensor | None  # if it retains its gradient
    hooks: dict[int, Hook]
    table: dict[int, Hook]  # that they were taken from
    retained: Tensor | None  # by earlier backwards

    def run(self, scale: int, grad: Tensor) -> Tensor:
        grad = grad * scale
        for hook in self.hooks.values():
            grad = grad if (changed := hook(grad)) is None else changed
        if self.output is not None:
            self.output.grad = grad if self.retained is None else self.retained + grad
        return grad / scale


class OutputHooks:
    def __init__(self, executable: Executable | Pipeline, outputs: Sequence[Tensor]) -> None:
        self._outputs = {index: weakref.ref(x) for index, x in enumerate(outputs) if x.requires_grad}
        self._made_from = _made_from(executable) if len(self._outputs) > 1 else {}
        self._held: dict[int, _Held] = {}
        for index, sources in self._made_from.items():
            torch_private.before_autograd_grad(_refuse_gradients_inside)
            for source in self._outputs.keys() & sources if index in self._outputs else ():
                _later(*_edge(outputs[source])).add(_name(*_edge(outputs[index])))
        # Autograd runs these in order, so an output's hooks are taken before it gets to them.
        self._ours = {
            outputs[index].register_hook(unserializable_hook(functools.partial(self._reached, index))).id
            for index in self._made_from
            if index in self._outputs and not isinstance(outputs[index], ShardedTensor)
        }
        inner = self._outputs.keys() & set[int]().union(*self._made_from.values())
        self._tables = {i: weakref.ref(torch_private.hook_table(outputs[i])) for i in inner}  # which outlive them
        self._names = {i: _name(*_edge(outputs[i])) for i in inner}

    def _hooked_before(self, index: int) -> dict[int, _Held]:
        found = {}
        for i in self._tables.keys() & self._made_from.get(index, ()):
            x, table = self._outputs[i](), self._tables[i]() or {}
            # After a change in place, it retains the gradient of its new value.
            retains = x is not None and x.retains_grad and _name(*_edge(x)) == self._names[i]
            x, hooks = x if retains else None, table.keys() - self._ours
            if hooks or x is not None:
                found[i] = _Held(x, {key: table[key] for key in sorted(hooks)}, table, None if x is None else x.grad)
        return found

    def _reached(self, index: int, grad: Tensor | None) -> None:
        for i, each in self._hooked_before(index).items() if grad is not None else ():
            if self._held.setdefault(i, each) is each:
                for key in each.hooks:
                    del each.table[key]

    def take(self, scale: int) -> dict[int, Hook]:
        """As backward begins. `scale` is what the gradients have been divided by."""
        held, self._held = self._held, {}
        for each in held.values():
            each.table.update(each.hooks)
        return {
            index: torch_private.in_this_backward(functools.partial(each.run, scale)) for index, each in held.items()
        }

    def check(self, grads: Sequence[Tensor | None], replayed: Mapping[int, Hook]) -> None:
        for index in (index for index, grad in enumerate(grads) if grad is not None):
            if self._hooked_before(index).keys() - replayed.keys():
                raise ShardwrightError(f"{NO_HOOK} ranks divide it. Compute the loss outside, from that output alone.")


def _edge(x: Any) -> tuple[Any, int]:
    return x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr


def _name(node: Any, place: int) -> tuple[object, int]:
    return node and node.metadata.setdefault("name", object()), place


def _later(node: Any, place: int) -> set[tuple[object, int]]:
    return node.metadata.setdefault((LATER, place), set())


def _refuse_gradients_inside(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    later = {name for node, place in map(_edge, inputs) if node for name in node.metadata.get((LATER, place), ())}
    waiting, seen = list(map(_edge, outputs)) if later else [], set[Any]([None])
    while waiting:
        if _name(*(edge := waiting.pop())) in later:
            raise ShardwrightError(NO_GRADIENT)
        waiting += () if edge[0] in seen else edge[0].next_functions
        seen.add(edge[0])


def _made_from(executable: Executable | Pipeline) -> dict[int, list[int]]:
    """For each output that is made from others, their places. The last to be made comes first."""
    if (graph := executable.graph) not in _found:
        found = graph.made_from or graph.outputs_before(lambda x: held_for(x, executable.solution.strategies))
        _found[graph] = dict(sorted(found.items(), key=lambda item: -len(item[1])))
    return _found[graph]

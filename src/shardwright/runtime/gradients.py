"""How a program's gradients reach the parameters: into those that they have already, or through autograd."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwright import torch_private
from shardwright.graph.ir import Value
from shardwright.layout.layout import Layout
from shardwright.runtime.accumulation import Accumulation
from shardwright.tensors.sharded import ShardedTensor, as_whole


class Delivery:
    """For one backward. `ways` has the layouts that each leaf's gradient takes on the way to its storage."""

    def __init__(
        self,
        parameters: Mapping[Value, Any],
        ways: Mapping[Value, Sequence[Layout]],
        own: Collection[Value],
        accumulation: Accumulation | None,
    ) -> None:
        self._parameters, self._ways, self._own = parameters, ways, own
        self.stops: dict[Value, int] = dict.fromkeys((leaf for leaf in own if leaf in ways), 0)
        self.sums: dict[Value, tuple[int, Tensor]] = {}  # earlier gradients, each with its place on the way
        self._may_set = not torch_private.backward_names_inputs()
        if not self._may_set:
            return
        puts_off = accumulation if accumulation and accumulation.puts_off else None
        for leaf, parameter in parameters.items():
            if (puts_off or parameter.grad is not None) and leaf in ways and leaf not in own:
                place, last = _place_of(parameter, ways[leaf]), len(ways[leaf]) - 1
                stop = puts_off.stop(ways[leaf]) if puts_off and (place is not None or parameter.grad is None) else last
                is_due = place == last and (not stop or takes_own_terms(parameter, ways[leaf]))
                if is_due and parameter.grad.is_whole and _is_all_reduce(parameter, ways[leaf]):
                    place = _as_terms(parameter, ways[leaf][0])
                if max(stop, place or 0) < last:
                    self.stops[leaf] = max(stop, place or 0)
                if place is not None:
                    self.sums[leaf] = place, torch_private.local_tensor(parameter.grad)

    def deliver(self, found: dict[Value, Any]) -> None:
        """Of the mean gradients, it leaves in `found` only what autograd is to accumulate."""
        for leaf, parameter in self._parameters.items():
            if leaf not in found or leaf in self._own:
                continue
            local, found[leaf], sharding, partial = found[leaf], None, parameter.sharding, ()
            if leaf in self.stops:
                sharding, partial = sharding.as_in(self._ways[leaf][self.stops[leaf]])
            if leaf in self.sums:
                if self.sums[leaf][0] != self.stops.get(leaf, len(self._ways[leaf]) - 1):
                    parameter.grad.become(local, sharding, partial)
                continue
            local = local if local.shape == sharding.local_shape else local.reshape(sharding.local_shape)
            grad = ShardedTensor(local, sharding, partial)
            # Autograd would take far longer over it, and might add it to a term that is one rank's own.
            if self._may_set and (parameter.grad is None or parameter.sharding.averaging) and not parameter.has_hooks:
                parameter.grad = grad if parameter.grad is None else parameter.grad.add_(grad)
            else:
                found[leaf] = grad

    def of_one_call(self, leaf: Value, local: Tensor, model_group: Collection[str]) -> Tensor:
        """Whole, from the shares of the mean held by the ranks that divide the call."""
        parameter = self._parameters[leaf]
        sharding, partial = parameter.sharding.as_in(self._ways[leaf][0])
        terms = sharding.wrap(local, tuple(axis for axis in partial if sharding.mesh.names[axis] in model_group))
        return as_whole(terms, meet=False).to(parameter.dtype) * sharding.mesh.size


def takes_own_terms(parameter: Any, way: Sequence[Layout]) -> bool:
    """Whether an earlier whole gradient is averaged with the new one, as by DDP. A rank may have changed its own."""
    sharding = parameter.sharding
    if not sharding.averaging or not _is_all_reduce(parameter, way):
        return False
    return sharding.ranks_along(sharding.as_in(way[0])[1]) == sharding.mesh.size


def _is_all_reduce(parameter: Any, way: Sequence[Layout]) -> bool:
    return len(way) == 2 and parameter.sharding.as_in(way[0])[0] is parameter.sharding


def _as_terms(parameter: Any, layout: Layout) -> int:
    """A gradient that replicas have, as the equal terms of a sum. Returns its new place."""
    sharding, partial = parameter.sharding.as_in(layout)
    count = sharding.ranks_along(partial)
    parameter.grad.become(torch_private.local_tensor(parameter.grad).div_(count), sharding, partial)
    return 0


def _place_of(parameter: Any, way: Sequence[Layout]) -> int | None:
    """Where on the way its gradient lies, if that may be added to unseen."""
    grad = parameter.grad
    if type(grad) is not ShardedTensor or grad.requires_grad or parameter.has_hooks:
        return None
    places = map(parameter.sharding.as_in, way)
    return next((i for i, (like, partial) in enumerate(places) if grad.partial == partial and grad.is_like(like)), None)

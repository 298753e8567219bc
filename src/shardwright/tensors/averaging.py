"""Under batch="local" a gradient is each rank's own until it is averaged, and DDP lets a script see it before that.

An own gradient is a plain tensor, or under no_sync a program's term of the mean. Programs average as they go, unless
the script wants a parameter's own gradient. Then a hook of ours averages it, after the script's hooks have run.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import are_equal, note_write
from shardwright.ranks.world import World
from shardwright.tensors import alone
from shardwright.tensors.comm_hooks import CommHook
from shardwright.tensors.mixing import Mixing
from shardwright.tensors.sharded import Aliases, ShardedTensor, as_part, unchecked_whole, whole_tensor

OF_COPIES = "A call of model.module is always under no_sync, and so is one of its copy."


class Step(Protocol):
    puts_off: bool

    @property
    def has_room(self) -> bool: ...

    def note_backward(self) -> None: ...


class Averaging:
    def __init__(
        self,
        parameters: Mapping[str, Any],
        world: World,
        step: Step,
        is_apart: bool,
        land: Callable[[str, Tensor], Tensor],
    ) -> None:
        """`land` takes a parameter's name and this rank's term of its gradient, and gives the shards of the mean."""
        self._parameters, self._world, self._step, self._land = parameters, world, step, land
        self.is_apart = is_apart  # no rank works on the call of another
        self.is_due = False  # whether the last backward was under no_sync
        self.mixing = Mixing(parameters)
        self.is_in_rounds = False  # of a backward through plain Python, which settles when it ends
        self.is_alone = False  # in a backward that only this rank runs
        self.comm_hook: CommHook | None = None
        self.may_join = False
        self.without_some: Callable[[], None] | None = None  # what averages, once some ranks have joined
        self.arrivals: list[str] = []  # of own gradients since the last mean
        self._are_named = False
        self._hooks: dict[int, list[Any]] = {}  # ours, by parameter
        self._may_owe = True
        self._waiting: set[int] = set()  # the parameters of which some rank has an own gradient, until the step's end
        self._reduced: dict[int, bool] | None = None  # for each gradient, whether it is more than this rank's own
        self._doubted: set[str] = set()
        self._set_aside: dict[int, Aliases] = {}  # by parameter: the gradients whose place a plain one has taken

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(p): name for name, p in reversed(list(self._parameters.items()))}

    @functools.cached_property
    def _split(self) -> list[Any]:
        return [p for p in map(self._parameters.__getitem__, self._names.values()) if p.is_split]

    def note_backward(self) -> None:
        self._step.note_backward()
        self.mixing.note_backward(self.is_due, self._step.puts_off)
        self.is_due, self._reduced = self._step.puts_off, None
        self._may_owe |= self.is_due
        self._name_gradients(False)
        if not self.is_due:
            torch_private.after_backward(self.settle)

    def _name_gradients(self, are_final: bool) -> None:
        """Between backwards, one rank may fetch them. Within one, ranks may come to them by different writes."""
        if are_final != self._are_named:
            self._are_named = are_final
            split = [p for p in self._split if getattr(p.grad, "is_split", False)]
            alone.name_gradients(split) if are_final else alone.forget_names([p.grad for p in split])

    def retire(self) -> None:
        for hook in itertools.chain(*self._hooks.values()):
            hook.remove()

    def start_over(self) -> None:
        """With all ranks, after steps that only some have made."""
        self._may_owe, self._are_named, self.is_due, self.arrivals = True, False, False, []

    @property
    def wants_order(self) -> bool:
        """DDP orders its buckets as the first backward's gradients arrive, and a program delivers all at once."""
        return bool(self.comm_hook and not self.comm_hook.has_run)

    @property
    def keeps_own(self) -> bool:
        """Whether all of the coming backward's gradients are wanted as each rank's own. It is known before forward."""
        return bool(self.comm_hook or self.without_some or (self.may_join and self._step.puts_off))

    def doubt_earlier(self) -> None:
        """As a backward begins. A rank may have changed a gradient that it has all of, and DDP would average that."""
        self._doubted |= self._names_where(is_whole)
        self._may_owe = True

    @property
    def has_shown_own(self) -> bool:
        return bool(self._hooks) or self.mixing.is_wanted

    def may_mix(self, is_on_trial: bool = True) -> bool:
        """Before a call: whether no own gradient seems wanted. On trial, the script must have made a step like this."""
        is_tried = not is_on_trial or self._step.puts_off in self.mixing.steps
        return is_tried and not any(map(self.wants_own, self._parameters.values()))

    @property
    def is_waiting(self) -> bool:
        """Whether `_waits` may hold of a parameter without a gradient."""
        return self.keeps_own or self.is_alone or bool(self._waiting)

    def is_watched(self, parameter: Tensor) -> bool:
        return id(parameter) in self._hooks

    def wants_own(self, parameter: Any) -> bool:
        """Within a function's backward."""
        is_asked_for = torch_private.backward_names_inputs() and torch_private.is_asked_for(parameter)
        return parameter.has_hooks or is_asked_for or self._waits(parameter)

    def _waits(self, parameter: Tensor) -> bool:
        """Whether it is averaged only as backward ends."""
        return self.keeps_own or self.is_alone or type(parameter.grad) is Tensor or id(parameter) in self._waiting

    def may_keep(self, parameter: Any) -> bool:
        """Whether its gradient can stay the rank's own after this backward."""
        has_room = self._step.has_room and not getattr(parameter.grad, "is_split", False)
        return self._step.puts_off and (has_room or not parameter.is_split)

    def watch(self, parameter: Tensor) -> None:
        """Put our hooks after all others."""
        if (name := self._names.get(id(parameter))) is None:
            return
        for hook in self._hooks.get(id(parameter), ()):
            hook.remove()
        self._hooks[id(parameter)] = [
            Tensor.register_hook(parameter, functools.partial(self._arriving, name)),
            Tensor.register_post_accumulate_grad_hook(parameter, self._arrived),
        ]

    def before_call(self, is_plain: bool = False) -> None:
        """With all ranks. In a backward through plain Python they aren't in step, so no sum may wait for it."""
        if self.keeps_own:
            self.make_all_plain()
        for key in self._hooks:
            if _has_late_hooks(parameter := self._parameters[self._names[key]]):
                self.mixing.refuse_hook()
                self._make_plain(parameter, unchecked_whole)
        if not self._may_owe:
            return
        for p in self._parameters.values() if is_plain else ():
            if getattr(p.grad, "partial", ()) and not is_own(p.grad):
                p.grad.become(as_part(p.grad, p.sharding), p.sharding)
        if not self._step.puts_off:  # a program adds to its own terms by itself
            (names,) = self._on_any_rank(self._names_where(is_own if is_plain else lambda grad: type(grad) is Tensor))
            self._waiting = {id(self._parameters[name]) for name in names}

    @torch.no_grad()
    def settle(self, always: bool = False) -> None:
        """With all ranks, at the end of a backward outside no_sync: average the gradients that are still their own."""
        if self._step.puts_off or self.is_in_rounds:
            return
        if always or self._may_owe:
            self._may_owe, self._waiting = False, set()
            (self.without_some or self._average_own)()
            self.arrivals = []
        self._name_gradients(True)

    def _average_own(self) -> None:
        self.mixing.settle(self._world)
        names, doubted = self._on_any_rank(self._names_where(is_own), self._doubted)
        grads, self._doubted = {name: self._parameters[name].grad for name in doubted if name not in names}, set()
        state = {name: unchecked_whole(grad) for name, grad in grads.items() if is_whole(grad)}
        if grads and not are_equal(self._world.control, state, list(state)):
            names += grads
        parameters = [self._parameters[name] for name in names]
        if parameters and any(self._world.gather(any(getattr(p.grad, "is_split", False) for p in parameters))):
            raise ShardwrightError(
                "Some ranks have a gradient of their own where others have shards of the mean. Set gradients, and "
                "register hooks that run after their accumulation, on every rank."
            )
        for name, mean in self.means(names, lambda name: self._parameters[name].grad):
            self._store(self._parameters[name], mean)
        self._set_aside = {}

    def means(
        self, names: list[str], grad_of: Callable[[str], Tensor | None], count: int = 0
    ) -> Iterator[tuple[str, Tensor]]:
        """With all ranks. They are whole. It holds on to no gradient, which would pass for the script's doing so."""

        def term(name: str) -> Tensor | None:
            return None if (grad := grad_of(name)) is None else whole_tensor(grad)

        hooked = self.comm_hook.reduce({x: term(x) for x in names}, self.arrivals) if self.comm_hook and names else {}
        if split := [x for name, x in hooked.items() if self._parameters[name].is_split and not self.without_some]:
            note_write(self._world.control, (), split)  # a hook may leave each rank other numbers
        for name in names:
            yield name, hooked.pop(name) if name in hooked else self.mean(self._parameters[name], term(name), count)

    def _store(self, parameter: Any, mean: Tensor) -> None:
        """DDP writes it into the gradient that is there, which the script may hold."""
        if type(parameter.grad) is Tensor and not parameter.grad.is_sparse:
            parameter.grad.copy_(mean)
            if not _is_dropped(parameter):
                return
            parameter.grad = next(iter(self._set_aside.get(id(parameter), {}).values()), None)
        shards: Any = shards_of(parameter, mean)
        if type(grad := parameter.grad) is not ShardedTensor or grad._view:
            parameter.grad = shards
        elif grad.is_like(parameter.sharding):
            grad.become(grad._local_tensor.copy_(shards._local_tensor), parameter.sharding)
        else:
            grad.become(shards._local_tensor, parameter.sharding)

    def make_all_plain(self) -> None:
        """With all ranks."""
        self.mixing.refuse_hook()
        for name in self._names.values():
            self._make_plain(self._parameters[name], unchecked_whole)

    def _make_plain(self, parameter: Tensor, whole: Callable[[Any], Tensor]) -> None:
        if isinstance(grad := parameter.grad, ShardedTensor):
            self._set_aside[id(parameter)], parameter.grad = grad.aliases, whole(grad).clone()

    @torch.no_grad()
    def mean(self, parameter: Tensor, term: Tensor | None, count: int = 0) -> Tensor:
        """With all ranks. It is whole."""
        if term is None:
            term = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._world.device)
        total = collectives.all_reduce(self._world.everyone, term.to_dense().to(parameter.dtype)).wait()
        return total.div_(count or self._world.size)

    def _names_where(self, applies: Callable[[Tensor | None], bool]) -> set[str]:
        return {name for name in self._names.values() if applies(self._parameters[name].grad)}

    def _on_any_rank(self, *names: set[str]) -> list[list[str]]:
        """Each set's union over the ranks, in one exchange."""
        return [sorted(set[str]().union(*theirs)) for theirs in zip(*self._world.gather(names), strict=True)]

    def check_readable(self, x: ShardedTensor) -> None:
        """While gradients are due, a rank can read its own only where it has kept all of it."""
        grads = (p.grad for p in self._parameters.values() if isinstance(p.grad, ShardedTensor))
        if self._reduced is None:
            self._reduced = {id(grad.writes): self.mixing.is_mixed or not grad.is_own_term for grad in grads}
            self.check_readable(x)
        elif id(x.writes) in self._reduced and not self._reduced[id(x.writes)]:
            self.mixing.is_wanted = True
        elif id(x.writes) in self._reduced and any(grad.writes is x.writes for grad in grads):
            self.mixing.is_wanted = True
            raise ShardwrightError(
                "This gradient is from a backward under no_sync, after which DDP would give each rank's own, and this "
                "plan keeps only their mean. Read or change it after the last backward, drop no_sync, or pass "
                f"recipe={{'data': 'dp'}}. {OF_COPIES}"
            )

    def _arriving(self, name: str, grad: Tensor | None) -> Tensor | None:
        """A sharded gradient is the same on all ranks and so its own mean, or else a term that a program has left."""
        parameter = self._parameters[name]
        if grad is None or torch_private.is_asked_for(parameter):
            return grad
        is_placed = isinstance(grad, ShardedTensor) and (grad.partial or grad.is_like(parameter.sharding))
        waits = _has_late_hooks(parameter) or self._waits(parameter)
        if waits or (not is_placed and (self.may_keep(parameter) or is_own(parameter.grad))):
            self._make_plain(parameter, _fetched if self.is_alone else whole_tensor)
            return whole_tensor(grad)
        return grad if is_placed else self._land(name, whole_tensor(grad))

    def _arrived(self, parameter: Tensor) -> None:
        if type(parameter.grad) is Tensor and not self.is_alone:
            self._may_owe = True
            self.arrivals += [self._names[id(parameter)]] * (not self._step.puts_off)
            self.note_backward()


def shards_of(parameter: Any, whole: Tensor) -> Tensor:
    return parameter.sharding.wrap(parameter.sharding.cut(whole, parameter.dtype, whole.device))


def _fetched(grad: Any) -> Tensor:
    return alone.read(grad) if grad.writes.name else whole_tensor(grad)


def is_own(grad: Tensor | None) -> bool:
    view = getattr(grad, "_view", None)
    return type(grad) is Tensor or getattr(view.base if view else grad, "is_own_term", False)


def is_whole(grad: Tensor | None) -> bool:
    return isinstance(grad, ShardedTensor) and grad.is_whole


def _has_late_hooks(parameter: Tensor) -> bool:
    """Of the script's, that run after accumulation. They must find all of `grad`, and may change it."""
    return torch_private.count_hooks(parameter)[1] > 1


def _is_dropped(parameter: Tensor) -> bool:
    """Drops its plain gradient, unless something else shows that memory."""
    grad: Any = parameter.grad
    same, memory = weakref.ref(grad), weakref.ref(grad.untyped_storage())
    place = grad.storage_offset(), grad.shape, grad.stride()
    parameter.grad = grad = None
    if (storage := memory()) is not None:
        grad = same()
        parameter.grad = (
            torch.empty(0, dtype=parameter.dtype, device=storage.device).set_(storage, *place) if grad is None else grad
        )
    return storage is None

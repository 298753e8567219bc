"""The tensors that users hold: each rank has a shard, and every operator means the whole tensor."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.ranks.agreement import compare_gradient
from shardwright.ranks.roll_call import all_are_here, calling_lines
from shardwright.ranks.world import control_of
from shardwright.tensors import alone, exporting, fetching
from shardwright.tensors.arguments import Args, Kwargs, tensors_in, written_in
from shardwright.tensors.exporting import Exported
from shardwright.tensors.fetching import Contents
from shardwright.tensors.operators import Action, describe

if TYPE_CHECKING:
    from shardwright.tensors.shards import Sharding

aten = torch.ops.aten
READING_NOTHING = (Action.ALIAS, Action.VIEW, Action.VIEW_IN_PLACE, Action.COMPOSITE)
PREDECESSOR = "_sharded_before"  # of a whole parameter: the sharded one that is to hold its shards again
HANDLERS: dict[Action, Callable[[Any, Args, Kwargs, Args], Any]] = {}  # filled by handlers.py


class View(NamedTuple):
    """It holds no data: each use gathers the base, so it sees later writes, and backward keeps nothing whole."""

    base: "ShardedTensor"
    of: Callable[[Tensor], Tensor]


class ShardedTensor(Exported):
    """A DTensor in the shape that the user gave it. It shares only the name, and runs its operators itself."""

    # Its dictionary has only what a script attaches, as the whole tensor that plain code gets has the same one.
    __slots__ = ("_aliases", "_is_param", "_lands_gradients", "_local_tensor", "_view", "partial", "sharding", "writes")
    __torch_function__ = torch_private.no_torch_function
    _local_tensor: Tensor  # of a view, on `meta`
    _view: View | None
    _lands_gradients: Any  # whether it does, or the handle of the hook that does
    _aliases: "Aliases | None"
    sharding: "Sharding"
    partial: tuple[int, ...]  # the axes over which a sum is still to be taken
    writes: Contents  # which aliases share

    def __new__(
        cls, local: Tensor, sharding: "Sharding", partial: tuple[int, ...] = (), view: View | None = None
    ) -> "ShardedTensor":
        strides, offset = (None, None) if sharding.split_axes or partial else (local.stride(), local.storage_offset())
        device = view.base.device if view else local.device
        self = torch_private.wrapper_subclass(cls, sharding.shape, strides, offset, dtype=local.dtype, device=device)
        self._local_tensor, self.sharding, self.partial, self._view = local, sharding, partial, view
        self._lands_gradients, self._aliases, self.writes = False, None, view.base.writes if view else Contents((0,))
        return self

    __init__ = object.__init__

    @classmethod
    @torch_private.outside_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        action, written = describe(op)
        kwargs = kwargs or {}
        if len(types) > 1 and DTensor in types and not (written and are_ours(written_in(written, args, kwargs))):
            args, kwargs = torch_private.tree_map_only(cls, _as_dtensor, (args, kwargs))
            return op(*args, **kwargs)
        if action is not Action.ALIAS and torch.is_grad_enabled():
            for x in tensors_in(args, kwargs):
                if type(x) is cls:
                    x._expect_gradient()
        split = [] if action in READING_NOTHING else alone.optional(tensors_in(args, kwargs))
        changed = [x for x in written_in(written, args, kwargs) if type(x) is cls] if written else []
        if split and action is Action.COLLECTIVE:
            alone.rejoin(split)
        elif split and alone.is_alone(split, str(op), writes=any(x.is_split for x in changed)):
            return alone.run(op, args, kwargs, written_in(written, args, kwargs))
        if not written:
            result = HANDLERS[action](op, args, kwargs, written)
            if split:
                alone.name_results(result, split[0])
            return result
        if not changed:
            return HANDLERS[action](op, args, kwargs, written)
        contents, device = [x.writes for x in changed], changed[0].device
        if device.type != "cpu":
            torch_private.copy_snapshots_of(changed)
        fetching.note_write(contents, device)
        try:
            return HANDLERS[action](op, args, kwargs, written)
        finally:
            fetching.note_write(contents, device)

    def _expect_gradient(self) -> None:
        """From code outside a program, which may give it in any layout."""
        if not self._lands_gradients and self.requires_grad and self.is_leaf:
            self._lands_gradients = True
            if averaging := self.sharding.averaging:
                averaging.watch(self)
            else:
                self._lands_gradients = self.register_hook(functools.partial(landed, self.sharding))

    def register_hook(self, hook: Any) -> Any:
        # A program's node has an edge to each weight, also when the outputs that a loss uses don't need that one.
        return self._before_ours(super().register_hook(lambda grad: None if grad is None else hook(grad)))

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return self._before_ours(super().register_post_accumulate_grad_hook(hook))

    def _before_ours(self, handle: Any) -> Any:
        if averaging := self.sharding.averaging:
            averaging.watch(self)
        return handle

    @property
    def has_hooks(self) -> bool:
        """Of the script's own."""
        averaging = self.sharding.averaging
        return torch_private.has_any_hook(self) and sum(torch_private.count_hooks(self)) > (
            2 * averaging.is_watched(self) if averaging else bool(self._lands_gradients)
        )

    def is_like(self, sharding: "Sharding") -> bool:
        return not self._view and self.sharding.matches(sharding)

    @property
    def is_split(self) -> bool:
        return bool((self._view.base if self._view else self).sharding.split_axes)

    @property
    def stamp(self) -> object:
        """It changes with every write."""
        return self.writes.name, self.writes[0], self.writes.lone, torch_private.version(self._local_tensor)

    @property
    def is_own_term(self) -> bool:
        """Whether it is this rank's share of a mean that DDP, under no_sync, would not have taken yet."""
        if not self.partial or not (averaging := self.sharding.averaging):
            return False
        return averaging.is_apart and self.sharding.ranks_along(self.partial) == self.sharding.mesh.size

    def become(self, local: Tensor, sharding: "Sharding", partial: tuple[int, ...] = ()) -> None:
        """Take other contents in another layout. So do its aliases, as the script may hold any of them."""
        before, local, self.writes.name = self._local_tensor, local.reshape(sharding.local_shape), None
        for x in self._aliases.values() if self._aliases else (self,):
            if x._local_tensor is before:
                x._local_tensor, x.sharding, x.partial = local, sharding, partial

    @property
    def aliases(self) -> "Aliases":
        """Those that are alive, with itself, by their ids."""
        if self._aliases is None:
            self._aliases = weakref.WeakValueDictionary({id(self): self})
        return self._aliases

    @property
    def is_whole(self) -> bool:
        """Whether this rank holds all of it."""
        return not (self.sharding.split_axes or self.partial or self._view)

    @property
    def device_mesh(self) -> DeviceMesh:
        return self.sharding.device_mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return tuple(Partial() if axis in self.partial else x for axis, x in enumerate(self.sharding.placements))

    _spec = property(torch_private.dtensor_spec)

    @property
    def __tensor_flatten__(self) -> NoReturn:
        raise AttributeError  # or torch.compile would rebuild it as a DTensor, and Module.to would drop its hooks

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if grad_placements is not None:
            return self.redistribute(placements=_replicas(self)).to_local(grad_placements=grad_placements)
        if _is_alone(self):
            return whole_tensor(self, alone.read(self).clone())
        base = self._view.base if self._view else self
        if 1 < base.sharding.ranks_along(base.sharding.split_axes) == base.sharding.mesh.size:
            meet_for(base)  # otherwise one replica's ranks may gather it without the others
        return whole_tensor(self)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        alone.rejoin([self])
        if grad_placements is not None:
            return _as_dtensor(self).to_local(grad_placements=grad_placements)
        return whole_tensor(self) if self._view else _Local.apply(self)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        return _as_dtensor(self).redistribute(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if self._view:
            raise ShardwrightError("The data of a view of a sharded tensor can't be replaced. Use copy_.")
        if value.shape != self.shape:  # as to resize an embedding. It is whole until the model is parallelized again
            whole = (alone.read(value) if _is_alone(value) else as_whole(value)).detach()
            self.sharding, self.writes = self.sharding.replica(whole.shape), Contents(self.writes)
            self._take(whole, Contents((0,)))
            return
        is_shared = holds_part(value, self.sharding)
        if is_shared and torch_private.local_tensor(value) is self._local_tensor:
            return
        alone.note_replacement(self)
        if not is_shared and _is_alone(self, value, writes=self.is_split):
            value = alone.read(value).detach()
            if self.is_split:
                self._take(*alone.replacement(self, value))
                return
        with torch.no_grad():
            local = as_part(value, self.sharding)
            local, partial = (local / self.sharding.mesh.size, self.partial) if self.is_own_term else (local, ())
        local = local if local.stride() == self._local_tensor.stride() else local.contiguous()
        is_shared = isinstance(value, ShardedTensor) and local is value._local_tensor
        self._take(local, value.writes if is_shared else Contents((0,)), partial)  # type: ignore[attr-defined]

    def _take(self, local: Tensor, contents: Contents, partial: tuple[int, ...] = ()) -> None:
        """Earlier aliases keep the old memory."""
        Tensor.data.__set__(self, ShardedTensor(local, self.sharding))  # type: ignore[attr-defined]
        old, self.writes, self._local_tensor, self.partial = self.writes, contents, local, partial
        if old.name:
            old.fetcher.name(self, old.name[0], (old, old.sharding.control.meetings))
        elif not contents.name:
            contents[0] += old[0] + 1

    def take_over(self, other: Any) -> Any:
        """A parameter's shards in a new plan. Optimizers and the script go on holding this one."""
        if hasattr(self._lands_gradients, "remove"):
            self._lands_gradients.remove()
        torch.autograd.graph.increment_version(self._local_tensor)  # a backward of the last plan's is refused
        self.grad, self._lands_gradients, self._aliases = None, False, None
        self.sharding, self.writes = other.sharding, Contents((0,))
        self._take(other._local_tensor, Contents((0,)))
        return self

    def _values(self) -> Tensor:
        return alone.read(self) if _is_alone(self) else as_whole(self)

    def _fetch(self, seconds: float) -> Tensor:
        """The whole tensor, for something that one rank may well be doing alone."""
        if self._view:
            return self._view.of(self._view.base._fetch(seconds))
        if self.writes.name and alone.is_alone([self], None, seconds=exporting.BRIEF_SECONDS):
            return self.writes.fetcher.fetch(self)
        subject = calling_lines(), self.shape, self.dtype, self.sharding.layout
        if self.writes.name or self.is_whole or all_are_here(self.device_mesh, subject, seconds):
            return as_whole(self)
        raise ShardwrightError(
            f"This rank holds only a part of a tensor of the shape {list(self.shape)}, and the others are not "
            "pickling it. Call sw.full_state_dict(model) or .full_tensor() on every rank and save the result, or "
            "use sw.save."
        )


Aliases = weakref.WeakValueDictionary[int, ShardedTensor]


def wrap(local: Tensor, sharding: "Sharding", partial: tuple[int, ...] = ()) -> Tensor:
    if local.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(local, sharding, partial)
    return ShardedTensor(local.detach() if local.requires_grad else local, sharding, partial)


def whole_tensor(x: Tensor, fetched: Tensor | None = None) -> Tensor:
    """Plain and dense. Unless ranks have calls of their own, its gradient must be the same on all."""
    if not isinstance(x, ShardedTensor):
        return as_whole(x).to_dense()
    if x.sharding.averaging and torch.is_grad_enabled():
        x._expect_gradient()
    return _Whole.apply(x, fetched)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, sharding: "Sharding", partial: tuple[int, ...]) -> Tensor:
        ctx.sharding = sharding
        ctx.set_materialize_grads(False)
        return ShardedTensor(local.detach(), sharding, partial)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else as_part(_compared(ctx.sharding, grad), ctx.sharding), None, None


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        ctx.sharding = x.sharding
        return x._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return wrap(grad.contiguous(), ctx.sharding)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, fetched: Tensor | None) -> Tensor:
        ctx.sharding, ctx.is_leaf = x.sharding, x.is_leaf
        ctx.set_materialize_grads(False)
        return (as_whole(x, meet=False) if fetched is None else fetched).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if ctx.sharding.averaging:
            return grad, None
        return landed(ctx.sharding, grad if grad is None or ctx.is_leaf else _compared(ctx.sharding, grad)), None


def _compared(sharding: "Sharding", grad: Tensor) -> Tensor:
    """Once a whole gradient has been cut, nothing shows that the ranks computed different ones."""
    if not (isinstance(grad, ShardedTensor) and grad.is_like(sharding)):
        compare_gradient(sharding.device_mesh, grad := as_whole(grad))
    return grad


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: "Sharding") -> Tensor:
        return ShardedTensor(as_part(x, sharding), sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return whole_tensor(grad), None


def _is_alone(*tensors: Tensor, writes: bool = False) -> bool:
    return bool(split := alone.optional(tensors)) and alone.is_alone(split, None, writes)


def landed(sharding: "Sharding", grad: Tensor | None) -> Tensor | None:
    """A gradient in the layout of its tensor."""
    if grad is None or (isinstance(grad, ShardedTensor) and grad.is_like(sharding)):
        return grad
    return grad if grad.is_sparse else _Cut.apply(grad, sharding)


# Between layouts. None of these is differentiable, and a sharding of None means the whole tensor.


def meet_for(x: ShardedTensor) -> None:
    """Before a collective that the user's code causes, which a rank may have come to alone."""
    control_of(x.device_mesh).meet(f"use all of a sharded tensor of the shape {list(x.shape)}")


def as_whole(x: Tensor, meet: bool = True) -> Tensor:
    if isinstance(x, ShardedTensor):
        if x._view:
            return x._view.of(as_whole(x._view.base, meet))
        if (averaging := x.sharding.averaging) and averaging.is_due and not torch_private.is_in_backward():
            averaging.check_readable(x)
        if meet and not (x.is_whole or x.is_own_term):
            meet_for(x)
        return unchecked_whole(x)
    if isinstance(x, DTensor):
        # One axis at a time: on a mesh that the user has flattened, DTensor's merged gather misplaces ragged shards.
        for axis in reversed(range(x.device_mesh.ndim)):
            x = x.redistribute(placements=[*x.placements[:axis], *_replicas(x)[axis:]])
        return x.to_local()
    return x


def unchecked_whole(x: ShardedTensor) -> Tensor:
    if x.writes.whole is not None:
        alone.rejoin([x])
    return x.sharding.join(summed(x)) if x.sharding.split_axes else summed(x)


def summed(x: ShardedTensor) -> Tensor:
    local = x._local_tensor
    if x.is_own_term:
        return local * x.sharding.mesh.size
    for group in x.sharding.groups(x.partial) if x.partial else ():
        local = collectives.all_reduce(group, local.contiguous()).wait()
    return local


def holds_part(x: Tensor, sharding: "Sharding | None") -> bool:
    """Whether `as_part` is the tensor's own memory."""
    if not isinstance(x, ShardedTensor):
        return sharding is None and not isinstance(x, DTensor)
    return x.is_whole if sharding is None else not (x.partial or x._view) and x.sharding.matches(sharding)


def as_part(x: Tensor, sharding: "Sharding | None") -> Tensor:
    if sharding is None:
        return as_whole(x)
    if isinstance(x, ShardedTensor) and x.is_like(sharding):
        return summed(x)
    return sharding.cut(as_whole(x).to_dense().expand(sharding.shape), x.dtype, x.device)


def store_part(x: Tensor, part: Tensor, sharding: "Sharding | None") -> None:
    if not isinstance(x, ShardedTensor):
        whole = sharding.join(part) if sharding else part
        x.copy_(DTensor.from_local(whole, x.device_mesh, _replicas(x)) if isinstance(x, DTensor) else whole)
    elif x._view:
        base = as_whole(x._view.base)
        x._view.of(base).copy_(sharding.join(part) if sharding else part)
        store_part(x._view.base, base, None)
    elif x.is_own_term:
        torch.div(sharding.join(part) if sharding else part, x.sharding.mesh.size, out=x._local_tensor)
    else:
        if sharding is None or not x.sharding.matches(sharding):
            part = x.sharding.cut(sharding.join(part) if sharding else part, part.dtype, part.device)
        # Aliases know it as partial, so it stays so: the first replica holds the sum.
        is_first = not any(x.sharding.here[axis] for axis in x.partial)
        x._local_tensor.copy_(part) if is_first else x._local_tensor.zero_()


def _replicas(x: Any) -> list[Placement]:
    return [Replicate()] * x.device_mesh.ndim


def _as_dtensor(x: ShardedTensor) -> DTensor:
    if x._view or x.sharding.view != x.sharding.shape or x.sharding.holder:
        return DTensor.from_local(whole_tensor(x), x.device_mesh, _replicas(x))
    return DTensor.from_local(x.to_local(), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


def are_ours(tensors: Sequence[Tensor]) -> bool:
    return all(isinstance(x, ShardedTensor) for x in tensors)


def as_replica(like: ShardedTensor, whole: Tensor) -> Tensor:
    return ShardedTensor(whole, like.sharding.replica(whole.shape)) if whole.layout == torch.strided else whole

"""The tensors that users hold: each rank has a shard, and every operator means the whole tensor.

An operator's operands are brought to one layout, it runs on plain tensors, and what it changed is written back. That
layout is the whole tensor, but for the operators that `operators.py` knows to be right on shards.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from shardwright import torch_private
from shardwright.comm import collectives
from shardwright.errors import ShardwrightError
from shardwright.runtime import lending
from shardwright.runtime.agreement import compare_gradient
from shardwright.runtime.operators import Action, describe
from shardwright.runtime.roll_call import all_are_here, calling_lines
from shardwright.runtime.world import control_of

if TYPE_CHECKING:
    from shardwright.runtime.shards import Sharding

    _Base = Tensor
else:
    _Base = torch_private.dtensor_base()

aten = torch.ops.aten
BRIEF_SECONDS, PICKLING_SECONDS = 1, 60  # how long a rank waits for the others to do the same
Args = Sequence[Any]
Kwargs = dict[str, Any]


class _View(NamedTuple):
    """It holds no data: each use gathers the base, so it sees later writes, and backward keeps nothing whole."""

    base: "ShardedTensor"
    of: Callable[[Tensor], Tensor]


class ShardedTensor(_Base):
    """A DTensor in the shape that the user gave it. It shares only the name, and runs its operators itself."""

    __slots__ = ("_lands_gradients", "_local_tensor", "_view", "partial", "sharding", "writes")
    __torch_function__ = torch_private.no_torch_function
    _local_tensor: Tensor  # of a view, on `meta`
    _view: _View | None
    _lands_gradients: bool
    sharding: "Sharding"
    partial: tuple[int, ...]  # the axes over which a sum is still to be taken
    writes: list[int]  # one count, which aliases share: it goes up as each write begins, and as it ends

    def __new__(
        cls, local: Tensor, sharding: "Sharding", partial: tuple[int, ...] = (), view: _View | None = None
    ) -> "ShardedTensor":
        strides, offset = (None, None) if sharding.split_axes or partial else (local.stride(), local.storage_offset())
        device = view.base.device if view else local.device
        self = torch_private.wrapper_subclass(cls, sharding.shape, strides, offset, dtype=local.dtype, device=device)
        self._local_tensor, self.sharding, self.partial, self._view = local, sharding, partial, view
        self._lands_gradients, self.writes = False, view.base.writes if view else [0]
        return self

    __init__ = object.__init__

    @classmethod
    @torch_private.outside_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        action, written = describe(op)
        kwargs = kwargs or {}
        if len(types) > 1 and DTensor in types and not (written and _are_ours(_written(written, args, kwargs))):
            args, kwargs = torch_private.tree_map_only(cls, _as_dtensor, (args, kwargs))
            return op(*args, **kwargs)
        if action is not Action.ALIAS and torch.is_grad_enabled():
            for x in _tensors(args, kwargs):
                if type(x) is cls and not x._lands_gradients and x.requires_grad and x.is_leaf:
                    x._lands_gradients = True
                    x.register_hook(functools.partial(_landed, x.sharding))
        if not written:
            return _HANDLERS[action](op, args, kwargs, written)
        changed = [x for x in _written(written, args, kwargs) if type(x) is cls]
        _count_writes(changed)
        try:
            return _HANDLERS[action](op, args, kwargs, written)
        finally:
            _count_writes(changed)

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
        base = self._view.base if self._view else self
        mesh = base.sharding.mesh
        if 1 < math.prod(mesh.shape[axis] for axis in base.sharding.split_axes) == mesh.size:
            _meet(base)  # otherwise one replica's ranks may gather it without the others
        return whole_tensor(self)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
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
        if value.shape != self.shape or self._view:
            raise ShardwrightError(
                f"The data of a sharded tensor of the shape {list(self.shape)} can't be replaced by {list(value.shape)}"
                f"{', as it is a view' if self._view else ''}. Resize the model before parallelize, or use copy_."
            )
        with torch.no_grad():
            local = _part(value, self.sharding)
        local = local if local.stride() == self._local_tensor.stride() else local.contiguous()
        if local is not self._local_tensor:
            Tensor.data.__set__(self, ShardedTensor(local, self.sharding))  # type: ignore[attr-defined]
            writes = value.writes if isinstance(value, ShardedTensor) and local is value._local_tensor else [0]
            writes[0] += self.writes[0]
            self.writes = writes  # earlier aliases keep the old memory
            self._local_tensor, self.partial = local, ()
            _count_writes([self])

    # torch.tensor([x]) calls these where no operator reaches __torch_dispatch__.

    def __float__(self) -> float:
        return float(_whole(self))

    def __int__(self) -> int:
        return int(_whole(self))

    def __index__(self) -> int:
        return operator.index(_whole(self))

    def __bool__(self) -> bool:
        return bool(_whole(self))

    def tolist(self) -> Any:
        return _whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self.full_tensor().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        try:
            return repr(self._fetch(BRIEF_SECONDS).detach().requires_grad_(self.requires_grad))
        except ShardwrightError:
            return f"<{self.dtype} {list(self.shape)}, sharded: print it on every rank to see its values>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As the plain, whole tensor, which opens anywhere. It is on the host, since a file's all are held at once."""
        whole = self._fetch(PICKLING_SECONDS).detach().to("cpu", copy=self.is_whole or bool(self._view))
        is_parameter = isinstance(self, nn.Parameter)
        whole = nn.Parameter(whole, self.requires_grad) if is_parameter else whole.requires_grad_(self.requires_grad)
        return whole.__reduce_ex__(protocol)

    def _fetch(self, seconds: float) -> Tensor:
        """The whole tensor, for something that one rank may well be doing alone."""
        if self._view:
            return self._view.of(self._view.base._fetch(seconds))
        lender, lines = lending.lender_of(self), calling_lines()
        subject = lines, self.shape, self.dtype, self.sharding.layout
        if lender and (lender.is_borrowing_for(lines) or not all_are_here(self.device_mesh, subject, BRIEF_SECONDS)):
            return lender.borrow(self, lines)
        if lender or self.is_whole or all_are_here(self.device_mesh, subject, seconds):
            return _whole(self)
        raise ShardwrightError(
            f"This rank holds only a part of a tensor of the shape {list(self.shape)}, and the others are not "
            "pickling it. Call sw.full_state_dict(model) or .full_tensor() on every rank and save the result, or "
            "use sw.save."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if self.is_leaf and not isinstance(self, nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    # torch.distributed.checkpoint's protocol. A factored shard is several boxes of the tensor.

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties = metadata.TensorProperties(self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(fqn, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks().items()]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._blocks()[index.offset]

    def _blocks(self) -> dict[torch.Size, Tensor]:
        if self.partial or self._view:
            raise ShardwrightError("A view, or a gradient under no_sync, has no shards to save or load. Clone it.")
        blocks = self.sharding.blocks(self._local_tensor)
        return {torch.Size(side.start for side in box): block for box, block in blocks}


torch_private.allow_foreach(ShardedTensor)


def wrap(local: Tensor, sharding: "Sharding", partial: tuple[int, ...] = ()) -> Tensor:
    if local.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(local, sharding, partial)
    return ShardedTensor(local.detach() if local.requires_grad else local, sharding, partial)


def whole_tensor(x: Tensor) -> Tensor:
    """Plain and dense. Its gradient must be the same on every rank, and reaches `x` in the layout of `x`."""
    return _Whole.apply(x) if isinstance(x, ShardedTensor) else _whole(x).to_dense()


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, sharding: "Sharding", partial: tuple[int, ...]) -> Tensor:
        ctx.sharding = sharding
        ctx.set_materialize_grads(False)
        return ShardedTensor(local.detach(), sharding, partial)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _part(_compared(ctx.sharding, grad), ctx.sharding), None, None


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
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        ctx.sharding, ctx.is_leaf = x.sharding, x.is_leaf
        ctx.set_materialize_grads(False)
        return _whole(x, meet=False).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return _landed(ctx.sharding, grad if grad is None or ctx.is_leaf else _compared(ctx.sharding, grad))


def _compared(sharding: "Sharding", grad: Tensor) -> Tensor:
    """Once a whole gradient has been cut, nothing shows that the ranks computed different ones."""
    if not isinstance(grad, ShardedTensor) or grad._view or not grad.sharding.matches(sharding):
        compare_gradient(sharding.device_mesh, grad := _whole(grad))
    return grad


class _Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: "Sharding") -> Tensor:
        return ShardedTensor(_part(x, sharding), sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return whole_tensor(grad), None


def _count_writes(tensors: Sequence[ShardedTensor]) -> None:
    if tensors and not tensors[0].is_cpu:
        lending.note_write(tensors[0].device)
    for x in tensors:
        x.writes[0] += 1


def _landed(sharding: "Sharding", grad: Tensor | None) -> Tensor | None:
    """A gradient in the layout of its tensor."""
    if grad is None or (isinstance(grad, ShardedTensor) and not grad._view and grad.sharding.matches(sharding)):
        return grad
    for group in sharding.groups() if sharding.averages_gradients else ():
        grad = collectives.all_reduce(group, whole_tensor(grad)).wait() / group.size
    return grad if grad.is_sparse else _Cut.apply(grad, sharding)


# Between layouts. None of these is differentiable, and a sharding of None means the whole tensor.


def _meet(x: ShardedTensor) -> None:
    """Before a collective that the user's code causes, which a rank may have come to alone."""
    control_of(x.device_mesh).meet(f"use all of a sharded tensor of the shape {list(x.shape)}")


def _whole(x: Tensor, meet: bool = True) -> Tensor:
    if isinstance(x, ShardedTensor):
        if x._view:
            return x._view.of(_whole(x._view.base, meet))
        if meet and not x.is_whole:
            _meet(x)
        return x.sharding.join(_summed(x)) if x.sharding.split_axes else _summed(x)
    if isinstance(x, DTensor):
        # One axis at a time: on a mesh that the user has flattened, DTensor's merged gather misplaces ragged shards.
        for axis in reversed(range(x.device_mesh.ndim)):
            x = x.redistribute(placements=[*x.placements[:axis], *_replicas(x)[axis:]])
        return x.to_local()
    return x


def _summed(x: ShardedTensor) -> Tensor:
    local = x._local_tensor
    for group in x.sharding.groups(x.partial) if x.partial else ():
        local = collectives.all_reduce(group, local.contiguous()).wait()
    return local


def _holds(x: Tensor, sharding: "Sharding | None") -> bool:
    """Whether `_part` is the tensor's own memory."""
    if not isinstance(x, ShardedTensor):
        return sharding is None and not isinstance(x, DTensor)
    return x.is_whole if sharding is None else not (x.partial or x._view) and x.sharding.matches(sharding)


def _part(x: Tensor, sharding: "Sharding | None") -> Tensor:
    if sharding is None:
        return _whole(x)
    if isinstance(x, ShardedTensor) and not x._view and x.sharding.matches(sharding):
        return _summed(x)
    return sharding.cut(_whole(x).to_dense().expand(sharding.shape), x.dtype, x.device)


def _store(x: Tensor, part: Tensor, sharding: "Sharding | None") -> None:
    if not isinstance(x, ShardedTensor):
        whole = sharding.join(part) if sharding else part
        x.copy_(DTensor.from_local(whole, x.device_mesh, _replicas(x)) if isinstance(x, DTensor) else whole)
    elif x._view:
        base = _whole(x._view.base)
        x._view.of(base).copy_(sharding.join(part) if sharding else part)
        _store(x._view.base, base, None)
    else:
        if sharding is None or not x.sharding.matches(sharding):
            part = x.sharding.cut(sharding.join(part) if sharding else part, part.dtype, part.device)
        # Aliases know it as partial, so it stays so: the first replica holds the sum.
        is_first = not any(x.sharding.here[axis] for axis in x.partial)
        x._local_tensor.copy_(part) if is_first else x._local_tensor.zero_()


def _replicas(x: Any) -> list[Placement]:
    return [Replicate()] * x.device_mesh.ndim


def _as_dtensor(x: ShardedTensor) -> DTensor:
    if x._view or x.sharding.view != x.sharding.shape:
        return DTensor.from_local(whole_tensor(x), x.device_mesh, _replicas(x))
    return DTensor.from_local(x.to_local(), x.device_mesh, x.placements, shape=x.shape, stride=x.stride())


# Operators.


def _tensors(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from _tensors(arg, {})


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return type(value)([_mapped(function, x) for x in value]) if type(value) in (list, tuple) else value


def _written(written: Args, args: Args, kwargs: Kwargs) -> list[Tensor]:
    found: list[Tensor] = []
    for at in written:
        value = kwargs.get(at) if isinstance(at, str) else args[at]
        if type(value) is not list:
            found += [] if value is None else [value]
        else:
            found += [x for inner in value for x in inner] if value and type(value[0]) is list else value
    return found


def _are_ours(tensors: Sequence[Tensor]) -> bool:
    return all(isinstance(x, ShardedTensor) for x in tensors)


def _replica(like: ShardedTensor, whole: Tensor) -> Tensor:
    return ShardedTensor(whole, like.sharding.replica(whole.shape)) if whole.layout == torch.strided else whole


def _run(op: Any, args: Args, kwargs: Kwargs, written: Args, sharding: "Sharding | None" = None) -> Any:
    operands, changed = list(_tensors(args, kwargs)), _written(written, args, kwargs)
    parts: dict[int, Tensor] = {}
    for x in operands:
        if id(x) not in parts:
            parts[id(x)] = _part(x, sharding if sharding and x.ndim else None)
    result = op(
        *[_mapped(lambda x: parts[id(x)], arg) for arg in args],
        **{name: _mapped(lambda x: parts[id(x)], arg) for name, arg in kwargs.items()},
    )
    is_ours = sharding is not None or _are_ours(changed or operands)
    for x in changed:
        if isinstance(x, ShardedTensor) and sharding is None and parts[id(x)].shape != x.shape:
            raise ShardwrightError("out= would resize a sharded tensor. Drop it, and use the result.")
        if not _holds(x, sharding if x.ndim else None):
            _store(x, parts[id(x)], sharding)
    given = {id(parts[id(x)]): x for x in changed}

    def returned(part: Tensor) -> Tensor:
        if id(part) in given or not is_ours:
            return given.get(id(part), part)
        return ShardedTensor(part, sharding) if sharding else _replica((changed or operands)[0], part)  # type: ignore[arg-type]

    return _mapped(returned, result)


def _common_sharding(operands: Sequence[Tensor], changed: Sequence[Tensor]) -> "Sharding | None":
    """The layout in which to run an elementwise operator."""
    if changed:
        first = changed[0]
        return first.sharding if isinstance(first, ShardedTensor) and first.sharding.split_axes else None
    # A plain tensor with no dimensions counts as a number, unless it needs a gradient, which would not be plain.
    if any(not isinstance(x, ShardedTensor) and (x.ndim or x.requires_grad) for x in operands):
        return None
    shape = torch.broadcast_shapes(*(x.shape for x in operands))
    full = [x.sharding for x in operands if isinstance(x, ShardedTensor) and x.shape == shape]
    return next((sharding for sharding in full if sharding.split_axes), None)


def _shared(operands: Args, allow_partial: bool = False) -> "ShardedTensor | None":
    """The first tensor, if the operator can run on what each holds as it is: the usual case, which must be fast."""
    first = operands[0]
    if not isinstance(first, ShardedTensor) or first._view or (first.partial and not allow_partial):
        return None
    for x in operands[1:]:
        if isinstance(x, ShardedTensor):
            is_alike = x.partial == first.partial and x.sharding.matches(first.sharding)
            if x._view or not (is_alike or (x.is_whole and not x.ndim and not first.partial)):
                return None
        elif first.partial or (
            isinstance(x, Tensor)
            and (type(x) is not Tensor or x.ndim or x.requires_grad or not first.sharding.split_axes)
        ):
            return None
    return first


def _own(x: Any) -> Any:
    return x._local_tensor if isinstance(x, ShardedTensor) else x


_LINEAR = {aten.add_.Tensor, aten.add.Tensor, aten.clone.default, aten.zero_.default}  # right on a sum's terms


def _elementwise(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    if written in ((), (0,)) and (first := _shared(args, op in _LINEAR)) is not None:
        part = op(*map(_own, args), **{name: _mapped(_whole, x) for name, x in kwargs.items()})
        if written:
            return first
        if type(part) is Tensor:
            return ShardedTensor(part, first.sharding, first.partial)
    sharding = _common_sharding(list(_tensors(args, kwargs)), _written(written, args, kwargs))
    return _run(op, args, kwargs, written, sharding)


def _elementwise_lists(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    """One call for all the shards, as an optimizer's foreach and fused steps expect."""
    lists = {at: arg for at, arg in enumerate(args) if type(arg) is list and arg and isinstance(arg[0], Tensor)}
    if len({len(tensors) for tensors in lists.values()}) > 1 or any(isinstance(at, str) for at in written):
        return _run(op, args, kwargs, written)
    parts = {at: [x._local_tensor if type(x) is ShardedTensor else x for x in xs] for at, xs in lists.items()}
    # Usually the tensors at one index share their very Sharding, and then there is nothing to move.
    kept = [
        [type(x) is ShardedTensor and not (x._view or x.partial) and x.sharding for x in xs] for xs in lists.values()
    ]
    shardings: list[Any] = kept[0]
    stale = []
    for index in range(len(shardings)) if False in shardings or kept.count(shardings) < len(kept) else ():
        if _shared(column := [xs[index] for xs in lists.values()]) is not None:
            continue
        sharding = _common_sharding(column, [xs[index] for at, xs in lists.items() if at in written])
        for at, x in zip(lists, column, strict=True):
            parts[at][index] = _part(x, target := sharding if x.ndim else None)
            if at in written and not _holds(x, target):
                stale.append((x, parts[at][index], target))
        if not sharding and not written and _are_ours(column):
            sharding = column[0].sharding.replica(torch.broadcast_shapes(*(x.shape for x in column)))
        shardings[index] = sharding
    found = op(
        *[parts[at] if at in parts else _mapped(_whole, arg) for at, arg in enumerate(args)],
        **{name: _mapped(_whole, arg) for name, arg in kwargs.items()},
    )
    for x, part, target in stale:
        _store(x, part, target)
    return None if written else [ShardedTensor(x, to) if to else x for x, to in zip(found, shardings, strict=True)]


def _unscale(op: Any, args: Args, kwargs: Kwargs, written: Args) -> None:
    """GradScaler's. What one rank finds, all must."""
    _elementwise_lists(op, args, kwargs, written)
    found = _own(args[1])
    for sharding in {id(x.sharding.device_mesh): x.sharding for x in args[0] if isinstance(x, ShardedTensor)}.values():
        for group in sharding.groups():
            found.copy_(collectives.all_reduce(group, found, "max").wait())


def _collective(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    """One of the user's own, which must end before its result is written back."""

    def finished(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if (work := result[-1] if isinstance(result, tuple) else result) is not None:
            dist.Work.unbox(work).wait()
        return result

    return _run(finished, args, kwargs, written)


def _random(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    """The first rank draws for all, since they may have other seeds."""
    targets: list[Any] = _written(written, args, kwargs) or list(_tensors(args, kwargs))

    def drawn(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        _meet(targets[0])
        for x in _tensors([result], {}):
            first = x.to(targets[0].device_mesh.device_type)
            for group in targets[0].sharding.groups():
                first = collectives.broadcast(group, first, first.shape, 0).wait()
            x.copy_(first)
        return result

    return _run(drawn if _are_ours(targets) else op, args, kwargs, written)


def _reduction(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    """Reduce each shard, gather the results of all that are split alike at once, and reduce those."""
    (_, given), *named = zip((a.name for a in torch_private.schema(op).arguments), args, strict=False)
    settings, is_list = dict(named) | kwargs, type(given) is list
    if settings.get("ord") == 0 or settings.get("dim") is not None or settings.get("keepdim"):
        return _run(op, args, kwargs, written)
    is_norm = is_list or op is aten.linalg_vector_norm.default
    tensors, results = given if is_list else [given], {}
    batches: dict[Any, list[int]] = {}
    for index, x in enumerate(tensors):
        if isinstance(x, ShardedTensor) and x.sharding.split_axes and not x.sharding.has_empty_shards:
            batches.setdefault((id(x.sharding.device_mesh), x.sharding.split_axes, x.dtype), []).append(index)
        else:
            found = _run(op, [[x] if is_list else x], settings, written)
            results[index] = found[0] if is_list else found
    for (_, axes, dtype), indices in batches.items():
        _meet(first := tensors[indices[0]])
        parts, dtype = [_summed(tensors[i]) for i in indices], settings.get("dtype") or dtype
        is_narrow = dtype in (torch.float16, torch.bfloat16) and (is_norm or op is aten.sum.default)
        wide = settings | {"dtype": torch.float32} if is_narrow else settings  # rounds once, as one device does
        table = torch.stack(op(parts, **wide) if is_list else [op(parts[0], **wide)])[None]
        table = table.to(first.device_mesh.device_type)
        for group in first.sharding.groups(axes):
            table = collectives.all_gather(group, table, 0, [len(table)] * group.size).wait()  # [ranks, tensors]
        wholes = torch.linalg.vector_norm(table, settings.get("ord", 2), 0) if is_norm else op(table, **wide)[None]
        wholes = wholes.to(first.device, dtype if is_narrow else wholes.dtype)
        scalar = first.sharding.replica(())
        results |= {index: ShardedTensor(x, scalar) for index, x in zip(indices, wholes.unbind(), strict=True)}
    return [results[index] for index in range(len(tensors))] if is_list else results[0]


def _factory(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Tensor:
    like, shape, *rest = args
    if like.sharding.split_axes and tuple(shape) == like.shape:
        op, rest = (aten.new_empty.default, []) if op is aten.new_empty_strided.default else (op, rest)
        return ShardedTensor(op(like._local_tensor, like.sharding.local_shape, *rest, **kwargs), like.sharding)
    return _replica(like, op(_own(like._view.base if like._view else like), shape, *rest, **kwargs))


def _alias(op: Any, args: Args, kwargs: Kwargs, written: Args) -> ShardedTensor:
    x = args[0]
    with torch.inference_mode(x.is_inference()):  # an alias shares a count of versions, which these lack
        alias = ShardedTensor(x._local_tensor, x.sharding, x.partial, x._view)
    alias.writes = x.writes
    return alias


_SIGNS = {aten._conj.default: aten._conj_physical, aten._neg_view.default: aten.neg}  # flags that a wrapper lacks


def _view(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Any:
    x, rest = args[0], _mapped(_whole, list(args[1:]))
    if not isinstance(x, ShardedTensor):
        return op(x, *rest, **kwargs)
    with torch.inference_mode(x.is_inference()):
        if op in _SIGNS:
            return _replica(x, _SIGNS[op](_whole(x)))
        if x.is_whole:
            return _mapped(functools.partial(_replica, x), op(x._local_tensor, *rest, **kwargs))
        base, earlier = x._view or (_alias(op, args, kwargs, ()), _own)
        outline = x._local_tensor if x._view else torch.empty(x.shape, dtype=x.dtype, device="meta")

        def view(index: int | None, like: Tensor) -> Tensor:
            def of(whole: Tensor) -> Tensor:
                found = op(earlier(whole), *rest, **kwargs)
                return found if index is None else found[index]

            if not x._view and op in (aten.view.default, aten.expand.default) and like.shape == x.shape:
                return base
            return ShardedTensor(like, x.sharding.replica(like.shape), (), _View(base, of))

        found = op(outline, *rest, **kwargs)
        return view(None, found) if isinstance(found, Tensor) else [view(*pair) for pair in enumerate(found)]


def _view_in_place(op: Any, args: Args, kwargs: Kwargs, written: Args) -> Tensor:
    x, plain = args[0], torch_private.out_of_place(op)
    if not isinstance(x, ShardedTensor) or plain is None or not plain.is_view:
        raise ShardwrightError(f"{op} can't change the memory of a sharded tensor, or share it. Use copy_.")
    view = _view(plain, args, kwargs, ())
    torch_private.restride(x, view)
    x._local_tensor, x.sharding, x.partial, x._view = view._local_tensor, view.sharding, view.partial, view._view
    return x


_HANDLERS: dict[Action, Callable[[Any, Args, Kwargs, Args], Any]] = {
    Action.COMPOSITE: lambda op, args, kwargs, written: op.decompose(*args, **kwargs),
    Action.ALIAS: _alias,
    Action.VIEW: _view,
    Action.VIEW_IN_PLACE: _view_in_place,
    Action.FACTORY: _factory,
    Action.ELEMENTWISE: _elementwise,
    Action.ELEMENTWISE_LISTS: _elementwise_lists,
    Action.UNSCALE: _unscale,
    Action.REDUCTION: _reduction,
    Action.RANDOM: _random,
    Action.COLLECTIVE: _collective,
    Action.WHOLE: _run,
}

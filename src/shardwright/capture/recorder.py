"""Record the operators that a model calls, as it calls them: composite ones whole, and updates in place as such."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture import patches
from shardwright.capture.refusal import DEPENDS_ON_DATA, RUN_TWICE, Unsupported, where
from shardwright.capture.strides import READ_MEMORY, STRIDED, may_be_strides, operand_like, with_example_strides
from shardwright.graph.ir import DEVICE, Node, Op, Value, op_name, parameters
from shardwright.graph.model import parameter
from shardwright.ops.isolation import Casting, Isolated, Operand
from shardwright.rules.custom import is_foreign
from shardwright.symbols import SYMBOLIC, simplified

aten = torch.ops.aten
FACTORY = re.compile("(new_)?(empty|zeros|ones|full)(_like)?")
MOST_GUESSES = 1024
HIDDEN_CHANGE = "it changes a tensor that needs a gradient behind autograd's back"


class Entry(NamedTuple):
    """In a trace a value is one tensor object, whose contents may change."""

    node: Node
    written: tuple[Value, ...] = ()
    viewed: Value | None = None  # whose memory the results show
    number: Any = None  # what the operator read from a tensor, if that is its result


class Recorder(torch_private.TorchDispatchMode):
    def __init__(
        self, mode: Any, outside: Callable[[Tensor], Tensor], grad_enabled: bool, device: torch.device
    ) -> None:
        """`outside` gives a real tensor's stand-in, which it has made known here."""
        super().__init__()
        self.trace: list[Entry] = []
        self.module = ""
        self.constants: dict[Value, Tensor] = {}
        self.assumptions: dict[Hashable, Node] = {}
        self.read_only: dict[Value, str] = {}
        self.guesses: list[tuple[str, str]] | None = None  # a list allows them: each module, and the reason
        self.failure: Exception | None = None  # which the model may have caught
        self.is_detaching = self.is_in_reentrant_checkpoint = False
        self.launches = 0  # of kernels that take addresses
        self._pause: tuple[str, list[Tensor]] | None = None  # who runs unrecorded, and the known tensors that it used
        self._outside, self._grad_enabled, self.device = outside, grad_enabled, device
        self._values: dict[int, tuple[Tensor, Value]] = {}  # holds the tensors, so that their ids stay unique
        self._parents: dict[Value, Entry] = {}
        self.data_aliases: set[Value] = set()  # made by `.data`, or written through one: no version counts that
        self._changed: set[Value] = set()  # in place, of those that own their memory
        self.like = functools.partial(torch_private.stand_in, mode)

    @property
    def is_paused(self) -> bool:
        return self._pause is not None

    @property
    def is_checkpointed(self) -> bool:
        return self._grad_enabled and (self.is_in_reentrant_checkpoint or torch_private.is_checkpointed())

    @contextlib.contextmanager
    def paused(self, name: str) -> Iterator[None]:
        """For code that is one operator. It may change only the tensors that it makes."""
        self._pause = name, []
        try:
            yield
        finally:
            self._pause = None

    def track(self, tensor: Tensor, value: Value | None = None) -> Value:
        value = value or Value(tuple(map(simplified, tensor.shape)), tensor.dtype, tensor.requires_grad)
        self._values[id(tensor)] = tensor, value
        return value

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            if type(tensor) is torch_private.FakeTensor:
                raise Unsupported("it makes a tensor without an operator")
            tensor = self._outside(tensor)
        return self._values[id(tensor)][1]

    def root(self, tensor: Tensor | Value) -> Value:
        """The value that owns its memory."""
        value = self.value(tensor) if isinstance(tensor, Tensor) else tensor
        while (entry := self._parents.get(value)) and entry.viewed:
            value = entry.viewed
        return value

    def is_source(self, tensor: Tensor | Value) -> bool:
        return not (node := self.root(tensor).node) or node.op is parameter

    def changed_source(self, tensor: Tensor) -> str:
        """Its name, if the call has written to it."""
        return self.root(tensor).name if self.is_source(tensor) and self.root(tensor) in self._changed else ""

    def operand(self, tensor: Tensor, is_held: bool = False) -> Operand:
        """Of others' code, whose context may hold it as an attribute."""
        root = self.root(tensor)
        is_source = self.is_source(root) and root not in self.constants
        may_be_scratch = is_held or not root.node or FACTORY.fullmatch(op_name(root.node.op))
        is_scratch = may_be_scratch and not root.requires_grad and root not in self._changed
        return operand_like(tensor, is_source, bool(is_scratch))

    def casting(self) -> Casting:
        return self.device.type, torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)

    def append(self, entry: Entry) -> None:
        self.trace.append(entry)
        self._changed.update(map(self.root, entry.written))
        if entry.viewed:
            self._parents.update(dict.fromkeys(entry.node.results, entry))

    def refuse(self, cause: str) -> Unsupported:
        self.failure = self.failure or Unsupported(cause + where(traceback.extract_stack()), self.module)
        return Unsupported(cause)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with patches.unwatched():
            kwargs = kwargs or {}
            if func is aten.lift_fresh.default and type(args[0]) is Tensor:
                made = self._run(func, args, kwargs)
                self.constants[self.track(made)] = args[0]
                return made
            args, kwargs = torch_private.tree_map_only(Tensor, self.stand_in, (args, kwargs))
            with torch_private.as_called():
                is_casting = torch.is_autocast_enabled(self.device.type)
            if self._pause:
                name, known = self._pause
                known += [x for x in torch_private.tree_tensors((args, kwargs)) if id(x) in self._values]
                if any(_share_memory(x, other) for x in _written(func, args, kwargs) for other in known):
                    raise self.refuse(f"{name} changes its input in place, or another tensor that it hasn't made")
                return self._run(func, args, kwargs, is_casting)
            if is_casting and self._casts_inside(func, args, kwargs):
                with torch_private.as_called(), self:
                    return func.decompose(*args, **kwargs)
            return self._record(func, args, kwargs, is_casting and is_foreign(func))

    def stand_in(self, tensor: Tensor) -> Tensor:
        return tensor if type(tensor) is torch_private.FakeTensor else self._outside(tensor)

    def _run(self, op: Op, args: Any, kwargs: Any, autocast: bool = False) -> Any:
        with torch_private.with_autograd():
            torch.set_autocast_enabled(self.device.type, autocast)
            return op(*args, **kwargs)

    def _casts_inside(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Autocast passes over most composite operators, and acts on those that they call."""
        if op.namespace != "aten" or not torch_private.is_composite(op) or op.is_view or torch_private.mutates(op):
            return False
        cast, plain = (torch_private.tree_tensors(self._run(op, args, kwargs, autocast)) for autocast in (True, False))
        return [x.dtype for x in cast] != [x.dtype for x in plain]

    def _record(self, op: Any, args: Any, kwargs: Any, autocast: bool) -> Any:
        if op.namespace == "prim" or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.detach.default and not (self.is_detaching or args[0].requires_grad):
            alias = self._run(op, args, kwargs)  # as a factory makes of a result that something else refers to
            self.track(alias, self.value(args[0]))
            return alias
        if op.namespace == "c10d":
            raise self.refuse("it communicates by itself")
        written = _written(op, args, kwargs)
        for tensor in written if torch.Tag.inplace_view not in op.tags else ():
            self._check_write(tensor)
        versions = [torch_private.version(tensor) for tensor in written]
        window = with_example_strides(*args) if op in READ_MEMORY else None
        try:
            returned = self._run(op, args, kwargs, autocast)
        except Exception as error:
            if op is aten.is_nonzero.default and "DataDependent" in type(error).__name__:
                return self._guess()
            if torch_private.needs_data(error):
                raise self.refuse(f"{op} needs data to tell its result's shape") from error
            vars(error)["is_the_models_own"] = op.namespace == "aten" and "DataDependent" not in type(error).__name__
            raise
        if torch.Tag.inplace_view in op.tags:
            return self._rebind(op, args, kwargs)
        for tensor in written:
            self._check_written(tensor)
        if torch_private.mutates(op) and versions == [torch_private.version(tensor) for tensor in written]:
            written = written if op.namespace != "aten" or returned is None else []  # as by dropout in eval mode
        if window:
            self.note(window, args[:1], {}, returned, read_only="a strided window")
        elif type(returned) in SYMBOLIC and torch_private.is_from_data(returned):
            arguments = self._arguments(args, kwargs)
            self.append(Entry(Node(op, *arguments, [Value((), args[0].dtype)], self.module), number=returned))
        elif returned is None and not written and torch_private.tree_tensors((args, kwargs)):
            self.note_effect(op, args, kwargs)
        elif written or any(id(tensor) not in self._values for tensor in torch_private.tree_tensors(returned)):
            self.note(
                self._isolated(op, args, kwargs, autocast) if is_foreign(op) else op, args, kwargs, returned, written
            )
        return returned

    def _isolated(self, op: Any, args: Any, kwargs: Any, autocast: bool) -> Op:
        """One that writes, or that may be taken apart, must stay known as the operator that it is."""
        is_kept = torch_private.mutates(op) or op.is_view or (torch_private.is_composite(op) and not autocast)
        if may_be_strides(torch_private.tree_flatten((args, kwargs))[0], is_restored=not is_kept):
            raise self.refuse(STRIDED.format(op))
        operands = tuple(map(self.operand, torch_private.tree_tensors((args, kwargs))))
        return op if is_kept else Isolated(op, op_name(op), operands, (*self.casting()[:2], autocast))

    def note(self, op: Op, args: Any, kwargs: Any, returned: Any, written: Any = (), read_only: str = "") -> None:
        packed, operands = isinstance(returned, list | tuple), torch_private.tree_tensors((args, kwargs))
        items = [] if returned is None else returned if packed else [returned]
        if not all(isinstance(item, Tensor) and item.layout == torch.strided for item in items):
            raise self.refuse(f"{op} returns something other than dense tensors")
        if (
            self.device.type != "cpu"
            and operands
            and not operands[0].is_cpu
            and any(x.is_cpu and x.ndim for x in items)
        ):
            raise self.refuse("it moves a tensor to the CPU")
        arguments, changed = self._arguments(args, kwargs), tuple(map(self.value, written))
        shown = (i for i, x in enumerate(operands) if any(_share_memory(x, item) for item in items))
        index = None if torch_private.mutates(op) or read_only else next(shown, None)
        # An operator may give an operand back beside new tensors, and that stays the tensor that it was.
        results = [Value.like(self.value(x)) if id(x) in self._values else self.track(x) for x in items]
        node = Node(op, *arguments, results, self.module, packed)
        self.append(Entry(node, changed, None if index is None else node.operands[index]))
        self.read_only.update(dict.fromkeys(results if read_only else (), read_only))

    def note_effect(self, op: Op, args: Any, kwargs: Any) -> None:
        """A call without results, such as an assertion. Its operands become outputs, and it runs after the program."""
        if any(x.is_floating_point() or x.is_complex() for x in torch_private.tree_tensors((args, kwargs))):
            raise self.refuse(f"{op} reads a tensor's values, and returns nothing")
        self.append(Entry(Node(op, *self._arguments(args, kwargs), [], self.module)))

    def _arguments(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._argument(args), {key: self._argument(arg) for key, arg in kwargs.items()}

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple([self._argument(item) for item in argument])
        if isinstance(argument, torch.Generator):
            raise self.refuse("it draws from a generator of its own")
        if not isinstance(argument, Tensor):
            return DEVICE if isinstance(argument, torch.device) else simplified(argument)
        value = self.value(argument)
        if not (argument.requires_grad and self._grad_enabled and not torch.is_grad_enabled()):
            return value
        return self._detached(value)

    def _detached(self, value: Value) -> Value:
        node = Node(aten.detach.default, (value,), {}, [Value(value.shape, value.dtype)], self.module)
        self.append(Entry(node, viewed=value))
        return node.result

    def _rebind(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """Such an operator makes its tensor another view of the same memory."""
        view = torch_private.out_of_place(op)
        if view is None or not view.is_view or view in READ_MEMORY:
            raise self.refuse(f"it calls {op}")
        arguments = self._arguments(args, kwargs)
        self.append(Entry(Node(view, *arguments, [self.track(args[0])], self.module), viewed=arguments[0][0]))
        return args[0]

    def check_repeatable(self, name: str) -> None:
        """Of a change to the model's state."""
        if self.is_checkpointed:
            raise self.refuse(f"it changes {name} {RUN_TWICE}")

    def _check_write(self, tensor: Tensor) -> None:
        value, is_hidden = self.value(tensor), tensor.requires_grad and not torch.is_grad_enabled()
        while (entry := self._parents.get(value)) and entry.viewed:
            self.data_aliases.update([self.value(tensor)] * (value in self.data_aliases))
            value = entry.viewed
            is_hidden |= value.requires_grad and entry.node.op is aten.detach.default
        if value in self.read_only:
            raise self.refuse(f"it changes {self.read_only[value]} in place")
        if value.name and not value.node:
            self.check_repeatable(value.name)
        if is_hidden and self._grad_enabled:
            raise self.refuse(HIDDEN_CHANGE)

    def _check_written(self, tensor: Tensor) -> None:
        value: Value | None = self.value(tensor)
        if value and tensor.shape != value.shape:
            raise self.refuse("it resizes a tensor")
        while value and tensor.requires_grad and self._grad_enabled and not value.requires_grad:
            if value.node.op is aten.detach.default if value.node else value not in self.constants:
                raise self.refuse("it writes a gradient into an input, a buffer or a detached tensor")
            value.requires_grad, entry = True, self._parents.get(value)
            value = entry.viewed if entry else None

    def _guess(self) -> bool:
        """A graph that only serves to plan the weights may as well take either branch."""
        if self.guesses is None or len(self.guesses) == MOST_GUESSES:
            raise self.refuse(DEPENDS_ON_DATA)
        self.guesses.append((self.module, DEPENDS_ON_DATA + where(traceback.extract_stack())))
        return False


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _written(op: Op, args: Any, kwargs: Any) -> list[Tensor]:
    given = dict(zip(parameters(op), args, strict=False)) | kwargs
    names = torch_private.written_arguments(op)
    if given.get("running_mean") is not None and (given.get("training") or given.get("use_input_stats")):
        names = ["running_mean", "running_var"]  # which the schemas leave unmarked
    return torch_private.tree_tensors([given.get(name) for name in names])

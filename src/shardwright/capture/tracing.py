"""Run one call of a module on stand-ins, and leave everything as it was."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import patches
from shardwright.capture.call import PLAIN, Call
from shardwright.capture.copies import keep_copies
from shardwright.capture.draws import without_random_decisions
from shardwright.capture.effects import check_results_are_used, note_check
from shardwright.capture.foreign import equivalents
from shardwright.capture.functional import Functional
from shardwright.capture.functions import Functions
from shardwright.capture.gradients import BesideOperators, check_writes_to_data
from shardwright.capture.precision import MixedPrecision
from shardwright.capture.recorder import Recorder
from shardwright.capture.refusal import Unsupported
from shardwright.capture.repeats import Repeats
from shardwright.capture.returned import Returned
from shardwright.capture.state import Slot, has_channels_last, own_attributes, replaced, tensor_slots
from shardwright.capture.substitutes import Substituting
from shardwright.capture.target import Target, Variables
from shardwright.capture.watch import Guards, Watch, likeness, same
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Node, Value, is_view
from shardwright.graph.model import Graph, fork, parameter
from shardwright.symbols import SYMBOLIC, Symbols

ESCAPED = (
    "This tensor has no data: the model's forward left it while it was captured, in a place that capture can't see. "
    "Return it from forward, or keep it in an attribute, a list or a dictionary."
)


class Tracing:
    def __init__(self, target: Target, call: Call, variables: Variables) -> None:
        self.target, self.call, self.variables = target, call, variables
        self.symbols = Symbols(variables.values(call), range(len(variables.dims)))
        self.recorder = Recorder(self.symbols.mode, self._outside, call.grad_enabled, target.device)
        self.recorder.module = target.path
        self.watch = Watch()
        self._watches = [self.watch]  # and those of the blocks and functions that are running
        self.functions = Functions(self.recorder, self.symbols, self._watches, target)
        self.graph = Graph(
            constants=self.recorder.constants,
            is_local=target.is_local,
            splits_outputs=not (target.path or target.is_local),
        )
        self.slots: dict[Value, Slot] = {}  # where each parameter and buffer is found at a call
        self.assigned: dict[Value, Value] = {}  # the buffers whose names get other tensors
        self.settings: list[tuple[Slot, Any]] = []  # that the call writes
        self._module = target.model.get_submodule(target.path)
        self._own = tensor_slots(self._module, target.path)
        self._stand_ins: dict[int, Tensor] = {}
        self._found: list[tuple[str, Tensor, Any]] = []  # the sources' names and stand-ins, and their first attributes
        self._names = {id(module): name for name, module in self._module.named_modules(prefix=target.path)}
        lists = (name for name, m in target.model.named_modules() if isinstance(m, nn.ModuleList | nn.Sequential))
        self._blocks = {
            f"{name}.{key}".lstrip(".")
            for name in lists
            for key, _ in target.model.get_submodule(name).named_children()
        }

    def run(self) -> Returned:
        """Fills the graph."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.call.grad_enabled), equivalents():
            changes = [(slot, self._source(name, slot, is_parameter)) for name, slot, is_parameter in self._held()]
            numbers = self.symbols.variables[len(self.variables.dims) + len(self.variables.arguments) :]
            with replaced([*changes, *zip(self.variables.slots, numbers, strict=True)]):
                try:
                    returned = Returned(self._forward(), self.watch.met)
                    outputs = list(map(self.recorder.value, returned.tensors))
                    self._note_writes()
                finally:
                    self.symbols.mode.end(lambda: ShardwrightError(ESCAPED))
                    torch.clear_autocast_cache()
                    self.watch.undo()
                    self.watch.forget(lambda thing: type(thing) in (torch_private.FakeTensor, torch.SymInt))
                self.functions.check_state()
        self.functions.check_kept({*self._names, *(id(slot.get()) for _, slot, _ in self._held())})
        with self.symbols.reasoning():
            self._finish(returned, outputs)
        return returned

    def guards(self) -> Guards:
        counts = Counter(id(slot.get()) for slot in self._own[1].values())
        untied = [slot for slot in self._own[1].values() if counts[id(slot.get())] == 1]
        return Guards(self.watch, self.variables.slots, untied)

    def _held(self) -> list[tuple[str, Slot, bool]]:
        parameters, buffers = self._own
        plain = {name: slot for name, slot in buffers.items() if not torch_private.is_wrapper(slot.get())}
        return [(name, slot, slots is parameters) for slots in (parameters, plain) for name, slot in slots.items()]

    def _source(self, name: str, slot: Slot, is_parameter: bool) -> Tensor:
        """The stand-in of a parameter or a buffer."""
        real = slot.get()
        if is_new := id(real) not in self._stand_ins:
            lowered = is_parameter and self.target.precision == "bf16" and real.dtype == torch.float32
            made = self._empty(real.shape, torch.bfloat16 if lowered else real.dtype, real.requires_grad)
            self._stand_ins[id(real)] = torch_private.as_parameter(made) if is_parameter else made
            vars(made).update(own_attributes(real))
            value = self.recorder.track(made)
            value.name, self.slots[value] = name, slot
            self._found.append((name, made, likeness(made)[-1]))
            value.requires_grad &= self.call.grad_enabled
            self.graph.channels_last.update([name] * has_channels_last(real))
        value = self.recorder.value(self._stand_ins[id(real)])
        if is_parameter:
            self.graph.parameters[name], self.recorder.read_only[value] = value, f"the parameter {value.name}"
        if is_new and is_parameter:
            self.graph.nodes.append(Node(parameter, (real.dtype,), {}, [value], name.rpartition(".")[0]))
        elif is_new:
            self.graph.buffers[name] = value
        return self._stand_ins[id(real)]

    def _outside(self, real: Tensor) -> Tensor:
        """A tensor that the module reached other than as its own. Each call reads it as it is then."""
        if id(real) not in self._stand_ins:
            parameters = tensor_slots(self.target.model)[0].items()
            if found := next(((name, slot) for name, slot in parameters if slot.get() is real), None):
                return self._source(*found, is_parameter=True)
            if type(real) not in (Tensor, nn.Parameter) or real.layout != torch.strided:
                raise self.recorder.refuse(f"it reads a {type(real).__name__} that is none of the model's parameters")
            made = self._source(f"outside {len(self.slots)}", Slot({0: real}, 0), is_parameter=False)
            self.recorder.read_only[self.recorder.value(made)] = "a tensor that is not its own"
            self.watch.meet(real)
        return self._stand_ins[id(real)]

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> Tensor:
        return self.recorder.like(shape, None, dtype, self.target.device, requires_grad)

    def _forward(self) -> Any:
        call, recorder, (dims, arguments, _) = self.call, self.recorder, self.variables
        symbols = dict[Any, Any](zip((*dims, *arguments), self.symbols.variables, strict=False))
        symbols |= {place: symbols[variable] for place, variable in self.target.ties}
        inputs = []
        for index, (name, x) in enumerate(zip(call.names, call.tensors, strict=True)):
            shape = [symbols.get((index, dim), size) for dim, size in enumerate(x.shape)]
            inputs.append(self._empty(shape, x.dtype, x.requires_grad))
            value = self.graph.inputs[name] = recorder.track(inputs[-1])
            value.name, value.requires_grad = name, x.requires_grad and call.grad_enabled
            self._found.append((f"its input {name}", inputs[-1], None))
            recorder.read_only.update({value: f"its input {name}"} if value.requires_grad else {})
        args, kwargs = call.with_tensors(inputs, [symbols.get(i, n) for i, n in enumerate(call.numbers)]).arguments
        given = torch_private.tree_flatten((args, kwargs))[0]

        call_module = functools.partial(self._call_module, Repeats(recorder, self._watches, self.target.device))
        check = functools.partial(note_check, recorder)
        handlers = patches.Handlers(call_module, self.functions, check, recorder.check_repeatable, recorder.refuse)
        self.watch.meet(getattr(call.forward, "__func__", call.forward))
        precision = MixedPrecision() if self.target.precision == "bf16" else contextlib.nullcontext()
        with (
            torch_private.on_fake_tensors(self.symbols.mode),
            precision,
            BesideOperators(recorder),
            without_random_decisions(recorder),
            Substituting(),
            recorder,
            patches.running_model(self._watches, handlers),
        ):
            result = call.forward(*args, **kwargs)
        if self.symbols.variables and self.watch.asks_for_types:
            raise Unsupported("it compares a number's type with int or float")
        if recorder.failure:
            raise recorder.failure
        if not same(tuple(given), tuple(torch_private.tree_flatten((args, kwargs))[0])):
            raise Unsupported("it changes a list or a dictionary that it is given")
        return result

    def _call_module(self, repeats: Repeats, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = self.recorder.module
        name = self.recorder.module = self._names.get(id(module), outer)
        run = functools.partial(original, module, *args, **kwargs)
        try:
            is_block = name in self._blocks and name != outer
            return repeats.call(module, name, run, (args, kwargs)) if is_block else run()
        except Exception as error:
            vars(error).setdefault("raised_in", name)
            raise
        finally:
            self.recorder.module = outer

    def _note_writes(self) -> None:
        """A step can give a buffer new contents, and set a number or a string. It can't repeat any other write."""
        buffers = {self.slots[value].identity: value for value in self.graph.buffers.values()}
        for slot, name in self.watch.writes():
            old, new = slot and buffers.get(slot.identity), slot and slot.get()
            if (
                old
                and isinstance(new, Tensor)
                and not new.requires_grad
                and (old.shape, old.dtype) == (new.shape, new.dtype)
            ):
                self.assigned[old] = self.recorder.value(new)
            elif slot and not self.watch.is_a_classes(slot) and _is_plain(new):
                self.settings.append((slot, new))
            elif not self._only_lists_parameters(new):
                holders = (m for m, _ in self.watch.modules.values() if slot and slot.table is vars(m))
                self._refuse_write(name, self._names.get(id(next(holders, None)), self.target.path))
        for name, stand_in, attributes in self._found:
            if likeness(stand_in)[-1] != attributes:
                holder = name.rpartition(".")[0] if name in self.graph.parameters else self.target.path
                self._refuse_write(f"an attribute of {name}", holder)

    def _refuse_write(self, name: str, module: str) -> None:
        if self.recorder.guesses is None:
            raise Unsupported(f"it changes {name}", module)
        self.recorder.guesses.append((module, f"it changes {name}"))

    def _only_lists_parameters(self, value: Any) -> bool:
        """A module that keeps such a list, as a recurrent one does, renews it on meeting the stand-ins."""
        items = [x() if isinstance(x, weakref.ref) else x for x in value] if type(value) is list else []
        return bool(items) and all(isinstance(item, nn.Parameter) for item in items)

    def _finish(self, returned: Returned, outputs: list[Value]) -> None:
        check_writes_to_data(self.recorder, outputs)
        check_results_are_used(self.recorder, [*outputs, *self.assigned.values()])
        keep_copies(self.recorder, outputs) if self.call.grad_enabled else None
        graph, functional = self.graph, Functional(self.recorder.trace, self.graph.nodes)
        graph.outputs = list(map(functional.now, outputs))
        graph.assumptions += [[node] for node in self.recorder.assumptions.values()]
        for name, value in (graph.buffers | graph.inputs).items():
            if value in self.assigned and functional.now(value) is not value:
                raise Unsupported(f"it changes {name} in place, and then replaces it")
            if (new := functional.now(self.assigned.get(value, value))) is not value:
                graph.updates[name] = new
        self._note_shared_memory(returned, outputs, functional)
        for node in functional.effects:
            returned.effects.append((node, range(len(graph.outputs), len(graph.outputs) + len(node.operands))))
            graph.outputs += node.operands
        if any(map(functional.dynamic.is_dynamic, [*graph.outputs, *graph.updates.values()])):
            raise Unsupported("the shape of an output depends on a tensor's values")
        self._note_module_outputs(outputs, functional)

    def _note_shared_memory(self, returned: Returned, outputs: list[Value], functional: Functional) -> None:
        graph, owners, inputs = self.graph, list(map(functional.owner, outputs)), self.graph.callers_tensors()
        for index, owner in enumerate(owners):
            others = [other for other, its in zip(outputs, owners, strict=True) if its is owner]
            is_shared = len({other.node for other in others}) > 1 and owner not in self.slots
            if owner in self.assigned or not (owner in inputs or (is_shared and outputs[index] is not owner)):
                continue
            whole, value = functional.now(owner), graph.outputs[index]
            nodes = [Node(fork, (value,), {}, [Value.like(value)])]
            while value is not whole and value.node and is_view(value.node):
                nodes, value = (
                    [value.node.calling(value.node.op, value.node.args, value.node.kwargs), *nodes],
                    value.node.operands[0],
                )
            if value is whole and owner in inputs:
                returned.views[index] = inputs.index(owner) - len(inputs), nodes
            elif value is whole:
                graph.outputs += [whole] * (owner not in outputs and whole not in graph.outputs[len(outputs) :])
                position = outputs.index(owner) if owner in outputs else graph.outputs.index(whole, len(outputs))
                returned.views[index] = position, nodes

    def _note_module_outputs(self, outputs: list[Value], functional: Functional) -> None:
        """For pins: of each stretch of a module's operators, the results that are read outside it."""
        readers: dict[Value, set[str]] = {output: {"."} for output in outputs}
        for entry in self.recorder.trace:
            for operand in entry.node.operands:
                readers.setdefault(operand, set()).add(entry.node.module)
        running: tuple[str, ...] = ()
        for entry in self.recorder.trace:
            before, running = running, _enclosing(entry.node.module)
            for name in running:
                calls = self.graph.module_outputs.setdefault(name, [])
                calls += [[]] * (name not in before)
                for result in entry.node.results:
                    if any(name not in _enclosing(reader) for reader in readers.get(result, ())):
                        calls[-1].append(functional.now(result))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, (*PLAIN, *SYMBOLIC)) and not torch_private.is_from_data(value)


@functools.cache
def _enclosing(module: str) -> tuple[str, ...]:
    """The module and all that hold it, the root too."""
    return () if module == "." else (*_enclosing(module.rpartition(".")[0] if module else "."), module)

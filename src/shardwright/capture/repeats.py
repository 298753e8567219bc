"""A block's Python runs once. A block that would read the same and is given the same gets a copy of its trace."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import patches
from shardwright.capture.call import PLAIN
from shardwright.capture.recorder import Entry, Recorder
from shardwright.capture.state import MISSING, ambient, own_attributes, plain_tensors, tensor_slots
from shardwright.capture.watch import Guards, Watch, is_method_of, likeness, same
from shardwright.graph.ir import Node, Value
from shardwright.symbols import SYMBOLIC

OWN_TABLES = ("_parameters", "_buffers", "_modules", "__dict__")  # which the key compares


class Template(NamedTuple):
    name: str
    modules: list[nn.Module]
    given: list[Value]  # the arguments, and then the block's own tensors
    trace: list[Entry]
    result: Any
    watch: Watch
    guards: Guards


class Repeats:
    def __init__(self, recorder: Recorder, watches: list[Watch], device: torch.device) -> None:
        self._recorder, self._watches, self._device = recorder, watches, device
        self._templates: dict[Hashable, list[Template]] = {}

    def call(self, block: nn.Module, name: str, run: Callable[[], Any], arguments: Any) -> Any:
        with patches.unwatched():
            leaves, spec = torch_private.tree_flatten(arguments)
            if key := all(isinstance(leaf, (Tensor, *PLAIN, *SYMBOLIC)) for leaf in leaves):
                modules, own = list(block.modules()), [slots.items() for slots in tensor_slots(block)]
                tensors = [x for x in (*leaves, *(s.get() for slots in own for _, s in slots)) if isinstance(x, Tensor)]
                given = list(map(self._recorder.value, tensors))
                structure = tuple((path, type(m)) for path, m in block.named_modules(remove_duplicate=False))
                names = tuple(path for slots in own for path, _ in slots)
                described = tuple(map(_describe, (*leaves, *tensors))), tuple(map(given.index, given))
                modes = ambient(self._device), self._recorder.is_checkpointed
                key = structure, names, str(spec), described, modes  # type: ignore[assignment]
                for template in self._templates.setdefault(key, []):
                    if self._would_repeat(template, modules):
                        return self._copy(template, name, given, tensors)
        if not key:
            return run()

        watch, start = Watch(), len(self._recorder.trace)
        self._watches.append(watch)
        try:
            result = run()
        finally:
            self._watches.remove(watch)
        with patches.unwatched():
            trace, after = self._recorder.trace[start:], torch_private.tree_flatten(arguments)[0]
            is_pure = len(after) == len(leaves) and all(map(same, leaves, after)) and not watch.writes()
            inside = {id(part) for part in (*modules, *tensors[len(tensors) - len(names) :])}
            others = [module for identity, (module, _) in watch.modules.items() if identity not in inside]
            # A twin that found this block's parts by another way would find the same ones, and not its own.
            reached = (id(part) for other in others for part in _parts(other))
            is_closed = inside.isdisjoint([*watch.met, *watch.integers, *reached])
            result_leaves, result_spec = torch_private.tree_flatten(result)
            is_plain = all(
                not own_attributes(x) if isinstance(x, Tensor) else isinstance(x, PLAIN) for x in result_leaves
            )
            if is_pure and is_closed and is_plain and not any(map(_depends_on_data, trace)):
                # The caller may go on to change the result.
                kept = [(x, self._recorder.value(x), _layout(x)) if isinstance(x, Tensor) else x for x in result_leaves]
                template = Template(name, modules, given, trace, (kept, result_spec), watch, Guards(watch).renew())
                self._templates[key].append(template)
        return result

    def _would_repeat(self, template: Template, modules: list[nn.Module]) -> bool:
        if any(id(module) in template.watch.met or id(module) in template.watch.integers for module in modules):
            return False  # the code could tell it from the first
        pairs, reads = list(zip(template.modules, modules, strict=True)), []
        for first, module in pairs:  # which grows
            for name in template.watch.modules.get(id(first), (first, ()))[1]:
                old, new = vars(first).get(name, MISSING), vars(module).get(name, MISSING)
                if is_method_of(old, first) and is_method_of(new, module):
                    old, new = old.__func__, new.__func__
                is_compared = name in OWN_TABLES or (isinstance(old, Tensor) and isinstance(new, Tensor))
                if not is_compared and not _alike(old, new, pairs):
                    return False
                reads.append((module, name))
        for watch in self._watches:
            for module, name in reads:
                watch.read(module, name)
        return template.guards.hold()

    def _copy(self, template: Template, name: str, given: list[Value], tensors: list[Tensor]) -> Any:
        recorder, values = self._recorder, dict(zip(template.given, given, strict=True))

        def mapped(value: Value) -> Value:
            return values.get(value, value)

        for node, written, viewed, _ in template.trace:
            results = [Value.like(result) for result in node.results]
            is_own = f"{node.module}.".startswith(f"{template.name}.")
            module = name + node.module.removeprefix(template.name) if is_own else node.module
            copy = Node(node.op, *node.arguments(mapped), results, module, node.packed)
            values.update(zip(node.results, results, strict=True))
            recorder.append(Entry(copy, tuple(map(mapped, written)), viewed and mapped(viewed)))
        recorder.read_only.update({values[v]: why for v, why in recorder.read_only.items() if v.node and v in values})
        made = dict(zip(given, tensors, strict=True))
        leaves, spec = template.result
        for tensor, value, layout in (leaf for leaf in leaves if type(leaf) is tuple):
            if value not in values:
                made[value] = tensor
            elif values[value] not in made:
                made[values[value]] = recorder.like(*layout)
                recorder.track(made[values[value]], values[value])
        return torch_private.tree_unflatten([made[mapped(x[1])] if type(x) is tuple else x for x in leaves], spec)


def _parts(module: nn.Module) -> list[Any]:
    return [*module.children(), *module.parameters(False), *module.buffers(False), *plain_tensors(module).values()]


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


def _describe(leaf: Any) -> str:
    return repr((_layout(leaf), likeness(leaf)) if isinstance(leaf, Tensor) else leaf)


def _depends_on_data(entry: Entry) -> bool:
    sizes = (size for result in entry.node.results for size in result.shape)
    return entry.number is not None or any(map(torch_private.is_from_data, sizes))


def _alike(old: Any, new: Any, pairs: list[tuple[nn.Module, nn.Module]]) -> bool:
    """Each block has containers of its own, as for hooks. Modules found in them are added to those to compare."""
    if same(old, new) or type(old) is not type(new):
        return same(old, new)
    if isinstance(old, nn.Module):
        pairs += [(old, new)] * ((old, new) not in pairs)
        return not _parts(old) and not _parts(new)
    if isinstance(old, dict):
        old, new = list(old.items()), list(new.items())
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(_alike(a, b, pairs) for a, b in zip(old, new, strict=True))
    return isinstance(old, set) and old == new

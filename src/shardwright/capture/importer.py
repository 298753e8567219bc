"""From an exported program to a Graph."""

import operator
import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from shardwright import torch_private
from shardwright.capture.call import Call
from shardwright.capture.dynamic import dynamic_region, is_dynamic
from shardwright.capture.export import ROOT, Exported, refusal
from shardwright.capture.functions import FUNCTIONS
from shardwright.capture.normalise import Normaliser
from shardwright.capture.strides import READ_MEMORY, with_example_strides
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import DEVICE, Node, Op, Value, values_in
from shardwright.graph.model import Graph, parameter

higher_order = torch.ops.higher_order
# Where each wrapper has its body. Capture has made their effects explicit.
WRAPPERS = {higher_order.wrap_with_set_grad_enabled: 1, higher_order.wrap_with_autocast: 4}


def import_program(exported: Exported, call: Call) -> Graph:
    program, graph = exported.program, Graph(returned=exported.returned, returned_spec=exported.returned_spec)
    distinct: dict[int, Value] = {}
    for name, tensor in exported.parameters.items():
        if id(tensor) not in distinct:
            value = distinct[id(tensor)] = Value.like(tensor, name)
            value.requires_grad &= call.grad_enabled
            graph.nodes.append(Node(parameter, (), {}, [value], name.rpartition(".")[0]))
        graph.parameters[name] = distinct[id(tensor)]

    names, inputs, updated_names = iter(call.names), [], {}
    for spec, placeholder in zip(program.graph_signature.input_specs, program.graph.nodes, strict=False):
        name, value = _unrooted(spec.target or ""), Value.like(placeholder.meta["val"])
        value.requires_grad &= call.grad_enabled and spec.kind == InputKind.USER_INPUT
        if spec.kind == InputKind.PARAMETER and name in graph.parameters:
            value = graph.parameters[name]
        elif spec.kind == InputKind.BUFFER:
            graph.buffers[name], value.name = value, name
        elif spec.kind == InputKind.USER_INPUT:
            value.name = updated_names[spec.arg.name] = next(names)
            graph.inputs[value.name] = value
        elif spec.kind == InputKind.CONSTANT_TENSOR and not program.constants[spec.target or ""].requires_grad:
            graph.constants[value] = program.constants[spec.target or ""]
        else:
            raise refusal(f"it reads {name}, which is no parameter, buffer or constant of it. Register it as one", [])
        inputs.append(value)

    outputs = _Importer(graph).run(program.graph_module, inputs)
    for output, value in zip(program.graph_signature.output_specs, outputs, strict=True):
        name = updated_names.get(output.target or "") or _unrooted(output.target or "")
        if output.kind == OutputKind.USER_OUTPUT:
            graph.outputs.append(value)
        elif name in graph.buffers or (name in graph.inputs and not graph.inputs[name].requires_grad):
            graph.updates[name] = value
        else:
            raise refusal(f"it changes {name} in place. Update parameters outside forward, and copy inputs first", [])
    return graph


def _unrooted(name: str) -> str:
    return name.removeprefix(ROOT).removeprefix(".")


class _Importer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.normaliser = Normaliser()

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        *body, output = module.graph.nodes
        env: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in body:
            if (
                node.op == "call_function"
                and node.meta.get("val", node.users or None) is not None
                and not is_dynamic(node)
            ):
                env[node] = self._import(module, node, env)
        for node in output.all_input_nodes:
            if node not in env:
                raise _at(
                    node, "the shape of an output depends on a tensor's values. Return a padded tensor and a mask"
                )
        self._note_module_outputs(env)
        return _resolve(output.args[0], env)

    def _import(self, module: fx.GraphModule, node: fx.Node, env: dict[fx.Node, Any]) -> Any:
        op: Any = node.target
        if op in WRAPPERS:
            body: Any = node.args[WRAPPERS[op]]
            return self.run(getattr(module, body.target), _resolve(node.args[WRAPPERS[op] + 1 :], env))
        if op is operator.getitem and node.args[0] in env:
            return operator.getitem(*_resolve(node.args, env))
        if any(map(is_dynamic, node.all_input_nodes)):
            op, operands = dynamic_region(node)
            return self._emit(node, op, _resolve(operands, env), {})
        args, kwargs = _resolve(node.args, env), {key: _resolve(arg, env) for key, arg in node.kwargs.items()}
        if op is torch.ops.shardwright.autograd_function.default:
            return self._emit(node, FUNCTIONS[args[0]], args[1], {})
        if op in READ_MEMORY:
            if not (window := with_example_strides(node)):
                raise _at(node, "it calls as_strided on a part of a tensor. Call contiguous() first, or use unfold")
            return self._emit(node, window, args[:1], {})
        if not torch_private.schema(op) or op is torch.ops.aten.as_strided_scatter.default:
            raise _at(node, f"{op} is not supported. Write it with tensor operators, such as torch.where")
        return self._emit(node, op, args, kwargs)

    def _emit(self, source: fx.Node, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        example = source.meta["val"]
        packed = isinstance(example, list | tuple)
        if not all(isinstance(item, Tensor) for item in (example if packed else [example])):
            raise _at(source, f"{op} returns something other than tensors. Wrap it with torch.library.custom_op")
        results = [Value(tuple(item.shape), item.dtype) for item in (example if packed else [example])]
        if op is torch.ops.aten.lstm.input:  # torch 2.11 misreports the final states' shapes
            results[1:] = [Value(state.shape, state.dtype) for state in args[1]]
        calls = _module_calls(source)
        node = Node(op, args, kwargs, results, list(calls.values())[-1] if calls else "", packed)
        values = self.normaliser.emit(node, self.graph.nodes)
        return tuple(values) if packed else values[0]

    def _note_module_outputs(self, env: dict[fx.Node, Any]) -> None:
        leaving: dict[tuple[str, str], list[Value]] = {}
        for node, values in env.items():
            for key, name in _module_calls(node).items():
                if any(key not in user.meta.get("nn_module_stack", ()) for user in node.users):
                    leaving.setdefault((key, name), []).extend(values_in((values,)))
        for (_, name), values in leaving.items():
            self.graph.module_outputs.setdefault(name, []).append(values)


def _module_calls(node: fx.Node) -> dict[str, str]:
    """The modules that were running, outermost first, each under a key that tells its calls apart."""
    return {key: _unrooted(path) for key, (path, _) in node.meta.get("nn_module_stack", {}).items() if path}


def _resolve(argument: Any, env: dict[fx.Node, Any]) -> Any:
    if isinstance(argument, fx.Node):
        return env.get(argument)
    if isinstance(argument, list | tuple):
        return tuple([_resolve(item, env) for item in argument])
    return DEVICE if isinstance(argument, torch.device) else argument


def _at(node: fx.Node, cause: str) -> ShardwrightError:
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', node.meta.get("stack_trace") or "")
    return refusal(cause, [traceback.FrameSummary(file, int(line), name) for file, line, name in frames])

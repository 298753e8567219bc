"""Run torch.export on a model's stand-in, and turn what goes wrong into a refusal that names the user's line."""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture import gradients
from shardwright.capture.attributes import attributes, check_next_call, settle
from shardwright.capture.call import PLAIN, Call
from shardwright.capture.draws import without_random_decisions
from shardwright.capture.functions import FUNCTIONS, opaque_functions
from shardwright.capture.precision import MixedPrecision
from shardwright.capture.state import plain_tensors, stand_in, without_data
from shardwright.capture.substitutes import Substituting
from shardwright.errors import ShardwrightError
from shardwright.graph.ir import Op, parameters

aten = torch.ops.aten
ROOT = "model"
LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent.parent, Path(contextlib.__file__))


class Exported(NamedTuple):
    program: torch.export.ExportedProgram
    parameters: dict[str, Tensor]
    returned: list[tuple[int | None, Any]]
    returned_spec: Any


class _Flattened(nn.Module):
    """Takes and returns only tensors, whatever the model's signature and output."""

    def __init__(self, model: nn.Module, call: Call, notes: dict[str, Any], in_bf16: bool) -> None:
        super().__init__()
        self.add_module(ROOT, model)
        self.precision = MixedPrecision if in_bf16 else contextlib.nullcontext
        self.run = lambda tensors: _run(model, call, tensors, notes)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        with self.precision():
            return self.run(tensors)


def _run(model: nn.Module, call: Call, tensors: tuple[Tensor, ...], notes: dict[str, Any]) -> list[Tensor]:
    before = attributes(model)
    try:
        with _keeping_gradient_semantics(), without_random_decisions(), Substituting():
            result = call.run(tensors)
    except RuntimeError as error:  # on which export would print the whole graph so far
        raise gradients.Unsupported(_cause(error)).with_traceback(error.__traceback__) from error
    leaves, notes["spec"] = _flatten(result)
    outputs, notes["left"] = settle(model, before, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
    indices = iter(range(len(outputs)))
    notes["returned"] = [(next(indices), None) if isinstance(leaf, Tensor) else (None, leaf) for leaf in leaves]
    return outputs


@contextlib.contextmanager
def _keeping_gradient_semantics() -> Iterator[None]:
    if not torch.is_grad_enabled():
        yield
        return
    detaching = gradients.ExplicitDetach()
    with opaque_functions(lambda: detaching.grad_enabled), detaching:
        yield


def _flatten(result: Any) -> tuple[list[Any], Any]:
    leaves, spec = torch_private.tree_flatten(result)
    for leaf in leaves:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            torch.export.register_dataclass(type(leaf))
            return _flatten(result)
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise gradients.Unsupported("it returns a number read from a tensor. Return the tensor")
        if not isinstance(leaf, (Tensor, *PLAIN)):
            raise gradients.Unsupported(
                f"it returns a {type(leaf).__name__}. Return tensors, in tuples, lists, dictionaries or dataclasses "
                "(for a cache of keys and values, pass use_cache=False)"
            )
    return leaves, spec


def export(
    model: nn.Module, call: Call, in_bf16: bool, symbolic: Sequence[Sequence[int]] = (), with_lines: bool = False
) -> Exported:
    """`symbolic` has for each input the dimensions whose sizes become symbols."""
    for name, module in model.named_modules():
        if name and torch_private.has_backward_hooks(module):
            raise ShardwrightError(f"{name} has a backward hook, which a compiled backward would skip. Remove it.")
        for key in plain_tensors(module):
            if hasattr(type(module), key):  # which would hide the stand-in
                raise refusal(f"the tensor {key} overrides a class attribute. Drop the class's default", [])
    mode, notes = torch_private.FakeTensorMode(allow_non_fake_inputs=True), dict[str, Any]()
    FUNCTIONS.clear()
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(call.grad_enabled),
            torch_private.noting_source_lines(with_lines),
            torch_private.without_logged_errors(),
            without_data(model, mode, in_bf16),
        ):
            inputs = tuple(
                stand_in(tensor.detach().requires_grad_(tensor.requires_grad), mode) for tensor in call.tensors
            )
            program = _program(_Flattened(model, call, notes, in_bf16), inputs, symbolic)
            named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
            if left := notes["left"]:
                for attribute in left.values():
                    attribute.assign_stand_in(mode)
                later = dict[str, Any]()
                second = _program(_Flattened(model, call, later, in_bf16), inputs, symbolic)
                check_next_call(program, second, left, later["left"])
            return Exported(program, named, notes["returned"], notes["spec"])
    except Exception as error:
        raise refusal(_cause(error), traceback.extract_tb(error.__traceback__)) from error


def _program(
    module: nn.Module, inputs: tuple[Tensor, ...], symbolic: Sequence[Sequence[int]]
) -> torch.export.ExportedProgram:
    dynamic = (tuple(dict.fromkeys(dims, torch.export.Dim.AUTO) for dims in symbolic),) if symbolic else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)
        warnings.filterwarnings("ignore", "The tensor attribute")  # check_next_call judges those
        with torch_private.without_generated_code():
            program = torch.export.export(module, inputs, dynamic_shapes=dynamic, strict=False)
        parts = [part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
        for part in parts:
            for node in part.graph.find_nodes(op="call_function", target=aten.detach_.default):
                node.target = aten.detach.default  # later readers take its result, and retracing would drop it
                part.recompile()
        # Retracing takes as long as the export did, so it is skipped where nothing is updated in place.
        has_effects = any(_has_effects(node) for part in parts for node in part.graph.nodes)
        return program.run_decompositions({}) if has_effects else program


def _has_effects(node: torch.fx.Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])
    if not torch_private.schema(node.target):
        return False
    return torch_private.mutates(node.target) or "running_mean" in parameters(cast(Op, node.target))


def _cause(error: Exception) -> str:
    if isinstance(error, gradients.Unsupported):
        return str(error)
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return (
            "its control flow or a shape depends on a tensor's values. Compute both sides and choose with torch.where, "
            "or make the decision outside forward"
        )
    reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"
    return (
        f"{reason.rstrip('.')}. Check that the plain model runs on these inputs (for parallelize and plan, those in "
        "args= and kwargs=). If it does, rewrite what fails with tensor operators, or as a torch.library.custom_op"
    )


def refusal(cause: str, frames: Iterable[traceback.FrameSummary]) -> ShardwrightError:
    own = [frame for frame in frames if frame.line and not any(map(Path(frame.filename).is_relative_to, LIBRARIES))]
    where = f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}" if own else ""
    return ShardwrightError(f"The model can't be captured: {cause}.{where}")

"""Every use of PyTorch's private names, so that a new version has one place to break."""

import contextlib
import functools
import inspect
import logging
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import Function
from torch.fx.experimental import symbolic_shapes
from torch.nn.attention import SDPBackend
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_map_only, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.weak import WeakIdKeyDictionary

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "current_dispatch_mode",
    "keystr",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_map_only",
    "tree_unflatten",
]


def tree_tensors(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_flatten(structure)[0] if isinstance(leaf, torch.Tensor)]


def schema(op: Any) -> Any:
    """None unless the operator is one overload of a registered one."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def unwrapped(op: Any) -> Any:
    """The same call, without a frame of Python."""
    return op._op if type(op) is torch._ops.OpOverload else op


def overloads(op: Any) -> list[Any]:
    """The overloads behind a name in torch.ops or a custom_op; anything else stands for itself."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [getattr(op, "_opoverload", op)]


def mutates(op: Any) -> bool:
    return schema(op) is not None and op._schema.is_mutable


@functools.cache
def out_of_place(op: Any) -> Any:
    """The operator that returns what this one writes, and takes the same arguments but for `out`."""
    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")

    def arguments(overload: Any) -> list[tuple[str, bool]]:
        return [(str(arg.type), arg.kwarg_only) for arg in overload._schema.arguments if not arg.is_out]

    packets = (getattr(torch.ops.aten, f"{stem}{end}", None) for end in ("", "_functional"))
    twins = (twin for packet in packets if packet is not None and op.namespace == "aten" for twin in overloads(packet))
    return next((twin for twin in twins if arguments(twin) == arguments(op) and not mutates(twin)), None)


def positional_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if not argument.kwarg_only]


def written_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def is_composite(op: Any) -> bool:
    """Whether the operator is defined, for autograd too, by calls of others."""
    return schema(op) is not None and op._can_decompose()


def versions_of(state: Any) -> Any:
    """What a state dict says of its modules, by their paths, for their code that loads it."""
    return getattr(state, "_metadata", None)


def with_versions(entries: dict[str, Any], versions: Any) -> dict[str, Any]:
    state: Any = OrderedDict(entries)
    if versions is not None:
        state._metadata = versions
    return state


def customises_loading(module: nn.Module) -> bool:
    """Whether it may take entries that its own state dict lacks, or do without some."""
    methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
    overrides = any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name) for name in methods
    )
    return overrides or bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def without_checkpoint_wrappers(path: str) -> str:
    return path.replace("_checkpoint_wrapped_module.", "")


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    return vars(module)["_modules"]


def inside_compiled(module: nn.Module) -> nn.Module:
    """What torch.compile has wrapped, or else the module itself."""
    return submodules(module).get("_orig_mod", module)


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dictionaries of a module's parameters and buffers."""
    return module._parameters, module._buffers


class _Parameters(dict[str, Any]):
    on_reading: Callable[[str, Any], Any]
    original: dict[str, Any]  # which the first capture's guards look at

    def __getitem__(self, name: str) -> Any:
        return self.on_reading(name, super().__getitem__(name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.original[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self.original.pop(name, None)


def on_reading_parameter(module: nn.Module, hook: Callable[[str, Any], Any]) -> None:
    """`module.name` becomes `hook(name, parameter)`. Optimizers and state dicts still get the parameters."""
    parameters = _Parameters(module._parameters)
    parameters.on_reading, parameters.original, module._parameters = hook, module._parameters, parameters


def is_in_functional_call() -> bool:
    """Of torch.func, which puts other tensors in the parameters' places."""
    frame, code = inspect.currentframe(), torch.nn.utils.stateless._functional_call.__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def shares_memory(tensor: torch.Tensor) -> bool:
    """With any other tensor. The storage's Python object counts as one user."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class runs its operators."""
    return type(tensor) is not FakeTensor and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def storage_at(address: int, device: torch.device, count: int) -> Any:
    """Of bytes that something else owns."""
    return torch._C._construct_storage_from_data_pointer(address, device, count)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def forbids_saved_tensor_hooks() -> bool:
    """As torch.func's grad and its kin do."""
    return not torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@functools.cache
def before_autograd_grad(check: Callable[[Sequence[Any], Sequence[Any]], None]) -> None:
    """From now on, a backward that names inputs first shows it its outputs and those. No hook is told the inputs."""
    run: Any = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def checked(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and args[3]:
            check(outputs, args[3])
        return run(outputs, *args, **kwargs)

    vars(torch.autograd).update(_engine_run_backward=checked)


def is_checkpointed() -> bool:
    """Whether backward will run this code again, by torch.utils.checkpoint without reentry."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def mark_varying(tensor: torch.Tensor, dim: int) -> None:
    """For torch.compile, which would otherwise compile once more when the size first changes."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def has_backward_hooks(holder: nn.Module | torch.Tensor) -> bool:
    names = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    return any(getattr(holder, name, None) for name in names)


def has_forward_hooks(module: nn.Module) -> bool:
    everyones = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everyones)


def around_call(module: nn.Module) -> dict[str, Any]:
    """The attributes that hold its calls' hooks, and what `compile` has made of it."""
    hooks = {name: x for name, x in vars(module).items() if "ward_" in name and "hook" in name}
    return hooks | {"_compiled_call_impl": module._compiled_call_impl}


def hooks_of(tensor: torch.Tensor) -> dict[int, Any]:
    """By their handles' ids. Autograd reads this very table."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def hook_table(tensor: torch.Tensor) -> dict[int, Any]:
    """The one that its hooks will have, and its node will keep."""
    torch.Tensor.register_hook(tensor, lambda grad: None).remove()
    return hooks_of(tensor)


def in_this_backward(hook: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """For a hook that a nested one will run. One on several tensors counts those of a backward, by its number."""
    number = torch._C._current_graph_task_id()
    return mock.patch.multiple(torch._C, _current_graph_task_id=lambda: number, _will_engine_execute_node=bool)(hook)


def has_any_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradients_of(results: tuple[Any, ...], seeds: tuple[torch.Tensor, ...], sources: tuple[Any, ...]) -> Any:
    """`autograd.grad`, keeping the graph and allowing unused sources. Its checks take longer than a small kernel."""
    return torch.autograd.graph._engine_run_backward(results, seeds, True, False, sources, True, accumulate_grad=False)


def count_hooks(tensor: torch.Tensor) -> tuple[int, int]:
    """Before and after its gradient is accumulated."""
    return len(tensor._backward_hooks or ()), len(tensor._post_accumulate_grad_hooks or ())


def local_tensor(dtensor: Any) -> torch.Tensor:
    """A DTensor's shard, without the autograd node that to_local adds."""
    return dtensor._local_tensor


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor keeps no count
        return 0


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:
        return list(map(version, tensors))


dict_version = torch._C._dynamo.guards.dict_version
COUNTS_DICT_WRITES = sys.version_info < (3, 13)  # later, an object keeps its attributes beside their dictionary
_VERSION = operator.attrgetter("_version")
_lazy_copies: Any = WeakIdKeyDictionary()  # on accelerators, each with the storage of its original


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is made only if either is written to. Memory that others may point into can't be shared so."""
    if not tensor.untyped_storage().resizable():
        return tensor.detach().clone()
    copy = torch._lazy_clone(tensor.detach())
    if not tensor.is_cpu:
        _copy_before_steps()
        _lazy_copies[copy] = tensor.untyped_storage()._cdata
    return copy


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A differentiable copy, made only if either is written to. A lazy one would be of the tensor's whole storage."""
    storage = tensor.untyped_storage() if type(tensor) is torch.Tensor and tensor.layout == torch.strided else None
    is_alone = storage is not None and storage.resizable() and storage.nbytes() == tensor.nbytes
    return torch._lazy_clone(tensor) if is_alone else tensor.clone()


def copy_snapshots_of(tensors: Iterable[torch.Tensor]) -> None:
    """Before they are written to. CUDA's foreach and fused kernels write without telling a lazy clone."""
    if not _lazy_copies:
        return
    written = {getattr(storage_of(getattr(x, "_local_tensor", x)), "_cdata", None) for x in tensors}
    for copy in [copy for copy, original in _lazy_copies.items() if original in written]:
        with torch.inference_mode(copy.is_inference()):
            copy.data = copy.clone()
        del _lazy_copies[copy]


@functools.cache
def _copy_before_steps() -> None:
    register_optimizer_step_pre_hook(
        lambda optimizer, *_: copy_snapshots_of(x for group in optimizer.param_groups for x in group["params"])
    )


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


@functools.cache
def mute_advice_to_flatten() -> None:
    """DTensor warns whenever it communicates over two axes in turn."""
    logger = logging.getLogger("torch.distributed.tensor._redistribute")
    logger.addFilter(lambda record: "To optimize, flatten mesh dimensions" not in record.getMessage())


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@contextlib.contextmanager
def one_profiled_event(name: str) -> Iterator[None]:
    """A profile shows it, and none of the operators within."""
    with torch.profiler.record_function(name):
        torch._C._autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch._C._autograd._enable_record_function(True)


def timeout_seconds(group: Any, device: torch.device) -> float:
    """How long the process group lets a collective wait."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds()


def abort_together(groups: Sequence[tuple[Any, torch.device]]) -> None:
    """Aborted one by one, NCCL's communicators can wait for each other, so they go as one of its group calls."""
    backends = [backend_of(group, device) for group, device in groups[:1]]
    with contextlib.ExitStack() as stack:
        for nccl in (backend for backend in backends if hasattr(backend, "_group_start")):
            nccl._group_start()
            stack.callback(nccl._group_end)
        for group, _ in groups:
            group.abort()


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def collectives_begun(backend: Any) -> int:
    """Gloo counts sends and receives too, so its ranks' counts differ. NCCL's don't."""
    return backend._get_sequence_number_for_group()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    """Of torch.func, under which a new tensor would have no memory to send."""
    return torch._C._DisableFuncTorch()


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_names_inputs() -> bool:
    """From within a function's backward, and not from a hook."""
    return not torch.autograd._is_checkpoint_valid()


def is_asked_for(parameter: torch.Tensor) -> bool:
    """Whether the running backward is a call of torch.autograd.grad that returns the parameter's gradient."""
    try:
        with torch.enable_grad():
            torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:
        return True
    return False


def is_needed(parameter: torch.Tensor) -> bool:
    """Whether the running backward has any use for the parameter's gradient."""
    return parameter.requires_grad and (
        is_asked_for(parameter)
        or torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    )


SET_STATIC_GRAPH = "_set_static_graph"  # of DDP, which scripts call


def ignored_by_ddp(model: nn.Module) -> Sequence[str]:
    return vars(model).get("_ddp_params_and_buffers_to_ignore", ())


def join_settings(model: nn.Module) -> tuple[bool, bool]:
    """Whether a Join has been enabled for it, and whether that throws when a rank runs out."""
    config = vars(model).get("_join_config")
    return (config.enable, config.throw_on_early_termination) if config else (False, False)


@functools.cache
def hide_virtual_ddp_from_checkpoints() -> None:
    """Their get_state_dict takes every name in an instance of DDP to begin with `module`."""
    from torch.distributed.checkpoint import state_dict

    real = state_dict.DDP
    kind = type("Real", (type,), {"__instancecheck__": lambda _, thing: type.__instancecheck__(real, thing)})
    vars(state_dict)["DDP"] = kind("DDP", (), {})


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def onednn_packed(weight: torch.Tensor) -> torch.Tensor:
    """In the order in which `onednn_linear` reads it, for products of a few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 8)


def onednn_has_bf16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


no_function_modes: Any = torch._C.DisableTorchFunction
cpu_attention: Any = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = unwrapped(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
chunk_cat: Any = torch._chunk_cat
grouped_mm = torch._grouped_mm
fused_rms_norm = torch.ops.aten._fused_rms_norm.default
fused_rms_norm_backward = torch.ops.aten._fused_rms_norm_backward.default


def attention_backend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None, dropout: float, causal: bool
) -> SDPBackend:
    """The kernel that scaled_dot_product_attention would pick."""
    return SDPBackend(torch._fused_sdp_choice(q, k, v, bias, dropout, causal, enable_gqa=q.shape[1] != k.shape[1]))


def dtensor_base() -> Any:
    """What a tensor with its own __torch_dispatch__ can inherit. Before 2.12, DTensor's takes its subclasses' place."""
    from torch.distributed.tensor import DTensor

    return DTensor if torch.__version__ >= "2.12" else torch.Tensor


def dtensor_spec(tensor: Any) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(tensor.device_mesh, tensor.placements, TensorMeta(tensor.shape, tensor.stride(), tensor.dtype))


def strided_shard(dim: int, outer: int) -> Any:
    """The placement that chunks each of a dimension's `outer` equal parts."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard(dim) if outer == 1 else _StridedShard(dim, split_factor=outer)


def scale_all(tensors: list[torch.Tensor], factor: Any) -> None:
    """A factor of 1 costs nothing, where it can be read without waiting for a device."""
    if tensors and not (factor.is_cpu and factor.tolist() == 1):
        torch._foreach_mul_(tensors, factor)


def clone_all(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    in_one_call = tensors and getattr(torch, "_foreach_clone", None)  # which torch 2.11 lacks
    return in_one_call(tensors) if in_one_call else list(map(torch.clone, tensors))


def cast_from(tensor: torch.Tensor) -> Any:
    """If it is, or views, an unchanged and contiguous cast: the autograd node that made the original."""
    base = tensor if tensor._base is None else tensor._base
    is_cast = base.grad_fn and base.grad_fn.name() == "ToCopyBackward0" and base.is_contiguous() and not base._version
    return base.grad_fn.next_functions[0][0] if is_cast and base.grad_fn else None


wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def restride(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a tensor without data another's shape and strides."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        wrapper.as_strided_(like.shape, like.stride(), like.storage_offset())


# Under the user's own torch.compile

behind_graph_break: Any = torch._disable_dynamo


def outside_dynamo(function: Callable[..., Any]) -> Any:
    """Dynamo skips its frames and all below them. Marking the code, unlike a wrapper, costs a call nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@functools.cache
def keep_dynamo_out_of(package: str) -> None:
    """Autograd calls back into it in many places, each of which Dynamo would take for code to compile."""
    torch._dynamo.trace_rules.add(package)


def is_in_compiled_code() -> bool:
    """Whether Dynamo traces the caller, or has skipped it and would trace what it calls."""
    return torch.compiler.is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def break_graph(reason: str) -> None:
    """With fullgraph=True, the user gets the reason as an error."""
    torch._dynamo.graph_break(msg=reason)


def is_compiled(module: nn.Module) -> bool:
    """By its own method, or with its forward replaced, as that of what torch.compile returns is."""
    marks = getattr(vars(module).get("forward"), "__dict__", {})
    is_wrapped = "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")
    return bool(module._compiled_call_impl) or is_wrapped


def compiling_nothing() -> contextlib.AbstractContextManager[object]:
    """A compiled function then runs as it was written. There is none before Dynamo's import, which takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


# Stand-ins, and recording what is done to them

MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and its forward
CHECKS = ("_check_with", "_check_tensor_all_with")  # which torch._check and its kin call


def is_stand_ins_own(attribute: str) -> bool:
    return attribute.lstrip("_") in FakeTensor.__annotations__ or "_memo" in attribute or attribute == "_is_param"


# Operators. With symbols a cache lasts for one trace, of which a short one repeats too few to pay for the entries.
CACHED_AFTER = 2000


class _Conditions(symbolic_shapes.ShapeEnv):
    def _get_user_frame(self) -> Any:
        """Finding it would import much of Inductor, only for PyTorch's messages. Torch 2.11's need some frame."""
        return inspect.currentframe()


class StandInMode(FakeTensorMode):
    def __init__(self) -> None:
        shape_env, self._dispatched = _Conditions(duck_shape=False, should_record_events=False), 0
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False, shape_env=shape_env)
        self._ended: list[Callable[[], Exception]] = []

    def end(self, error: Callable[[], Exception]) -> None:
        """From now on its tensors raise, unless an operator is run in the mode itself."""
        self._ended.append(error)

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self._ended and not _on_fake_tensors:
            raise self._ended[0]()
        self._dispatched += 1
        self.cache_enabled = self._dispatched > CACHED_AFTER or not self.shape_env.var_to_range  # type: ignore[union-attr]
        return super().dispatch(func, *args, **kwargs)


_on_fake_tensors: list[FakeTensorMode] = []


@contextlib.contextmanager
def on_fake_tensors(mode: FakeTensorMode) -> Iterator[None]:
    # A fake tensor logs the whole traceback of a bad shape before it raises the error.
    logger = logging.getLogger(FakeTensorMode.__module__)
    with mode, enable_python_dispatcher(), mock.patch.object(logger, "disabled", True):
        _on_fake_tensors.append(mode)
        try:
            yield
        finally:
            _on_fake_tensors.pop()


def stand_in(
    mode: Any, shape: Sequence[int], strides: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool
) -> torch.Tensor:
    """Unseen by any mode. It is no leaf, so that autograd allows what it would on a computed tensor."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), with_autograd(), torch.enable_grad():
        if strides is None:
            return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad), device)
        with mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=requires_grad).clone()


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """As nn.Parameter does for a subclass."""
    vars(tensor)["_is_param"] = True
    return tensor


def check_all(kind: type[Exception], condition: torch.Tensor, message: Callable[[], str]) -> None:
    torch._check_tensor_all_with(kind, condition, message)


def needs_data(error: Exception) -> bool:
    lacking = (fake_tensor.UnsupportedOperatorException, fake_tensor.DynamicOutputShapeException, NotImplementedError)
    return isinstance(error, lacking) or "fake impl" in str(error)


def below_autograd() -> contextlib.AbstractContextManager[object]:
    """Composite operators then reach a dispatch mode whole."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def with_autograd() -> contextlib.AbstractContextManager[object]:
    """For a dispatch mode to run an operator from the top, but for autocast."""
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), _USUALLY_EXCLUDED)


with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
    _USUALLY_EXCLUDED = torch._C._dispatch_tls_local_exclude_set().add(torch._C.DispatchKey.AutocastCUDA)


def as_called() -> contextlib.AbstractContextManager[object]:
    """In a dispatch mode, the thread's settings when the operator was called."""
    return torch._C._RestorePythonTLSSnapshot()  # type: ignore[attr-defined]


_APPLY = vars(torch._C._FunctionBase)["apply"]
# Where a call of Function.apply finds the one that does the work. Up to torch 2.13, an alias looks there too.
FUNCTION_BASE = Function if vars(Function)["apply"] is _APPLY else torch.autograd.function._SingleLevelFunction
READ_BY_APPLY = "_backward_cls"  # of its class, and by nothing else


def apply_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return _APPLY.__get__(None, cls)(*args, **kwargs)


def as_if_exporting() -> contextlib.AbstractContextManager[object]:
    """Libraries then leave out the shortcuts that read data."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):  # torch 2.16 keeps them for each thread
        return compiler._session_flags(compiler._IS_COMPILING, compiler._IS_EXPORTING)
    return mock.patch.multiple(compiler, _is_compiling_flag=True, _is_exporting_flag=True)


# Symbolic numbers


def new_symbol(env: Any, example: int | float, is_size: bool) -> Any:
    from torch._dynamo.source import ConstantSource

    source, dynamic = ConstantSource(f"variable{len(env.var_to_range)}"), symbolic_shapes.DimDynamic.DYNAMIC
    return new_number(
        env, (env.create_symbol if is_size else env.create_unspecified_symbol)(example, source, dynamic), example
    )


def new_number(env: Any, expression: Any, example: int | float) -> Any:
    make = {bool: env.create_symboolnode, int: env.create_symintnode, float: env.create_symfloatnode}[type(example)]
    return make(expression) if isinstance(example, bool) else make(expression, hint=example)


def expression(number: Any) -> Any:
    return sympy.sympify(number.node.expr)


def hint(number: Any) -> Any:
    return number.node.hint if number.node.hint is not None else number.node.expr


def fixed(number: Any) -> Any:
    """The example's value, which becomes a condition."""
    return symbolic_shapes.guard_scalar(number)


def is_from_data(number: Any) -> bool:
    is_symbolic = type(number) in (torch.SymInt, torch.SymFloat, torch.SymBool)
    return is_symbolic and bool(symbolic_shapes.free_unbacked_symbols(expression_as_made(number)))


def expression_as_made(number: Any) -> Any:
    return sympy.sympify(number.node._expr)


def number_at(number: Any, values: dict[Any, Any]) -> Any:
    return number.node.pytype(expression_as_made(number).xreplace({key: sympy.sympify(n) for key, n in values.items()}))


def polynomial_gcd(numbers: Sequence[Any]) -> Any:
    from torch.utils._sympy.functions import simple_floordiv_gcd

    expressions = [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in numbers]
    divisor = functools.reduce(simple_floordiv_gcd, [e for e in expressions if e != 0])
    env = next(n for n in numbers if isinstance(n, torch.SymInt)).node.shape_env
    return env.create_symintnode(sympy.sympify(divisor), hint=None)


@contextlib.contextmanager
def leaving_no_conditions(mode: Any) -> Iterator[None]:
    """Nor a cached result, which would spare a later operator from leaving its own."""
    with mode.shape_env.suppress_guards(), mock.patch.object(mode, "cache_enabled", False):
        yield


def conditions(env: Any) -> list[Any]:
    asserted = (assertion.expr for some in env.deferred_runtime_asserts.values() for assertion in some)
    return list(dict.fromkeys([*(guard.expr for guard in env.guards), *asserted]))


def as_python(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def formula_globals() -> dict[str, Any]:
    return dict(symbolic_shapes.SYMPY_INTERP)

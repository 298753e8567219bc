"""Every use of PyTorch's private names, so that a new version has one place to break."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_dispatch_mode
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_map_only, tree_unflatten

__all__ = [
    "FakeTensorMode",
    "TorchDispatchMode",
    "current_dispatch_mode",
    "keystr",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_map_only",
    "tree_unflatten",
]


def schema(op: Any) -> Any:
    """None unless the operator is one overload of a registered one."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def overloads(op: Any) -> list[Any]:
    """The overloads behind a name in torch.ops or a custom_op; anything else stands for itself."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [getattr(op, "_opoverload", op)]


def mutates(op: Any) -> bool:
    return schema(op) is not None and op._schema.is_mutable


def out_of_place(op: Any) -> Any:
    name = op.overloadpacket.__name__
    if not name.endswith("_"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None)


def is_composite(op: Any) -> bool:
    """Whether the operator is defined, for autograd too, by calls of others."""
    return schema(op) is not None and op._can_decompose()


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dictionaries of a module's parameters and buffers."""
    return module._parameters, module._buffers


def has_backward_hooks(holder: nn.Module | torch.Tensor) -> bool:
    names = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    return any(getattr(holder, name, None) for name in names)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """A DTensor's shard, without the autograd node that to_local adds."""
    return dtensor._local_tensor


def version(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


@functools.cache
def mute_advice_to_flatten() -> None:
    """DTensor warns whenever it communicates over two axes in turn."""
    logger = logging.getLogger("torch.distributed.tensor._redistribute")
    logger.addFilter(lambda record: "To optimize, flatten mesh dimensions" not in record.getMessage())


def without_logged_errors() -> contextlib.AbstractContextManager[object]:
    """A fake tensor logs the whole traceback of a bad shape before it raises the error."""
    return mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def forward_hook_ids(module: nn.Module) -> list[int]:
    return [*module._forward_pre_hooks, *module._forward_hooks]


def timeout_seconds(group: Any, device: torch.device) -> float:
    """How long the process group lets a collective wait."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def size_conditions(number: Any) -> list[Any]:
    """All that the export which made this symbolic number assumed of its sizes, as sympy expressions."""
    env = number.node.shape_env
    found = [guard.expr for guard in env.guards]
    found += [assertion.expr for some in env.deferred_runtime_asserts.values() for assertion in some]
    for symbol, bounds in env.var_to_range.items():
        found += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return list({env.replace(condition) for condition in set(found)})


def will_accumulate(parameter: torch.Tensor) -> bool:
    """Whether the running backward adds to the parameter's `grad`, which torch.autograd.grad doesn't."""
    try:
        with torch.enable_grad():
            return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:
        return False


@contextlib.contextmanager
def unseen_grad_mode(enabled: bool) -> Iterator[None]:
    """Set the mode without export or any function mode seeing it."""
    with torch._C.DisableTorchFunction():
        mode = torch.set_grad_enabled(enabled)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch.set_grad_enabled(mode.prev)


def noting_source_lines(enabled: bool) -> contextlib.AbstractContextManager[object]:
    """A version of PyTorch without the setting always notes them."""
    return mock.patch("torch.fx.config.do_not_emit_stack_traces", not enabled, create=True)


def without_generated_code() -> contextlib.AbstractContextManager[object]:
    """Export writes Python for its graph after each pass. Under this, only when the graph is called."""
    return _use_lazy_graph_module(True)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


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


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Optimizers and clipping take their fast paths only for the exact types on these lists."""
    from torch.optim.optimizer import _foreach_supported_types as of_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as of_clipping

    of_optimizers.append(kind)
    of_clipping.append(kind)


wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def restride(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a tensor without data another's shape and strides."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        wrapper.as_strided_(like.shape, like.stride(), like.storage_offset())

"""Frozen layers of bitsandbytes, sharded in their packed form.

A weight becomes a plain parameter of bytes, and its layer one operator, which has the scales as operands where
bitsandbytes has them in objects. The library's own kernels still do the work.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import Slot, replaced
from shardwright.checkpoint.libraries import Library
from shardwright.errors import ShardwrightError
from shardwright.integrations.kinds import is_a, is_tuner
from shardwright.ranks.world import World
from shardwright.tensors.sharded import whole_tensor

LAYERS = "bitsandbytes.nn.modules"
SCALES = "scales", "codes", "offset", "scales_of_scales", "codes_of_scales"
COUNTS = "num_parameters", "get_nb_trainable_parameters"  # which know a packed weight by its class


class BitsAndBytes(Library):
    def make_plain(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            has_dora = is_tuner(module) and any(getattr(module, "use_dora", {}).values())
            if has_dora and any(map(_is_quantised, module.modules())):
                raise ShardwrightError(f"{name} has DoRA, which unpacks its quantised base by itself. Use plain LoRA.")
        for layer in filter(_is_quantised, model.modules()):
            _pack(layer)

    def adopt(self, model: nn.Module, world: World) -> None:
        for module in model.modules() if _packed_in(model) else ():
            for name in (name for name in COUNTS if hasattr(type(module), name)):
                vars(module)[name] = functools.partial(_count, module, name)
            if is_tuner(module) and _packed_in(module):
                vars(module)["merge"] = functools.partial(_merge, module)


@contextlib.contextmanager
def as_quantised(model: nn.Module, read: Callable[[Tensor], Tensor] = whole_tensor) -> Iterator[None]:
    """For a while, the packed weights are of the library's own classes again, and hold what `read` makes of them."""
    layers = _packed_in(model)
    with replaced([(Slot(torch_private.own_tensors(x)[0], "weight"), _native(x, read(x.weight))) for x in layers]):
        yield


def _count(model: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    with as_quantised(model, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")):
        return getattr(type(model), method)(model, *args, **kwargs)


def _merge(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """peft quantises the sum, and the layer keeps it whole."""
    for layer in _packed_in(tuner):
        layer.weight, layer.__class__ = _native(layer, whole_tensor(layer.weight)), type(layer).__bases__[1]
    type(tuner).merge(tuner, *args, **kwargs)


def _is_quantised(layer: Any) -> bool:
    if is_a(layer, LAYERS, "Linear4bit"):
        return is_a(layer.weight, LAYERS, "Params4bit") and layer.weight.bnb_quantized
    return (
        is_a(layer, LAYERS, "Linear8bitLt")
        and is_a(layer.weight, LAYERS, "Int8Params")
        and layer.weight.dtype == torch.int8
    )


def _packed_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _Packed)]


def _pack(layer: Any) -> None:
    if is_a(layer, LAYERS, "Linear4bit"):
        layer.state_dict()  # which undoes an order of the bytes that an evaluation on the CPU may have left
        state, data = layer.weight.quant_state, layer.weight.data.view(torch.uint8)  # or a cast could round them
        scales = (
            state.absmax,
            state.code,
            *((state.offset, state.state2.absmax, state.state2.code) if state.nested else ()),
        )
        form = {"shape": list(state.shape), "blocksize": state.blocksize, "quant_type": state.quant_type}
        form["dtype"], kept = str(state.dtype).removeprefix("torch."), {"quant_state": state}
    else:
        data, scales = layer.weight.data, (layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB,)
        form, kept = {"shape": list(data.shape), "threshold": layer.state.threshold}, {"SCB": scales[0]}
        layer.state.CB = None  # the whole weight again
    layer.weight, layer.__class__ = nn.Parameter(data, requires_grad=False), _packed_kind(layer.__class__)
    vars(layer.weight).update(kept)
    vars(layer).update(zip(SCALES, scales, strict=False), form=json.dumps(form))


def _native(layer: Any, data: Tensor) -> Tensor:
    import bitsandbytes as bnb

    if not (state := getattr(layer.weight, "quant_state", None)):
        return bnb.nn.Int8Params(data, requires_grad=False, CB=data, SCB=layer.scales)
    settings = {"blocksize": state.blocksize, "compress_statistics": state.nested, "quant_type": state.quant_type}
    return bnb.nn.Params4bit(data, quant_state=state, bnb_quantized=True, **settings)


@functools.cache
def _packed_kind(kind: type) -> Any:
    return type(kind.__name__, (_Packed, kind), {"__module__": kind.__module__})


class _Packed:
    def forward(self: Any, x: Tensor) -> Tensor:
        dtype, device = getattr(self, "compute_dtype", None) or x.dtype, x.device.type
        if hasattr(self, "codes") and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        scales = [getattr(self, name) for name in SCALES if hasattr(self, name)]
        y = _product(x.to(dtype), self.weight, scales, self.form, self.training)
        return (y if self.bias is None else y + self.bias.to(dtype)).to(x.dtype)


@torch.library.custom_op("shardwright::packed_product", mutates_args=())
def _product(x: Tensor, packed: Tensor, scales: list[Tensor], form: str, training: bool) -> Tensor:
    import bitsandbytes as bnb

    if packed.dtype == torch.uint8:
        return bnb.matmul_4bit(x, packed, _quant_state(scales, form)).to(x.dtype).contiguous()
    state = bnb.MatmulLtState(CB=packed, SCB=scales[0])
    state.has_fp16_weights, state.is_training = False, training
    return bnb.matmul(x, packed, state=state, threshold=json.loads(form)["threshold"]).to(x.dtype).contiguous()


@_product.register_fake
def _(x: Tensor, packed: Tensor, scales: list[Tensor], form: str, training: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], json.loads(form)["shape"][0])


def _keep_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, scales, ctx.form, _ = inputs
    ctx.save_for_backward(packed, *scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    import bitsandbytes as bnb

    packed, *scales = ctx.saved_tensors
    if packed.dtype == torch.uint8:
        weight = bnb.functional.dequantize_4bit(packed, _quant_state(scales, ctx.form)).to(grad.dtype)
    else:
        weight = packed.to(grad.dtype).mul_(scales[0][:, None] / 127)
    return grad @ weight, None, [None] * len(scales), None, None


_product.register_autograd(_backward, setup_context=_keep_packed)


def _quant_state(scales: list[Tensor], form: str) -> Any:
    from bitsandbytes.functional import QuantState

    settings, (absmax, code, *nested) = json.loads(form), scales
    settings |= {"shape": torch.Size(settings["shape"]), "dtype": getattr(torch, settings["dtype"])}
    if nested:
        inner = QuantState(nested[1], code=nested[2], blocksize=256, dtype=torch.float32)  # as it always is
        settings |= {"offset": nested[0], "state2": inner}
    return QuantState(absmax, code=code, **settings)

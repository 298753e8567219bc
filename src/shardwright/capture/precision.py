"""Mixed precision: the model sees bf16 parameters, and whatever it computes in float32 stays so."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright import torch_private

PRODUCTS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "einsum", "addmm", "baddbmm"),
    *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "prelu", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}
NORMS = {"layer_norm", "rms_norm", "group_norm"}
LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class MixedPrecision(TorchFunctionMode):
    """Settles the types where float32 inputs and buffers meet bf16 weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = getattr(func, "__name__", ""), (args, kwargs or {})
        if name in PRODUCTS or name in NORMS or name.endswith(LOSSES):
            found = [x.dtype for x in torch_private.tree_tensors(arguments)]
            if torch.bfloat16 in found:
                wanted = torch.bfloat16 if name in PRODUCTS else found[0] if name in NORMS else torch.float32
                arguments = torch_private.tree_map_only(Tensor, lambda x: _cast(x, wanted), arguments)
        return func(*arguments[0], **arguments[1])


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype in (torch.float32, torch.bfloat16) and x.dtype != dtype else x

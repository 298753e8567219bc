"""transformers' call of flash attention, as attention under a mask. Its own code takes the padding out by the data."""

import os
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.refusal import Unsupported

LACKING = ("softcap", "s_aux", "block_table", "cache_seqlens")


def _mask_maker(makers: Any, name: str) -> Any:
    """The library's own drops a mask that hides nothing."""
    library = sys.modules["transformers.masking_utils"]
    if super(library.AttentionMaskInterface, makers).__getitem__(name) is not library.flash_attention_mask:
        return NotImplemented
    return lambda kv_length, attention_mask=None, **_: (
        None if attention_mask is None else attention_mask[:, -kv_length:]
    )


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, is_causal: bool, **options: Any) -> Any:
    (rows, length), get = q.shape[:2], options.get
    window, positions = get("sliding_window"), get("position_ids")
    has_edges = all(get(f"{name}_{side}") is not None for name in ("cu_seq_lens", "max_length") for side in "qk")
    is_usual = k.shape[1] == length and (mask is None or mask.shape == (rows, length)) and not isinstance(window, tuple)
    is_usual &= (rows == 1 or not has_edges) and (rows > 1 or positions is None or positions.ndim == 2)
    is_usual &= all(get(name) is None for name in LACKING)
    is_usual &= not get("deterministic") and os.getenv("FLASH_ATTENTION_DETERMINISTIC") != "1"
    if not is_usual and mask is not None:
        raise Unsupported("it gives flash attention a mask and options that PyTorch's attention lacks")
    if not is_usual:
        return NotImplemented
    places, documents = torch.arange(length, device=q.device).view(1, 1, 1, -1), None
    if has_edges:
        edges, of_keys = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
        torch_private.check_all(ValueError, edges == of_keys, lambda: "cu_seq_lens_q must equal cu_seq_lens_k")
        documents = (places.unsqueeze(-1) >= edges).sum(-1)
    elif rows == 1 and positions is not None:
        documents = (positions == positions.min()).cumsum(-1).view(places.shape)
    visible = places <= places.transpose(2, 3) if is_causal else places >= 0
    if mask is not None:
        visible = visible & (keys := mask.bool().view(rows, 1, 1, length))
        places, documents = keys.cumsum(-1), None if documents is None else documents * keys.all()
    if documents is not None:
        visible = visible & (documents == documents.transpose(2, 3))
    if window is not None:
        visible = visible & (places > places.transpose(2, 3) - window)
        visible = visible if is_causal else visible & (places < places.transpose(2, 3) + window)
    heads = (x.to(get("target_dtype") or x.dtype).transpose(1, 2) for x in (q, k, v))
    settings = {"dropout_p": get("dropout", 0.0), "scale": get("softmax_scale"), "enable_gqa": True}
    out = F.scaled_dot_product_attention(*heads, visible, **settings).transpose(1, 2).contiguous()  # type: ignore
    return out if mask is None else out.masked_fill(~keys.view(rows, length, 1, 1), 0)


FLASH_ATTENTION: dict[tuple[str, str], Any] = {
    ("transformers.masking_utils:AttentionMaskInterface", "__getitem__"): _mask_maker,
    ("transformers.integrations.flash_attention", "_flash_attention_forward"): _attention,
}

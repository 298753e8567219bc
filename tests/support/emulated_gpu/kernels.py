"""The operators that only CUDA has, in plain mathematics. They take and give what CUDA's do, but have no dropout."""

import itertools

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_kernels = []


def kernel(name, keys=("CPU",)):
    """One for the CPU is borrowed like any other."""
    return lambda function: _kernels.extend((name, function, key) for key in keys) or function


def register():
    for name, function, key in _kernels:
        _library.impl(name, function, key)


@kernel("_fused_sdp_choice", ["CUDA"])
def choose(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """As on Hopper."""
    if q.dtype == torch.float64 or q.shape[-1] % 8 or (q.dtype == torch.float32 and q.shape[1] != k.shape[1]):
        return SDPBackend.MATH.value
    return (SDPBackend.EFFICIENT_ATTENTION if q.dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION).value


@kernel("scaled_dot_product_attention", ["CUDA", "AutogradCUDA"])
def stock_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    backend, bias = SDPBackend(choose(q, k, v)), attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, torch.scalar_tensor(-torch.inf, dtype=q.dtype, device=q.device))
    if backend == SDPBackend.MATH:
        math = aten._scaled_dot_product_attention_math
        return math(q, k, v, bias, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    name = "cudnn" if backend == SDPBackend.CUDNN_ATTENTION else "efficient"
    return getattr(aten, f"_scaled_dot_product_{name}_attention")(
        q, k, v, bias, True, dropout_p, is_causal, scale=scale
    )[0]


def _weights(q, k, bias, scale, dropout, lse=None):
    """Of [..., H, S, D]. A query that sees no key gets NaN, the worst that a kernel is known to give."""
    assert not dropout
    scores = _wide(q) @ _repeated(k, q).mT * _scale(q, scale) + bias
    lse = scores.logsumexp(-1) if lse is None else lse
    return (scores - lse[..., None]).exp(), lse


def _forward(q, k, v, bias, scale, dropout):
    weights, lse = _weights(q, k, bias, scale, dropout)
    return (weights @ _repeated(v, q)).to(q.dtype), lse


def _backward(grad, q, k, v, out, lse, bias, scale, dropout):
    weights, grad = _weights(q, k, bias, scale, dropout, lse)[0], _wide(grad)
    of_scores = weights * (grad @ _repeated(v, q).mT - (grad * out).sum(-1, keepdim=True)) * _scale(q, scale)
    of_k, of_v = (x.unflatten(-3, (k.shape[-3], -1)).sum(-3) for x in (of_scores.mT @ _wide(q), weights.mT @ grad))
    return [_like(like, x) for like, x in ((q, of_scores @ _repeated(k, q)), (k, of_k), (v, of_v))]


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _repeated(x, q):
    return _wide(x).repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _like(like, x):
    return torch.empty_like(like).copy_(x) if like.shape == x.shape else x


def _bias(q, k, bias, causal):
    hidden = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1) if causal else 0
    return hidden if bias is None else hidden + _wide(bias)


def _unused(count):
    return [torch.zeros((), dtype=torch.int64) for _ in range(count)]


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, gives_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse = _forward(q, k, v, _bias(q, k, bias, causal), scale, dropout)
    return _like(q, out), lse[..., None], *_unused(2), q.shape[2], k.shape[2], *_unused(3)


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    *_, dropout, causal = rest
    return tuple(_backward(grad, q, k, v, out, lse[..., 0], _bias(q, k, bias, causal), scale, dropout))


@kernel("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, gives_lse, dropout=0.0, causal=False, *, scale=None):
    out, lse = _forward(q, k, v, _bias(q, k, bias, causal), scale, dropout)
    lse = F.pad(lse.nan_to_num(neginf=0.0), (0, -q.shape[2] % 32), value=torch.inf)
    return _like(q, out.nan_to_num()), lse, *_unused(2)


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None):
    return *_backward(grad, q, k, v, out, lse[..., : q.shape[2]], _bias(q, k, bias, causal), scale, dropout), None


def _documents(q, k, query_edges, key_edges, longest, causal, window_size_left=None, window_size_right=None):
    """Each one's queries, keys and mask. Flash lines causality and windows up with the last key."""
    if query_edges is None:
        query_edges, key_edges = torch.tensor([0, q.shape[-3]]), torch.tensor([0, k.shape[-3]])
    assert query_edges.dtype == key_edges.dtype and query_edges[-1] == q.shape[-3] and key_edges[-1] == k.shape[-3]
    spans = (itertools.starmap(slice, itertools.pairwise(edges.tolist())) for edges in (query_edges, key_edges))
    for queries, keys in zip(*spans, strict=True):
        ahead = torch.arange(keys.start - keys.stop, 0) - torch.arange(queries.start - queries.stop, 0)[:, None]
        assert ahead.shape[0] <= longest[0] and ahead.shape[1] <= longest[1]
        left, right = (n if n is not None and n >= 0 else torch.inf for n in (window_size_left, window_size_right))
        if ahead.shape[0]:
            yield queries, keys, torch.where((-left <= ahead) & (ahead <= (0 if causal else right)), 0, -torch.inf)


@kernel("_flash_attention_forward")
def flash(q, k, v, query_edges, key_edges, most_queries, most_keys, dropout, causal, debug, *, scale=None, **window):
    """Of [B, S, H, D], or with edges [tokens, H, D]. A query that sees no key gets zeros, and +inf as its lse."""
    documents = _documents(q, k, query_edges, key_edges, (most_queries, most_keys), causal, **window)
    out, lse = q.new_empty(q.shape), q.new_empty(q.transpose(-3, -2).shape[:-1], dtype=_wide(q).dtype)
    q, k, v, by_head = (x.transpose(-3, -2) for x in (q, k, v, out))
    for queries, keys, bias in documents:
        part, sums = _forward(q[..., queries, :], k[..., keys, :], v[..., keys, :], bias, scale, dropout)
        by_head[..., queries, :], lse[..., queries] = part.nan_to_num(), sums.nan_to_num(neginf=torch.inf)
    return out, lse, *_unused(3)


@kernel("_flash_attention_backward")
def flash_backward(grad, q, k, v, out, lse, query_edges, key_edges, *rest, scale=None, **window):
    *longest, dropout, causal, _, _ = rest
    documents = _documents(q, k, query_edges, key_edges, longest, causal, **window)
    gradients = tuple(x.new_zeros(x.shape) for x in (q, k, v))
    grad, q, k, v, out, *totals = (x.transpose(-3, -2) for x in (grad, q, k, v, out, *gradients))
    for queries, keys, bias in documents:
        places = queries, queries, keys, keys, queries
        parts = (x[..., place, :] for x, place in zip((grad, q, k, v, out), places, strict=True))
        terms = _backward(*parts, lse[..., queries], bias, scale, dropout)
        for total, place, term in zip(totals, places[1:4], terms, strict=True):
            total[..., place, :] = term
    return gradients


@kernel("_fused_rms_norm", ["CUDA"])
def rms_norm(x, shape, weight, eps):
    eps = torch.finfo(_wide(x).dtype).eps if eps is None else eps
    inverse = (_wide(x).square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (x * inverse if weight is None else x * inverse * weight).to(x.dtype).contiguous(), inverse


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(grad, x, shape, inverse, weight, wanted):
    dims, normed = tuple(range(-len(shape), 0)), x * inverse
    scaled = _wide(grad) if weight is None else _wide(grad) * weight
    of_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * inverse
    return of_x.to(x.dtype), (grad * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None


@kernel("mm.dtype")
@kernel("bmm.dtype")
def wide_product(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


@kernel("mm.dtype_out")
@kernel("bmm.dtype_out")
def wide_product_into(a, b, out_dtype, *, out):
    return out.copy_(wide_product(a, b, out_dtype))


@kernel("addmm.dtype")
def wide_addmm(total, a, b, out_dtype, **factors):
    return torch.addmm(*(x.to(out_dtype) for x in (total, a, b)), **factors)


@kernel("addmm.dtype_out")
def wide_addmm_into(*operands, out, **factors):
    return out.copy_(wide_addmm(*operands, **factors))


@kernel("record_stream", ["CUDA"])
def record_stream(x, stream):
    pass

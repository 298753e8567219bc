"""Whole results to compare with, and ways to compare."""

import operator

import torch


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def leaf(x):
    return x.detach().clone().requires_grad_()


def result_and_gradients(fn, inputs, grad):
    inputs = [leaf(x) for x in inputs]
    out = fn(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-11)


def attention_inputs(queries, keys, heads=4, kv_heads=2, features=(8, 8), batch=2, dtype=torch.float64):
    """q, k and v with the strides that projections give them, and a gradient for the output."""
    sizes = [(queries, heads, 0), (keys, kv_heads, 0), (keys, kv_heads, 1), (queries, heads, 1)]
    q, k, v, grad = (
        randn(batch, length, count, features[which], seed=seed, dtype=dtype).transpose(1, 2)
        for seed, (length, count, which) in enumerate(sizes)
    )
    return [q, k, v], grad


def plain_attention(q, k, v, *, keys=None, rows=(), cols=(), relations=(), causal=False, bias=None, scale=None):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    visible = visible.tril() if causal else visible
    visible = visible if keys is None else visible & keys
    for row, col, relation in zip(rows, cols, relations, strict=True):
        visible = visible & getattr(operator, relation)(row, col)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    weights = scores.exp() * visible
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v


def masks(queries, keys):
    """Masks for a batch of two, by name. Padding on the left leaves some causal queries with no key."""
    row, col = torch.arange(queries).view(1, 1, -1, 1), torch.arange(keys).view(1, 1, 1, -1)
    padding = {"keys": torch.cat([col >= keys // 3, col < keys - 2])}
    window = {"rows": [row - 5], "cols": [col], "relations": ["lt"]}
    documents = {"rows": [torch.cat([row // 9, row // 4])], "cols": [torch.cat([col // 9, col // 4])]}
    documents["relations"] = ["eq"]
    return {
        "none": {},
        "causal": {"causal": True},
        "padded": padding,
        "padded causal": padding | {"causal": True},
        "a row of padding": {"keys": torch.cat([col < 0, col >= 0])},
        "window": window | {"causal": True},
        "band": {"rows": [row - 3, row + 3.5], "cols": [col, col], "relations": ["le", "gt"]},
        "documents": documents,
        "other documents": documents | {"relations": ["ne"]},
        "strictly before": {"rows": [row - 1], "cols": [col], "relations": ["ge"]},
        "everything": padding | {name: window[name] + documents[name] for name in window} | {"causal": True},
    }


MASK_NAMES = list(masks(4, 4))

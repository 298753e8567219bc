"""Differentiable building blocks on local tensors, for models that are sharded by hand."""

from shardwright.ops.public.attention import ring_attention, ulysses_attention
from shardwright.ops.public.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from shardwright.ops.public.matmul import matmul_2p5d
from shardwright.ops.public.projections import ulysses_output, ulysses_qkv

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "matmul_2p5d",
    "reduce_scatter",
    "ring_attention",
    "ulysses_attention",
    "ulysses_output",
    "ulysses_qkv",
]

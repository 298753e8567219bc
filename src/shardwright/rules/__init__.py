"""Sharding rules, one file for each family of operators. Importing the package registers them."""

from shardwright.rules import (  # noqa: F401
    attention,
    balancing,
    convolution,
    elementwise,
    experts,
    indexing,
    losses,
    norms,
    products,
    recurrent,
    reductions,
    selections,
    views,
)

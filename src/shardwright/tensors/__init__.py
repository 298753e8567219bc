"""The sharded tensors that users hold. Importing the package gives them their operators."""

from shardwright.tensors import handlers, optimizers  # noqa: F401

"""A launch of a Triton kernel while a model is captured. Its source tells which tensors it may write to."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from shardwright import torch_private
from shardwright.capture.foreign import launch

KERNEL = "triton.runtime.jit:KernelInterface"
READING = {"load", "dtype", "type"}  # which take a pointer, and give none
MOVING = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "where"}


def run(kernel: Any, /, *args: Any, grid: object, warmup: bool, **kwargs: Any) -> None:
    while not inspect.isfunction(kernel):  # under its tuner and its heuristics
        kernel = kernel.fn
    given = dict(zip(inspect.signature(kernel).parameters, args, strict=False)) | kwargs
    # A descriptor has its tensor as its base.
    tensors = {name: torch_private.tree_tensors(getattr(x, "base", x)) for name, x in given.items()}
    launch(x for name in tensors for x in tensors[name] if _may_write(kernel, name))


# Each launch looks `run` up, also through a `kernel[grid]` that a script has kept.
TRITON: dict[tuple[str, str], Any] = {
    (f"triton.runtime.{kind}", "run"): run
    for kind in ("jit:JITFunction", "autotuner:Autotuner", "autotuner:Heuristics", "interpreter:InterpretedFunction")
}


@functools.cache
def _may_write(kernel: Callable[..., None], pointer: str) -> bool:
    """Whether the pointer, or one that is worked out from it, goes to any call that does more than read or move it."""
    nodes, pointers = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel))))), {pointer}

    def name(node: ast.AST) -> str:
        named = node.func if isinstance(node, ast.Call) else node
        return getattr(named, "attr", getattr(named, "id", "") if named is not node else "")

    def points(node: ast.AST) -> bool:
        inner = name(node) not in READING and any(map(points, ast.iter_child_nodes(node)))
        return inner or (isinstance(node, ast.Name) and node.id in pointers)

    count, steps = 0, [x for x in nodes if isinstance(x, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr)]
    while count < len(pointers):
        count = len(pointers)
        stored = (x for step in filter(points, steps) for x in ast.walk(step) if isinstance(x, ast.Name))
        pointers |= {x.id for x in stored if isinstance(x.ctx, ast.Store)}
    return any(isinstance(node, ast.Call) and name(node) not in MOVING and points(node) for node in nodes)

"""What a script can read of a call's result, by the code that makes the call. The rest need not be computed.

After `model(**batch).loss`, nothing can reach the logits, and so no output depends on padding. Laziness couldn't do
this, as a result that outlives the optimizer's step would need the old weights. Any code that isn't understood here
may read everything.
"""

import bisect
import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from shardwright import torch_private

UNREAD = "not computed, as the code that called the model never reads it"
HANDING_ON: set[CodeType] = set()  # functions that return the result of their call, with its entries in place
OBLIQUE = {"locals", "globals", "eval", "exec", "breakpoint"}  # which reach a variable without naming it
VARIABLE = re.compile("LOAD_(FAST|DEREF|GLOBAL|NAME)")
OF_ANY_CALL = {"PUSH_NULL", "KW_NAMES", "LOAD_CONST"}
SKIPPED = {"EXTENDED_ARG", "NOP", "PRECALL"}
RETURN = re.compile(r"((SWAP )+(LOAD_CONST ){3}CALL POP_TOP )*RETURN_VALUE")  # also out of `with` blocks
RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Instruction(NamedTuple):
    offset: int
    name: str
    argument: Any
    start: tuple[int, ...]  # of its expression: the line and the column, if they are known
    end: tuple[int, ...]


class Read(NamedTuple):
    key: str | int
    is_attribute: bool

    def of(self, result: Any) -> Any:
        return getattr(result, str(self.key)) if self.is_attribute else result[self.key]


@dataclass(frozen=True)
class Reads:
    reads: frozenset[Read]

    def __call__(self, result: Any) -> Any:
        """A result of the same type, with only the entries that are read. Or itself, if a read is of no entry."""
        entries, spec = torch_private.tree_flatten(result, lambda x: x is not result)
        if spec.is_leaf():
            return result
        try:
            found = {read: read.of(result) for read in self.reads}
            wanted = set(map(id, found.values()))
            narrow = torch_private.tree_unflatten([x if id(x) in wanted else UNREAD for x in entries], spec)
            is_alike = wanted <= set(map(id, entries)) and all(read.of(narrow) is x for read, x in found.items())
        except Exception:  # a read that the script may never make, or a type that checks its entries
            return result
        return narrow if is_alike else result


def reads_of(frame: FrameType | None) -> Reads | None:
    """Of what the call returns that this frame is making."""
    callers = []
    while frame and (frame.f_code in HANDING_ON or _returns_it(frame.f_code, frame.f_lasti)):
        is_ours = frame.f_globals.get("__name__", "").startswith("shardwright.")
        callers += [] if is_ours or frame.f_code in HANDING_ON else [frame]
        frame = frame.f_back
    if not frame:
        return None
    names, code = frame.f_globals, frame.f_code
    is_script = code.co_name == "<module>" and names.get("__name__") == "__main__"
    reads = _reads(code, frame.f_lasti, is_script and names.get("__file__") == code.co_filename)
    # A built-in between two frames, such as `map` or a cache, could keep the result or return something else.
    return reads if reads and all(_is_python(_callee(each)) for each in (*callers, frame)) else None


def _is_python(callee: Any) -> bool:
    if type(callee) in (MethodType, functools.partial):
        return _is_python(callee.__func__ if type(callee) is MethodType else callee.func)
    return FunctionType in (type(callee), type(type(callee).__call__))


def _callee(frame: FrameType) -> Any:
    """If the frame calls it by a dotted name. None of the script's code runs to find it."""
    if not (path := _path(frame.f_code, frame.f_lasti)):
        return None
    variables = frame.f_locals
    found = variables[path[0]] if path[0] in variables else frame.f_globals.get(path[0])
    if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        variables.clear()  # up to Python 3.12 it is a copy, which would keep the last step's tensors alive
    for name in path[1:]:
        children = torch_private.submodules(found) if isinstance(found, nn.Module) else {}
        found = inspect.getattr_static(found, name, children.get(name))
    return found


@functools.lru_cache(1024)
def _path(code: CodeType, offset: int) -> list[str]:
    """The parts of a call's expression that start where it does, and end sooner, make up the callee."""
    *before, call = (each for each in _instructions(code) if each.offset <= offset)
    inside = itertools.takewhile(lambda each: each.start >= call.start or not each.start, reversed(before))
    parts = []
    for each in inside:
        if call.start and each.start == call.start and each.end != call.end and each.name not in OF_ANY_CALL:
            parts.append(each)
        if parts and VARIABLE.match(parts[-1].name):
            is_dotted = all(part.name in ("LOAD_ATTR", "LOAD_METHOD") for part in parts[:-1])
            return [part.argument for part in reversed(parts) if is_dotted]
    return []


@functools.lru_cache(1024)
def _returns_it(code: CodeType, offset: int) -> bool:
    after = " ".join(each.name for each in _after_call(code, offset))
    return not code.co_flags & RESUMABLE and bool(RETURN.match(after)) and not _is_oblique(_instructions(code))


@functools.lru_cache(1024)
def _reads(code: CodeType, offset: int, is_script: bool) -> Reads | None:
    """A script's globals are its own code's, as a function's variables are."""
    after, scopes = _after_call(code, offset), list(map(_instructions, _with_nested(code)))
    if not after or any(map(_is_oblique, scopes)):
        return None
    if after[0].name == "STORE_FAST" or (after[0].name == "STORE_NAME" and is_script):
        found = [read for scope in scopes for read in _uses(scope, after[0].argument)]
    else:
        found = [_read(after)]
    return Reads(frozenset(filter(None, found))) if found and all(found) else None


def _is_oblique(instructions: Sequence[Instruction]) -> bool:
    return any(
        each.argument in OBLIQUE or (each.argument == "vars" and following.name in ("CALL", "PUSH_NULL"))
        for each, following in itertools.pairwise(instructions)
        if each.name in ("LOAD_GLOBAL", "LOAD_NAME")
    )


def _uses(instructions: Sequence[Instruction], variable: str) -> Iterator[Read | None]:
    for place, each in enumerate(instructions):
        if type(each.argument) is str and each.argument == variable and not each.name.startswith(("STORE", "DELETE")):
            yield _read(instructions[place + 1 : place + 3])


def _read(instructions: Sequence[Instruction]) -> Read | None:
    """If they begin by taking one attribute or item of the last value, which they then drop."""
    match instructions[:2]:
        case [Instruction(_, "LOAD_ATTR", name), *_]:
            return Read(name, is_attribute=True)
        case [Instruction(_, "LOAD_CONST" | "LOAD_SMALL_INT", str(key) | int(key)), Instruction(_, "BINARY_SUBSCR")]:
            return Read(key, is_attribute=False)
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _with_nested(inner) if isinstance(inner, CodeType) else ()


def _after_call(code: CodeType, offset: int) -> list[Instruction]:
    """Or nothing, if the instruction at that offset is no call."""
    instructions = _instructions(code)
    place = bisect.bisect(instructions, offset, key=lambda each: each.offset)
    return instructions[place:] if instructions[place - 1].name.startswith("CALL") else []


def _instructions(code: CodeType) -> list[Instruction]:
    """In one spelling for all versions of Python, with pairs such as STORE_FAST_LOAD_FAST apart."""
    found = []
    for each in dis.get_instructions(code):
        first, last, left, right = place = each.positions or [None] * 4
        span: Any = ((), ()) if None in place else ((first, left), (last, right))
        if len(pair := re.findall("(?:LOAD|STORE)_FAST", each.opname)) == 2:
            found += [Instruction(each.offset, *half, *span) for half in zip(pair, each.argval, strict=True)]
        elif each.opname not in SKIPPED:
            is_subscript = (each.opname, each.argrepr) == ("BINARY_OP", "[]")
            found.append(Instruction(each.offset, "BINARY_SUBSCR" if is_subscript else each.opname, each.argval, *span))
    return found

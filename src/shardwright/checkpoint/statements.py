"""What each statement of a function names and assigns. It is read from bytecode, as the source may not be at hand."""

import dataclasses
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

Chain = tuple[str, ...]  # a variable, or "" for any other value, and then the attributes that are read from it
SETTERS = {"setattr", "register_buffer", "register_parameter", "add_module", "register_module"}
ENDS = ("STORE_", "POP_TOP", "RETURN_")
SIGNS = {"CALL": "(", "POP_JUMP": "?", "RAISE": "?", "JUMP_FORWARD": "|"}
UNSEEN = ("LOAD_CONST", "LOAD_SMALL_INT", "PRECALL", "KW_NAMES", "PUSH_NULL", "RESUME", "NOP", "NOT_TAKEN", *ENDS)
# The outline of `self.x = nn.Parameter(torch.ones(...))` or the like, under any condition, or with None in its place.
CONSTANT = re.compile(
    r"(\| )*([^|]*\? )?(self |self register_\w+ \( |(self register_\w+|(torch )?(nn )?(Parameter|Buffer)) "
    r"torch (?P<fill>ones|zeros) [^(?|]*\( \( (\| )?(self )?)"
)


@dataclasses.dataclass
class Statement:
    """Lambdas and comprehensions are part of it, and so is what has been assigned to the variables that it reads."""

    start: int
    chains: list[Chain] = dataclasses.field(default_factory=list)
    names: set[str] = dataclasses.field(default_factory=set)  # of globals and attributes, and the words in strings
    numbers: set[float] = dataclasses.field(default_factory=set)
    inner: list[types.CodeType] = dataclasses.field(default_factory=list)
    target: Chain = ("", "")  # the attribute that it assigns, which is head# for f"head{i}"
    is_conditional: bool = False
    calls: bool = False
    passes_arguments: bool = False
    has_arithmetic: bool = False
    updates: bool = False  # as `x[i] = ...` and `x *= ...` do
    reads_data: bool = False
    outline: str = ""  # its names and operations, in the order in which they run

    @property
    def constant(self) -> str | None:
        """What it assigns, if that is only "ones", "zeros" or "None"."""
        match = CONSTANT.fullmatch(self.outline)
        return match and str(match["fill"])


@functools.cache
def statements(code: types.CodeType, me: str) -> list[Statement]:
    """The variable `me` is called self in them."""
    found, assigned = list[Statement](), dict[str, Statement]()
    now, strings, chain = Statement(0), list[str](), Chain()
    branch_end = length = 0
    for offset, kind, value in _instructions(code):
        receiver, chain, length = chain or ("",), (), length + 1
        if kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            now.chains = [*now.chains[: -1 if receiver[0] or receiver[1:] else None], chain := (*receiver, value)]
            now.names.add(value)
            now.reads_data |= value == "data" and receiver != ("self",)
        elif kind.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")):
            now.chains.append(chain := ("self" if value == me else value,))
            _inherit(now, assigned[value]) if value in assigned else now.names.add(value)
        elif isinstance(value, types.CodeType):
            now.inner.append(value)
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(value, str):
            strings.append(value)
            now.names.update(value.split("."))
        elif kind in ("LOAD_CONST", "LOAD_SMALL_INT") and type(value) in (int, float):
            now.numbers.add(value)
        elif kind.startswith("FORMAT_") and strings:
            strings[-1] += "#"
        elif kind in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            now.calls, now.passes_arguments = True, value != 0
        if not kind.startswith(UNSEEN):
            now.outline += f"{chain[-1] if chain else next((SIGNS[x] for x in SIGNS if kind.startswith(x)), kind)} "
        now.has_arithmetic |= kind in ("BINARY_OP", "UNARY_NEGATIVE") and value != "[]"
        now.updates |= kind in ("STORE_SUBSCR", "STORE_SLICE") or (kind == "BINARY_OP" and value.endswith("="))
        if kind.startswith(("POP_JUMP", "JUMP_FORWARD")):
            branch_end, now.calls = max(branch_end, value), False  # a condition's calls don't make the value
        if not kind.startswith(ENDS):
            continue
        now.is_conditional = offset < branch_end
        if kind.startswith("RETURN_"):  # so what follows may not run
            branch_end = len(code.co_code)
        if kind == "STORE_ATTR":
            now.target, now.chains = (*receiver, value), now.chains[: -1 if receiver[-1] else None]
            if length == len(now.target) and found:  # a further target of the last statement
                _inherit(now, found[-1])
        elif strings and (setters := [chain for chain in now.chains if chain[-1] in SETTERS]):
            setter = setters[0] if setters[0][1:] else (*now.chains[now.chains.index(setters[0]) + 1], "setattr")
            now.target = *setter[:-1], strings[0]
        is_variable = kind in ("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")
        if is_variable:
            assigned[value] = now
        if not (is_variable and now.inner and now.inner[-1].co_name == value):  # a def runs only where it is named
            found.append(now)
        now, strings, length = Statement(offset + 1), [], 0
    return found


def _inherit(statement: Statement, source: Statement) -> None:
    statement.names |= source.names
    statement.numbers |= source.numbers
    statement.inner += [code for code in source.inner if code not in statement.inner]
    statement.has_arithmetic |= source.has_arithmetic
    # `p.data.view(-1)` is still the data, and `load(args.data)` is not.
    statement.reads_data |= source.reads_data and (not source.calls or "data" in source.chains[0])


def _instructions(code: types.CodeType) -> Iterator[tuple[int, str, Any]]:
    for i in dis.get_instructions(code):
        if "FAST" in i.opname and isinstance(i.argval, tuple):  # two in one, since Python 3.13
            kinds = [f"{word}_FAST" for word in i.opname.split("_") if word in ("LOAD", "STORE")]
            yield from ((i.offset, kind, name) for kind, name in zip(kinds, i.argval, strict=True))
        elif i.opname != "EXTENDED_ARG":
            yield i.offset, i.opname, i.argrepr if i.opname == "BINARY_OP" else i.argval

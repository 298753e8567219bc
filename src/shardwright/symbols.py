"""Numbers that stand for every value at which the code that reads them would decide the same.

A symbol has an example value. Arithmetic on it gives a formula, and whatever else reads it, be it a comparison or
`range`, gets the example's answer and leaves a condition behind. So code that knows nothing of symbols is right for all
values that meet the conditions. It needs the functions here only to leave fewer of them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast
from unittest import mock

import torch

from shardwright import torch_private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Number = int | float
Numbers = Callable[[Any], Any]  # from a symbolic number to the one that takes its place
Function = TypeVar("Function", bound=Callable[..., Any])
_reasoning: list["Symbols"] = []


def example(number: Any) -> Any:
    """For what may go on being priced or ordered as the example was. It leaves no condition."""
    return torch_private.hint(number) if type(number) in SYMBOLIC else number


def with_numbers(data: Any, numbers: Numbers) -> Any:
    """The same nest of tuples, with each symbolic number replaced."""
    if type(data) in SYMBOLIC:
        return numbers(data)
    if not isinstance(data, tuple):
        return data
    items = [with_numbers(item, numbers) for item in data]
    return type(data)(*items) if hasattr(data, "_fields") else tuple(items)


def symbolic_in(data: Any) -> list[Any]:
    found: list[Any] = []
    with_numbers(data, found.append)
    return found


def simplified(number: Any) -> Any:
    """A plain number, if it is known to be one."""
    if type(number) in SYMBOLIC and not torch_private.expression(number).free_symbols:
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](number)
    return number


def common_divisor(*numbers: int) -> int:
    """The greatest that divides them whatever the symbols' values."""
    if not symbolic_in(numbers):
        return math.gcd(*numbers)
    return simplified(torch_private.polynomial_gcd(numbers))


def always_divides(divisor: int, number: int) -> bool:
    remainder = simplified(number % divisor)
    return type(remainder) is int and not remainder


class _Span(NamedTuple):
    start: int
    stop: int


def span(start: int, stop: int) -> range:
    """A range whose ends may be symbolic. Then it has only `start`, `stop` and a `length`."""
    ends = simplified(start), simplified(stop)
    return cast(range, _Span(*ends)) if symbolic_in(ends) else range(*ends)


def length(indices: range) -> int:
    return len(indices) if type(indices) is range else simplified(indices.stop - indices.start)


def is_reasoning() -> bool:
    return bool(_reasoning)


def as_key(data: Any) -> Any:
    """For a cache. Looking up a symbol would leave the condition that it equals whatever its example does."""
    return with_numbers(data, torch_private.expression) if _reasoning else data


def cached(function: Function) -> Function:
    """It keeps what it has worked out from symbols with them, as it has left its conditions there."""
    plain = functools.lru_cache(maxsize=1 << 18)(function)

    @functools.wraps(function)
    def lookup(*args: Any) -> Any:
        if not _reasoning:
            return plain(*args)
        answers, key = _reasoning[-1].answers, (function, as_key(args))
        if key not in answers:
            answers[key] = function(*args)
        return answers[key]

    return cast(Function, lookup)


def tracing() -> contextlib.AbstractContextManager[object]:
    """For running operators on meta tensors, whose own kernels take no symbolic sizes."""
    return torch_private.on_fake_tensors(_reasoning[-1].mode) if _reasoning else contextlib.nullcontext()


class Symbols:
    """Variables, and the conditions that have been left on them."""

    def __init__(self, examples: Sequence[Number] = (), sizes: Sequence[int] = ()) -> None:
        """Those that are `sizes` are at least 2: operators treat 0 and 1 apart, and leave no condition of it."""
        self.mode, self.examples, self.sizes = torch_private.StandInMode(), tuple(examples), sizes
        self._env, self.answers = self.mode.shape_env, dict[Any, Any]()
        self.variables = [torch_private.new_symbol(self._env, n, i in sizes) for i, n in enumerate(examples)]
        self._names = [torch_private.expression(variable) for variable in self.variables]

    @contextlib.contextmanager
    def reasoning(self) -> Iterator[None]:
        """Symbolic numbers hash as their examples do, so sets and dictionaries treat them just as they would those."""
        with contextlib.ExitStack() as stack:
            if self.variables:
                for kind in (torch.SymInt, torch.SymFloat):
                    stack.enter_context(mock.patch.object(kind, "__hash__", lambda number: hash(example(number))))
                _reasoning.append(self)
                stack.callback(_reasoning.pop)
            yield

    def fixed(self) -> list[int]:
        """The variables that the conditions leave one value."""
        return [
            index
            for index, variable in enumerate(self.variables)
            if not torch_private.expression(variable).free_symbols
        ]

    def test(self) -> Callable[[Sequence[Number]], bool]:
        """Whether values meet the conditions so far. In order, as one may rule out a zero that the next divides by."""
        conditions = [self._names[index] >= 2 for index in self.sizes]
        conditions += [c for c in torch_private.conditions(self._env) if c.free_symbols <= set(self._names)]
        holds = self._function(" and ".join(f"({torch_private.as_python(c)})" for c in conditions) or "True")
        return lambda values: holds(*values)

    def formula(self, number: Any) -> Callable[..., Any]:
        """The number, as a function of the variables' values."""
        return self._function(torch_private.as_python(torch_private.expression(number)))

    def evaluator(self) -> Callable[[Sequence[Number]], Numbers]:
        """From the variables' values to those of all numbers. They may be other Symbols' variables."""
        formulas: dict[Any, Callable[..., Any]] = {}

        def at(values: Sequence[Number]) -> Numbers:
            known: dict[Any, Any] = {}

            def value(number: Any) -> Any:
                if (expression := torch_private.expression(number)) not in known:
                    if expression not in formulas:
                        formulas[expression] = self.formula(number)
                    known[expression] = formulas[expression](*values)
                return known[expression]

            return value

        return at

    def moved(self, values: Sequence[Number], *more: int) -> tuple["Symbols", Numbers]:
        """The same variables with other examples, `more` sizes and no conditions, and our numbers in their terms."""
        other = Symbols((*values, *more), (*self.sizes, *range(len(values), len(values) + len(more))))
        evaluate, known = self.evaluator()(values), dict[Any, Any]()
        names = dict(zip(self._names, other._names, strict=False))

        def translated(number: Any) -> Any:
            if (expression := torch_private.expression(number)) not in known:
                made = torch_private.new_number(other._env, expression.xreplace(names), evaluate(number))
                known[expression] = simplified(made)
            return known[expression]

        return other, translated

    def _function(self, body: str) -> Callable[..., Any]:
        return eval(f"lambda {', '.join(map(str, self._names))}: {body}", torch_private.formula_globals())

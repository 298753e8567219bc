"""The tensors among an operator's arguments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

Args = Sequence[Any]
Kwargs = dict[str, Any]


def tensors_in(args: Args, kwargs: Kwargs) -> Iterator[Tensor]:
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor):
            yield arg
        elif type(arg) in (list, tuple):
            yield from tensors_in(arg, {})


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    return type(value)([mapped(function, x) for x in value]) if type(value) in (list, tuple) else value


def written_in(written: Args, args: Args, kwargs: Kwargs) -> list[Tensor]:
    found: list[Tensor] = []
    for at in written:
        value = kwargs.get(at) if isinstance(at, str) else args[at]
        if type(value) is not list:
            found += [] if value is None else [value]
        else:
            found += [x for inner in value for x in inner] if value and type(value[0]) is list else value
    return found

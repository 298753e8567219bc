"""Many module or parameter names in little space, written as a shell would expand them."""

import itertools
from collections.abc import Hashable, Iterable
from typing import TypeVar

from shardwright.graph.model import INDEX, pattern

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
MAX_RUNS = 3


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def condensed(names: Iterable[str], among: Iterable[str]) -> list[str]:
    """Repeated blocks once: `layers.*.up` if it holds for all of them in `among`, or else `layers.{0..3,7}.up`."""
    families = grouped((pattern(name), name) for name in among)
    lines = []
    for glob, members in grouped((pattern(name), name) for name in names).items():
        pairs = zip(_indices(members), _indices(families[glob]), strict=True)
        shown = ["*" if some == every and len(some) > 1 else _runs(some) for some, every in pairs]
        lines.append("".join(map("".join, zip(INDEX.split(members[0]), [*shown, ""], strict=True))))
    return lines


def merged(names: Iterable[str], width: int) -> list[str]:
    """Names that differ in one part become one, such as `mlp.{up,down}.weight`, as long as it fits the width."""
    rows = [tuple(name.split(".")) for name in names]
    for back in range(1, max(map(len, rows), default=0) + 1):
        siblings = grouped(((len(row), row[:-back], row[max(len(row) - back, -1) + 1 :]), row) for row in rows)
        rows = [row for group in siblings.values() for row in _braced(group, back, width)]
    return [".".join(row) for row in rows]


def elided(text: str, width: int) -> str:
    """The end of a name says the most."""
    return text if len(text) <= width else f"...{text[3 - width :]}"


def _braced(rows: list[tuple[str, ...]], back: int, width: int) -> list[tuple[str, ...]]:
    first, at = rows[0], len(rows[0]) - back
    if len(rows) == 1:
        return rows
    row = (*first[:at], "{" + ",".join(row[at] for row in rows) + "}", *first[at + 1 :])
    if len(".".join(row)) <= width:
        return [row]
    return [*_braced(rows[: len(rows) // 2], back, width), *_braced(rows[len(rows) // 2 :], back, width)]


def _indices(names: list[str]) -> list[list[int]]:
    return [sorted(set(map(int, place))) for place in zip(*map(INDEX.findall, names), strict=True)]


def _runs(indices: list[int]) -> str:
    runs = [[i for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    shown = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(shown) > MAX_RUNS:
        shown[MAX_RUNS - 1 : -1] = ["~"]
    return "{" + ",".join(shown) + "}" if len(indices) > 1 else shown[0]

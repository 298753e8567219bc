"""HTML in which every string is text unless this module made it."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """Already escaped."""


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """In an attribute's name, a last underscore is dropped and the others become hyphens."""
    values = {key: f"{value:.5g}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    opening = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"' for key, text in values.items())
    return Markup(f"<{name}{opening}>{join(children)}</{name}>")


def join(children: Iterable[str]) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else html.escape(child) for child in children))


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def table(header: Sequence[str], rows: Iterable[Markup], kind: str = "") -> Markup:
    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    return tag("div", tag("table", head, tag("tbody", *rows), class_=kind), class_="scroll")


def row(*cells: str) -> Markup:
    return tag("tr", *(tag("td", cell) for cell in cells))


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Each entry is a kind, which has its colour in the style sheet, and its caption."""
    return tag("p", *(tag("span", tag("i", data_kind=kind), caption) for kind, caption in entries), class_="legend")

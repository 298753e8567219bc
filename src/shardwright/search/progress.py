"""One line on a terminal that says what a long search is doing."""

import contextlib
import logging
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

log = logging.getLogger("shardwright")
QUIET_SECONDS = 2.0
CLEAR = "\r\x1b[K"
_show = ContextVar[Callable[[str], None] | None]("show", default=None)


def stage(text: str) -> None:
    log.debug("%s", text)
    if show := _show.get():
        show(text)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Whoever logs the stages is showing them already."""
    start, is_shown = time.monotonic(), False

    def show(text: str) -> None:
        nonlocal is_shown
        if (elapsed := time.monotonic() - start) >= QUIET_SECONDS:
            line, is_shown = f"Shardwright is planning, {elapsed:.0f} s: {text}", True
            print(CLEAR + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)

    is_terminal = getattr(sys.stderr, "isatty", bool)()
    token = _show.set(show if is_terminal and not log.isEnabledFor(logging.DEBUG) else None)
    try:
        yield
    finally:
        _show.reset(token)
        if is_shown:
            print(CLEAR, end="", file=sys.stderr, flush=True)

"""The one exception that users catch."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class ShardwrightError(Exception):
    """A refusal. Its message names the cause and the fix."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known name is near."""
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


@contextlib.contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    """Libraries and the user's code raise anything, at any length."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split("\n")[:2])[:300].rstrip(". ")
        raise ShardwrightError(f"{what}: {type(error).__name__}: {reason}. {fix}") from error

"""Building graphs makes millions of objects that all stay alive, and scanning them would take a third of the time."""

import contextlib
import gc
from collections.abc import Iterator

MOST_AGED = 4_000_000  # objects between two full collections, which bounds what dropped programs leave behind
_aged = 0


@contextlib.contextmanager
def no_garbage_collection(touches_tensors: bool = True) -> Iterator[None]:
    """Garbage that may hold real tensors is collected at the end. Any other waits for a full collection."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            _age_survivors(touches_tensors)
            gc.enable()


def _age_survivors(collects: bool) -> None:
    """Straight to the oldest generation. On the usual way there, so many would set off scans of the whole process."""
    global _aged
    made = gc.get_count()[0]
    if made < gc.get_threshold()[0] or gc.get_freeze_count():  # what the user has frozen must stay so
        return
    _aged += made - (gc.collect(0) if collects else 0)
    gc.freeze()
    gc.unfreeze()
    if _aged > MOST_AGED:
        gc.collect()
        _aged = 0

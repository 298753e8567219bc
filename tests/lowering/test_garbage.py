import gc
import weakref

import pytest

from shardwright.graph import garbage
from tests.support.pool import collect_rarely


@pytest.fixture(autouse=True)
def usual_collector():
    gc.unfreeze()
    gc.set_threshold(700)
    yield
    collect_rarely()


class Cycle:
    def __init__(self):
        self.itself = self


def made_without_collection(**options):
    with garbage.no_garbage_collection(**options):
        return [Cycle() for _ in range(5000)], weakref.ref(Cycle())


def test_what_survives_is_old_at_once_and_the_rest_is_collected():
    kept, dropped = made_without_collection()
    assert dropped() is None
    assert not any(x is kept[0] for generation in (0, 1) for x in gc.get_objects(generation))


def test_what_was_aged_and_then_dropped_is_collected_in_the_end(monkeypatch):
    first = weakref.ref(made_without_collection()[0][0])
    monkeypatch.setattr(garbage, "MOST_AGED", 4000)
    made_without_collection()
    assert first() is None


def test_garbage_without_tensors_waits_for_a_full_collection(monkeypatch):
    dropped = made_without_collection(touches_tensors=False)[1]
    assert dropped() is not None
    monkeypatch.setattr(garbage, "MOST_AGED", 4000)
    made_without_collection(touches_tensors=False)
    assert dropped() is None


def test_what_the_user_froze_stays_frozen():
    gc.freeze()
    try:
        made_without_collection()
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()

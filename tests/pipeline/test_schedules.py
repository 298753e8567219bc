"""Every schedule does each piece of work once, has the bubble that theory gives, and can't deadlock."""

import itertools
import random
from collections import deque

import pytest

from shardwright.lowering.staging import Staging
from shardwright.pipeline.schedules import BACKWARD, BOTH, FORWARD, Action, Message, order, timed, with_messages


def staging(stages, micro_batches, each=1, zero_bubble=False):
    return Staging("pp", stages, ((),) * (stages * each), {}, micro_batches, zero_bubble)


def runs_to_the_end(plan, kinds, links):
    """Under the strictest rules: a rank does one thing at a time, and a message needs both ends to be at it."""
    queues = [deque(with_messages(plan, stage, kinds, links)) for stage in range(plan.stages)]
    done = set()
    while any(queues):
        before = len(done)
        for stage, queue in enumerate(queues):
            while queue and isinstance(action := queue[0], Action):
                sources = [
                    link[action.kind == "backward"] for link in links if link[action.kind != "backward"] == action.chunk
                ]
                for source in (action._replace(chunk=chunk) for chunk in sources if action.kind != "weights"):
                    assert (source if source.chunk % plan.stages == stage else Message(source, action.chunk)) in done
                if action.kind != kinds[0]:
                    assert action._replace(kind=BOTH[BOTH.index(action.kind) - 1]) in done
                done.add(queue.popleft())
        for one, other in itertools.combinations(queues, 2):
            if one and other and isinstance(one[0], Message) and one[0] == other[0]:
                assert one[0].source in done
                done.add(one.popleft()), other.popleft()
        if len(done) == before:
            return None
    return {item for item in done if isinstance(item, Action)}


@pytest.mark.parametrize(("each", "zero_bubble"), list(itertools.product([1, 2, 3], [False, True])))
def test_no_count_of_stages_and_micro_batches_deadlocks(each, zero_bubble):
    draw = random.Random(0)
    for stages, count in [*itertools.product(range(1, 7), range(1, 14)), (16, 5), (16, 33), (9, 64)]:
        plan, chunks = staging(stages, count, each, zero_bubble), range(stages * each)
        skips = {pair for pair in itertools.combinations(chunks, 2) if draw.random() < 1 / len(chunks)}
        for kinds in (BOTH, FORWARD, BACKWARD):
            done = [kind for kind in kinds if zero_bubble or kind != "weights"]
            expected = set(itertools.starmap(Action, itertools.product(done, chunks, range(count))))
            assert runs_to_the_end(plan, kinds, {*itertools.pairwise(chunks), *skips}) == expected, (stages, count)


def test_the_check_finds_a_deadlock(monkeypatch):
    def swapped(plan, stage, *rest):
        items = original(plan, stage, *rest)
        first, second = [i for i, item in enumerate(items) if isinstance(item, Message)][1:3]
        if stage:
            items[first], items[second] = items[second], items[first]
        return items

    original = with_messages
    monkeypatch.setitem(globals(), "with_messages", swapped)
    assert runs_to_the_end(staging(2, 4), BOTH, {(0, 1)}) is None


@pytest.mark.parametrize(
    ("each", "zero_bubble", "bubble"), [(1, False, 3 / 16), (2, False, 3 / 32), (4, False, 3 / 64), (1, True, 1 / 16)]
)
def test_the_bubble_is_that_of_the_theory(each, zero_bubble, bubble):
    plan = staging(4, 16, each, zero_bubble)
    intervals = timed(
        [order(plan, stage) for stage in range(4)], lambda a: 2 if a.kind == "backward" and not zero_bubble else 1
    )
    assert max(interval.end for interval in intervals.values()) / (3 * 16 * each) - 1 == pytest.approx(bubble)


def test_a_stage_holds_no_more_micro_batches_than_there_are_stages():
    for stage, zero_bubble in itertools.product(range(4), [False, True]):
        changes = {"forward": 1, "weights" if zero_bubble else "backward": -1}
        held = itertools.accumulate(changes.get(a.kind, 0) for a in order(staging(4, 32, 1, zero_bubble), stage))
        assert max(held) == (4 if zero_bubble else 4 - stage)

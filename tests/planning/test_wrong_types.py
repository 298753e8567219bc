"""Arguments of the wrong type get a cause and a fix."""

import pytest
from torch import nn

import shardwright as sw
from tests.planning.test_plan_file import example


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("load", None, "path is None. Pass"),
        ("save", None, "path is None. Pass"),
        ("save", "a\0b", "path is 'a.*Pass"),
        ("html", 1, "path is 1. Pass"),
        ("sharding", 0, "type int. Pass.*named_parameters"),
        ("sharding", ["up.weight"], "type list. Pass"),
        ("strategies", nn.Linear(1, 1), "type Linear. Pass.*named_modules"),
    ],
)
def test_a_plans_methods(method, argument, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        getattr(example(), method)(argument)


def test_full_state_dict():
    with pytest.raises(sw.ShardwrightError, match=r"NoneType\. Pass the nn\.Module"):
        sw.full_state_dict(None)

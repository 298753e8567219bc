import pytest

import shardwright as sw
from shardwright.graph.ir import op_name
from shardwright.rules.strategy import Cut
from tests.capture.architectures import ARCHITECTURES, build
from tests.rules.harness import without_rule
from tests.support.compare import assert_simulated_matches

CUSTOM_FUNCTIONS = {"bloom": ["GeLUFunction"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_is_right_and_every_product_is_split(name):
    model, batch = build(ARCHITECTURES[name])
    # These libraries compute their norms and losses in float32.
    solution = assert_simulated_matches(model, kwargs=batch, tolerance=2e-5, mesh=sw.Mesh(x=2))
    heavy = [strategy for strategy in solution.strategies.values() if strategy.rule.heavy]
    assert {type(strategy.choices[0]) for strategy in heavy} == {Cut}
    assert [op_name(node.op) for node in without_rule(solution.graph)] == CUSTOM_FUNCTIONS.get(name, [])

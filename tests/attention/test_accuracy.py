"""One suite over every implementation."""

import pytest

from tests.attention import judge
from tests.attention.cases import CASES
from tests.machine import IMPLEMENTATIONS


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    call = CASES[name]()
    if implementation == "hopper" and not call.suits_hopper:
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            judge.run(call, implementation)
    else:
        judge.check(call, implementation)

"""One suite over every implementation."""

import pytest

from tests.attention import judge
from tests.attention.cases import CASES
from tests.machine import KERNELS, thorough


# On a CPU, None runs the same XLA form as "xla" does.
@pytest.mark.parametrize("implementation", [thorough("xla"), None, *KERNELS])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    call = CASES[name]()
    if implementation == "hopper" and not call.suits_hopper:
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            judge.run(call, implementation)
    else:
        judge.check(call, implementation)

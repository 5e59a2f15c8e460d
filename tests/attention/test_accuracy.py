"""One suite over every implementation."""

import re

import pytest

from tests.attention import judge
from tests.attention.cases import CASES
from tests.machine import INTERPRETING, KERNELS, thorough

# Between them, these take the interpreter as long as all the other cases.
SLOW_TO_INTERPRET = re.compile(
    r"long_narrow|everything(48|128|256)|multi_query|three_batch|flax_causal_mask(128|256)|block_mask|mask\((2|4|270),"
    r"|.*_wide$|size256$|size256_|sizes256|float32_highest_softcap"
)
NAMES = [thorough(name) if INTERPRETING and SLOW_TO_INTERPRET.match(name) else name for name in CASES]


# On a CPU, None runs the same XLA form as "xla" does.
@pytest.mark.parametrize("implementation", [thorough("xla"), None, *KERNELS])
@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    call = CASES[name]()
    if implementation == "hopper" and not call.suits_hopper:
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            judge.run(call, implementation)
    else:
        judge.check(call, implementation)

"""One suite over every implementation."""

import re

import pytest

from tests.attention import judge
from tests.attention.cases import CASES
from tests.machine import INTERPRETING, KERNELS, thorough

# These take the interpreter several times as long as all the other cases, which between them have the same features.
SLOW_TO_INTERPRET = re.compile(
    r"long_narrow|everything(48|128|256)|multi_query|three_batch|flax_causal_mask|block_mask|mask\((2|4|270),|.*_wide$"
    r"|size(64|128|256)$|size128_f|size256_|sizes(80|96|136|192_192|256|320)|lengths1000|window\((200|None)|offset1"
    r"|bias\((2|133),|bias_(of|and)|dropout|float32_(highest|None$)|last_block|first_block.*32|integer_mask|chunks"
    r"|traced_scale(0.0|-)|gpt2_float16|softcap_float16|query_lengths|nan_past_lengths_long"
)
# These probe the kernels' tiles and variants. To XLA they are like other cases.
ALIKE_TO_XLA = re.compile(
    r"size(?!64_causal|s7_3|s64_256)|lengths(?!1_1$|63_65_c)|long_n|.*(128|256|_wide)$|everything48|reproducible"
    r"|flax_causal|block_mask|mask\((2, 4|1|4)|bias\((2, 4|4)|window\((0, 0|2|N)|(traced_)?scale0.0|last_block"
)


def parameters(name):
    is_slow = {None: ALIKE_TO_XLA.match(name), "portable": INTERPRETING and SLOW_TO_INTERPRET.match(name)}
    # On a CPU, None runs the same XLA form as "xla" does.
    for implementation in (thorough("xla"), pytest.param(None), *KERNELS):
        marks = [*implementation.marks, *[pytest.mark.thorough] * bool(is_slow.get(implementation.values[0]))]
        yield pytest.param(name, *implementation.values, marks=marks)


@pytest.mark.parametrize(("name", "implementation"), [each for name in CASES for each in parameters(name)])
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    call = CASES[name]()
    if implementation == "hopper" and not call.suits_hopper:
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            judge.run(call, implementation)
    else:
        judge.check(call, implementation)

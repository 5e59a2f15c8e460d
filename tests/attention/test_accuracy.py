"""One suite over every implementation."""

import re

import pytest

import jax_hopper
from tests.attention import judge
from tests.attention.cases import CASES, raised
from tests.machine import INTERPRETING, KERNELS, thorough

# Without a GPU a default run takes these, which between them have every feature. The rest are thorough.
QUICK_THROUGH_XLA = re.compile(
    r"size64_causal|sizes7_3|lengths(1_1|63_65_causal)$|no_batch|scale-|traced_scale0.2|softcap$|sinks_alone|window\(8"
    r"|offset-|traced_offset|length_zero|documents|empty_ranges|mask\(270|hidden_row|bias_summed|bias_of|dropout$"
    r"|float32_highest$|everything64|all_keys|huge_logits|logits_below|gpt2_bfloat16|nan_past_lengths($|_with)"
)
QUICK_TO_INTERPRET = re.compile(
    r"size64_(causal|float16)|sizes(1_|7|8_|40|100|512|64_256)|lengths(1_1$|1_1000_|6|12|192)|no_batch|scale-|softcap$"
    r"|traced_scale0.2|sinks_alone|reproducible$|window\((8|0, 8)|offset-|far_offset|traced_offset|length_zero"
    r"|scattered|empty_ranges|hidden_row|bias\(4|float32_widest|everything64|all_keys|huge_logits$|logits_below|low_logits"
    r"|gpt2_(bfloat16|float32)|nan_past_lengths$|learned_scale"
)


def parameters(name):
    is_slow = {None: not QUICK_THROUGH_XLA.match(name), "portable": INTERPRETING and not QUICK_TO_INTERPRET.match(name)}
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


@pytest.mark.parametrize("implementation", KERNELS)
def test_keys_and_values_far_from_zero_meet_it_once_the_keys_are_centred(implementation):
    def centred(key, **others):
        return jax_hopper.attention(key=key - key.mean(-3, keepdims=True), **others)

    judge.check(raised(judge.random_call((1,), 64, 1024, N=1), key=3, value=3), implementation, centred)

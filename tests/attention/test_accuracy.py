"""One suite over every implementation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests.attention import judge, reference
from tests.attention.cases import CASES
from tests.machine import IMPLEMENTATIONS, INTERPRETING, KERNELS, KERNELS_ON_GPU, thorough

# Without a GPU a default run takes these, which between them have every feature. The rest are thorough.
QUICK_THROUGH_XLA = re.compile(
    r"sizes7_3|lengths(1_1|63_65_causal)$|no_batch|scale-|traced_scale0.2|softcap$|sinks_alone|window\(8"
    r"|offset-|traced_offset|length_zero|empty_ranges|mask\(270|hidden_row|bias_summed|bias_of|dropout$"
    r"|float32_highest$|alike_.*highest|everything64|all_keys|huge_logits|logits_below|gpt2_bfloat16|subnormal"
    r"|nan_(?!past_lengths_(long|with)|outside_a_fixed|before_the_first_key|under_a_mask_)"
)
QUICK_TO_INTERPRET = re.compile(
    r"size64_float16|sizes(1_|7|8_|40|100|512)|lengths(1_1$|1_1000_|6|12|192)|no_batch|scale-|softcap$"
    r"|traced_scale0.2|sinks_alone|window\((8|0, 8)|offset-|far_offset|traced_offset|length_zero"
    r"|scattered|empty_ranges|hidden_row|bias\(4|float32_widest|everything64|huge_logits$|logits_below|low_logits_in"
    r"|gpt2_(bfloat16|float32)|learned_scale|alike_(mean$|token$|token_(rich|float32))|sharp"
    r"|nan_(past_lengths$|past_the|outside_a_fixed|between|before_(the_first_id|a_left)|at_negative|seen_by|under_a_mask_)"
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


@pytest.mark.parametrize("implementation", KERNELS_ON_GPU)
@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize(("scale", "factor"), [(0.09, 2**15), (-0.09, 2**15), (1e-25, 2**40), (1e21, 2**-37)])
def test_traced_scale_of_any_size_or_sign_gives_the_softmax(scale, factor, size, implementation):
    """The Hopper kernels fold only a usual scale into the exponent, and only for usual scores."""
    call = judge.random_call(T=300, D=size, is_causal=True, scale=scale)
    for name in ("query", "key"):
        call.arrays[name] *= factor
    results, (arrays, _) = judge.function(call, implementation)
    judge.assert_accurate(call, jax.device_get(jax.jit(results)(arrays, {"scale": np.float32(scale)})))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("implementation", ["portable", "triton"])
@pytest.mark.parametrize(("length", "size"), [(60, 128), (100, 64), (300, 128), (100, 256), (300, 256)])
def test_every_pass_finds_the_one_key_of_a_huge_float32_score(length, size, implementation, precision):
    """Its weight is 1 only if each pass adds up the terms of its product in the same order."""
    query, key, value, _ = judge.random_call((8,), length, D=size, dtype=np.float32).arrays.values()

    def attend(value, bias):
        options = {"implementation": implementation, "precision": precision, "return_residual": True}
        return jax_hopper.attention(query * 2**15, key * 2**15, value, bias, **options)

    @jax.jit
    def total_weights(value, bias):
        results, pullback = jax.vjp(attend, value, bias)
        value_grad, bias_grad = pullback(jax.tree.map(jnp.ones_like, results))
        _, tangent = jax.jvp(lambda value: attend(value, bias)[0], [value], [jnp.ones_like(value)])
        return value_grad.mean(-3), bias_grad.sum() / results[1].size, tangent

    for total in total_weights(value, np.zeros(length, np.float32)):
        np.testing.assert_allclose(total, 1, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["alike_token_float32", "alike_token_float32_highest", "gpt2_float32"])
def test_xla_meets_the_float32_rule_where_it_could_use_tf32(name):
    judge.check(CASES[name](), "xla")


@pytest.mark.parametrize("implementation", KERNELS)
def test_query_gradient_of_a_trained_layer_is_level_with_naive_attention_in_norm(implementation):
    """Its largest error lies in the first few rows, and would hide that all the others are off."""
    call = CASES["distilgpt2"]()
    want, naive = (reference.attention(call.arrays, call.options, None, x)["query"] for x in (np.float64, call.dtype))
    got = judge.run(call, implementation)["query"].astype(np.float64)
    assert np.linalg.norm(got - want) <= 1.25 * np.linalg.norm(naive - want)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("queries", "hidden"), [(70, np.float32(-np.inf)), (2, np.float32(np.nan)), (70, np.int16(-1))]
)
def test_traced_mask_that_is_meant_as_a_bias_gives_nan_for_its_sequence_alone(queries, hidden, implementation):
    causal = np.tri(queries, 70, 70 - queries, bool)
    call = judge.random_call(T=queries, S=70, mask=np.stack([causal, causal])[:, None].astype(hidden.dtype))
    arrays = [call.arrays[name] for name in ("query", "key", "value")]
    attend = jax.jit(functools.partial(jax_hopper.attention, return_residual=True, implementation=implementation))
    additive = call.options["mask"].copy()
    additive[1] = np.where(causal, 0, hidden)
    for got, sound in zip(attend(*arrays, mask=additive), attend(*arrays, **call.options), strict=True):
        got, sound = np.asarray(got, np.float32), np.asarray(sound, np.float32)
        assert np.isnan(got[1]).all() and np.isfinite(sound).all()
        np.testing.assert_array_equal(got[0], sound[0])


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_traced_mask_that_is_meant_as_a_bias_gives_no_finite_gradient(implementation):
    got = judge.run(judge.random_call(T=70, mask=np.where(np.tri(70), 0, -np.inf).astype(np.float32)), implementation)
    # The last query and the first key see nothing under this mask.
    assert all(np.isnan(got[name][:, 1:-1].astype(np.float32)).all() for name in ("query", "key", "value"))

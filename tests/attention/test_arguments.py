"""What the arguments mean at the door, and what bad ones say."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper import attention
from tests import machine
from tests.attention import cases, judge
from tests.scaling import rings


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GOOD = {"query": ones(2, 5, 4, 8), "key": ones(2, 7, 2, 8), "value": ones(2, 7, 2, 8)}


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"query": ones(5, 8)}, ValueError, r"Expected query \[\*batch, T, N, D\].*got query \(5, 8\)"),
        ({"key": ones(3, 7, 2, 8)}, ValueError, r"key \(3, 7, 2, 8\)"),
        ({"key": ones(2, 7, 2, 9)}, ValueError, r"key \(2, 7, 2, 9\)"),
        ({"value": ones(2, 6, 2, 8)}, ValueError, r"value \(2, 6, 2, 8\)"),
        ({"query": ones(2, 5, 3, 8)}, ValueError, "3 heads of query must be a multiple of the 2 heads"),
        ({"query": ones(2, 5, 4, 0), "key": ones(2, 7, 2, 0)}, ValueError, "head size"),
        ({"query": ones(2, 5, 4, 8, dtype=int)}, TypeError, "query must be an array of floats, got dtype int32"),
        ({"value": None}, TypeError, "value must be an array of floats, got NoneType"),
        ({"dtype": jnp.float8_e4m3fn}, TypeError, "dtype must be one of"),
        ({"bias": ones(2, 3, 5, 7)}, ValueError, r"bias must broadcast to \[\*batch, N, T, S\] = \(2, 4, 5, 7\)"),
        ({"bias": ones(5, 7, dtype=bool)}, TypeError, "bias must be an array of real numbers"),
        ({"mask": ones(1, 2, 4, 5, 7)}, ValueError, "mask must broadcast"),
        ({"scale": ones(2)}, ValueError, "scale must be a single number"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"local_window_size": (-1, 0)}, ValueError, "local_window_size must not be negative"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "local_window_size must be a pair"),
        ({"local_window_size": "wide"}, TypeError, "local_window_size must be a number or a pair"),
        ({"local_window_size": (np.nan, 0)}, ValueError, "local_window_size must not be negative or NaN"),
        ({"local_window_size": ones(3, dtype=int)}, ValueError, "local_window_size must be a single number"),
        ({"query_offset": 1.5}, TypeError, "query_offset must be an integer"),
        ({"query_offset": ones(3, dtype=int)}, ValueError, "query_offset must broadcast"),
        ({"query_seq_lengths": ones(2)}, TypeError, "query_seq_lengths must be an array of integers"),
        ({"key_value_seq_lengths": ones(2, 1, dtype=int)}, ValueError, "key_value_seq_lengths must have shape"),
        ({"segment_ids": ones(2, 5, dtype=int)}, ValueError, "segment_ids must be a pair"),
        ({"segment_ids": (ones(2, 5, dtype=int),) * 2}, ValueError, r"segment_ids must have shape \[\*batch, S\]"),
        ({"key_ranges": ones(2, 5, dtype=int)}, ValueError, "key_ranges must be a pair"),
        ({"key_ranges": (0, ones(7, dtype=int))}, ValueError, "key_ranges must broadcast"),
        ({"softcap": 1e39}, ValueError, "softcap must be finite, and zero or between"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"sinks": ones(2)}, ValueError, r"sinks must have shape \[N\] = \(4,\)"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate must lie between 0 and 1"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_rng"),
        ({"dropout_rate": 0.1, "dropout_rng": 3}, TypeError, "dropout_rng must be one PRNG key"),
        ({"precision": "best"}, ValueError, "precision must be one that"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of"),
        ({"implementation": "triton", "qk_attn_weights_einsum": jnp.einsum}, ValueError, "qk_attn_weights_einsum"),
        ({"module": "layer"}, TypeError, "module must be a Flax module"),
    ],
)
def test_bad_argument_raises_while_tracing_and_names_itself(bad, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: attention(**{**GOOD, **bad}))


@pytest.mark.parametrize("name", ["is_causal", "softcap", "dropout_rate", "return_residual"])
def test_option_that_shapes_the_kernel_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"{name} must be .* while tracing, got a traced"):
        jax.jit(lambda option: attention(**GOOD, **{name: option}))(1)


ONE_QUERY = {"query": cases.normal(2, 1, 4, 8), "key": cases.normal(2, 7, 2, 8), "value": cases.normal(2, 7, 2, 8)}


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "key_value_seq_lengths": cases.ints(3, 7)},
        {"is_causal": True, "mask": np.arange(7) < 3},
        {"local_window_size": 2},
        {"local_window_size": (2, None)},
    ],
)
def test_one_query_with_no_offset_raises_and_names_the_remedies(options):
    with pytest.raises(ValueError, match=r"one query over 7 keys needs a query_offset.*S - 1.*lengths - 1.*or 0"):
        attention(**ONE_QUERY, **options)


def test_one_query_stands_at_the_first_key_if_told_so_or_if_that_is_the_only_one():
    first = {name: x[:, :1] for name, x in ONE_QUERY.items()}
    want = first["value"].repeat(2, 2)
    np.testing.assert_array_equal(attention(**ONE_QUERY, is_causal=True, query_offset=0), want)
    np.testing.assert_array_equal(attention(**first, is_causal=True), want)


def test_ring_counts_the_queries_of_all_its_devices():
    with pytest.raises(ValueError, match="one query over 7 keys needs a query_offset"):
        rings.mapped(1, "contiguous")(**ONE_QUERY, is_causal=True)
    judge.check(judge.random_call(T=3, S=6, D=8, dtype=np.float32, is_causal=True), None, rings.mapped(3, "contiguous"))


ADDITIVE = np.where(np.tri(5, 7), 0, -np.inf)
NEGATIVE_MASKS = {
    "numpy": lambda: ADDITIVE,
    "list": ADDITIVE.tolist,
    "jax": lambda: jnp.asarray(ADDITIVE, jnp.bfloat16),
    "integers": lambda: jnp.arange(7) - 1,
    "nan": lambda: np.full(7, np.nan, jnp.bfloat16),
    "nan in jax": lambda: jnp.ones(7).at[3].set(jnp.nan),
    "zero once narrowed": lambda: np.full(7, -(2**32)),
    "int4": lambda: np.full(7, -1, jnp.int4),
    "variable": lambda: machine.import_nnx().Variable(jnp.asarray(ADDITIVE)),
    "number": lambda: -1e-60,
}


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", NEGATIVE_MASKS)
def test_known_mask_with_a_negative_entry_raises_and_names_bias(name, transform):
    mask = NEGATIVE_MASKS[name]()
    with pytest.raises(ValueError, match=r"mask must not be negative or NaN.* as bias"):
        transform(lambda arrays: attention(**arrays, mask=mask))(GOOD)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_known_mask_is_checked_on_a_mesh(kind):
    def run(mask):
        spread = jax.shard_map(lambda arrays: attention(**arrays, mask=mask), in_specs=jax.P("x"), out_specs=jax.P("x"))
        return jax.jit(spread)(jax.device_put(GOOD, jax.P("x")))

    good, bad = jnp.zeros(7), jnp.full(7, -1.0)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        assert not np.any(np.asarray(run(good)))
        with pytest.raises(ValueError, match="mask must not be negative"):
            run(bad)
        with pytest.raises(ValueError, match="mask must not be negative"):
            attention(**GOOD, mask=jax.device_put(np.array([1.0, -1]).reshape(2, 1, 1, 1), jax.P("x")))


def test_every_argument_of_jax_nn_is_taken_and_means_the_same():
    assert (
        inspect.signature(jax.nn.dot_product_attention).parameters.keys()
        <= inspect.signature(attention).parameters.keys()
    )
    arrays = judge.random_call(T=20, S=30, N=4, K=2, D=8, dtype=np.float32).arrays
    given = arrays["query"], arrays["key"], arrays["value"], cases.normal(2, 4, 20, 30, dtype=np.float32)
    options = {"scale": 0.3, "is_causal": True, "local_window_size": (6, 2), "return_residual": True}
    options |= {
        "key_value_seq_lengths": cases.ints(30, 17),
        "mask": np.eye(20, 30, -3) + cases.coin(2, 1, 20, 30) + np.eye(20, 30) > 0,
    }
    with jax.default_matmul_precision("highest"):
        for got, want in zip(
            attention(*given, **options), jax.nn.dot_product_attention(*given, **options), strict=True
        ):
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_operands_are_promoted_or_cast():
    mixed = {**GOOD, "query": GOOD["query"].astype(jnp.bfloat16)}
    assert jax.eval_shape(lambda: attention(**mixed)).dtype == np.float32
    assert jax.eval_shape(lambda: attention(**mixed, dtype=jnp.float16)).dtype == np.float16


def test_float64_stays_float64():
    call = judge.random_call(T=20, D=8, dtype=np.float64)
    with jax.enable_x64(True):
        got = judge.run(call, "xla")
    want = judge.reference.attention(call.arrays, call.options)
    for name, result in got.items():
        np.testing.assert_allclose(result, want[name], atol=1e-13)


def test_segment_ids_too_wide_for_int32_stay_apart():
    call = judge.random_call(
        (1,), 6, D=8, dtype=np.float32, segment_ids=np.array([[5, 5, 2**32 + 5, 2**32 + 5, 2**31, -1]])
    )
    with jax.enable_x64(True):
        judge.check(call, "xla")


@pytest.mark.parametrize("implementation", ["xla", None, "hopper", "portable"])
@pytest.mark.parametrize("empty", ["B", "T", "S", "N"])
def test_empty_arrays_give_zeros_with_no_launch(empty, implementation):
    B, T, S, N = (0 if axis == empty else 4 for axis in "BTSN")
    arrays = {"query": ones(B, T, N, 64), "key": ones(B, S, N, 64), "value": ones(B, S, N, 64)}
    arrays |= {"output_grad": arrays["query"], "residual_grad": ones(B, T, N)}
    call = judge.Call(arrays, {"return_residual": True, "is_causal": True})
    got = judge.run(call, implementation)
    np.testing.assert_array_equal(got.pop("residual"), np.full((B, T, N), -np.inf, np.float32), strict=True)
    for name, result in got.items():
        np.testing.assert_array_equal(result, 0 * arrays.get(name, arrays["query"]), strict=True)
    results, given = judge.function(call, implementation)
    assert "triton" not in machine.lower_for_cuda(results, *given).as_text()


@pytest.mark.parametrize("implementation", ["triton", "hopper", "portable"])
def test_named_kernel_raises_on_a_cpu(implementation):
    with pytest.raises(jax_hopper.ToolchainError, match="need an NVIDIA GPU, and this call is for cpu"):
        attention(**jax.device_put(GOOD, jax.devices("cpu")[0]), implementation=implementation)


def pattern(rate, seed=0, **options):
    call = judge.random_call((2,), 256, N=2, dropout_rate=rate, dropout_rng=jax.random.key(seed), **options)
    return judge.dropout_pattern(call)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_share_independently(rate):
    kept = pattern(rate, broadcast_dropout=False)
    assert abs(kept.mean() - (1 - rate)) < 0.004
    centred = (kept - (1 - rate)) / np.sqrt(rate * (1 - rate))
    others = [np.roll(centred, 1, axis) for axis in range(4)]
    # The fourth corner of a rectangle would give away a pattern made of a row's word and a column's.
    others += [others[2] * others[3] * np.roll(centred, (1, 1), (2, 3)), pattern(rate, 1, broadcast_dropout=False)]
    assert all(abs((centred * other).mean()) < 0.015 for other in others)


def test_dropout_is_broadcast_by_default_and_can_be_turned_off():
    kept = pattern(0.5)
    assert (kept == kept[0, 0]).all() and not kept.all()
    assert not pattern(1.0).any()
    np.testing.assert_array_equal(attention(**GOOD, dropout_rate=0.5, deterministic=True), attention(**GOOD))

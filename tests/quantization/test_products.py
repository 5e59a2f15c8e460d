"""Quantised weights in each product and in `moe`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests import accuracy, machine, programs
from tests.accuracy import assert_close
from tests.layers import cases as layers
from tests.machine import thorough
from tests.matmul.judge import normal
from tests.quantization import cases
from tests.quantization.cases import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8, U4, true_values, weights
from tests.scaling.cases import collectives

_IN_THE_INTERPRETER = ("int4_groups", "ragged")


@pytest.mark.parametrize("implementation", [thorough("xla"), None, machine.HOPPER])
@pytest.mark.parametrize("name", cases.CASES)
def test_results_and_gradients_meet_the_accuracy_rule(name, implementation):
    call = cases.CASES[name]()
    if implementation == "hopper" and call.kernel == "xla":
        with pytest.raises(ValueError, match="the hopper kernel takes"):
            call.check(implementation)
    else:
        call.check(implementation)


@pytest.mark.parametrize("implementation", [machine.PORTABLE])
@pytest.mark.parametrize("name", _IN_THE_INTERPRETER)
def test_portable_kernel_takes_them_dequantised(name, implementation):
    cases.CASES[name]().check(implementation)


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", cases.HUGE)
def test_many_tiles_for_each_cta(name):
    cases.HUGE[name]().check("hopper")


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
@pytest.mark.parametrize("inputs", [BF16, F16])
@pytest.mark.parametrize("dtype", [I8, I4, U4, E4M3, E5M2, E2M1])
def test_every_value_is_widened_exactly(dtype, inputs, implementation):
    """Each column holds one value, so that a NaN or an infinity stays in its own."""
    values = np.zeros((32, 256), dtype)
    values[3] = np.resize(cases.every_value(dtype), 256)
    got = jax_hopper.matmul(np.ones((1, 32), inputs), values, implementation=implementation)
    np.testing.assert_array_equal(np.asarray(got[0], F32), values[3].astype(F32))


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
@pytest.mark.parametrize("inputs", [BF16, F16])
@pytest.mark.parametrize(("dtype", "groups", "shifted"), [(I4, 1, False), (I4, 2, True), (U4, 1, True), (U4, 2, False)])
def test_every_scaled_integer_is_exact_in_every_nibble(dtype, groups, shifted, inputs, implementation):
    every, rng = cases.every_value(dtype), np.random.default_rng(0)
    values = every[(np.arange(256)[:, None] + np.arange(256) * 5) % 16]
    zero_points = every[np.arange(256) // 16][None].repeat(groups, 0) if shifted else None
    quantized = jax_hopper.Quantized(values, 2.0 ** rng.integers(-4, 4, (groups, 256)).astype(F32), zero_points)
    rows = np.eye(256, dtype=inputs)[120:136]
    got = jax_hopper.matmul(rows, quantized, implementation=implementation)
    np.testing.assert_array_equal(np.asarray(got, F32), true_values(quantized)[120:136])


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
def test_every_power_of_two_scales_exactly(implementation):
    # A CPU flushes the least, which is subnormal.
    scales = np.broadcast_to(np.maximum(np.arange(256, dtype=np.uint8), 1).view(E8M0), (2, 256))
    quantized = jax_hopper.Quantized(np.eye(64, 1).repeat(256, 1).astype(E2M1), scales)
    got = jax_hopper.matmul(np.ones((1, 64), BF16), quantized, implementation=implementation)
    np.testing.assert_array_equal(np.asarray(got[0], F32), scales[0].astype(F32))


@pytest.mark.parametrize("implementation", [machine.HOPPER])
def test_nothing_passes_between_groups_or_from_past_the_last(implementation):
    call = cases.CASES["ragged"]()
    lhs, rhs = call.arrays.values()
    spoilt = {"lhs": np.where(np.isin(np.arange(260), [0, 200, 259])[:, None], np.nan, lhs).astype(BF16)}
    spoilt["rhs"] = jax_hopper.Quantized(
        rhs.values, np.where([[[1]], [[1]], [[0]], [[1]], [[0]]], np.nan, rhs.scales).astype(BF16)
    )
    got, want = (np.asarray(call(implementation, arrays), F32) for arrays in (spoilt, None))
    assert np.isfinite(got[1:]).all() and not got[200:].any()
    np.testing.assert_array_equal(got[1:], want[1:])


@pytest.mark.parametrize("name", cases.CASES)
def test_explain_names_the_kernel_and_why(name, unbuilt):
    call = cases.CASES[name]()
    record = jax_hopper.explain(functools.partial(call, None), call.arrays)[0]
    assert record.kernel == call.kernel
    assert (
        call.kernel == "narrow" or name.startswith("blocks") or record.reasons[0].startswith("the narrow kernel takes")
    )


@pytest.mark.thorough
@pytest.mark.parametrize("format", [(I8, (512, 1)), (U4, (128, 1), BF16, U4), (E2M1, (32, 1), E8M0)])
def test_on_an_h100_no_layer_of_a_scan_is_copied_or_widened(format, offline):
    from tests.toolchain import h100

    def layer(x, stored):
        values = jax.lax.bitcast_convert_type(stored[0], format[0]).reshape(512, 512)
        return jax_hopper.matmul(x, jax_hopper.Quantized(values, *stored[1:])), None

    def model(x, *stored):
        return jax.lax.scan(layer, x, stored)[0]

    # XLA would copy a slice of 4-bit values, so they are scanned as bytes.
    as_bytes = np.zeros((3, 512, 64 * jax.dtypes.itemsize_bits(format[0])), np.uint8)
    _, *entries = jax.tree.leaves(weights((3, 512, 512), *format))
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (normal((8, 512)), as_bytes, *entries)]
    assert h100.compiled(model, *types).memory_analysis().temp_size_in_bytes < 512 * 512 // 2


def _moe(format, **options):
    call = layers.moe((70,), 2, 4, 64, 96, **options)
    names = [name for name in call.arrays if name.startswith("w_")]
    drawn = {name: weights(call.arrays[name].shape, *format, seed=len(name)) for name in names}
    # Blocks then follow from the shapes, in any layout.
    return call, {name: dataclasses.replace(w, block_shape=None) for name, w in drawn.items()}


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ((E2M1, (32, 32), E8M0), {"packed": True, "transpose_w": True, "biases": layers.BIASES}),
        ((U4, (32, 1), F16, U4), {"dtype": F16}),
        ((I8, (), F32), {"gated": False, "activation": "relu"}),
    ],
)
def test_experts_meet_the_rule_of_moe(format, options, implementation):
    call, quantized = _moe(format, **options)
    dtype, cotangents = call.arrays["x"].dtype, call.cotangents()
    others = {name: x for name, x in call.arrays.items() if name not in quantized}

    def results(quantized, others):
        outputs, pullback = jax.vjp(lambda others: call(implementation, quantized | others), others)
        return outputs | pullback(cotangents)[0]

    true = {name: true_values(w) for name, w in quantized.items()}
    exact = call.reference(others | true, call.options, cotangents)
    naive = call.reference(
        others | {name: w.astype(dtype) for name, w in true.items()}, call.options, cotangents, dtype
    )
    for name, got in jax.jit(results)(quantized, others).items():
        error = np.abs(np.asarray(got, np.float64) - exact[name]).max()
        assert error <= accuracy.allowed_error(exact[name], naive[name], dtype), name


def test_experts_are_not_widened_before_the_kernel(unbuilt):
    call, quantized = _moe((I8, (32, 1)))
    lowered = machine.lower_for_cuda(functools.partial(call, "hopper"), call.arrays | quantized)
    assert programs.makers(lowered, [4 * 64 * 96]) <= {"bitcast_convert", "broadcast_in_dim"}


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
@pytest.mark.parametrize("axes", [(0, 0, 0), thorough((None, 0, 0)), (None, None, 0), thorough((0, 0, None))])
def test_vmap_and_its_gradient_are_as_a_loop(axes, implementation):
    stacked = weights((3, 64, 32), I4, (32, 1))
    whole = normal((3, 5, 64)), stacked.values, stacked.scales
    x, *parts = (array[0] if axis is None else array for array, axis in zip(whole, axes, strict=True))

    def ours(x, values, scales):
        return jax_hopper.matmul(x, jax_hopper.Quantized(values, scales), implementation=implementation)

    def theirs(x, values, scales):
        return (x.astype(F32) @ jax_hopper.Quantized(values, scales).dequantize()).astype(BF16)

    assert_close(*(accuracy.gradients(lambda x, f=f: jax.vmap(f, axes)(x, *parts))(x) for f in (ours, theirs)))


@pytest.mark.parametrize("implementation", [None, machine.HOPPER])
def test_scan_over_layers_with_lora_has_first_and_second_derivatives(implementation):
    stacked, x, lora = weights((3, 64, 64), I4, (32, 1)), normal((8, 64)), normal((64, 64), spread=0.05)

    def model(multiply, lora):
        return jax.lax.scan(lambda x, w: (jnp.tanh(multiply(x, w) + x @ lora), None), x, stacked)[0]

    def plain(x, w):
        return x @ w.dequantize(BF16)

    def derivatives(multiply):
        def penalty(x):
            grad = jax.grad(lambda x: jnp.sin(multiply(x, jax.tree.map(lambda w: w[0], stacked)).astype(F32)).sum())(x)
            return (grad.astype(F32) ** 2).sum()

        function = functools.partial(model, multiply)
        return accuracy.gradients(function)(lora), jax.jvp(function, [lora], [lora]), jax.grad(penalty)(x)

    ours = functools.partial(jax_hopper.matmul, implementation=implementation)
    assert_close(*(jax.jit(functools.partial(derivatives, f))() for f in (ours, plain)))


@pytest.mark.parametrize("style", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    ("spec", "block_shape", "scales_spec", "expected"),
    [
        (P(None, "model"), (32, 1), P(None, "model"), set()),
        (P("model"), (32, 1), P("model"), {"all-reduce"}),
        thorough(P("model"), (384, 1), P(), {"all-reduce"}),
        # Shards cut across the blocks.
        (P("model"), (128, 1), P(), {"all-reduce"}),
        thorough(P(None, "model"), (256, 24), P(), set()),
    ],
)
def test_sharded_weights_are_not_gathered(spec, block_shape, scales_spec, expected, style):
    mesh = jax.make_mesh((4,), ("model",), (getattr(jax.sharding.AxisType, style),), devices=jax.devices("cpu")[:4])
    x, w = normal((8, 384)), weights((384, 64), I4, block_shape, BF16, I4)
    options = {"activation": "gelu", "out_sharding": P(None, *spec[1:]) if style == "Explicit" else None}
    want = accuracy.gradients(lambda x: jax.nn.gelu(x.astype(F32) @ true_values(w)).astype(BF16))(x)
    with jax.set_mesh(mesh):
        x, w = jax.device_put(
            (x, w), (P(None, spec[0]), jax_hopper.Quantized(spec, scales_spec, scales_spec, block_shape))
        )
        forward = jax.jit(functools.partial(jax_hopper.matmul, **options))
        assert set(collectives(forward.lower(x, w).compile())) == expected
        assert_close(jax.jit(lambda x, w: accuracy.gradients(lambda x: forward(x, w))(x))(x, w), want)


@pytest.mark.parametrize(("function", "k"), [(jax_hopper.matmul, 2), (jax_hopper.gated_matmul, 32)])
def test_differentiating_by_a_quantized_raises(function, k):
    w = weights((32, 2, 16), E4M3, (32, 1, 1))
    with pytest.raises(TypeError, match="is Quantized and cannot be differentiated"):
        jax.grad(lambda w: function(jnp.ones((4, k)), w).sum())(w)


@pytest.mark.parametrize("implementation", ["xla", None, machine.HOPPER])
@pytest.mark.parametrize("quantized", [False, True])
def test_float16_gradient_holds_where_its_two_shares_would_overflow(quantized, implementation):
    """The gate's share and that of `up` cancel, and each is over 65,504."""
    x, gate, up = np.zeros((8, 16), F16), np.zeros((16, 16), I8), np.zeros((16, 16), I8)
    x[:, 0], gate[0], up[0], gate[1], up[1] = 1, 1, 1, 100, -100
    both = [jax_hopper.Quantized(w, 1.0) if quantized else w for w in (gate, up)]
    function = functools.partial(jax_hopper.gated_matmul, activation="relu", implementation=implementation)
    (grad,) = jax.vjp(lambda x: function(x, *both), x)[1](np.full((8, 16), 100, F16))
    assert (grad[:, 0] == 3200).all() and not grad[:, 1:].any()


def test_it_holds_for_weights_that_are_vectors_too():
    x, gate, up = np.array([1, 0], F16), np.array([1, 100], I8), np.array([1, -100], I8)
    (grad,) = jax.vjp(lambda x: jax_hopper.gated_matmul(x, gate, up, activation="relu"), x)[1](F16(1000))
    assert grad.tolist() == [2000, 0]


def test_unsuitable_input_says_why():
    with pytest.raises(TypeError, match="b is Quantized, so a must be floats or Quantized, got int32"):
        jax_hopper.matmul(np.ones((4, 32), np.int32), weights((32, 16), I8, ()))


@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 16), (4, 0, 16), (4, 32, 0)])
def test_empty_products(m, k, n):
    got = jax_hopper.matmul(jnp.ones((m, k), BF16), jax_hopper.quantize(jnp.ones((k, n)), (32, 1), I8))
    assert (got.shape, got.dtype) == ((m, n), BF16) and not got.any()

"""Forward mode and second derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_hopper
from tests import accuracy, derivatives, machine
from tests.accuracy import assert_close, gradients
from tests.attention import cases, judge, reference
from tests.attention.cases import CASES, F32, normal
from tests.attention.test_transforms import assert_as_xla, operands
from tests.derivatives import linearized, penalty, tangent
from tests.machine import ROUTES, thorough
from tests.programs import calls
from tests.toolchain import h100


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS])
@pytest.mark.parametrize(
    "name",
    [
        thorough("everything64") if machine.INTERPRETING else "everything64",
        *("hidden_row", "nan_past_lengths", "sinks_alone"),
        *map(thorough, ("size128_float16_grouped", "float32_highest_softcap", "documents", "three_batch_axes")),
        *map(thorough, ("bias_of_minus_infinity", "dropout_by_head", "nan_past_lengths_with_rich_scores")),
    ],
)
def test_they_match_the_differences_of_the_reference(name, implementation):
    call = CASES[name]()
    judge.check_derivatives(call, "portable" if implementation and not call.suits_hopper else implementation)


QKV = ("query", "key", "value")


@pytest.mark.parametrize("implementation", machine.KERNELS)
@pytest.mark.parametrize(
    ("name", "moving"),
    [
        *((name, QKV) for name in ("nan_at_negative_ids", "dropout")),
        *(("softcap", ["query"]), ("sinks", ["key"]), ("sinks", ["value", "sinks"])),
        *(
            thorough(name, QKV)
            for name in ("sizes8_8", "sizes64_256", "many_tiles_narrow", "many_tiles_wide_documents")
        ),
        *(
            thorough(name, QKV)
            for name in ("lengths1_1000", "offset-70", "block_mask", "nan_under_a_mask", "scale-0.2")
        ),
        *(thorough(name, QKV) for name in ("first_block_hidden_by_bias", "last_block_hidden_by_bias", "gpt2_float16")),
        *(
            pytest.param(name, QKV, marks=pytest.mark.skipif(machine.INTERPRETING, reason="too slow to interpret"))
            for name in (
                "size64_causal",
                "sizes72_72",
                "sizes192_128",
                "many_tiles",
                "size128_causal",
                "chunks",
                "bias_by_key_steep",
            )
        ),
        thorough("everything256", ["key", "bias", "scale"]),
    ],
    ids=lambda x: x if isinstance(x, str) else "+".join(x),
)
def test_tangent_kernels_match_them_too(name, moving, implementation):
    judge.check_derivatives(CASES[name](), implementation, moving=moving, modes=["forward"])


@pytest.mark.parametrize("implementation", machine.KERNELS)
def test_tangent_loses_nothing_to_what_the_keys_have_in_common(implementation):
    """That moves all of a query's scores alike, by far more than their differences, which alone count."""
    call = cases.raised(judge.random_call((1,), 200, is_causal=True, dtype=cases.F16), key=60)
    judge.check_derivatives(call, implementation, moving=["query"], modes=["forward"])


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("name", ["alike_token", thorough("distilgpt2")])
def test_they_meet_the_accuracy_rule_where_keys_are_alike(name, implementation):
    call = CASES[name]()
    primals = {name: call.arrays[name] for name in QKV}
    want = derivatives.differences(lambda moved: reference.attention(call.arrays | moved, call.options), primals)
    ours, naive = (
        derivatives.measured(
            lambda x, f=f: {"output": f(**x, **call.options)}, primals, {"output": call.arrays["output_grad"]}
        )
        for f in (functools.partial(jax_hopper.attention, implementation=implementation), jax.nn.dot_product_attention)
    )
    for (mode, name), result in ours.items():
        allowed = accuracy.allowed_error(want[name], naive[mode, name].astype(np.float64), call.dtype)
        assert np.abs(result.astype(np.float64) - want[name]).max() <= allowed, (mode, name)


@pytest.mark.parametrize("implementation", [None, pytest.param("portable", marks=pytest.mark.gpu)])
def test_jax_finds_them_right_to_second_order(implementation):
    @jax.jit
    def attend(*arrays):
        options = {"is_causal": True, "return_residual": True, "precision": "highest"}
        return jax_hopper.attention(*arrays, **options, implementation=implementation)

    arrays = judge.random_call((1,), 6, N=2, K=1, D=4, dtype=F32).arrays
    check_grads(attend, (arrays["query"], arrays["key"], arrays["value"], normal(6, 6, dtype=F32)), 2, eps=1e-2)


def _layers(attend):
    def layers(query, key, value):
        policy = jax_hopper.checkpoint_policies.attention_saveable
        layer = jax.checkpoint(lambda x, _: (x + attend(x, key, value, is_causal=True), None), policy=policy)
        return jax.lax.scan(layer, query, length=2)[0]

    return layers


def _few(function):
    """Of three numbers, so that a Jacobian is small."""
    return lambda *arrays: (
        lambda factors: function(*(x * y.astype(x.dtype) for x, y in zip(arrays, factors, strict=True)))[0, 5, 0, 0]
    )


PROGRAMS = {
    "tangent of layers": lambda attend: tangent(_layers(attend)),
    "penalty on layers": lambda attend: penalty(_layers(attend)),
    "linearize": linearized,
    "tangent of vmap": lambda attend: lambda q, k, v: tangent(jax.vmap(attend, (0, None, None)))(q, k[0], v[0]),
    "penalty on vmap": lambda attend: lambda q, k, v: penalty(jax.vmap(attend, (None, 0, 0)))(q[0], k, v),
    "vmap of penalty": lambda attend: lambda q, k, v: jax.vmap(penalty(attend), (0, None, None))(q, k[0], v[0]),
    "vmap of directions": lambda attend: lambda *x: jax.vmap(lambda *t: jax.jvp(attend, [y[0] for y in x], [*t]))(*x),
    "gradient of vmap of tangent": lambda attend: gradients(lambda *x: jax.vmap(tangent(attend))(*x)[1]),
    "jacfwd": lambda attend: lambda *x: jax.jacfwd(_few(attend)(*x))(jnp.ones(3)),
    "hessian": lambda attend: lambda *x: jax.hessian(_few(attend)(*x))(jnp.ones(3)),
    "tangent of tangent": lambda attend: tangent(tangent(attend)),
}


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_they_compose_with_other_transforms(name, implementation):
    dtype = jnp.float16 if implementation else F32
    arrays = (x.astype(dtype) / 2 for x in operands(2, heads=2, key_heads=1, length=20))
    with derivatives.refusal_by_old_jax(name):
        assert_as_xla(lambda attend, *x: PROGRAMS[name](attend)(*x), implementation, *arrays)


@pytest.mark.parametrize("implementation", ROUTES)
def test_eager_calls_under_strict_settings(implementation):
    attend, arrays = (
        functools.partial(jax_hopper.attention, key_value_seq_lengths=cases.ints(0, 7)),
        operands(2, length=9),
    )
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got, want = (
            tangent(functools.partial(attend, implementation=name))(*arrays) for name in (implementation, "xla")
        )
    assert_close(got, want)


def _mean_flow(attend, query, key, value):
    def loss(query):
        output, moved = jax.jvp(lambda x: attend(x, key, value), [query], [query])
        return ((output - jax.lax.stop_gradient(moved)).astype(F32) ** 2).sum()

    return jax.grad(loss)(query)


@pytest.mark.parametrize("implementation", ROUTES)
def test_loss_with_a_stopped_tangent(implementation):
    assert_as_xla(_mean_flow, implementation, *operands(2))


def test_explain_shows_what_each_derivative_takes(unbuilt):
    def kernels(program):
        return sorted(
            (x.op.removeprefix("attention").strip(), x.kernel) for x in jax_hopper.explain(program, *operands(2))
        )

    attend, both = jax_hopper.attention, [("", "hopper"), ("backward", "hopper")]
    assert kernels(tangent(attend)) == [("", "hopper"), ("tangent", "hopper")]
    assert kernels(functools.partial(_mean_flow, attend)) == [*both, ("tangent", "hopper")]
    assert set(kernels(penalty(attend))) == {*both, ("second derivative", "xla")}


def test_first_gradient_computes_no_tangent():
    program = jax.make_jaxpr(gradients(_layers(jax_hopper.attention)))(*operands(2)).jaxpr
    assert not calls(program, "jax_hopper_tangent") and not calls(program, "dot_general")


@pytest.mark.parametrize("program", [penalty, thorough(tangent)])
def test_they_take_under_8_gb_for_32k_tokens(program, offline):
    array = jax.ShapeDtypeStruct((1, 32768, 8, 64), jnp.bfloat16)
    memory = h100.compiled(program(jax_hopper.attention), array, array, array).memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes < 8e9

"""The call under JAX's transforms and settings. Plain JAX, which needs no rules of ours, is the yardstick."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from tests import machine
from tests.accuracy import assert_close, gradients
from tests.attention import cases, judge
from tests.machine import ROUTES
from tests.programs import calls


def operands(*batch, heads=4, key_heads=2, length=72):
    arrays = judge.random_call(batch, length, N=heads, K=key_heads).arrays
    return [jnp.asarray(arrays[name]) for name in ("query", "key", "value")]


def assert_as_xla(program, implementation, *arrays):
    got, want = (
        jax.jit(functools.partial(program, functools.partial(jax_hopper.attention, implementation=name)))(*arrays)
        for name in (implementation, "xla")
    )
    assert_close(got, want)


@pytest.mark.parametrize("implementation", ROUTES)
def test_gradient_of_a_scanned_checkpointed_layer(implementation):
    def program(attend, *arrays):
        def layers(query, key, value):
            layer = jax.checkpoint(lambda x, _: (x + attend(x, key, value, is_causal=True), None))
            return jax.lax.scan(layer, query, length=3)[0]

        return gradients(layers)(*arrays)

    assert_as_xla(program, implementation, *operands(2))


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
def test_scan_stacks_a_query_gradient_that_is_finished_in_place(implementation):
    """With this many tiles, two of the Hopper kernels each write a part of it."""
    arrays = judge.random_call((3, 5), 70, 800, N=9, D=128).arrays

    def program(attend, *arrays):
        return jax.lax.map(lambda own: gradients(attend)(*own)[0], arrays)

    assert_as_xla(program, implementation, *(jnp.asarray(arrays[name]) for name in ("query", "key", "value")))


@pytest.mark.parametrize("implementation", ROUTES)
@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, 1), (1, 0, None)])
def test_vmap_inside_and_outside_grad(in_axes, implementation):
    arrays = [
        whole[0] if axis is None else jnp.moveaxis(whole, 0, axis)
        for whole, axis in zip(operands(3, 2), in_axes, strict=True)
    ]

    def program(attend, *arrays):
        return jax.vmap(gradients(attend), in_axes)(*arrays), gradients(jax.vmap(attend, in_axes))(*arrays)

    assert_as_xla(program, implementation, *arrays)


@pytest.mark.parametrize("implementation", ROUTES)
def test_nested_vmap_over_options_and_operands(implementation):
    def program(attend, query, key, value, bias, lengths):
        def one(query, key, value, bias, lengths):
            return gradients(functools.partial(attend, key_value_seq_lengths=lengths))(query, key, value, bias)

        return jax.vmap(jax.vmap(one, (None, None, None, None, 0)), (None, 0, 0, None, None))(
            query, key, value, bias, lengths
        )

    query, key, value = operands(2, 2)
    assert_as_xla(
        program, implementation, query[0], key, value, cases.normal(72, 72), cases.ints([9, 72], [70, 33], [0, 5])
    )


@pytest.mark.parametrize("implementation", ROUTES)
def test_jacrev(implementation):
    def program(attend, *arrays):
        return jax.jacrev(lambda *arrays: attend(*arrays)[:, -3:, 0, 0], (0, 1, 2))(*arrays)

    assert_as_xla(program, implementation, *operands(2))


@pytest.mark.parametrize("implementation", ROUTES)
def test_eager_calls_and_debug_nans(implementation):
    attend = functools.partial(jax_hopper.attention, key_value_seq_lengths=cases.ints(0, 30))
    with jax.debug_nans(True):
        got = gradients(functools.partial(attend, implementation=implementation))(*operands(2))
        assert_close(got, gradients(functools.partial(attend, implementation="xla"))(*operands(2)))


@pytest.mark.parametrize("implementation", ["xla", *ROUTES])
def test_x64_and_strict_promotion_change_nothing(implementation):
    call = cases.CASES["everything64"]()
    call.options["reproducible"] = True
    want = judge.run(call, implementation)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = judge.run(call, implementation)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)


@pytest.mark.parametrize("implementation", ROUTES)
def test_first_calls_from_several_threads(implementation):
    calls = [judge.random_call(T=60 + 10 * index, D=(48, 56)[index % 2], seed=index) for index in range(6)]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: judge.check(call, implementation), calls))


@pytest.mark.parametrize("implementation", machine.KERNELS_ON_GPU)
@pytest.mark.parametrize("commands", ["", "FUSION,CUSTOM_CALL"])
def test_cuda_graphs_on_and_off_with_new_buffers_each_time(commands, implementation):
    calls = [judge.random_call(T=300, is_causal=True, seed=seed) for seed in range(4)]
    options = {"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1}
    results = jax.jit(judge.function(calls[0], implementation)[0], compiler_options=options)
    for call, got in [(call, results(call.arrays, {})) for call in calls]:
        judge.assert_accurate(call, jax.device_get(got))


def test_vmap_is_one_call_that_sums_the_gradient_of_a_shared_bias_itself():
    def attend(query, key, value, bias):
        return jax.vmap(jax.vmap(jax_hopper.attention, (0, None, None, None)), (0, 0, 0, None))(query, key, value, bias)

    program = jax.make_jaxpr(gradients(attend))(operands(3, 5)[0], *operands(3)[1:], cases.normal(4, 72, 72)).jaxpr
    (forward,), (backward,) = (calls(program, f"jax_hopper_attention{name}") for name in ("", "_backward"))
    assert sorted(x.aval.shape[:2] for x in forward.invars) == [(1, 1), (3, 1), (3, 1), (3, 5)]
    assert (1, 1, 4, 72, 72) in [x.aval.shape for x in backward.outvars]


@pytest.mark.parametrize("implementation", ROUTES)
def test_gradient_of_a_vmap_over_options_alone(implementation):
    def program(attend, mask, offsets, *arrays):
        def mapped(query, key, value, bias, sinks, scale):
            def one(mask, offset):
                return attend(
                    query, key, value, bias, mask, sinks=sinks, scale=scale, is_causal=True, query_offset=offset
                )

            return jax.vmap(one)(mask, offsets)

        return gradients(mapped)(*arrays)

    shared = cases.normal(4, 72, 72), cases.normal(4, dtype=np.float32), np.float32(0.2)
    assert_as_xla(program, implementation, cases.coin(3, 72), cases.ints(0, 9, -30), *operands(2), *shared)

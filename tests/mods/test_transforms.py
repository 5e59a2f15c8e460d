"""The same functions in rings, under `vmap`, inside loops and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper.spec.attention import query_blocks
from tests.accuracy import assert_close, gradients
from tests.machine import KERNELS, PORTABLE, thorough
from tests.mods import judge
from tests.mods.cases import EXACT, learned, learned_arrays, normal, shifting_whole_rows
from tests.scaling import rings


def small(length=32, **call):
    return judge.Case(learned, learned_arrays(length=length), {"T": length, "K": 1, **EXACT, **call})


@pytest.mark.parametrize(("layout", "implementation"), [("zigzag", None), ("contiguous", "xla")])
@pytest.mark.thorough
def test_a_ring_gives_positions_in_the_whole_sequence(layout, implementation):
    with jax.default_device(jax.devices("cpu")[0]):
        small(is_causal=True, query_offset=-2).check(implementation, rings.on_mesh(rings.mesh(4), layout))


@pytest.mark.parametrize("implementation", [PORTABLE])
def test_kernels_in_a_ring(implementation):
    small(batch=(1,), N=1).check(implementation, rings.mapped(2, "zigzag"))


@pytest.mark.parametrize("implementation", [None, *KERNELS])
@pytest.mark.parametrize("beside_sinks", [False, True])
def test_an_entry_that_whole_rows_read_gathers_no_error_from_a_ring(beside_sinks, implementation):
    options = {"sinks": normal(2) - 8, "scale": np.array(0.3, np.float32), "return_residual": True}
    shifting_whole_rows(**options if beside_sinks else {}).check(implementation, rings.mapped(2, "contiguous"))


@pytest.mark.parametrize("implementation", [thorough(None)])
def test_second_derivatives_of_a_ring(implementation):
    with jax.default_device(jax.devices("cpu")[0]):
        small().check_derivatives(implementation, attend=rings.on_mesh(rings.mesh(2), "zigzag"))


def test_blocks_of_queries_keep_their_positions(monkeypatch):
    monkeypatch.setattr(query_blocks, "MOST_SCORES", 1)
    monkeypatch.setattr(query_blocks, "FEWEST_ROWS", 8)
    small(35).check("xla")


def _layer(x, table, limit, implementation=None, attend=jax_hopper.attention):
    def score_mod(score, b, h, q, k):
        return jax.nn.relu(score * table[h, k - q]) + jax.nn.relu(0.1 * k - b)

    options = {"score_mod": score_mod, "mask_mod": lambda b, h, q, k: q - k < limit}
    return attend(x, x, x, **options, implementation=implementation)


def _dense(*arguments, implementation, **options):
    return judge.dense(*arguments, **options)["output"]


@pytest.mark.parametrize("implementation", [None, PORTABLE])
def test_vmap_maps_captured_arrays_and_leaves_the_batch_index(implementation):
    x, tables, limits = normal(2, 20, 2, 8), normal(3, 2, 39), jnp.array([1, 5, 30])

    def both(**options):
        mapped = jax.vmap(functools.partial(_layer, **options), (None, 0, 0))
        return jax.jit(gradients(lambda x, tables: mapped(x, tables, limits)))(x, tables)

    assert_close(both(implementation=implementation), both(attend=_dense))


def test_scanned_and_checkpointed_layers_each_have_their_own_table():
    def both(**options):
        layer = jax.checkpoint(lambda x, table: (_layer(x, table, 9, **options), None))
        return jax.jit(gradients(lambda x, tables: jax.lax.scan(layer, x, tables)[0]))(
            normal(1, 20, 2, 8), normal(2, 2, 39)
        )

    assert_close(both(), both(attend=_dense))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_inside_shard_map_the_call_is_the_shard(implementation):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def both(**options):
        layer = jax.shard_map(
            lambda *x: _layer(*x, 9, **options), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")
        )
        return jax.jit(gradients(layer))(normal(4, 20, 2, 8), normal(2, 39))

    def by_shard(x, table):
        return jnp.concatenate([_layer(own, table, 9, attend=_dense) for own in jnp.split(x, 2)])

    assert_close(both(implementation=implementation), jax.jit(gradients(by_shard))(normal(4, 20, 2, 8), normal(2, 39)))


@pytest.mark.parametrize("implementation", [None, PORTABLE])
def test_with_64_bit_types_and_strict_rank_promotion(implementation):
    case = small(batch=(1,), N=1)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.debug_nans():
        got = case.with_gradients(case.function(implementation))
    assert_close(got, case.with_gradients(case.dense))

"""`append_pages`, against writes of one token at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from tests.attention.cases import F16, F32, ints, normal
from tests.matmul.cases import E4M3, E5M2
from tests.scaling.cases import collectives
from tests.toolchain import h100

append = jax.jit(jax_hopper.append_pages)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield


def one_at_a_time(pool, sequences, table, lengths):
    pool, size = pool.copy(), pool.shape[1]
    for tokens, entries, length in zip(sequences, table, lengths.tolist(), strict=True):
        for position, token in enumerate(tokens, length - len(tokens)):
            if 0 <= position < len(entries) * size and 0 <= entries[position // size] < len(pool):
                pool[entries[position // size], position % size] = token
    return pool


def drawn(seed):
    """A third of the entries name no page, and some lengths are too short or too long."""
    rng = np.random.default_rng(seed)
    wild = rng.choice(ints(-1, -30, 30, 2**31 - 1, -(2**31)), (6, 4))
    table = np.where(rng.random((6, 4)) < 0.3, wild, rng.permutation(30)[:24].reshape(6, 4)).astype(np.int32)
    return rng, normal(30, 5, 2, 8), table, rng.integers(-2, 25, 6, np.int32)


def test_a_batch_writes_its_last_tokens_and_drops_those_with_no_slot(device):
    for seed in range(20):
        (*_, pool, table, lengths), new = drawn(seed), normal(6, 7, 2, 8, dtype=F32)
        np.testing.assert_array_equal(append(pool, new, table, lengths), one_at_a_time(pool, new, table, lengths))


def test_ragged_rows_do_too_and_a_sequence_that_contradicts_itself_writes_nothing(device):
    for seed in range(40):
        (rng, pool, table, lengths), new = drawn(seed), normal(24, 2, 8)
        counts = rng.integers(-2, 12, 6, np.int32)
        stops = np.cumsum(counts.clip(0))
        is_sound = (counts <= lengths) & (stops <= len(new))
        sequences = [x if is_kept else [] for x, is_kept in zip(np.split(new, stops), is_sound, strict=False)]
        want = one_at_a_time(pool, sequences, table, lengths)
        np.testing.assert_array_equal(append(pool, new, table, lengths, counts), want)


@pytest.mark.parametrize(("dtype", "most"), [(E4M3, 448), (E5M2, 57344)])
def test_float8_divides_by_each_heads_scale_and_saturates(dtype, most, device):
    new = np.array([[3, -0.5, 1e30, -np.inf, np.nan]] * 2, F32)[None, None]
    pool = np.zeros((1, 1, 2, 5), dtype)
    for scale, (first, second) in ((None, (1, 1)), (0.5, (2, 2)), (np.array([4, 0.25]), (0.25, 4))):
        got = append(pool, new, ints([0]), ints(1), scale=scale)
        want = [[3 * gain, -0.5 * gain, most, -most, np.nan] for gain in (first, second)]
        assert got.dtype == dtype
        np.testing.assert_array_equal(np.asarray(got, F32)[0, 0], want)


def test_a_64_bit_entry_or_length_does_not_wrap_into_range():
    pool, new = np.zeros((3, 4, 1, 1), F32), np.ones((3, 1, 1, 1), F32)
    got = jax_hopper.append_pages(pool, new, np.array([[2**32], [1], [2]]), np.array([1, 2**32 + 1, 1]))
    assert np.argwhere(got).tolist() == [[2, 0, 0, 0]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, E4M3])
def test_a_donated_pool_is_never_copied_in_scanned_layers_on_an_h100(dtype, offline):
    def layers(keys, values, new, table, lengths, counts):
        def layer(state, index):
            *pools, x = state
            own = table * 4 + index, lengths, counts
            pools = [jax_hopper.append_pages(pool, x, *own) for pool in pools]
            return (*pools, x + pools[0][index, 0].astype(x.dtype)), None

        return jax.lax.scan(layer, (keys, values, new), jnp.arange(4))[0]

    pool, lengths = jax.ShapeDtypeStruct((2**17, 16, 8, 128), dtype), np.zeros(8, np.int32)
    arguments = pool, pool, normal(100, 8, 128), np.zeros((8, 64), np.int32), lengths, lengths
    memory = h100.compiled(layers, *arguments, donate_argnums=(0, 1)).memory_analysis()
    assert memory.alias_size_in_bytes == 2 * pool.size * pool.dtype.itemsize and memory.temp_size_in_bytes < 2**22


def test_the_scatter_only_loads_a_tokens_place_and_stores_it(offline):
    pool, lengths = jax.ShapeDtypeStruct((512, 16, 8, 128), jnp.bfloat16), np.zeros(64, np.int32)
    arguments = pool, normal(100, 8, 128), np.zeros((64, 8), np.int32), lengths, lengths
    [scatter] = [x for x in h100.ptx_of_fusions(jax_hopper.append_pages, *arguments) if ".entry input_scatter" in x]
    assert "atom." not in scatter and scatter.count("ld.global") <= 3


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_heads_need_no_collective(kind):
    (*_, pool, table, lengths), counts = drawn(0), ints(1, 0, 2, 0, 1, 1)
    arguments = pool.astype(E4M3), normal(7, 2, 8), table, lengths, counts
    call = jax.jit(functools.partial(jax_hopper.append_pages, scale=np.array([0.5, 2])))
    want = call(*arguments)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])):
        placed = jax.device_put(arguments, (P(None, None, "model"), P(None, "model"), P(), P(), P()))
        compiled = call.lower(*placed).compile()
        got = compiled(*placed)
    assert not collectives(compiled) and got.sharding.spec[2] == "model"
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("spec", [P("x"), P(None, None, "x")])
def test_a_replicated_pool_takes_tokens_that_are_sharded_explicitly(spec):
    (*_, pool, table, lengths), new = drawn(0), normal(6, 3, 2, 8)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        got = append(*jax.device_put((pool, new, table, lengths), (P(), spec, P("x"), P("x"))))
    np.testing.assert_array_equal(got, one_at_a_time(pool, new, table, lengths))


def test_vmap_x64_and_strict_promotion_change_nothing():
    (*_, pool, table, lengths), new = drawn(1), normal(2, 6, 3, 2, 8, dtype=F16)
    call = functools.partial(append, pool.astype(E4M3), page_table=table, lengths=lengths, scale=0.5)
    want = np.stack([call(x) for x in new])
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jax.vmap(call)(new), want, strict=True)


@pytest.mark.parametrize(("batch", "tokens", "columns"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_write_leaves_the_pool(batch, tokens, columns):
    pool, table, lengths = normal(2, 4, 1, 8), np.zeros((batch, columns), np.int32), np.full(batch, tokens)
    for new, counts in ((normal(batch, tokens, 1, 8), None), (normal(2 * tokens, 1, 8), lengths)):
        np.testing.assert_array_equal(append(pool, new, table, lengths, counts), pool)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"new": normal(3, 2, 8)}, ValueError, r"new \[B, T, K, D\] without query_lengths, got .* \(3, 2, 8\)"),
        ({"query_lengths": [3]}, ValueError, r"new \[tokens, K, D\] with query_lengths"),
        ({"new": normal(1, 3, 1, 8)}, ValueError, r"got \(2, 4, 2, 8\) and \(1, 3, 1, 8\)"),
        ({"new": normal(2, 3, 2, 8)}, ValueError, "page_table must have shape .* B = 2"),
        ({"new": np.ones((1, 3, 2, 8), int)}, TypeError, "new must be an array of floats"),
        ({"new": normal(2, 2, 8), "query_lengths": [3]}, ValueError, "add up to 3, but new has 2 rows"),
        ({"scale": 2.0}, ValueError, "scale is for float8 pages, and pages is bfloat16"),
        ({"pages": np.zeros((2, 4, 2, 8), E4M3), "scale": [1, 0]}, ValueError, "scale must be finite and not zero"),
        ({"pages": np.zeros((2, 4, 2, 8), E4M3), "scale": 1e-50}, ValueError, "not zero in float32, got 1e-50"),
        ({"pages": np.zeros((2, 4, 2, 8), E4M3), "scale": np.ones(8)}, ValueError, r"scale must broadcast to \[K\]"),
    ],
)
def test_bad_arguments_are_named(bad, error, message):
    sound = {"pages": normal(2, 4, 2, 8), "new": normal(1, 3, 2, 8), "page_table": [[0, 1]], "lengths": [5]}
    with pytest.raises(error, match=message):
        jax_hopper.append_pages(**sound | bad)


@pytest.mark.parametrize(("dtype", "scale_type"), [(np.int8, F32), (E4M3, jnp.bfloat16)])
def test_a_quantised_pool_gets_each_tokens_own_scale(dtype, scale_type, device):
    (*_, old, table, lengths), new = drawn(0), normal(6, 7, 2, 8, dtype=F32) * 10.0 ** np.arange(-3, 4)[:, None, None]
    pool = jax_hopper.quantize(old, (1, 8), dtype)
    pool = jax_hopper.Quantized(pool.values, pool.scales.astype(scale_type))
    got, want = append(pool, new, table, lengths), one_at_a_time(np.asarray(pool.dequantize()), new, table, lengths)
    assert jax.tree.map(jax.typeof, got.parts()) == jax.tree.map(jax.typeof, pool.parts())
    assert jax.tree.structure(got) == jax.tree.structure(pool)
    step = np.abs(want).max(-1, keepdims=True) / (253 if dtype == np.int8 else 27)
    assert (np.abs(got.dequantize() - want) <= step).all()


def test_scales_for_each_head_stay_fixed_and_those_for_each_page_are_refused():
    values, new = np.zeros((2, 2, 2, 3), np.int8), np.array([[[[1.3, -900, 900]] * 2]], F32)
    pool = jax_hopper.Quantized(values, np.array([0.5, 2], F32).reshape(1, 1, 2, 1))
    got = append(pool, new, ints([1]), ints(1))
    assert got.dequantize()[1, 0].tolist() == [[1.5, -63.5, 63.5], [2, -254, 254]]
    with pytest.raises(ValueError, match=r"need scales of shape \(2, 2, 2, 1\).* got \(2, 1, 2, 1\)"):
        append(jax_hopper.Quantized(values, np.ones((2, 1, 2, 1), F32)), new, ints([1]), ints(1))


def test_a_fixed_scale_of_zero_is_refused_or_gives_nan():
    arguments = np.ones((1, 1, 2, 3), F32), ints([1]), ints(1)
    pool = jax_hopper.Quantized(np.zeros((2, 2, 2, 3), np.int8), np.array([0, 0.5], F32).reshape(1, 1, 2, 1))
    for bad in (pool, jax_hopper.quantize(pool.values.astype(F32), (2, 2, 1, 3), np.int8)):
        with pytest.raises(ValueError, match="Scales that the tokens of pages share must be finite and not zero"):
            jax_hopper.append_pages(bad, *arguments)
    np.testing.assert_array_equal(append(pool, *arguments).dequantize()[1, 0, :, 0], [np.nan, 1])


@pytest.mark.parametrize("specs", [(P(None, None, "x"), P()), (P(), P(None, None, "x")), (P("x"), P("x"))])
def test_values_and_scales_keep_their_own_explicit_shardings(specs):
    arguments = normal(1, 3, 2, 8), ints([3, 0]), ints(5)
    pool = jax_hopper.quantize(normal(4, 4, 2, 8), (8,), np.int8)
    want = append(pool, *arguments).dequantize()
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        placed = jax_hopper.Quantized(*jax.device_put((pool.values, pool.scales), specs))
        got = append(placed, *arguments)
        assert [*map(jax.typeof, jax.tree.leaves(got))] == [*map(jax.typeof, jax.tree.leaves(placed))]
    np.testing.assert_allclose(jax.device_get(got).dequantize(), want, 1e-6)

"""Quantised caches, and attention on float8 tensor cores."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper import Quantized
from tests import machine
from tests.accuracy import assert_close
from tests.attention.cases import F16, F32, ints, normal
from tests.decode.calls import paged
from tests.machine import HOPPER, thorough
from tests.quantization.attention import CACHES, FLOAT8, HEAD, TOKEN, assert_float8_rule, cache, narrowed
from tests.quantization.cases import BF16, E4M3, I4, I8
from tests.scaling.cases import collectives

_QUICK = ("by token", "padding", "functions", "pages by token", "ragged")
_INTERPRETED = ("decoding", "decoding, float16", "prefill, float8", "dense decoding")


@pytest.mark.parametrize("implementation", [thorough("xla"), None, *machine.KERNELS_ON_GPU])
@pytest.mark.parametrize("name", CACHES)
def test_a_quantised_cache_meets_the_accuracy_rule(name, implementation):
    CACHES[name]().check(implementation)


@pytest.mark.interpreted
@pytest.mark.skipif(not machine.INTERPRETING, reason="a GPU runs all the cases")
@pytest.mark.parametrize("name", _INTERPRETED)
def test_a_quantised_cache_meets_it_in_the_interpreter(name):
    CACHES[name]().check("portable")


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("name", FLOAT8)
def test_float8_tensor_cores_meet_their_accuracy_rule(name):
    case = FLOAT8[name]()
    case.check("hopper")
    assert "float8" in [record.kernel for record in jax_hopper.explain(case.function("hopper"), case.arrays)]


@pytest.mark.parametrize("implementation", [None, pytest.param("portable", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", _QUICK)
def test_other_routes_take_float8_too(name, implementation):
    FLOAT8[name]().check(implementation)


def _haystack(queries, needle, share):
    """131,072 keys, of which one takes that share of each query's weight. The other values have a mean of 3."""
    rng, keys = np.random.default_rng(0), 2**17
    query, key, value = (rng.standard_normal((length, 1, 128), F32) for length in (queries, keys, keys))
    query, key, value = 0.05 * query, 0.5 * key, value + 3
    query[..., 0], key[..., 0], key[needle, :, 0] = 4, 0, np.log(keys * share / (1 - share)) * 128**0.5 / 4
    value[needle] -= 8
    return query, key, value


def _means(query, key, value):
    scores = query[:, 0] @ key[:, 0].T / query.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return [(weights @ x[:, 0] / weights.sum(1, keepdims=True))[:, None] for x in (value, abs(value))]


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("kind", [HEAD, TOKEN])
@pytest.mark.parametrize(("needle", "share"), [(0, 0.5), (70_001, 0.1), (2**17 - 1, 0.5), (2**17 - 1, 0.95)])
def test_float8_finds_a_needle_among_128k_keys_and_keeps_the_haystack(needle, share, kind):
    """With 300 heads, no tile is split, and so one CTA adds up all the keys."""
    kinds = TOKEN, TOKEN, kind
    (query, *others), true = zip(*map(narrowed, _haystack(128, needle, share), [E4M3] * 3, kinds), strict=True)
    query = jax.tree.map(lambda x: np.repeat(x, 300, 1), query)
    output = np.asarray(jax.jit(functools.partial(jax_hopper.attention, implementation="hopper"))(query, *others))
    (want, sizes), own = _means(*true), output[:, -1:]
    assert_float8_rule(own, want, sizes, abs(true[2]).max())
    assert (abs(own - want) < 0.015 * sizes).all() and (output == own).all()


@pytest.mark.gpu("hopper")
@pytest.mark.parametrize("size", [128, 256])
def test_each_warp_meets_a_far_larger_score_in_another_step(size):
    """One row of each leaves the loop of usual steps while the other warps stay in it."""
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((length, 1, size), F32) for length in (128, 2560, 2560))
    query[..., :8], key[..., :8], warps = 0, 0, np.arange(8)
    query[17 * warps, 0, warps], key[300 * warps + 150, 0, warps] = 10 * size**0.5, 4
    (query, *others), true = zip(*map(narrowed, (query, key, value), [E4M3] * 3, (TOKEN, HEAD, HEAD)), strict=True)
    query = jax.tree.map(lambda x: np.repeat(x, 300, 1), query)
    output = np.asarray(jax.jit(functools.partial(jax_hopper.attention, implementation="hopper"))(query, *others))
    assert_float8_rule(output[:, :1], *_means(*true), abs(true[2]).max())
    assert (output == output[:, :1]).all()


@pytest.mark.parametrize("implementation", [thorough(None), HOPPER])
@pytest.mark.parametrize("queries", [1, 32])
@pytest.mark.parametrize("dtype", [I8, E4M3])
def test_a_quantised_cache_finds_it_too(dtype, queries, implementation):
    query, *others = _haystack(queries, 70_001, 0.5)
    pools, true = zip(*(narrowed(x, dtype, TOKEN) for x in others), strict=True)
    pools, query = jax.tree.map(lambda x: x.reshape(-1, 64, *x.shape[1:]), pools), query.astype(BF16)
    attend = functools.partial(jax_hopper.paged_attention, is_causal=False, implementation=implementation)
    output = jax.jit(attend)(query[None], *pools, np.arange(2048)[None], ints(2**17))[0]
    want, sizes = _means(query.astype(np.float64), *true)
    assert (abs(np.asarray(output, np.float64) - want) < 0.02 * sizes).all()


@pytest.mark.parametrize("implementation", [None, HOPPER])
def test_float8_takes_huge_scores_and_shows_nan(implementation):
    """Plain arrays have a scale of 1. Each query is largest against its own key."""
    rows, value = (64 * np.sign(normal(200, 2, 64))).astype(E4M3), normal(200, 2, 64, dtype=E4M3)
    query = rows.copy()
    query[7, 1, 3] = np.nan
    attend = functools.partial(jax_hopper.attention, scale=1e3, return_max_logits=True, implementation=implementation)
    (output, largest), want = jax.jit(attend)(query, rows, value), value.astype(F32)
    want[7, 1] = np.nan
    np.testing.assert_array_equal(np.asarray(output, F32), want)
    np.testing.assert_allclose(largest, [64**3 * 1e3, np.nan], 1e-6)


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("size", [64, 256])
def test_a_float8_key_of_nan_reaches_the_queries_that_see_it(size, implementation):
    """It lies in a partial block for some of them, and among whole ones for others."""
    query, key, value = (normal(700, 2, size, dtype=E4M3) for _ in range(3))
    key[300, 1, 5] = np.nan
    attend = functools.partial(jax_hopper.attention, is_causal=True, implementation=implementation)
    want = np.zeros(value.shape, bool)
    want[300:, 1] = True
    np.testing.assert_array_equal(np.isnan(np.asarray(jax.jit(attend)(query, key, value), F32)), want)


def _operands(dtype=E4M3):
    return [narrowed(normal(4, 150, heads, 64), dtype, kind)[0] for heads, kind in ((4, TOKEN), (2, TOKEN), (2, HEAD))]


@pytest.mark.parametrize("implementation", [None, HOPPER])
def test_float8_runs_in_a_scan_of_a_vmap(implementation):
    attend = functools.partial(jax_hopper.attention, is_causal=True, implementation=implementation)
    (query, key, value), shared = _operands(), narrowed(normal(150, 2, 64), E4M3, HEAD)[0]
    value = Quantized(np.broadcast_to(shared.values, value.shape), shared.scales[None])
    stacked = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), (query, key))
    got = jax.jit(lambda xs: jax.lax.map(lambda x: jax.vmap(attend, (0, 0, None))(*x, shared), xs))(stacked)
    assert_close(got.reshape(query.shape), jax.jit(attend)(query, key, value))


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("queries", [2, 150])
def test_a_query_has_a_gradient_beside_a_quantised_cache(queries, implementation):
    def loss(query, *others):
        return (jax_hopper.attention(query, *others, implementation=implementation).astype(F32) ** 2).sum()

    query, (_, *others) = normal(4, queries, 4, 64), _operands(I8)
    want = jax.jit(jax.grad(loss))(query, *(x.dequantize(BF16) for x in others))
    assert_close(jax.jit(jax.grad(loss))(query, *others), want)
    with pytest.raises(TypeError, match="key is Quantized and cannot be differentiated"):
        jax.grad(lambda scales: loss(query, Quantized(others[0].values, scales), others[1]))(others[0].scales)


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_a_plain_float8_operand_has_no_gradient(name):
    arrays = dict.fromkeys(("query", "key", "value"), normal(9, 2, 16, dtype=E4M3))
    with pytest.raises(TypeError, match=f"{name} is float8 and cannot be differentiated"):
        jax.grad(lambda x: jax_hopper.attention(**arrays | {name: x.astype(E4M3)}).sum())(normal(9, 2, 16))


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("name", ["key", "value"])
def test_vmap_maps_scales_alone(name, implementation):
    arrays = dict(zip(("query", "key", "value"), _operands()[:2] + _operands()[1:2], strict=True))

    def attend(scales):
        own = {name: Quantized(arrays[name].values, scales)}
        return jax_hopper.attention(**arrays | own, implementation=implementation)

    stacked = np.stack([arrays[name].scales * x for x in (1, -0.5, 2)])
    assert_close(jax.jit(jax.vmap(attend))(stacked), np.stack([jax.jit(attend)(x) for x in stacked]))


@pytest.mark.parametrize("implementation", [None, *machine.KERNELS_ON_GPU])
@pytest.mark.parametrize("queries", [1, 150])
def test_an_empty_sequence_may_share_a_scale_of_nan(queries, implementation):
    def attend(*operands):
        operands = [jax_hopper.quantize(x, (x.shape[1], 1, 64)) for x in operands]
        return jax_hopper.attention(*operands, key_value_seq_lengths=ints(140, 0), implementation=implementation)

    clean = [normal(2, length, 2, 64) for length in (queries, 200, 200)]
    got, want = (
        jax.jit(attend)(*(x * own for x in clean))
        for own in np.array([[1, np.nan], [1, 1]], BF16)[..., None, None, None]
    )
    np.testing.assert_array_equal(got, want)
    assert want[0].any() and not want[1].any()


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("dtype", "size"), [(F16, 0.01), (BF16, 1e-25), (BF16, 1e28)])
def test_a_huge_value_that_has_no_weight_costs_the_others_nothing(dtype, size, queries, implementation):
    query, key, value = (normal(length, 1, 64, dtype=F32) for length in (queries, 1024, 1024))
    query[..., 0], key[..., 0], key[[3, 700], :, 0], key[7, :, 0] = 8, 0, -60, 6
    value[[3, 700]] *= 1e5
    pools, true = zip(*(narrowed(x, I8, TOKEN) for x in (key, value * size)), strict=True)
    pools, query = jax.tree.map(lambda x: x.reshape(-1, 64, *x.shape[1:]), pools), query.astype(dtype)
    attend = functools.partial(jax_hopper.paged_attention, is_causal=False, implementation=implementation)
    output = jax.jit(attend)(query[None], *pools, np.arange(16)[None], ints(1024))[0]
    want, sizes = _means(query.astype(np.float64), *true)
    assert (abs(np.asarray(output, np.float64) - want) < 3 * float(jnp.finfo(dtype).eps) * sizes).all()


def test_scales_for_runs_of_tokens_and_of_heads_are_taken():
    query, key = normal(2, 5, 4, 16, dtype=F32), jax_hopper.quantize(normal(2, 150, 4, 16), (64, 2, 16), I8)
    got, want = (jax.jit(jax_hopper.attention)(query, x, x) for x in (key, key.dequantize()))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_pool_that_is_sharded_by_head_needs_no_collective(axis_type):
    def step(query, key_pages, value_pages, page_table, lengths, **_):
        pools = [jax_hopper.append_pages(x, query[:, :, ::2], page_table, lengths) for x in (key_pages, value_pages)]
        return jax_hopper.paged_attention(query, *pools, page_table, lengths), pools

    arrays, mesh = cache(paged(16, (70, 33))).arrays, jax.make_mesh((2,), "x", (axis_type,), devices=jax.devices("cpu"))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(step)(**arrays)[0]
    with jax.set_mesh(mesh):
        sharded = jax.tree.map(lambda x: jax.device_put(x, P(None, None, "x") if x.ndim == 4 else P()), arrays)
        compiled = jax.jit(step).lower(**sharded).compile()
        assert_close(compiled(**sharded)[0], want)
    assert not collectives(compiled)


@pytest.mark.parametrize(("queries", "kernel"), [(1, "attention_decode"), (40, "hopper_attention_forward")])
def test_a_quantised_pool_is_read_in_place(queries, kernel, unbuilt):
    case = cache(paged(16, (70, 50), T=queries, D=128))
    text = machine.lower_for_cuda(case.function(None), case.arrays).as_text()
    assert kernel in text and "224x2x128xi8" in text and "224x2x128xbf16" not in text and "224x2x128xf32" not in text
    slots = case.arrays["page_table"].shape[1] * 16
    assert not re.search(rf"tensor<2x(2x{slots}|{slots}x2)xf32", text), "Each sequence's scales were gathered."


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (Quantized(jnp.zeros((9, 2, 16), I4), 1.0), TypeError, "Quantized, key must be one of .* got int4"),
        (Quantized(np.zeros((9, 2, 16), I8), 1.0, 3), TypeError, "got int8 with zero points"),
        (Quantized(np.zeros((9, 2, 16), I8), np.ones((9, 2, 2))), ValueError, r"\(9, 2, 2\) for .* \(9, 2, 16\)"),
        (np.zeros((9, 2, 16), I8), TypeError, r"key is a plain int8 array.*Quantized\(values, scales\)"),
    ],
)
def test_other_formats_are_refused(key, error, message):
    with pytest.raises(error, match=message):
        jax_hopper.attention(normal(9, 2, 16), key, normal(9, 2, 16))


def test_a_quantised_pool_takes_no_second_scale():
    with pytest.raises(ValueError, match="key_scale is for plain float8 pages, and key_pages is Quantized"):
        jax_hopper.paged_attention(**cache(paged(16, (9,)), E4M3).arrays | {"key_scale": 2.0})

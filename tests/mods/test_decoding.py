"""One function serves a whole sequence, a contiguous cache and a paged one."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_hopper
from jax_hopper.flax import attention_fn
from tests.accuracy import assert_close
from tests.machine import HOPPER, PORTABLE
from tests.mods import judge
from tests.mods.cases import normal

TABLE = normal(4, 200)
LENGTHS, PAGE = np.array([150, 61]), 16


def score_mod(score, b, h, q, k):
    return score * (1 + b) + jnp.asarray(TABLE)[h, q - k]


def first_and_recent(b, h, q, k):
    return (k < 4) | (q - k < 20)


MODS = {"score_mod": score_mod, "mask_mod": first_and_recent}


def cache(queries):
    """Every key that no query sees is NaN."""
    query, key, value = normal(2, queries, 4, 16), *normal(2, 2, 160, 2, 16)
    places, lengths = np.arange(160), LENGTHS[:, None]
    is_live = (places < lengths) & ((places < 4) | (places > lengths - queries - 20))
    options = {"is_causal": True, "query_offset": LENGTHS - queries, **MODS}
    key, value = (np.where(is_live[..., None, None], x, np.nan) for x in (key, value))
    return query, key, value, options, is_live


@pytest.mark.parametrize("implementation", [None, PORTABLE])
@pytest.mark.parametrize("queries", [1, 3])
def test_contiguous_cache(queries, implementation):
    *arrays, options, _ = cache(queries)
    got = jax.jit(lambda *x: jax_hopper.attention(*x, **options, implementation=implementation))(*arrays)
    assert_close(got, jax.jit(lambda *x: judge.dense(*x, **options)["output"])(*arrays))


@pytest.mark.parametrize("implementation", [None, "xla", PORTABLE])
@pytest.mark.parametrize("queries", [1, 30])
def test_pages_that_the_mask_hides_may_be_freed(queries, implementation):
    query, key, value, options, is_live = cache(queries)
    table = np.where(is_live.reshape(2, -1, PAGE).any(-1), np.arange(20)[::-1].reshape(2, 10), -1)
    pools = [x.reshape(20, PAGE, 2, 16)[::-1] for x in (key, value)]
    attend = jax.jit(lambda *x: jax_hopper.paged_attention(*x, **MODS, implementation=implementation))
    want = jax.jit(lambda *x: judge.dense(*x, **options)["output"])(query, key, value)
    assert_close(attend(query, *pools, table, LENGTHS), want)
    table[1, 0] = -1
    got = attend(query, *pools, table, LENGTHS)
    assert np.isnan(got[1]).all() and np.isfinite(got[0]).all()


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("page_size", [8, 24, 384])
def test_a_prefill_that_sees_no_key_takes_no_nan_from_its_pages(page_size, implementation):
    """The first sequence's pages exist and lie within its length, so that the mask alone hides them."""
    query, tokens = normal(2, 40, 4, 64, dtype=jnp.bfloat16), normal(2, 2, 384, 2, 64, dtype=jnp.bfloat16)
    table, options = np.arange(768 // page_size)[::-1].reshape(2, -1), {"mask_mod": lambda b, h, q, k: k < 300 * b}
    exact = jax.jit(lambda *x: judge.dense(*x, is_causal=True, query_offset=344, **options)["output"])
    want = exact(query.astype(np.float32), *tokens.astype(np.float32))
    tokens[:, 0] = tokens[:, 1, 300:] = np.nan
    pools = [x.reshape(-1, page_size, 2, 64)[::-1] for x in tokens]
    attend = jax.jit(lambda *x: jax_hopper.paged_attention(*x, **options, implementation=implementation))
    got = attend(query, *pools, table, np.array([384, 384]))
    np.testing.assert_array_equal(got[0].astype(np.float32), 0)
    assert_close(got[1], want[1].astype(query.dtype))


@pytest.mark.parametrize("implementation", [None, HOPPER])
@pytest.mark.parametrize("sizes", [(128, 128), (192, 64), (256, 256)])
def test_prefill_from_float8_pages(sizes, implementation):
    """The vectors by key and by distance outlive the stages that float8 is loaded into, and must fit beside them."""
    query, vectors = normal(1, 300, 4, sizes[0], dtype=jnp.bfloat16), [*map(jnp.asarray, normal(4, 1024))]
    key, value = (normal(1, 1024, 2, size, dtype=jnp.float8_e4m3fn) for size in sizes)
    options = {
        "score_mod": lambda score, b, h, q, k: score + jnp.asarray(TABLE)[h, (q - k) % 200],
        "mask_mod": lambda b, h, q, k: functools.reduce(jnp.logical_and, (x[k] < x[q] + 3 for x in vectors)),
        "local_window_size": (500, 0),
    }

    def paged(query, *tokens):
        pools, places = [x.reshape(-1, PAGE, *x.shape[2:]) for x in tokens], (np.arange(64)[None], np.array([1024]))
        return jax_hopper.paged_attention(
            query, *pools, *places, key_scale=2.0, implementation=implementation, **options
        )

    exact = jax.jit(lambda *x: judge.dense(*x, is_causal=True, query_offset=724, **options)["output"])
    want = exact(query.astype(np.float32), 2 * key.astype(np.float32), value.astype(np.float32))
    assert_close(jax.jit(paged)(query, key, value), want.astype(query.dtype))


def test_a_flax_cache_gives_the_whole_sequences_results():
    x, bound = normal(2, 7, 32), attention_fn(score_mod=score_mod, mask_mod=lambda b, h, q, k: (q >= k) & (q - k < 3))
    params = nn.MultiHeadDotProductAttention(4, decode=True).init(jax.random.key(0), x)
    module = nn.MultiHeadDotProductAttention(4, attention_fn=bound)

    def step(cache, token):
        y, changed = module.clone(decode=True).apply(params | cache, token[:, None], mutable="cache")
        return changed, y[:, 0]

    decoded = jax.lax.scan(step, {"cache": params["cache"]}, x.swapaxes(0, 1))[1].swapaxes(0, 1)
    assert_close(decoded, jax.jit(module.apply)(params, x))


def test_a_lone_query_must_be_placed_if_a_function_reads_its_position():
    query, key, value, *_ = cache(1)
    with pytest.raises(ValueError, match="With mask_mod, one query over 160 keys needs a query_offset"):
        jax_hopper.attention(query, key, value, mask_mod=first_and_recent)
    assert np.isfinite(
        jax.jit(lambda *x: jax_hopper.attention(*x, mask_mod=jax.jit(lambda b, h, q, k: k < 4)))(query, key, value)
    ).all()

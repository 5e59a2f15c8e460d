"""`return_max_logits`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_hopper
from jax_hopper.ops import tuning
from tests.accuracy import assert_close, gradients
from tests.machine import HOPPER, PORTABLE
from tests.mods.cases import normal
from tests.mods.judge import dense
from tests.scaling import rings

X = normal(2, 80, 2, 16)
OPTIONS = {
    "causal, with larger sinks": {"is_causal": True, "sinks": np.full(2, 15, np.float32), "return_residual": True},
    "softcap, and a sequence of no keys": {"softcap": 5.0, "key_value_seq_lengths": np.array([70, 0])},
    "functions": {"score_mod": lambda s, b, h, q, k: s - 200.0 - k, "mask_mod": lambda b, h, q, k: k > q + h},
}


@pytest.mark.parametrize("implementation", ["xla", None, PORTABLE])
@pytest.mark.parametrize("queries", [80, 2])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_the_largest_visible_score_of_each_head(name, queries, implementation):
    arrays, options = (X[:, -queries:], X, X), OPTIONS[name]
    attend = functools.partial(jax_hopper.attention, **options, return_max_logits=True, implementation=implementation)
    *results, largest = jax.jit(attend)(*arrays)
    want = jax.jit(functools.partial(dense, **options))(*arrays)
    assert largest.dtype == np.float32 and len(results) == 1 + ("return_residual" in options)
    np.testing.assert_allclose(largest, want["max_logits"], rtol=1e-3)
    assert_close(results[0], want["output"])


# The queries, the keys, the head size, and the call's other arguments.
ON_HOPPER = {
    **{name: (300, 300, 128, options) for name, options in OPTIONS.items()},
    "three warpgroups": (1100, 1100, 64, {}),
    "packed": (20, 500, 128, {"is_causal": True, "query_offset": 480}),
    "a traced scale": (300, 300, 256, {"scale": np.array(0.3, np.float32)}),
    "a negative scale": (300, 300, 256, {"scale": np.array(-0.3, np.float32)}),
}


@pytest.mark.parametrize("implementation", [HOPPER])
@pytest.mark.parametrize(
    ("name", "splits"), [*((name, 1) for name in ON_HOPPER), ("packed", 3), (next(iter(OPTIONS)), 2)]
)
def test_the_hopper_kernel_gives_it_beside_the_gradients(name, splits, implementation):
    queries, keys, size, options = ON_HOPPER[name]
    query, (key, value) = (
        normal(2, queries, 2, size, dtype=jnp.bfloat16),
        normal(2, 2, keys, 1, size, dtype=jnp.bfloat16),
    )
    query[0, -1, 1] = np.nan

    def both(query, **more):
        def attend(query):
            output, *others = jax.tree.leaves(jax_hopper.attention(query, key, value, **options, **more))
            return output, others[-1:]

        output, pullback, last = jax.vjp(attend, query, has_aux=True)
        return [jnp.nan_to_num(x) for x in (output, *pullback(jnp.ones_like(output)))], last

    with tuning.override({"attention.hopper.splits": splits}):
        got, [largest] = jax.jit(functools.partial(both, return_max_logits=True, implementation=implementation))(query)
    want = jax.jit(functools.partial(dense, **options))(*(x.astype(np.float32) for x in (query, key, value)))[
        "max_logits"
    ]
    is_spoilt = np.isnan(largest)
    assert is_spoilt.tolist() == [[False, name != "functions"], [False, False]]
    np.testing.assert_allclose(np.asarray(largest)[~is_spoilt], np.asarray(want)[~is_spoilt], rtol=1e-3)
    assert_close(got, jax.jit(functools.partial(both, implementation="xla"))(query)[0])


@pytest.mark.parametrize("implementation", ["xla", None, PORTABLE])
def test_it_has_no_gradient_and_leaves_the_others(implementation):
    def layer(x, **options):
        returned = jax_hopper.attention(x, x, x, **options, implementation=implementation)
        return returned[0] + (returned[1] - jax.lax.stop_gradient(returned[1])).sum() if options else returned

    got, want = (
        jax.jit(gradients(functools.partial(layer, **x)))(X[:1, :20]) for x in ({"return_max_logits": True}, {})
    )
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("implementation", ["xla", None])
def test_a_ring_gives_every_device_the_largest_of_all(implementation):
    options = {"is_causal": True, "return_max_logits": True, "implementation": implementation}

    @jax.shard_map(mesh=rings.mesh(4), in_specs=P(None, "ring"), out_specs=(P(None, "ring"), P()))
    def attend(x):
        return jax_hopper.ring_attention(-x, x, x, axis_name="ring", **options)

    (_, largest), _ = jax.jit(lambda x: jax.vjp(attend, x))(X)
    np.testing.assert_allclose(largest, dense(-X, X, X, is_causal=True)["max_logits"], rtol=1e-3)


def test_it_covers_sharded_queries():
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "context"), devices=jax.devices("cpu")[:4])):
        arrays = jax.device_put((X, X, X), (P("data", "context"), P("data"), P("data")))
        largest = jax.jit(functools.partial(jax_hopper.attention, is_causal=True, return_max_logits=True))(*arrays)[1]
    assert jax.typeof(largest).sharding.spec == P("data", None)
    np.testing.assert_allclose(largest, dense(X, X, X, is_causal=True)["max_logits"], rtol=1e-3)

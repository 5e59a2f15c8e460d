"""Sizes at which offsets, grids and memory break. They share one process, since they need up to 45 GB of the GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention import judge
from tests.machine import KERNELS_ON_GPU

pytestmark = [pytest.mark.xdist_group("large"), pytest.mark.parametrize("implementation", KERNELS_ON_GPU)]

# No power of two is a multiple of it, so an offset that wraps lands on another problem.
PROBLEMS = 3


def check_everywhere(call, batch, heads, implementation):
    """Repeats the call's few problems over a large batch, and judges the least and greatest copy of each result."""
    results, (arrays, traced) = judge.function(call, implementation)
    by_score = ("bias", "mask")

    def repeated(named, which):
        return {n: x[which, 0] if n in by_score else x[which, :, 0].swapaxes(1, 2) for n, x in named.items()}

    def extremes(arrays, traced):
        which = jnp.arange(batch * heads).reshape(batch, heads) % PROBLEMS
        least, greatest = {}, {}
        for name, x in results(repeated(arrays, which), repeated(traced, which)).items():
            axes, head_axis = ((0, 1), 1) if name in by_score else ((0, 2), 2)
            owner = jnp.expand_dims(which, [axis for axis in range(4) if axis not in axes])
            for found, reduce, other in ((least, jnp.min, jnp.inf), (greatest, jnp.max, -jnp.inf)):
                copies = [reduce(jnp.where(owner == problem, x, other), axes) for problem in range(PROBLEMS)]
                found[name] = jnp.expand_dims(jnp.stack(copies), head_axis)
        return least, greatest

    judge.assert_accurate(call, *jax.device_get(jax.jit(extremes)(arrays, traced)))


@pytest.mark.parametrize("shape", [(1025, 128, 128, 128), (65536, 16, 1, 64), (1, 16, 65536, 64)])
def test_offsets_past_32_bits_and_grids_past_65535(shape, implementation):
    batch, length, heads, size = shape
    check_everywhere(judge.random_call((PROBLEMS,), length, N=1, D=size), batch, heads, implementation)


def test_mask_past_32_bits(implementation):
    mask = np.random.default_rng(0).random((PROBLEMS, 1, 4096, 4096), np.float32) < 0.5
    check_everywhere(judge.random_call((PROBLEMS,), 4096, N=1, mask=mask), 8, 28, implementation)


def test_bias_past_32_bits(implementation):
    bias = np.random.default_rng(0).standard_normal((PROBLEMS, 1, 512, 512), np.float32).astype(jnp.bfloat16)
    check_everywhere(judge.random_call((PROBLEMS,), 512, N=1, bias=bias), 1025, 8, implementation)


def test_131072_tokens_are_right_in_memory_that_grows_linearly(implementation):
    length, last = 131072, 64
    call = judge.random_call((1,), length, N=1, D=128, is_causal=True)
    results, _ = judge.function(call, implementation)
    arrays = {name: jnp.repeat(x, 8, axis=2) for name, x in call.arrays.items()}

    def temporary_bytes(tokens):
        types = {name: jax.ShapeDtypeStruct((1, tokens, 8, 128), x.dtype) for name, x in arrays.items()}
        return jax.jit(results).lower(types, {}).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(length) <= 4.01 * temporary_bytes(length // 4)
    assert temporary_bytes(length) <= 3 * arrays["query"].nbytes

    # The last queries alone decide their own results. The gradients of all keys and values need all queries.
    got = jax.device_get({name: x[:, -last:, -1:] for name, x in jax.jit(results)(arrays, {}).items()})
    ending = {name: x if name in ("key", "value") else x[:, -last:] for name, x in call.arrays.items()}
    tail = judge.Call(ending, {"is_causal": True, "query_offset": length - last})
    judge.assert_accurate(tail, {name: got[name] for name in ("output", "query")})
    exact = judge.reference.attention(tail.arrays, tail.options)
    for name in ("key", "value"):
        want = exact[name][:, -last:]
        assert np.linalg.norm(got[name].astype(np.float64) - want) < 1e-2 * np.linalg.norm(want)

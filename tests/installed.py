"""What scripts/check-installs runs against an installed copy. It takes JAX's version, and whether there is a probe."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

import jax_hopper
from jax_hopper.toolchain import driver

assert Path(jax_hopper.__file__).is_relative_to(sys.prefix), jax_hopper.__file__
assert [jax.__version__, "with-probe" if driver.probe() else "without-probe"] == sys.argv[1:]

query, key, value = jax.random.normal(jax.random.key(0), (3, 2, 24, 2, 64))
got, want = (f(query, key, value, is_causal=True) for f in (jax_hopper.attention, jax.nn.dot_product_attention))
np.testing.assert_allclose(got, want, atol=1e-5)

mesh = jax.make_mesh((1,), ("ring",), (jax.sharding.AxisType.Auto,))
ring = functools.partial(jax_hopper.ring_attention, axis_name="ring", is_causal=True)
sharded = jax.shard_map(ring, mesh=mesh, in_specs=jax.P(None, "ring"), out_specs=jax.P(None, "ring"))
np.testing.assert_allclose(jax.jit(sharded)(query, key, value), want, atol=1e-5)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
@triton.jit
def negate(x):
    tl.store(x, -tl.load(x))


def loss(implementation, x):
    rows = jax_hopper.attention(x, x, x, implementation=implementation).reshape(-1, 64)
    return jax_hopper.matmul(rows, jnp.ones((64, 64), x.dtype), implementation=implementation).sum()


def negated(x):
    reference = jax.new_ref(x)
    jax_hopper.triton_call(reference, kernel=negate, out_type=(), grid=1)
    return reference[...]


for function, launches in (
    # Attention's forward, preprocess and backward kernels, and the product's gradient.
    (jax.grad(functools.partial(loss, "hopper")), 4),
    (functools.partial(loss, "portable"), 2),
    (negated, 1),
):
    text = jax.jit(function).trace(query.astype(jnp.bfloat16)).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@triton_kernel_call") == launches, text.count("@triton_kernel_call")
print(f"On JAX {jax.__version__}, installed {sys.argv[2]}: attention runs, and the kernels lower.")

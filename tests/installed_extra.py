"""What scripts/check-installs runs in a fresh environment that has the extra it is given, or none."""

import importlib
import importlib.metadata
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper


def without_extra():
    x = jax.random.normal(jax.random.key(0), (2, 24, 2, 64))
    ours, theirs = (
        jax.grad(lambda x, attend=attend: attend(x, x, x).var())(x)
        for attend in (jax_hopper.attention, jax.nn.dot_product_attention)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-7)


def flax():
    from flax import linen, nnx

    x = jax.random.normal(jax.random.key(0), (2, 8, 16))

    def outputs(**options):
        old, _ = linen.MultiHeadAttention(2, **options).init_with_output(jax.random.key(1), x)
        return old, nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(1), **options)(x)

    np.testing.assert_allclose(outputs(attention_fn=jax_hopper.flax.attention_fn()), outputs(), atol=1e-5)


def examples():
    flax()
    for module in ("optax", "huggingface_hub", "safetensors.numpy", "tokenizers"):
        importlib.import_module(module)


def cuda(major=13):
    assert importlib.metadata.version(f"jax-cuda{major}-plugin") == jax.__version__
    x = jnp.ones((256, 256), jnp.bfloat16)
    lowered = jax.jit(jax_hopper.matmul).trace(x, x).lower(lowering_platforms=("cuda",))
    assert "@triton_kernel_call" in lowered.as_text()


without_extra()
for extra in sys.argv[1:]:
    {"flax": flax, "examples": examples, "cuda": cuda, "cuda12": lambda: cuda(12)}[extra]()
print(f"On JAX {jax.__version__}, the package works with the extras {sys.argv[1:]}.")

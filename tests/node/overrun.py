"""Writes one element past the end of an array, from the kernel that has the argument in its name."""

import sys

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

import jax_hopper


@triton.jit
def planted_attention(x, y):
    tl.store(y + 1 + tl.arange(0, 1024), tl.load(x + tl.arange(0, 1024)))


@triton.jit
def planted_matmul(x, y):
    planted_attention(x, y)


def overrun(name_part):
    x, kernel = jnp.ones(1024, jnp.float32), {"attention": planted_attention, "matmul": planted_matmul}[name_part]
    return jax_hopper.triton_call(x, kernel=kernel, out_type=x, grid=1)


if __name__ == "__main__":
    jax.block_until_ready(overrun(sys.argv[1]))

"""RMS normalisation as your own Triton kernels, with a gradient, checked against plain JAX."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

import jax_hopper

EPSILON = tl.constexpr(1e-6)
whole_row = triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["width"])})


@triton.jit
def load_row(array: tl.tensor, width: int, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(array + tl.program_id(0).to(tl.int64) * width + columns, columns < width, 0.0).to(tl.float32)


@triton.jit
def store_row(array: tl.tensor, width: int, row: tl.tensor) -> None:
    columns = tl.arange(0, row.shape[0])
    tl.store(array + tl.program_id(0).to(tl.int64) * width + columns, row, columns < width)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 8)], key=["width"])
@whole_row
@triton.jit
def forward_kernel(x: tl.tensor, width: int, y: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = load_row(x, width, BLOCK)
    store_row(y, width, row * tl.rsqrt(tl.sum(row * row) / width + EPSILON))


@whole_row
@triton.jit
def backward_kernel(x: tl.tensor, y_grad: tl.tensor, width: int, x_grad: tl.tensor, BLOCK: tl.constexpr) -> None:
    row, grad = load_row(x, width, BLOCK), load_row(y_grad, width, BLOCK)
    gain = tl.rsqrt(tl.sum(row * row) / width + EPSILON)
    store_row(x_grad, width, gain * (grad - row * gain * gain * tl.sum(grad * row) / width))


def make_rms_norm(triton_call: Callable[..., Any] = jax_hopper.triton_call) -> Callable[[jax.Array], jax.Array]:
    def by_rows(kernel: Any, *arrays: jax.Array) -> jax.Array:
        rows, width = arrays[0].shape
        return triton_call(*arrays, width, kernel=kernel, out_type=arrays[0], grid=rows)

    rms_norm = jax.custom_vjp(functools.partial(by_rows, forward_kernel))
    rms_norm.defvjp(lambda x: (rms_norm(x), x), lambda x, y_grad: (by_rows(backward_kernel, x, y_grad),))
    return rms_norm


def plain_rms_norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + EPSILON.value)


def with_gradient(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, pullback = jax.vjp(function, x)
    return y, pullback(jnp.cos(x))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true", help="go through jax_triton.triton_call, to see if that works")
    if parser.parse_args().stock:
        from jax_triton import triton_call
    else:
        triton_call = jax_hopper.triton_call
    x = jax.random.normal(jax.random.key(0), (512, 1000))
    try:
        got = jax.jit(with_gradient, static_argnums=0)(make_rms_norm(triton_call), x)
    except jax_hopper.ToolchainError as error:
        sys.exit(str(error))
    error = float(jnp.abs(jnp.stack(got) - jnp.stack(with_gradient(plain_rms_norm, x))).max())
    print(f"The result and its gradient are within {error:.1e} of plain JAX's.")
    sys.exit(0 if error < 1e-5 else 1)


if __name__ == "__main__":
    main()

"""Arrays of few bits have no derivatives. Asking for one raises, where JAX would round it to their type."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_hopper.ops.quantization.quantized import Parts, Quantized


def constant_parts(name: str, given: Quantized) -> Parts:
    message = f"{name} is Quantized and cannot be differentiated. Leave it out of the arguments that have gradients."
    return jax.tree.map(functools.partial(_without_derivative, message), given.parts())


def constant(name: str, array: jax.Array) -> jax.Array:
    message = (
        f"{name} is {array.dtype.name.split('_')[0]} and cannot be differentiated, since its gradient would "
        "need a scale. Use jax_hopper.float8 for a product, a custom_vjp of your own, or jax.lax.stop_gradient."
    )
    return _without_derivative(message, array)


def _without_derivative(message: str, array: jax.Array) -> jax.Array:
    return _refusing(message, array) if jnp.issubdtype(array.dtype, jnp.floating) else array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refusing(message: str, array: jax.Array) -> jax.Array:
    return array


@_refusing.defjvp
def _refuse_derivative(message: str, *_: Any) -> Any:
    raise TypeError(message)

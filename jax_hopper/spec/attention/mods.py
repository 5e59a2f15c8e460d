"""`score_mod` and `mask_mod`, in plain JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_hopper.spec.attention.params import Inputs, Mod, axes_of
from jax_hopper.spec.scalar import program


def operands(mod: Mod, inputs: Inputs) -> list[jax.Array]:
    """Each has the axes of the scores. A table's entries take the place of the keys."""
    given = inputs.given()
    return [jnp.expand_dims(given[name], -1 if "queries" in axes_of(name) else -2) for name in mod.operands]


def mask(mod: Mod, inputs: Inputs) -> jax.Array:
    """It has the rank of the scores, and broadcasts to them."""
    shown = mod.value(*operands(mod, inputs))
    return jnp.expand_dims(shown, range(inputs.query.ndim - shown.ndim))


def scores(mod: Mod, inputs: Inputs, given: jax.Array, visible: jax.Array) -> jax.Array:
    """Where a pair is hidden, the function and its derivatives may be anything."""
    given = jnp.where(visible, given, jax.lax.stop_gradient(given))
    if mod.refusal:
        return mod.value(given, *operands(mod, inputs))
    return _scores(mod, visible, given, *operands(mod, inputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scores(mod: Mod, visible: jax.Array, *arguments: jax.Array) -> jax.Array:
    values = mod.value(*arguments)
    return values + jnp.zeros_like(arguments[0])


@functools.partial(_scores.defjvp, symbolic_zeros=True)
def _scores_rule(mod: Mod, primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    (visible, *arguments), values = primals, _scores(mod, *primals)
    visible, total = visible & (values != -jnp.inf), jnp.zeros_like(values)
    for derivative, tangent in zip(mod.derivatives, tangents[1:], strict=True):
        if derivative is not None and not isinstance(tangent, SymbolicZero):
            wide = tangent.astype(total.dtype)
            moved = wide if derivative.entry is None else program.load(wide, derivative.entry(*arguments))
            total += jnp.where(visible, derivative.slope(*arguments), 0).astype(total.dtype) * moved
    return values, total

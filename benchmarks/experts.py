"""A mixture of experts written by hand on any ragged product, as fast as plain JAX around that product allows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_GATE_UP = "gate_up"


class _Order(NamedTuple):
    tokens: jax.Array  # [tokens * top_k]: the token of each sorted row.
    rows: jax.Array  # [tokens, top_k]: the sorted rows of each token.


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_vjp
def _dispatch(x: jax.Array, order: _Order) -> jax.Array:
    return _take(x, order.tokens)


@jax.custom_vjp
def _combine(rows: jax.Array, order: _Order) -> jax.Array:
    return _take(rows, order.rows).sum(1)


# Each is the other's transpose. JAX would otherwise scatter, with atomic additions.
_dispatch.defvjp(lambda x, order: (_dispatch(x, order), order), lambda order, grad: (_combine(grad, order), None))
_combine.defvjp(lambda x, order: (_combine(x, order), order), lambda order, grad: (_dispatch(grad, order), None))


def by_hand(
    ragged_dot: Callable[..., jax.Array],
    x: jax.Array,
    w_gate_up: jax.Array,
    w_down: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """`x` is `[tokens, D]`, and `w_gate_up` is `[E, D, 2, F]`, so that one product serves both."""
    choices = jnp.argsort(experts.ravel())
    rows = jnp.zeros_like(choices).at[choices].set(jnp.arange(len(choices)), unique_indices=True)
    order = _Order(choices // experts.shape[1], rows.reshape(experts.shape))
    sizes = (experts.reshape(-1, 1) == jnp.arange(len(w_down))).sum(0)

    # A scan copies whatever is kept, which costs more than gathering, casting and activating again.
    @functools.partial(
        jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names(_GATE_UP)
    )
    def run(x: jax.Array, w_gate_up: jax.Array, w_down: jax.Array, row_weights: jax.Array) -> jax.Array:
        both = ragged_dot(_dispatch(x, order), jax.lax.collapse(w_gate_up, 2).astype(x.dtype), sizes)
        gate, up = jnp.split(checkpoint_name(both, _GATE_UP).astype(jnp.float32), 2, axis=1)
        # Weighted here, where rows are narrow, so that no gradient needs the last product's result.
        hidden = (jax.nn.silu(gate) * up * row_weights[:, None]).astype(x.dtype)
        return _combine(ragged_dot(hidden, w_down.astype(x.dtype), sizes), order)

    return run(x, w_gate_up, w_down, weights.ravel().at[choices].get(unique_indices=True))

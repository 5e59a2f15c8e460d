"""A mixture of experts written by hand on any ragged product, as fast as plain JAX around that product allows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

_GATE_UP, _ROWS = "gate_up", "rows"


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
    w_gate_up: jax.Array | tuple[jax.Array, jax.Array],
    w_down: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    keeps_rows: bool = False,
) -> jax.Array:
    """`x` is `[tokens, D]`. `w_gate_up` is two of `[E, D, F]`, or `[E, D, 2, F]` so that one product serves both.

    Keeping the sorted rows spares a gather. But a scan copies whatever is kept, which costs more.
    """
    choices = jnp.argsort(experts.ravel())
    rows = jnp.zeros_like(choices).at[choices].set(jnp.arange(len(choices)), unique_indices=True)
    order = _Order(choices // experts.shape[1], rows.reshape(experts.shape))
    sizes = (experts.reshape(-1, 1) == jnp.arange(len(w_down))).sum(0)

    policy = jax.checkpoint_policies.save_only_these_names(_GATE_UP, *[_ROWS] * keeps_rows)

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def run(x: jax.Array, w_gate_up: Any, w_down: jax.Array, row_weights: jax.Array) -> jax.Array:
        rows = checkpoint_name(_dispatch(x, order), _ROWS)
        products = [ragged_dot(rows, jax.lax.collapse(w, 2).astype(x.dtype), sizes) for w in jax.tree.leaves(w_gate_up)]
        sums = [x.astype(jnp.float32) for x in checkpoint_name(products, _GATE_UP)]
        gate, up = sums if len(sums) == 2 else jnp.split(sums[0], 2, axis=1)
        # Weighted here, where rows are narrow, so that no gradient needs the last product's result.
        hidden = (jax.nn.silu(gate) * up * row_weights[:, None]).astype(x.dtype)
        return _combine(ragged_dot(hidden, w_down.astype(x.dtype), sizes), order)

    return run(x, w_gate_up, w_down, weights.ravel().at[choices].get(unique_indices=True))

"""An epilogue that takes a product's sums as logits, and makes the terms of each row's softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Softmax(NamedTuple):
    """Arrays have one entry for each row. With `shifted = logits - shifts`, the result is the gradient of the sums,
    given that `exp(shifted) * (factors + entropy_factors * shifted)` is that of the logits.
    """

    size: int  # Further columns are padding, and give zeros.
    softcap: float | None
    with_moment: bool = False
    labels: jax.Array | None = None  # With them, it gives each row's `Partial`.
    shifts: jax.Array | None = None  # With them, it gives a result.
    factors: jax.Array | None = None
    entropy_factors: jax.Array | None = None

    def logits(self, sums: jax.Array) -> jax.Array:
        return sums if self.softcap is None else self.softcap * jnp.tanh(sums / self.softcap)

    def through_cap(self, logits: jax.Array, grads: jax.Array) -> jax.Array:
        return grads if self.softcap is None else grads * (1 - (logits / self.softcap) ** 2)

    def terms(self, logits: jax.Array) -> jax.Array:
        """The gradient of the logits."""
        assert self.shifts is not None
        shifted, factors = logits - self.shifts, 1 if self.factors is None else self.factors
        return jnp.exp(shifted) * (
            factors if self.entropy_factors is None else factors + self.entropy_factors * shifted
        )

    def finish(self, sums: jax.Array) -> dict[str, jax.Array]:
        """The epilogue in plain JAX, in the type of the sums."""
        logits, results = self.logits(sums[..., : self.size]), {}
        if self.labels is not None:
            row_max = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
            shifted, columns = logits - row_max, jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
            parts = jnp.exp(shifted), jnp.exp(shifted) * shifted, jnp.where(columns == self.labels, logits, 0)
            results = Partial(row_max, *(x.sum(-1, keepdims=True) for x in parts))._asdict()
        if self.shifts is not None:
            widths = [(0, 0)] * (sums.ndim - 1) + [(0, sums.shape[-1] - self.size)]
            results["result"] = jnp.pad(self.through_cap(logits, self.terms(logits)), widths)
        return results


class Partial(NamedTuple):
    """Over some of a row's columns, with `shifted = logits - row_max`."""

    row_max: jax.Array
    row_sum: jax.Array  # Of `exp(shifted)`.
    moment: jax.Array  # The sum of `exp(shifted) * shifted`, if it is wanted.
    label_logit: jax.Array  # Zero if the label is in another part.

    def combined(self, maximum: Callable[[jax.Array], jax.Array], total: Callable[[Any], Any]) -> "Partial":
        """The two functions reduce over the parts."""
        row_max = maximum(self.row_max)
        shift = self.row_max - row_max
        rescale = jnp.exp(shift)
        terms = rescale * self.row_sum, rescale * (self.moment + shift * self.row_sum), self.label_logit
        return Partial(row_max, *total(terms))

"""An epilogue that takes a product's sums as the gradient of an activation's result, and applies its derivative."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Pullback(NamedTuple):
    """Of `weights * activation(*sums)`. The product's `indices.result` say where each of its rows lies in these arrays.

    The results are that value as "hidden", "weights_grad", and the sums' gradients by `grad_names`. None is scattered.
    """

    sums: tuple[jax.Array, ...]  # The pre-activation, and any product with `up`: [rows, columns].
    weights: jax.Array  # [rows].
    is_packed: bool  # The sums' gradients lie side by side in one array.

    @property
    def grad_names(self) -> tuple[str, ...]:
        return ("sums_grad", "up_grad")[: len(self.sums) - self.is_packed]

    def finish(self, activation: Callable[..., jax.Array], grad: jax.Array) -> dict[str, jax.Array]:
        """In plain JAX, for arrays in one order."""
        wide, weights = self.weights.dtype, self.weights[:, None]
        hidden, pull = jax.vjp(activation, *(x.astype(wide) for x in self.sums))
        grads = [x.astype(grad.dtype) for x in pull(grad.astype(wide) * weights)]
        return {
            **dict(zip(self.grad_names, [jnp.concatenate(grads, 1)] if self.is_packed else grads, strict=True)),
            "hidden": (hidden * weights).astype(grad.dtype),
            "weights_grad": (hidden * grad.astype(wide)).sum(1),
        }

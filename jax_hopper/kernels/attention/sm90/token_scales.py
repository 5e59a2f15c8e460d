"""A cache's scales for each token. XLA gathers each sequence's, and they reach the kernels as vectors."""

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import Inputs, Options, token_scales


def as_vectors(options: Options, inputs: Inputs, live: jax.Array | None) -> tuple[Inputs, dict[str, jax.Array]]:
    """The inputs, with only a scale for each head; and the vectors, [*batch, K, S], that multiply those.

    The values' are at most 1, so that a scaled weight stays within float16's range.
    """
    vectors = {
        name: x.astype(jnp.float32).mT for name, x in pages.by_sequence(options, inputs, token_scales(inputs)).items()
    }
    if "key_scale" in vectors:
        inputs = inputs._replace(key_scale=None)
    if "value_scale" in vectors:
        scales = jnp.where(True if live is None else live[..., None, :], vectors["value_scale"], 0)
        largest = jnp.where(jnp.isfinite(scales), jnp.abs(scales), 0).max(-1, keepdims=True)
        inputs, vectors["value_scale"] = (
            inputs._replace(value_scale=largest.mT),
            scales / jnp.where(largest, largest, 1),
        )
    return inputs, dict(zip(vectors, jnp.broadcast_arrays(*vectors.values()), strict=True))

"""Random calls of the layers."""

import jax.numpy as jnp
import numpy as np

from tests.draws import MOST_ELEMENTS, chance, length, one_of
from tests.layers import cases


def _common(rng):
    return {"dtype": one_of(rng, jnp.bfloat16, jnp.bfloat16, np.float16), "transpose_w": chance(rng, 0.5)}


def _width(rng, implementation, most):
    return 8 * length(rng, 1, most // 8) if implementation == "hopper" else length(rng, 8, most)


def loss(rng, implementation):
    tokens = length(rng, 8, 3000)
    options = {
        "reduction": one_of(rng, "none", "sum", "mean", "mean"),
        "softcap": one_of(rng, None, None, 8.0),
        **{name: chance(rng, 0.2) for name in ("learnt", "return_residual", "return_entropy")},
    }
    words = length(rng, 2, MOST_ELEMENTS // tokens // 2)
    return cases.cross_entropy(
        (tokens,), _width(rng, implementation, 300), min(words, 20000), **_common(rng), **options
    )


def moe(rng, implementation):
    is_gated = chance(rng, 0.8)
    options = {
        "activation": one_of(rng, "silu", "silu", "gelu", "gelu_exact"),
        "biases": one_of(rng, (), (), (), ("down",), cases.BIASES),
        "gated": is_gated,
        "packed": is_gated and chance(rng, 0.4),
    }
    sizes = length(rng, 1, 4), length(rng, 1, 24), *(_width(rng, implementation, 600) for _ in range(2))
    return cases.moe((length(rng, 8, 1500),), *sizes, **_common(rng), **options)

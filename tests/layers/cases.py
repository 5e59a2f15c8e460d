"""Calls on which every implementation is judged. A new fault gets a case here."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests import accuracy
from tests.layers import reference
from tests.matmul.cases import MISH, OF_BOTH
from tests.matmul.judge import normal


@dataclasses.dataclass
class Call:
    """`arrays` are differentiated, and `options` are the rest. It gives its results by name."""

    function: Callable
    reference: Callable
    arrays: dict
    options: dict

    def __call__(self, implementation, arrays=None, **changes):
        return self.function(**self.arrays | (arrays or {}), **self.options | changes, implementation=implementation)

    def cotangents(self):
        types = jax.eval_shape(lambda: self("xla"))
        return {name: normal(x.shape, x.dtype, seed=len(name)) for name, x in types.items()}

    def with_gradients(self, implementation, arrays, cotangents, **changes):
        results, pullback = jax.vjp(lambda arrays: self(implementation, arrays, **changes), arrays)
        return results | pullback(cotangents)[0]

    def program(self, implementation):
        return partial(self.with_gradients, implementation), (self.arrays, self.cotangents())

    def check(self, implementation, cotangents=None):
        """Holds every result and gradient to the accuracy rule in docs/layers.md."""
        cotangents, dtype = cotangents or self.cotangents(), self.arrays["x"].dtype
        with jax.default_matmul_precision("highest"):
            got = jax.device_get(jax.jit(partial(self.with_gradients, implementation))(self.arrays, cotangents))
        exact, naive = (self.reference(self.arrays, self.options, cotangents, x) for x in (None, dtype))
        for name, result in got.items():
            want = exact[name]
            assert result.shape == want.shape, name
            assert result.dtype == (self.arrays | {"output": self.arrays["x"]}).get(name, np.float32(0)).dtype, name
            difference = result.astype(np.float64) - want
            if dtype == np.float32 or (self.reference is reference.cross_entropy and name not in ("x", "w")):
                error, allowed = np.linalg.norm(difference), 2e-5 * np.linalg.norm(want)
            else:
                error, allowed = np.abs(difference).max(), accuracy.allowed_error(want, naive[name], dtype)
            assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def _cross_entropy(**arguments):
    results = jax.tree.leaves(jax_hopper.linear_cross_entropy(**arguments))
    extras = [name for name in ("residual", "entropy") if arguments.get(f"return_{name}")]
    return dict(zip(["loss", *extras], results, strict=True))


def cross_entropy(tokens, features, vocabulary, dtype=jnp.bfloat16, *, learnt=False, spread=2.0, **options):
    """The labels include the first word, the last, and ones that are ignored."""
    labels = np.random.default_rng(0).integers(0, vocabulary, tokens)
    labels.flat[1:5] = [0, vocabulary - 1, -1, -100][: labels.size - 1]
    w = normal((features, vocabulary), dtype, 2, spread * features**-0.5)
    arrays = {"x": normal((*tokens, features), dtype, 1), "w": w.T.copy() if options.get("transpose_w") else w}
    if learnt:
        arrays |= {"weights": np.abs(normal(tokens, np.float32)), "z_loss": np.array(0.01, np.float32)}
    return Call(_cross_entropy, reference.cross_entropy, arrays, options | {"labels": labels})


def _moe(x, w_up, w_down, w_gate=None, b_gate=None, b_up=None, b_down=None, packed=False, **options):
    """From the reference's layout."""
    if options.get("transpose_w"):
        w_gate, w_up, w_down = jax.tree.map(jnp.matrix_transpose, (w_gate, w_up, w_down))
    if packed:
        w_gate, w_up = jax.tree.map(lambda *x: jnp.stack(x, 1 if options.get("transpose_w") else 2), w_gate, w_up), None
    return {"output": jax_hopper.moe(x, w_gate, w_up, w_down, biases=(b_gate, b_up, b_down), **options)}


def moe(tokens, top_k, count, features=72, hidden=40, dtype=jnp.bfloat16, *, gated=True, biases=(), **options):
    """Ids repeat within a token, some lie outside the experts on either side, and expert 1 gets no row."""
    experts = np.random.default_rng(0).integers(-1, count + 1, (*tokens, top_k))
    arrays = {"x": normal((*tokens, features), dtype), "weights": normal((*tokens, top_k), np.float32, spread=0.5)}
    for seed, name in enumerate(("gate", "up", "down")[not gated :]):
        rows, columns = (hidden, features) if name == "down" else (features, hidden)
        arrays[f"w_{name}"] = normal((count, rows, columns), dtype, seed, rows**-0.5)
        if name in biases:
            arrays[f"b_{name}"] = normal((count, columns), dtype, seed)
    return Call(_moe, reference.moe, arrays, {"experts": np.where(experts == 1, 0, experts)} | options)


EVERYTHING = {"learnt": True, "softcap": 5.0, "return_residual": True, "return_entropy": True}
BIASES = ("gate", "up", "down")

CASES = {
    "loss_of_everything": partial(cross_entropy, (2, 33), 40, 300, reduction="mean", transpose_w=True, **EVERYTHING),
    "loss_of_few_words_float16": partial(cross_entropy, (70,), 24, 7, np.float16, learnt=True),
    "loss_mean": partial(cross_entropy, (3, 100), 40, 301, reduction="mean", softcap=5.0, z_loss=0.01),
    "moe": partial(moe, (2, 70), 2, 4, biases=("down",)),
    "moe_biases": partial(moe, (2, 70), 2, 4, biases=BIASES, activation=OF_BOTH),
    "moe_packed_transposed_float16": partial(moe, (65,), 3, 3, dtype=np.float16, packed=True, transpose_w=True),
}
# Each differs from one above in an option alone.
VARIANTS = {
    "loss_whole_chunks": partial(cross_entropy, (130,), 72, 256, reduction="sum", return_entropy=True),
    "loss_one_token": partial(cross_entropy, (), 72, 129, return_residual=True),
    "loss_many_chunks": partial(cross_entropy, (4200,), 24, 40, reduction="sum", transpose_w=True),
    "loss_mean_learnt": partial(cross_entropy, (130,), 24, 40, reduction="mean", learnt=True),
    "loss_mean_float16": partial(cross_entropy, (130,), 24, 40, np.float16, reduction="mean"),
    "moe_relu": partial(moe, (130,), 2, 3, activation="relu"),
    "moe_gelu": partial(moe, (130,), 2, 3, packed=True, activation="gelu"),
    "moe_ungated_without_biases": partial(moe, (130,), 2, 3, gated=False, activation="gelu_exact"),
    "moe_packed": partial(moe, (130,), 2, 3, packed=True, activation="gelu", biases=("up",)),
    "moe_transposed": partial(moe, (130,), 1, 5, transpose_w=True),
    "moe_ungated": partial(moe, (130,), 2, 3, gated=False, activation="gelu_exact", biases=BIASES),
    "moe_ungated_function": partial(moe, (130,), 2, 3, gated=False, activation=MISH),
    "moe_float16_biases": partial(moe, (130,), 2, 3, dtype=np.float16, biases=BIASES),
    "moe_one_token": partial(moe, (1,), 4, 8),
    "moe_one_expert_takes_all": partial(moe, (300,), 1, 3, experts=np.full((300, 1), 2), biases=BIASES),
}
# The Hopper kernel takes neither their dtype nor their rows.
FLOAT32 = {
    "loss": partial(cross_entropy, (2, 5), 7, 131, np.float32, **EVERYTHING),
    "moe": partial(moe, (2, 5), 2, 3, 7, 9, np.float32, biases=BIASES, packed=True),
    "loss_mean": partial(cross_entropy, (2, 5), 7, 131, np.float32, reduction="mean", softcap=5.0),
    "moe_without_biases": partial(moe, (2, 5), 2, 3, 7, 9, np.float32),
}
# Several tiles for each CTA.
HUGE = {
    "loss": partial(cross_entropy, (1100,), 264, 50257, reduction="mean"),
    "loss_four_chunks": partial(cross_entropy, (4000,), 136, 3000, reduction="mean", transpose_w=True),
    "loss_transposed": partial(cross_entropy, (1100,), 264, 50257, transpose_w=True),
    "moe": partial(moe, (4100,), 4, 16, 520, 264),
    "moe_biases": partial(moe, (4100,), 4, 16, 520, 264, biases=BIASES, activation=OF_BOTH),
    "moe_wide": partial(moe, (600,), 2, 3, 72, 8200),
    "moe_packed_transposed": partial(moe, (4100,), 2, 8, 264, 520, packed=True, transpose_w=True),
    "moe_decoding": partial(moe, (64,), 8, 128, 264, 136),
}

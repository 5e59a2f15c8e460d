"""Holds a call with a `score_mod` or a `mask_mod` to the accuracy rule, against the functions on whole arrays."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jax_hopper
from tests import accuracy, derivatives
from tests.attention import reference
from tests.attention.judge import random_call


@dataclasses.dataclass
class Case:
    """`mods` takes the `captured` arrays, and gives the functions by name. Every float array has a gradient."""

    mods: Callable
    captured: dict = dataclasses.field(default_factory=dict)
    call: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        call = random_call(**{"T": 150, "D": 16, **self.call})
        self.options, self.dtype = call.options, call.dtype
        self.cotangents = {name.removesuffix("_grad"): x for name, x in call.arrays.items() if name.endswith("_grad")}
        arrays = {name: x for name, x in call.arrays.items() if not name.endswith("_grad")} | self.captured
        self.primals = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def arguments(self, primals):
        captured = {name: jnp.asarray(primals.get(name, x)) for name, x in self.captured.items()}
        return {name: x for name, x in primals.items() if name not in captured} | self.options | self.mods(**captured)

    def function(self, implementation, attend=jax_hopper.attention):
        def results(primals):
            returned = attend(**self.arguments(primals), implementation=implementation)
            return dict(zip(self.cotangents, jax.tree.leaves(returned), strict=False))

        return results

    def dense(self, primals):
        results = dense(**self.arguments(primals))
        return {name: results[name] for name in self.cotangents}

    @staticmethod
    def both(function):
        def passes(primals, cotangents):
            results, pullback = jax.vjp(function, primals)
            return results | pullback({name: cotangents[name].astype(x.dtype) for name, x in results.items()})[0]

        return passes

    def with_gradients(self, function, dtype=None):
        return jax.device_get(jax.jit(self.both(function))(_cast(self.primals, dtype), self.cotangents))

    def check(self, implementation, attend=jax_hopper.attention):
        got, naive = (self.with_gradients(x) for x in (self.function(implementation, attend), self.dense))
        with jax.enable_x64():
            exact = self.with_gradients(self.dense, np.float64)
        for name, want in exact.items():
            assert (got[name].shape, got[name].dtype) == (naive[name].shape, naive[name].dtype), name
            finite, result = np.isfinite(want), got[name].astype(np.float64)
            np.testing.assert_array_equal(result[~finite], want[~finite], err_msg=name)
            error, want = np.abs(result[finite] - want[finite]), want[finite]
            if 0 < np.linalg.norm(want) < 1e-10:
                # What shifts a whole row has no gradient, but for the rounding of terms that cancel.
                assert np.linalg.norm(error) <= 2.0**-20 * np.linalg.norm(exact["value"]), name
            elif self.dtype == np.float32:
                assert np.linalg.norm(error) <= 2e-5 * np.linalg.norm(want), name
            else:
                allowed = accuracy.allowed_error(want, naive[name][finite].astype(np.float64), self.dtype, 3)
                assert error.max(initial=0) <= allowed, name

    def check_derivatives(self, implementation, modes=None, attend=jax_hopper.attention):
        got = derivatives.measured(self.function(implementation, attend), self.primals, self.cotangents, modes)
        with jax.enable_x64():
            wide = _cast((self.primals, derivatives.directions(self.primals), self.cotangents), np.float64)
            exact = jax.jit(lambda *x: {mode: derivatives.in_every_mode(self.dense, *x)[mode] for mode, _ in got})(
                *wide
            )
            exact = jax.device_get(exact)
        allowed = derivatives.ERRORS[self.options.get("precision") or self.dtype.name]
        for (mode, name), result in got.items():
            error = np.linalg.norm(result.astype(np.float64) - exact[mode][name])
            assert error <= allowed * np.linalg.norm(exact[mode][name]), (mode, name)


def _cast(arrays, dtype):
    return jax.tree.map(lambda x: x.astype(dtype or x.dtype), arrays)


def indices(batch, heads, queries, keys, offset=0):
    sequences = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1, 1)
    places = np.arange(queries)[:, None] + np.reshape(offset, (*np.shape(offset), 1, 1, 1))
    grid = sequences, np.arange(heads)[:, None, None], places, np.arange(keys)
    # XLA takes minutes to fold large constants.
    return jnp.broadcast_arrays(*jax.lax.optimization_barrier([jnp.asarray(x, jnp.int32) for x in grid]))


def dense(query, key, value, score_mod=None, mask_mod=None, bias=None, sinks=None, scale=None, **options):
    """In a 16-bit dtype this is naive attention, whose scores are stored in it."""
    (*batch, queries, heads, size), keys = query.shape, key.shape[-3]
    grid, wide = (
        indices(batch, heads, queries, keys, options.get("query_offset", 0)),
        jnp.result_type(query, jnp.float32),
    )
    seen = jax.lax.optimization_barrier(reference.visible(grid[0].shape, options))
    seen &= True if mask_mod is None else jnp.vectorize(mask_mod)(*grid)
    key, value = (jnp.where(seen.any((-3, -2))[..., None, None], x, 0) for x in (key, value))
    query = jnp.where(seen.any((-3, -1))[..., None, None], query, 0)
    key, value = (jnp.repeat(x, heads // x.shape[-2], -2) for x in (key, value))
    scores = jnp.einsum("...tnd,...snd->...nts", query, key, precision="highest").astype(wide)
    scores *= size**-0.5 if scale is None else scale
    if cap := options.get("softcap"):
        scores = cap * jnp.tanh(scores / cap)
    scores += 0 if bias is None else bias
    if score_mod is not None:
        # A hidden pair takes the place of one that is seen, since the function need not be defined for it.
        first = jnp.argmax(seen)
        scores = jnp.vectorize(score_mod)(*(jnp.where(seen, x, x.ravel()[first]) for x in (scores, *grid)))
    scores = jnp.where(seen, scores.astype(wide), -jnp.inf)
    sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[:, None, None], (*scores.shape[:-1], 1))
    logits = jnp.concatenate([scores, sink.astype(wide)], -1)
    is_empty = (logits == -jnp.inf).all(-1, keepdims=True)
    logits = jnp.where(is_empty, 0, logits)
    weights = jnp.where(is_empty, 0, jax.nn.softmax(logits))[..., :-1].astype(value.dtype)
    output = jnp.einsum("...nts,...snd->...tnd", weights, value, precision="highest")
    return {
        "output": jnp.where(seen.any((-3, -1))[..., None, None], output, 0),
        "residual": jnp.where(is_empty[..., 0], -jnp.inf, jax.nn.logsumexp(logits, -1)).mT,
        "max_logits": scores.max((-2, -1)),
    }

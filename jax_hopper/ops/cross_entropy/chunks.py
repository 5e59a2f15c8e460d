"""One device's passes. Each makes the logits for a chunk of the tokens at a time.

A token's LSE is kept as `row_max + log_sum`, since their sum would round away the probabilities of large logits.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.cross_entropy import products, tokens
from jax_hopper.ops.cross_entropy.tokens import Stacks
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.transforms.operation import Arrays, Types
from jax_hopper.spec.matmul.softmax import Partial, Softmax
from jax_hopper.spec.precision import wide_type

TOKENS, FEATURES, VOCABULARY = "tokens", "features", "vocabulary"

# TMA takes rows of a multiple of 8 numbers, and is fastest on those of 64.
_ALIGNED, _WELL_ALIGNED = 8, 64
# Where the largest cotangent is put for float16, which would otherwise flush small probabilities to zero.
_FLOAT16_EXPONENT = 8
# Each addition in bfloat16 rounds, but moves half the bytes.
_MOST_NARROW_CHUNKS = 4
# A guess at a token's largest logit: that of so many words, plus so much. If it is further off, terms may overflow.
_SAMPLED_WORDS, _ABOVE_THE_SAMPLE, _FURTHEST_GUESS = 128, 40.0, 45.0


@dataclasses.dataclass(frozen=True)
class Options:
    logits: Contraction  # Of `x` and `w`, as matrices.
    softcap: float | None
    with_entropy: bool

    @property
    def axis(self) -> int:
        """That of the vocabulary in `w`, from the end."""
        return self.logits.rhs.index(VOCABULARY) - 2

    def for_derivative(self, derivative: str) -> "Options":
        return dataclasses.replace(self, logits=self.logits.for_derivative(derivative))


class _Call(NamedTuple):
    stacks: Stacks
    w: jax.Array  # Padded.
    rows: Arrays  # Its labels count from this device's first word.
    softmax: Softmax

    @classmethod
    def of(cls, options: Options, arrays: Arrays, moving: Mapping[str, Any]) -> "_Call":
        """`moving` are tangents or the types of gradients."""
        matrices = [own["w"] for own in (arrays, moving) if "w" in own]
        stacks = Stacks.of(arrays["labels"].ndim, matrices, [*arrays.values(), *moving.values()])
        rows = {**arrays, "labels": arrays["labels"] - arrays["ids"][..., 0]}
        return cls(
            stacks,
            _padded(options, stacks.matrices(arrays["w"])),
            {name: stacks.rows(x) for name, x in rows.items() if name not in ("w", "ids")},
            Softmax(arrays["w"].shape[options.axis], options.softcap, options.with_entropy),
        )

    def by_token(self, rows: Arrays) -> dict[str, jax.Array]:
        return {name: self.stacks.from_rows(x)[..., 0] for name, x in rows.items()}


def finished(whole: Partial) -> dict[str, jax.Array]:
    log_sum = jnp.log(whole.row_sum)
    entropy = log_sum - whole.moment / whole.row_sum
    return {"row_max": whole.row_max, "log_sum": log_sum, "label_logit": whole.label_logit, "entropy": entropy}


def forward(options: Options, arrays: Arrays) -> Arrays:
    call = _Call.of(options, arrays, {})

    def step(_: None, chunk: Arrays) -> tuple[None, Arrays]:
        softmax = call.softmax._replace(labels=chunk["labels"])
        return None, finished(Partial(**products.with_softmax(options.logits, chunk["x"], call.w, softmax)))

    return call.by_token(tokens.scan(step, call.rows)[1])


def tangent(options: Options, arrays: Arrays, tangents: Arrays) -> Arrays:
    """`arrays` include the forward pass's results, over the whole vocabulary."""
    call = _Call.of(options, arrays, tangents)
    moving_w = _padded(options, call.stacks.matrices(tangents["w"])) if "w" in tangents else None

    def step(_: None, chunk: Arrays) -> tuple[None, Arrays]:
        def sums(x: jax.Array, w: jax.Array) -> jax.Array:
            return products.product(options.logits, x, w)[..., : call.softmax.size]

        logits, one = call.softmax.logits(sums(chunk["x"], call.w)), jnp.ones_like(chunk["log_sum"])
        factors = (chunk.get("moving_x"), call.w), (chunk["x"], moving_w)
        moved: Any = sum(sums(x, w) for x, w in factors if x is not None and w is not None)
        names = ("log_sum", "entropy")[: 1 + options.with_entropy]
        slopes = {name: _weighted(call.softmax, chunk, {name: one}).terms(logits) for name in names}
        slopes["label_logit"] = (jnp.arange(call.softmax.size, dtype=jnp.int32) == chunk["labels"]).astype(one.dtype)
        moved = call.softmax.through_cap(logits, moved)
        return None, {name: (slope * moved).sum(-1, keepdims=True) for name, slope in slopes.items()}

    moving_x = {"moving_x": call.stacks.rows(tangents["x"])} if "x" in tangents else {}
    return call.by_token(tokens.scan(step, {**call.rows, **moving_x})[1])


def backward(options: Options, arrays: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    """Likewise."""
    scale = _float16_scale(cotangents) if arrays["w"].dtype == jnp.float16 else 1
    call = _Call.of(options, {**arrays, **{f"{name}_grad": x * scale for name, x in cotangents.items()}}, wanted)

    def sums_grad(chunk: Arrays) -> tuple[jax.Array, None, Arrays]:
        own = {name: chunk[f"{name}_grad"] for name in cotangents}
        softmax = _weighted(call.softmax, chunk, own)
        terms = products.with_softmax(options.logits, chunk["x"], call.w, softmax)["result"]
        if "label_logit" in own:
            terms = _with_labels(softmax, terms, chunk, own["label_logit"])
        return terms, None, {}

    return {name: x / scale for name, x in _gradients(options, call, sums_grad, wanted).items()}


def both(options: Options, arrays: Arrays, wanted: Types) -> Arrays:
    """The forward pass's results and the gradients of the summed loss, from one product for the logits.

    It writes `exp(logits - shifts)` for a guess at each token's largest logit. The sums that normalise those terms
    scale the rows of the other two products. That takes the range of bfloat16, and all of the vocabulary.
    """
    call = _Call.of(options, arrays, wanted)
    sample = call.softmax._replace(size=min(_SAMPLED_WORDS, call.softmax.size), labels=call.rows["labels"])
    words = jax.lax.slice_in_dim(call.w, 0, min(_SAMPLED_WORDS, call.w.shape[options.axis]), axis=options.axis)
    guesses = products.with_softmax(options.logits, call.rows["x"], words, sample)["row_max"] + _ABOVE_THE_SAMPLE

    def sums_grad(chunk: Arrays) -> tuple[jax.Array, jax.Array, Arrays]:
        def attempt(shifts: jax.Array) -> dict[str, jax.Array]:
            softmax = call.softmax._replace(labels=chunk["labels"], shifts=shifts)
            return {**products.with_softmax(options.logits, chunk["x"], call.w, softmax), "shifts": shifts}

        # A second attempt is the last. Unlike a `cond`, a loop that is not entered copies nothing.
        made = jax.lax.while_loop(
            lambda made: (jnp.abs(made["row_max"] - made["shifts"]) > _FURTHEST_GUESS).any(),
            lambda made: attempt(made["row_max"]),
            attempt(chunk["guesses"]),
        )
        rows = finished(Partial(*(made[name] for name in Partial._fields)))
        slope = lse_slope(rows, chunk["z_loss"])
        # The label's term is divided by it. So little is lost in its rounding.
        slope = jnp.where(jnp.abs(slope) < 2.0**-24, 2.0**-24, slope)
        normalisers = slope * jnp.exp((made["shifts"] - rows["row_max"]) - rows["log_sum"])
        # At a label, 1 may cancel nearly all of the probability, which must then be as exact as the LSE.
        softmax = _weighted(call.softmax, rows, {"log_sum": slope})
        terms = _with_labels(softmax, made["result"], {**chunk, **rows}, -1, normalisers)
        return terms, chunk["weights"] * normalisers, rows

    call = call._replace(rows={**call.rows, "guesses": guesses})
    return _gradients(options.for_derivative("backward"), call, sums_grad, wanted)


def lse_slope(rows: Arrays, z_loss: jax.Array) -> jax.Array:
    """Of a token's loss."""
    return 1 + 2 * z_loss * (rows["row_max"] + rows["log_sum"])


def _gradients(
    options: Options, call: _Call, sums_grad: Callable[[Arrays], tuple[jax.Array, Any, Arrays]], wanted: Types
) -> dict[str, jax.Array]:
    """For a chunk, `sums_grad` gives the gradient of `x @ w`, any factors of its rows, and further results."""
    of_x, of_w = options.logits.between("result", "rhs", "lhs"), options.logits.between("lhs", "result", "rhs")
    is_few = call.rows["x"].shape[1] <= _MOST_NARROW_CHUNKS * tokens.chunk_size(call.rows["x"])
    dtype = call.w.dtype if is_few and call.w.dtype == jnp.bfloat16 else wide_type(call.w.dtype)
    if is_transposed := options.axis == -2:
        of_w = options.logits.between("result", "lhs", "rhs")

    def step(w_grad: jax.Array | None, chunk: Arrays) -> tuple[jax.Array | None, Arrays]:
        (terms, factors, results), x = sums_grad(chunk), chunk["x"]
        if "x" in wanted:
            results = {**results, "x": products.product(of_x, terms, call.w) * (1 if factors is None else factors)}
        if "w" in wanted:
            x = x if factors is None else (x.astype(factors.dtype) * factors).astype(x.dtype)
            lhs, rhs = (terms, x) if is_transposed else (x, terms)
            w_grad = (
                products.product(of_w, lhs, rhs, dtype) if w_grad is None else products.added(of_w, lhs, rhs, w_grad)
            )
        return w_grad, results

    w_grad, rows = tokens.scan(step, call.rows)
    results = call.by_token({name: x for name, x in rows.items() if name != "x"})
    if "x" in wanted:
        results["x"] = call.stacks.from_rows(rows["x"])
    if "w" in wanted:
        results["w"] = call.stacks.from_matrices(jax.lax.slice_in_dim(w_grad, 0, call.softmax.size, axis=options.axis))
    return results


def _weighted(softmax: Softmax, rows: Arrays, cotangents: Arrays) -> Softmax:
    """Its terms are the logits' gradient, but for `label_logit`. `row_max` counts as a constant."""
    normalisers, entropy_factors = jnp.exp(-rows["log_sum"]), None
    factors = normalisers * cotangents.get("log_sum", 0)
    if "entropy" in cotangents:
        entropy_factors = -normalisers * cotangents["entropy"]
        factors += entropy_factors * (rows["entropy"] - rows["log_sum"])
    return softmax._replace(shifts=rows["row_max"], factors=factors, entropy_factors=entropy_factors)


def _with_labels(softmax: Softmax, terms: jax.Array, rows: Arrays, cotangent: Any, divisors: Any = 1) -> jax.Array:
    """Overwrites each label's term. Adding to it would leave the rounding of a probability near 1."""
    labels, is_own = rows["labels"], (rows["labels"] >= 0) & (rows["labels"] < softmax.size)
    logits = jnp.where(is_own, rows["label_logit"], rows["row_max"])
    values = softmax.through_cap(logits, softmax.terms(logits) + cotangent) / divisors
    places = (
        *(jax.lax.broadcasted_iota(jnp.int32, labels.shape, axis) for axis in (0, 1)),
        jnp.where(is_own, labels, -1),
    )
    options: Any = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
    return terms.at[places].set(values.astype(terms.dtype), **options)


def _padded(options: Options, w: jax.Array) -> jax.Array:
    widths, size = [(0, 0)] * w.ndim, w.shape[options.axis]
    widths[options.axis] = 0, -size % _WELL_ALIGNED
    return jnp.pad(w, widths) if size % _ALIGNED else w


def _float16_scale(cotangents: Arrays) -> jax.Array:
    """A power of two, so that it rounds nothing."""
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in jax.lax.stop_gradient(cotangents).values()]).max()
    exponent = jnp.clip(_FLOAT16_EXPONENT - jnp.frexp(largest)[1], -100, 100)
    return jnp.ldexp(jnp.float32(1), exponent)

"""One device's passes. Each makes the logits anew, a chunk of the vocabulary at a time.

Arrays have the same leading axes, along which `w` has size 1 unless `vmap` maps it. A token's LSE is kept as
`row_max + log_sum`, since their sum would round away the probabilities of large logits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops.matmul import layers
from jax_hopper.ops.matmul.contraction import Contraction
from jax_hopper.ops.transforms.operation import Arrays, Types
from jax_hopper.spec.broadcasting import spread
from jax_hopper.spec.matmul.params import Inputs
from jax_hopper.spec.precision import wide_type

FEATURES, VOCABULARY = "features", "vocabulary"

_FEWEST_CHUNKS = 8
# Each chunk adds to the gradient of `x` in memory, so narrower ones would trade time for memory.
_WIDEST = 8192
# A chunk is whole tiles, whose rows TMA can address whatever the vocabulary.
_TILE = 128
# Where the largest cotangent is put for float16, which would otherwise flush small probabilities to zero.
_FLOAT16_EXPONENT = 8


@dataclasses.dataclass(frozen=True)
class Options:
    logits: Contraction  # Of `x` and `w`.
    softcap: float | None
    with_entropy: bool

    @property
    def axis(self) -> int:
        """That of the vocabulary in `w`, from the end."""
        return self.logits.rhs.index(VOCABULARY) - 2


class Partial(NamedTuple):
    """Over a part of the vocabulary, with `shifted = logits - row_max`."""

    row_max: jax.Array
    row_sum: jax.Array  # Of `exp(shifted)`.
    moment: jax.Array  # The sum of `exp(shifted) * shifted`.
    label_logit: jax.Array  # Zero if the label is in another part.

    def combined(self, maximum: Callable[[jax.Array], jax.Array], total: Callable[[Any], Any]) -> "Partial":
        """The two functions reduce over the parts."""
        row_max = maximum(self.row_max)
        shift = self.row_max - row_max
        rescale = jnp.exp(shift)
        terms = rescale * self.row_sum, rescale * (self.moment + shift * self.row_sum), self.label_logit
        return Partial(row_max, *total(terms))


class _Chunk(NamedTuple):
    start: jax.Array
    w: jax.Array
    logits: jax.Array
    is_own: jax.Array  # For each column. The last chunk overlaps the one before, or is padded.
    is_label: jax.Array


def forward(options: Options, arrays: Arrays) -> Partial:
    def step(_: None, chunk: _Chunk) -> tuple[None, Partial]:
        row_max = jnp.max(chunk.logits, -1, where=chunk.is_own, initial=-jnp.inf)
        shifted = chunk.logits - row_max[..., None]
        terms = jnp.exp(shifted)
        sums = (jnp.sum(x, -1, where=chunk.is_own) for x in (terms, terms * shifted))
        label_logit = jnp.where(chunk.is_label, chunk.logits, 0).sum(-1)
        return None, Partial(*jnp.broadcast_arrays(row_max, *sums, label_logit))

    _, parts = _scan(options, arrays, step, None)
    return parts.combined(lambda x: x.max(0), lambda terms: [x.sum(0) for x in terms])


def tangent(options: Options, arrays: Arrays, tangents: Arrays) -> Arrays:
    """`arrays` include the forward pass's results, over the whole vocabulary."""
    moving_w = _padded(options, tangents["w"]) if "w" in tangents else None

    def step(_: None, chunk: _Chunk) -> tuple[None, Arrays]:
        factors = [(tangents["x"], chunk.w)] if "x" in tangents else []
        if moving_w is not None:
            factors.append(
                (arrays["x"], jax.lax.dynamic_slice_in_dim(moving_w, chunk.start, len(chunk.is_own), options.axis))
            )
        moved = sum(_sums(options, *pair) for pair in factors)
        return None, {name: (slope * moved).sum(-1) for name, slope in _slopes(options, arrays, chunk).items()}

    return {name: x.sum(0) for name, x in _scan(options, arrays, step, None)[1].items()}


def backward(options: Options, arrays: Arrays, cotangents: Arrays, wanted: Types) -> Arrays:
    """Likewise. The gradient of `w` is final chunk by chunk, and that of `x` is summed in float32."""
    w, wide = arrays["w"], arrays["log_sum"].dtype
    leading = [x.shape[: arrays["labels"].ndim] for x in jax.tree.leaves((arrays, cotangents, wanted))]
    x = jnp.broadcast_to(arrays["x"], (*jnp.broadcast_shapes(*leading), arrays["x"].shape[-1]))
    scale = _float16_scale(cotangents) if w.dtype == jnp.float16 else None
    of_x, of_w = options.logits.between("result", "rhs", "lhs"), options.logits.between("lhs", "result", "rhs")

    def gradient(contraction: Contraction, factors: Inputs, like: jax.ShapeDtypeStruct) -> jax.Array:
        if scale is None:
            return layers.product(contraction, factors, like)
        return (layers.product(contraction, factors, like.update(dtype=wide)) / scale).astype(like.dtype)

    def step(grads: Arrays, chunk: _Chunk) -> tuple[Arrays, None]:
        slopes, grads = _slopes(options, arrays, chunk), dict(grads)
        terms: Any = sum(
            (x if scale is None else x * scale)[..., None] * slopes[name] for name, x in cotangents.items()
        )
        sums_grad = spread(terms.astype(w.dtype), x[..., :1])
        if "x" in grads:
            grads["x"] += gradient(of_x, Inputs(sums_grad, chunk.w), jax.ShapeDtypeStruct(x.shape, wide))
        if "w" in grads:
            like = jax.ShapeDtypeStruct(grads["w"].shape[:-2] + chunk.w.shape[-2:], w.dtype)
            part = gradient(of_w, Inputs(x, sums_grad), like)
            grads["w"] = jax.lax.dynamic_update_slice_in_dim(grads["w"], part, chunk.start, options.axis)
        return grads, None

    zeros = {"x": jnp.zeros(x.shape, wide)} if "x" in wanted else {}
    if "w" in wanted:
        zeros["w"] = _padded(options, jnp.zeros(wanted["w"].shape, w.dtype))
    grads, _ = _scan(options, arrays, step, zeros)
    if "w" in wanted:
        grads["w"] = jax.lax.slice_in_dim(grads["w"], 0, w.shape[options.axis], axis=options.axis)
    return grads


def _scan(options: Options, arrays: Arrays, step: Callable[[Any, _Chunk], Any], carry: Any) -> Any:
    """From last to first, so that a chunk overwrites what the one that overlaps it has written."""
    size, w = arrays["w"].shape[options.axis], _padded(options, arrays["w"])
    width, labels = _width(size), arrays["labels"][..., None] - arrays["ids"][..., :1]

    # Checkpointed, or a second derivative would keep every chunk's logits.
    @jax.checkpoint
    def on_chunk(carry: Any, first: jax.Array) -> Any:
        start = jnp.minimum(first, w.shape[options.axis] - width)
        own, columns = (
            jax.lax.dynamic_slice_in_dim(w, start, width, options.axis),
            start + jnp.arange(width, dtype=jnp.int32),
        )
        logits, is_own = _sums(options, arrays["x"], own), (first <= columns) & (columns < size)
        if options.softcap is not None:
            logits = options.softcap * jnp.tanh(logits / options.softcap)
        return step(carry, _Chunk(start, own, logits, is_own, is_own & (columns == labels)))

    return jax.lax.scan(on_chunk, carry, jnp.arange(0, size, width, dtype=jnp.int32), reverse=True)


def _width(size: int) -> int:
    chunks = max(_FEWEST_CHUNKS, -(-size // _WIDEST))
    return -(-size // (chunks * _TILE)) * _TILE


def _padded(options: Options, w: jax.Array) -> jax.Array:
    """Only a vocabulary that is smaller than one tile needs any."""
    widths = [(0, 0)] * w.ndim
    widths[options.axis] = 0, max(_TILE - w.shape[options.axis], 0)
    return jnp.pad(w, widths) if any(widths[options.axis]) else w


def _sums(options: Options, x: jax.Array, w: jax.Array) -> jax.Array:
    shape = (*jnp.broadcast_shapes(x.shape[:-1], w.shape[:-2]), w.shape[options.axis])
    return layers.product(options.logits, Inputs(x, w), jax.ShapeDtypeStruct(shape, wide_type(x.dtype)))


def _slopes(options: Options, arrays: Arrays, chunk: _Chunk) -> Arrays:
    """The derivative of each result with respect to the sums of `x @ w`. `row_max` counts as a constant."""
    shifted = chunk.logits - arrays["row_max"][..., None]
    log_p = jnp.where(chunk.is_own, shifted - arrays["log_sum"][..., None], 0)
    p = jnp.where(chunk.is_own, jnp.exp(log_p), 0)
    slopes = {"log_sum": p, "label_logit": chunk.is_label.astype(p.dtype)}
    if options.with_entropy:
        slopes["entropy"] = -p * (log_p + arrays["entropy"][..., None])
    if options.softcap is None:
        return slopes
    return {name: x * (1 - (chunk.logits / options.softcap) ** 2) for name, x in slopes.items()}


def _float16_scale(cotangents: Arrays) -> jax.Array:
    """A power of two, so that it rounds nothing."""
    largest = jnp.stack([jnp.abs(x).max(initial=0) for x in jax.lax.stop_gradient(cotangents).values()]).max()
    exponent = jnp.clip(_FLOAT16_EXPONENT - jnp.frexp(largest)[1], -100, 100)
    return jnp.ldexp(jnp.float32(1), exponent)

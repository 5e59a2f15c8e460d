"""The score function: how a product of query and key becomes a score, and which weights dropout keeps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_hopper.kernels.attention import mods
from jax_hopper.kernels.attention.lookups import look_up, per_head, per_position
from jax_hopper.kernels.common import elementary, intrinsics
from jax_hopper.kernels.common.strided import Strided, address, strided
from jax_hopper.spec.attention import params
from jax_hopper.spec.attention.params import Inputs, Options, lengths, unit

LOG2E = elementary.LOG2E
LN2 = tl.constexpr(math.log(2))
LEAST_SCALE = tl.constexpr(2.0**-120)  # Of a token, if it is to be the unit of a sum. Its inverse must be finite.


class Softcap(NamedTuple):
    bound: float
    inverse: float
    quick: tl.constexpr  # The GPU's own tanh is good enough for 16-bit inputs.


class Bias(NamedTuple):
    array: Any  # `Strided`, or None for a kernel that loads the bias by other means.
    last_query: int
    keys: int  # In units of its alignment.


class Dropout(NamedTuple):
    query_noise: Strided | None
    key_noise: Strided | None
    threshold: int  # Less 2**31, so that it fits int32.
    gain: float


class ScoreFunction(NamedTuple):
    unit_log2: float  # The unit times log2(e).
    fixed_scale: float | None
    traced_scale: Strided | None
    is_product: tl.constexpr  # The score is the product itself, and the scale is the unit.
    softcap: Softcap | None
    bias: Bias | None
    sinks: Strided | None  # As scores.
    dropout: Dropout | None
    query_scale: Strided | None  # Its columns are the heads.
    key_scale: Strided | None  # These two only if all of a head's tokens share one.
    value_scale: Strided | None
    mod: mods.Function | None
    is_batch_invariant: tl.constexpr


def bias_of(array: jax.Array | None, queries: int, keys: int, batch: tuple[int, ...]) -> Bias | None:
    if array is None:
        return None
    readable = array.dtype in (jnp.bfloat16, jnp.float16, jnp.float32)
    values = strided(array if readable else array.astype(jnp.float32), batch)
    return Bias(values, queries - 1, keys // values.alignment.value)


def _head_scale(scale: jax.Array | None, batch: tuple[int, ...]) -> Strided | None:
    return None if scale is None or params.is_by_token(scale) else per_head(scale.astype(jnp.float32), batch)


def function_of(options: Options, inputs: Inputs, batch: tuple[int, ...]) -> ScoreFunction:
    queries, keys = lengths(options, inputs)
    bias, softcap, dropout, sinks = bias_of(inputs.bias, queries, keys, batch), None, None, None
    if options.softcap is not None:
        quick = intrinsics.IS_AVAILABLE.value and inputs.query.dtype != jnp.float32
        softcap = Softcap(options.softcap, 1 / options.softcap, tl.constexpr(quick))
    query_noise = per_position(inputs.query_noise, queries, batch)
    key_noise = per_position(inputs.key_noise, keys, batch)
    if query_noise is not None and key_noise is not None:
        rate = options.dropout_rate
        dropout = Dropout(query_noise, key_noise, params.dropout_threshold(rate) - 2**31, params.dropout_gain(rate))
    if inputs.sinks is not None:
        sinks = per_head(inputs.sinks.astype(jnp.float32) / unit(options, inputs), batch)
    scale = None if inputs.scale is None else per_head(inputs.scale.astype(jnp.float32), batch)
    is_product = tl.constexpr(params.score_is_product(options, inputs))
    unit_log2, mod = unit(options, inputs) * LOG2E.value, mods.function_of(options.score_mod, inputs, batch)
    return ScoreFunction(
        *(unit_log2, options.fixed_scale, scale, is_product, softcap, bias, sinks, dropout),
        None if inputs.query_scale is None else strided(inputs.query_scale.astype(jnp.float32)[..., None, :, :], batch),
        *(_head_scale(inputs.key_scale, batch), _head_scale(inputs.value_scale, batch), mod),
        tl.constexpr(options.request.batch_invariant),
    )


@triton.jit
def scale_of(fn: ScoreFunction, batch: tl.tensor) -> tl.tensor:
    if fn.traced_scale is not None:
        scale = look_up(fn.traced_scale, batch)
    else:
        scale = fn.fixed_scale
    return scale


@triton.jit
def key_scale_of(fn: ScoreFunction, batch: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    scale = 1.0
    if fn.key_scale is not None:
        scale = look_up(fn.key_scale, batch, key_head)
    return scale


@triton.jit
def output_gain(fn: ScoreFunction, batch: tl.tensor, key_head: tl.tensor) -> tl.tensor:
    gain = 1.0
    if fn.dropout is not None:
        gain = fn.dropout.gain
    if fn.value_scale is not None:
        gain *= look_up(fn.value_scale, batch, key_head)
    return gain


@triton.jit
def load_bias(fn: ScoreFunction, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Apart from `apply`, so that the load can run beside the product."""
    values = 0.0
    if fn.bias is not None:
        pointers = address(fn.bias.array, batch, head, tl.minimum(queries, fn.bias.last_query), keys)
        if fn.bias.array.has_columns:
            values = tl.load(pointers, keys < fn.bias.keys * fn.bias.array.alignment, 0.0)
        else:
            values = tl.load(pointers)
    elif fn.mod is not None and fn.mod.term is not None:
        values = mods.term_of(fn.mod, mods.arguments(fn.mod, (batch, head, queries, keys)))
    return values


@triton.jit
def apply(fn: ScoreFunction, scale: tl.tensor, products: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scores with their bias, and their slope by the scaled product, which is a scalar if it is 1.

    Each is a single rounded operation, which no compiler can fuse with what follows in one kernel and not another.
    """
    slope = 1.0
    if fn.softcap is not None:
        products *= scale * fn.softcap.inverse
        products = intrinsics.quick_tanh(products) if fn.softcap.quick else elementary.tanh(products)
        slope = 1.0 - products * products
        if fn.bias is not None or fn.mod is not None:
            products = multiply_add(products, fn.softcap.bound, bias)
    elif not fn.is_product:
        products = multiply_add(products, scale, bias)
    return products, slope


@triton.jit
def with_mod(
    fn: ScoreFunction, scale: tl.tensor, products: tl.tensor, bias: tl.tensor, operands: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a kernel that reads the operands itself: the `modified` scores, and then the results of `apply`."""
    if fn.mod is not None and fn.mod.term is not None:
        bias = mods.term_of(fn.mod, operands)
    scores, slope = apply(fn, scale, products, bias)
    return mods.applied(fn.mod, operands, scores), scores, slope


@triton.jit
def modified(fn: ScoreFunction, place: tl.tuple, scores: tl.tensor) -> tl.tensor:
    """`place` is the batch, the head, the queries and the keys."""
    if fn.mod is not None:
        scores = mods.applied(fn.mod, mods.arguments(fn.mod, place), scores)
    return scores


@triton.jit
def through_mod(
    fn: ScoreFunction, place: tl.tuple, unmodified: tl.tensor, weights: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """`x` times the slope of any `score_mod`."""
    if fn.mod is not None:
        if fn.mod.slope is not None:
            x = mods.times_slope(fn.mod, mods.arguments(fn.mod, place), unmodified, weights, x)
    return x


@triton.jit
def weights(fn: ScoreFunction, scores: tl.tensor, offsets: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """From the forward pass's statistics. The bound matters if a huge product comes out higher than it did there."""
    return tl.exp2(tl.minimum((scores - shifts) * fn.unit_log2 - offsets, 0.0, tl.PropagateNan.ALL))


@triton.jit
def float16_powers(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Powers of two, over which numbers of that size lie at the top of float16's range; and their inverses."""
    exponents = tl.where(largest == 0, 127, (largest.to(tl.int32, bitcast=True) >> 23) - 14)
    exponents = tl.minimum(tl.maximum(exponents, 1), 240)
    return (exponents << 23).to(tl.float32, bitcast=True), (254 - exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def multiply_add(x: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    return tl.fma(x, tl.broadcast(x, tl.cast(factor, tl.float32))[1], tl.broadcast(x, tl.cast(term, tl.float32))[1])


@triton.jit
def dropped(fn: ScoreFunction, place: tl.tuple, weights: tl.tensor, dp: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout keeps, before its gain; and the gradients of those that it was given."""
    if fn.dropout is not None:
        kept = is_kept(fn.dropout, *place)
        weights, dp = tl.where(kept, weights, 0.0), tl.where(kept, dp * fn.dropout.gain, 0.0)
    return weights, dp


@triton.jit
def is_kept(dropout: Dropout, batch: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    words = look_up(dropout.query_noise, batch, head, queries) * look_up(dropout.key_noise, batch, 0, keys)
    return words >= tl.cast(dropout.threshold ^ -(2**31), tl.uint32)

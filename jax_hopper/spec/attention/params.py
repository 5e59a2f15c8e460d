"""What every implementation of attention is given, once the public arguments have been checked."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.spec.precision import wide_type
from jax_hopper.spec.request import Request
from jax_hopper.spec.scalar.program import Program

QKV = ("query", "key", "value")


class Derivative(NamedTuple):
    """Of a `score_mod` by one argument. That by a table is by one entry, whose index a second program gives."""

    slope: Program
    entry: Program | None


class Mod(NamedTuple):
    """What is left of a `score_mod` or a `mask_mod` to compute for each pair, from any score and then the operands."""

    operands: tuple[str, ...]
    value: Callable[..., jax.Array]  # A `Program`, unless there is a refusal.
    derivatives: tuple[Derivative | None, ...] = ()
    refusal: str | None = None  # Why no kernel takes it.
    reads_query: bool = True
    positions: tuple[str, ...] = ()  # The operands that go up by one from each position to the next.
    is_additive: bool = False  # It has an `addend`, and no derivative reads the score, as a custom one may.

    @property
    def slope(self) -> Program | None:
        """By the score, unless that is 1."""
        by_score = next(iter(self.derivatives), None)
        return None if by_score is None or by_score.slope.is_constant(1) else by_score.slope


@dataclasses.dataclass(frozen=True)
class Options:
    """All that is known while tracing."""

    # Query i sees key j only if -window_left <= j - i <= window_right. None leaves that side open.
    window_left: int | None
    window_right: int | None
    fixed_scale: float | None  # None if the scale is among the inputs.
    softcap: float | None
    dropout_rate: float
    precision: Any
    reproducible: bool
    request: Request
    # These keys are only some of a softmax's. The backward pass is then given the results over all of them.
    is_part: bool = False
    page_size: int | None = None
    # For a latent cache. The value is the key, and only so many of the output's columns need be right.
    value_size: int | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    with_max_logits: bool = False

    @property
    def mods(self) -> dict[str, Mod]:
        return {name: mod for name, mod in (("score_mod", self.score_mod), ("mask_mod", self.mask_mod)) if mod}

    @property
    def operand_derivatives(self) -> dict[str, Derivative]:
        """Of the `score_mod`, by each operand that is a float."""
        pairs = zip(self.score_mod.operands, self.score_mod.derivatives[1:], strict=True) if self.score_mod else ()
        return {name: derivative for name, derivative in pairs if derivative}

    @property
    def refusal(self) -> str | None:
        return next((mod.refusal for mod in self.mods.values() if mod.refusal), None)


class Inputs(NamedTuple):
    """The arrays. All have the same number of batch axes, then those of `axes_of`. Axes of size 1 broadcast."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None = None
    sinks: jax.Array | None = None
    scale: jax.Array | None = None
    mask: jax.Array | None = None
    key_start: jax.Array | None = None
    key_stop: jax.Array | None = None
    query_length: jax.Array | None = None
    key_length: jax.Array | None = None
    query_segments: jax.Array | None = None
    key_segments: jax.Array | None = None
    # Odd random words. A pair's word is their product, so that every implementation drops the same.
    query_noise: jax.Array | None = None
    key_noise: jax.Array | None = None
    # For a paged cache, whose key and value hold the slots of all pages in a row.
    page_table: jax.Array | None = None
    # For arrays of 8 bits: what multiplies each row. The query has 8 bits only if all three are float8_e4m3fn.
    query_scale: jax.Array | None = None
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None
    # For chunks of a ragged batch: the array that `query` was gathered from, and each query's row in it, or -1. A
    # chunk's rows are adjacent, so a kernel may read them in place. A query with no row may give anything.
    ragged_query: jax.Array | None = None
    ragged_rows: jax.Array | None = None
    mod_operands: Mapping[str, jax.Array] | None = None

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Inputs":
        """Undoes `given`."""
        operands = {name: x for name, x in arrays.items() if name not in AXES}
        return cls(**{name: x for name, x in arrays.items() if name in AXES}, mod_operands=operands or None)

    def given(self) -> dict[str, jax.Array]:
        arrays = {name: getattr(self, name) for name in AXES} | dict(self.mod_operands or {})
        return {name: array for name, array in arrays.items() if array is not None}

    def updated(self, arrays: Mapping[str, jax.Array]) -> "Inputs":
        return Inputs.of({**self.given(), **arrays})

    def dequantized(self, names: Sequence[str] = QKV) -> "Inputs":
        """With those arrays' true values, in `dtype`."""
        arrays: dict[str, Any] = {}
        for name in names:
            array, scale = getattr(self, name), getattr(self, f"{name}_scale")
            arrays |= {name: true_values(array, scale, self.dtype), f"{name}_scale": None}
        if "query" in names and self.query.dtype != self.dtype:
            arrays["ragged_query"] = None
        return self._replace(**arrays)

    @property
    def dtype(self) -> Any:
        """Of the output."""
        return computed_type(self.query)

    @property
    def batch(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: x.ndim - len(axes_of(name))] for name, x in self.given().items()))


AXES = {
    "query": ("queries", "heads", "size"),
    "key": ("keys", "heads", "size"),
    "value": ("keys", "heads", "value_size"),
    "bias": ("heads", "queries", "keys"),
    "sinks": ("heads",),
    "scale": (),
    "mask": ("heads", "queries", "keys"),
    "key_start": ("queries",),
    "key_stop": ("queries",),
    "query_length": (),
    "key_length": (),
    "query_segments": ("queries",),
    "key_segments": ("keys",),
    "query_noise": ("heads", "queries"),
    "key_noise": ("keys",),
    "page_table": ("pages",),
    "query_scale": ("queries", "heads"),
    "key_scale": ("keys", "heads"),
    "value_scale": ("keys", "heads"),
    "ragged_query": ("tokens", "heads", "size"),
    "ragged_rows": ("queries",),
}
# Of `Outputs` and `Cotangents`.
RESULT_AXES = {
    **dict.fromkeys(("output", "output_grad", "remainder"), ("queries", "heads", "value_size")),
    **dict.fromkeys(("residual", "residual_grad"), ("queries", "heads")),
    **dict.fromkeys(("log_sums", "shifts", "max_logits"), ("heads", "queries")),
}
DIFFERENTIABLE = (*QKV, "bias", "sinks", "scale")
# Only a scale between these may join the exponent's factor.
LEAST_UNIT, MOST_UNIT = 1e-20, 1e20
MOST_SHORT_KEYS = 128


def operand_name(mod: str, number: int, axis: str) -> str:
    """An operand of a `Mod` is [*batch, N, axis], where that is "queries", "keys" or a table's "entries"."""
    return f"{mod} {number} {axis}"


def axes_of(name: str) -> tuple[str, ...]:
    """Of an input or a result."""
    return ("heads", name.split()[-1]) if " " in name else AXES[name] if name in AXES else RESULT_AXES[name]


def is_differentiable(name: str, array: jax.Array) -> bool:
    return name in DIFFERENTIABLE or (name.startswith("score_mod") and jnp.issubdtype(array.dtype, jnp.floating))


def computed_type(query: jax.Array) -> Any:
    return query.dtype if query.dtype.itemsize > 1 else jnp.dtype(jnp.bfloat16)


def true_values(array: jax.Array, scale: jax.Array | None, dtype: Any) -> jax.Array:
    if scale is None:
        return array.astype(dtype)
    return (array.astype(wide_type(dtype)) * scale.astype(wide_type(dtype))[..., None]).astype(dtype)


def is_by_token(scale: jax.Array | None) -> bool:
    return scale is not None and scale.shape[-2] != 1


def token_scales(inputs: Inputs) -> dict[str, jax.Array]:
    """Those of the keys and of the values that differ between tokens."""
    return {name: x for name, x in inputs.given().items() if name in ("key_scale", "value_scale") and is_by_token(x)}


def lengths(options: Options, inputs: Inputs) -> tuple[int, int]:
    """How many queries and keys a sequence has room for."""
    if inputs.page_table is None or options.page_size is None:
        return inputs.query.shape[-3], inputs.key.shape[-3]
    return inputs.query.shape[-3], inputs.page_table.shape[-1] * options.page_size


def is_decoding(queries: int, keys: int) -> bool:
    return queries <= 16 and queries < keys


def is_short(inputs: Inputs) -> bool:
    """Whether one tile can hold all the keys. It holds more of them for a key head with few queries."""
    (queries, heads), (keys, key_heads) = (x.shape[-3:-1] for x in inputs[:2])
    return keys <= (MOST_SHORT_KEYS if queries <= 32 and heads == key_heads else 64)


def dropout_threshold(rate: float) -> int:
    """Pairs whose word is below it are dropped."""
    return min(round(rate * 2**32), 2**32 - 1)


def dropout_gain(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def score_is_product(options: Options, inputs: Inputs) -> bool:
    is_bare = options.softcap is None and inputs.bias is None and options.score_mod is None
    return is_bare and LEAST_UNIT < (options.fixed_scale or 0) < MOST_UNIT


def has_bias_rows(inputs: Inputs) -> bool:
    return inputs.bias is not None and inputs.bias.shape[-2] > 1


def unit(options: Options, inputs: Inputs) -> float:
    """Kernels keep scores divided by this, and fold it into the exponent. It is not always the softmax scale."""
    if options.fixed_scale is not None and score_is_product(options, inputs):
        return options.fixed_scale
    return (options.softcap or 1.0) if inputs.bias is None and options.score_mod is None else 1.0


def has_remainder(inputs: Inputs) -> bool:
    """Whether the backward pass needs more of the output than its dtype holds.

    It takes each query's `delta` from the output, and the query's gradient multiplies any error in that by whatever
    the keys have in common. So a forward pass that is differentiated also gives what is left of the weighted mean of
    the values once the output is taken away. That mean divides by the sum of the very weights that were multiplied,
    rounding and all, which keeps what the values have in common exact.
    """
    return inputs.dtype.itemsize == 2


# Float16 lacks the range.
REMAINDER_TYPE = jnp.bfloat16


def split(mean: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The output and its remainder. XLA would drop a cast to `dtype` and back."""
    info = jnp.finfo(dtype)
    output = jax.lax.reduce_precision(mean, info.nexp, info.nmant)
    if dtype == jnp.float16:
        # That flushes subnormal numbers, which are not small in float16.
        step = float(info.smallest_subnormal)
        output = jnp.where(jnp.abs(mean) < float(info.smallest_normal), jnp.round(mean / step) * step, output)
    return output.astype(dtype), (mean - output).astype(REMAINDER_TYPE)


class Outputs(NamedTuple):
    output: jax.Array
    residual: jax.Array
    # `log_sums` is not the LSE, which is `log_sums + shifts * unit`. Two parts, each [*batch, N, T], suit huge scores.
    log_sums: jax.Array
    shifts: jax.Array
    remainder: jax.Array | None = None
    max_logits: jax.Array | None = None  # Each query's largest visible score, [*batch, N, T].

    def given(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}


class Saved(NamedTuple):
    """What the backward pass keeps of the outputs."""

    output: jax.Array
    log_sums: jax.Array
    shifts: jax.Array
    remainder: jax.Array | None = None

    def parts(self) -> tuple[jax.Array, ...]:
        """The output, and any remainder."""
        return (self.output,) if self.remainder is None else (self.output, self.remainder)

    def mean(self) -> jax.Array:
        """The output, as exactly as it is known."""
        wide = self.output.astype(self.log_sums.dtype)
        return wide if self.remainder is None else wide + self.remainder.astype(wide.dtype)


def with_nan_where(inputs: Inputs, is_invalid: jax.Array) -> Inputs:
    """Makes every result NaN for some sequences and heads, [*batch, N].

    A sink of NaN spoils a whole softmax. It costs no pass over the results, and layers can share it.
    """
    sinks = jnp.full((1,) * is_invalid.ndim, -jnp.inf, jnp.float32) if inputs.sinks is None else inputs.sinks
    return inputs._replace(sinks=jnp.where(is_invalid, jnp.nan, sinks))


def may_be_negative(mask: jax.Array | None) -> bool:
    return mask is not None and mask.dtype != bool and not jnp.issubdtype(mask.dtype, jnp.unsignedinteger)


def with_mask_checked(inputs: Inputs) -> Inputs:
    """A mask with a negative entry was meant as a bias. Too late to raise, it gives NaN."""
    if inputs.mask is None or not may_be_negative(inputs.mask):
        return inputs
    return with_nan_where(inputs, ~(inputs.mask >= 0).all((-2, -1)))


class Cotangents(NamedTuple):
    output_grad: jax.Array
    residual_grad: jax.Array | None


# The type of each result that is asked for. A gradient that has size 1 along an axis is summed over it.
type Wanted = Mapping[str, jax.ShapeDtypeStruct]
# If this is wanted too, the query's gradient is not yet: a later call, for other keys, goes on adding to it.
DQ_ACCUM = "dq_accum"


class ForwardSpec(NamedTuple):
    options: Options
    inputs: Inputs
    wanted: Wanted  # Some of `Outputs`.

    @property
    def with_remainder(self) -> bool:
        return "remainder" in self.wanted


class BackwardSpec(NamedTuple):
    options: Options
    inputs: Inputs
    saved: Saved
    cotangents: Cotangents
    dq_accum: jax.Array | None  # From earlier calls, for other keys.
    wanted: Wanted  # By the names of the inputs. Those of query, key and value have the whole batch.

    @property
    def batch(self) -> tuple[int, ...]:
        """Not that of the inputs, since `vmap` may have mapped the cotangents alone."""
        return self.wanted["key"].shape[:-3]

    @property
    def group_size(self) -> int:
        return self.inputs.query.shape[-2] // self.wanted["key"].shape[-2]

    @property
    def accumulates(self) -> bool:
        return self.dq_accum is not None or DQ_ACCUM in self.wanted


TANGENT_RESULTS = ("output_tangent", "residual_tangent")


class TangentSpec(NamedTuple):
    options: Options
    inputs: Inputs
    saved: Saved
    tangents: Mapping[str, jax.Array]  # By the names of the inputs, and at least for the query or the key.
    wanted: Wanted  # The `TANGENT_RESULTS`.

    @property
    def batch(self) -> tuple[int, ...]:
        """Not that of the inputs, since `vmap` may have mapped the tangents alone."""
        return self.wanted["output_tangent"].shape[:-3]

    def with_tangent(self, name: str) -> tuple[jax.Array, ...]:
        """An input, and its tangent unless that is zero."""
        return tuple(arrays[name] for arrays in (self.inputs.given(), self.tangents) if name in arrays)


type Spec = ForwardSpec | BackwardSpec | TangentSpec


def is_inference(spec: Spec) -> bool:
    """Whether it is a forward pass whose statistics are not kept. No other pass must then make the very same scores."""
    return isinstance(spec, ForwardSpec) and "log_sums" not in spec.wanted


def saved_types(inputs: Inputs, with_remainder: bool) -> dict[str, jax.ShapeDtypeStruct]:
    batch, (length, heads, _), dtype = inputs.batch, inputs.query.shape[-3:], inputs.dtype
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), wide_type(dtype))
    output = jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), dtype)
    remainder = {"remainder": output.update(dtype=REMAINDER_TYPE)} if with_remainder else {}
    return {"log_sums": per_query, "shifts": per_query, "output": output, **remainder}

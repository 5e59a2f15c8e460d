"""What every implementation of a matrix product is given, and what it is to make of the sums."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.spec.blocks import NARROW_TYPES, dequantized
from jax_hopper.spec.matmul.pullback import Pullback
from jax_hopper.spec.matmul.softmax import Softmax
from jax_hopper.spec.scalar.function import ScalarFunction

# A name is applied to the pre-activation, and `lhs @ up` multiplies that. A function takes both, and gives the result.
type Activation = str | ScalarFunction

ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}
HALF_TYPES = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))
FLOAT8_TYPES = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
WRITTEN_TYPES = (*HALF_TYPES, jnp.dtype(jnp.float32))


class Inputs(NamedTuple):
    """The result is `activation(lhs_scale * (lhs @ rhs) * rhs_scale + bias) * (lhs @ up)`."""

    lhs: jax.Array
    rhs: jax.Array
    up: jax.Array | None = None
    lhs_scale: jax.Array | None = None
    rhs_scale: jax.Array | None = None
    bias: jax.Array | None = None
    group_sizes: jax.Array | None = None
    # For blocks of `rhs`, as in `spec/blocks.py`. Its true values are `(rhs - zero_points) * block_scales`.
    block_scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    lhs_block_scales: jax.Array | None = None  # Only where both are float8, with no zero points.

    @property
    def is_quantized(self) -> bool:
        """Whether it has blocks, or `rhs` has yet to be widened to the dtype of `lhs`. There is then no `up`."""
        is_narrow = self.lhs.dtype in HALF_TYPES and self.rhs.dtype in NARROW_TYPES and self.up is None
        return is_narrow or bool(self.blocks())

    def dequantized(self) -> "Inputs":
        if not self.is_quantized:
            return self
        lhs = (
            dequantized(self.lhs, self.lhs_block_scales, None, jnp.bfloat16)
            if self.lhs.dtype in FLOAT8_TYPES
            else self.lhs
        )
        rhs = dequantized(self.rhs, self.block_scales, self.zero_points, lhs.dtype)
        return self._replace(lhs=lhs, rhs=rhs, block_scales=None, zero_points=None, lhs_block_scales=None)

    def bare(self) -> "Inputs":
        """Those of `lhs @ rhs` alone."""
        return self._replace(up=None, lhs_scale=None, rhs_scale=None, bias=None)

    def blocks(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self.given().items() if name in BLOCKS}

    def given(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}

    def operands(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self.given().items() if name in ("lhs", "rhs", "up")}


# The inputs that meet the sums element by element.
EPILOGUE_OPERANDS = ("lhs_scale", "rhs_scale", "bias")
RHS_BLOCKS = ("block_scales", "zero_points")
# With the operand whose blocks they are for.
BLOCKS = {**dict.fromkeys(RHS_BLOCKS, "rhs"), "lhs_block_scales": "lhs"}
# What the activation is given.
SUMS = ("preactivation", "up_sums")
_RESULTS = ("result", *SUMS)


class Indices(NamedTuple):
    """For a ragged product with no batch: where each of its ragged rows lies in an array that has them in no order."""

    lhs: jax.Array | None = None
    rhs: jax.Array | None = None
    result: jax.Array | None = None  # A permutation, for the results that are `scattered`.


@dataclasses.dataclass(frozen=True)
class MatmulSpec:
    """Each array is [*batch, groups, rows, columns], but for `group_sizes`, which is [*batch, groups].

    Batch axes of size 1 are broadcast, as is any axis of an epilogue operand. Only ragged products have several groups.
    Ragged rows with no batch may have a bias for each group, which holds that of `up` too, after the gate's.
    """

    inputs: Inputs
    shape: tuple[int, ...]  # Of the result.
    dtype: Any  # One of `WRITTEN_TYPES`.
    precision: Any
    lhs_transposed: bool = False
    rhs_transposed: bool = False
    # Groups divide the rows, each with an `rhs` of its own, or K, each with a result of its own.
    ragged: Literal["rows", "k"] | None = None
    activation: Activation | None = None
    # Whether to write what the gradient needs: the pre-activation, and `lhs @ up`.
    saves_preactivation: bool = False
    indices: Indices = dataclasses.field(default_factory=Indices)
    is_packed: bool = False  # `rhs` holds `up` too, in the second half of its columns.
    # If the operands are to be quantised first, whether each is a weight. See `float8.py`.
    float8: tuple[bool, bool] | None = None
    # The layers ask for at most one of the rest.
    second: tuple[jax.Array, jax.Array] | None = None  # Like `lhs` and `rhs`. Their product is added.
    addend: jax.Array | None = None  # Like the result, which may overwrite it.
    softmax: Softmax | None = None
    pullback: Pullback | None = None

    def dequantized(self) -> "MatmulSpec":
        return dataclasses.replace(self, inputs=self.inputs.dequantized())

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[:-3]

    @property
    def k(self) -> int:
        if self.lhs_transposed and self.indices.lhs is not None:
            return len(self.indices.lhs)
        return self.inputs.lhs.shape[-2 if self.lhs_transposed else -1]

    @property
    def is_gated(self) -> bool:
        return self.inputs.up is not None or self.is_packed

    @property
    def written(self) -> tuple[str, ...]:
        return written(self.is_gated, self.saves_preactivation)

    @property
    def scattered(self) -> tuple[str, ...]:
        """What is kept for the gradient, or else the result."""
        return () if self.indices.result is None else self.written[self.saves_preactivation :]

    @property
    def unwritten(self) -> dict[str, Any]:
        return dict.fromkeys(_RESULTS[len(self.written) :])

    @property
    def can_split_k(self) -> bool:
        """Among CTAs."""
        return not self.is_gated and all(x is None for x in (self.ragged, self.addend, self.softmax))


def has_epilogue(inputs: Inputs, activation: Activation | None) -> bool:
    return activation is not None or any(name in EPILOGUE_OPERANDS for name in inputs.given())


def written(is_gated: bool, saves_preactivation: bool) -> tuple[str, ...]:
    return _RESULTS[: 1 + saves_preactivation * (1 + is_gated)]


def finish(inputs: Inputs, activation: Activation | None, sums: jax.Array, up_sums: Any = None) -> dict[str, jax.Array]:
    """The epilogue in plain JAX, in the type of the sums. The operands must broadcast against them."""
    for scale in (inputs.lhs_scale, inputs.rhs_scale):
        if scale is not None:
            sums *= scale.astype(sums.dtype)
    if inputs.bias is not None:
        sums += inputs.bias.astype(sums.dtype)
    return {"result": activate(activation, sums, up_sums), "preactivation": sums, "up_sums": up_sums}


def activate(activation: Activation | None, preactivation: jax.Array, up_sums: jax.Array | None = None) -> jax.Array:
    if isinstance(activation, ScalarFunction):
        return activation(*(x for x in (preactivation, up_sums) if x is not None))
    activated = preactivation if activation is None else ACTIVATIONS[activation](preactivation)
    return activated if up_sums is None else activated * up_sums


def group_bounds(sizes: jax.Array, length: int | jax.Array) -> jax.Array:
    """Zero, then where each group stops. Whatever the sizes, these never fall and never pass `length`."""
    sizes = jnp.pad(jnp.clip(sizes, 0, length), [(0, 0)] * (sizes.ndim - 1) + [(1, 0)])
    stops = jnp.minimum(jnp.cumsum(sizes, -1, jnp.uint32), jnp.asarray(length, jnp.uint32))
    if not isinstance(length, int) or length * sizes.shape[-1] >= 2**32:
        # The sum passes `length` before it can wrap, and the maximum remembers that.
        stops = jax.lax.cummax(stops, sizes.ndim - 1)
    return stops.astype(jnp.int32)


def group_tiles(starts: jax.Array, stops: jax.Array, rows: int, count: int, *facts: jax.Array) -> list[jax.Array]:
    """Cuts each group into tiles of `rows`. For each of `count` tiles: its first row, and its group's stop and `facts`.

    The tiles that are left over have zeros.
    """
    own_tiles = (stops - starts + rows - 1) // rows
    # Of each tile within each group. A tile lies in one group at most.
    ranks = jnp.arange(count, dtype=jnp.int32)[:, None] - (jnp.cumsum(own_tiles, -1) - own_tiles)[..., None, :]
    inside = (ranks >= 0) & (ranks < own_tiles[..., None, :])
    facts = (starts[..., None, :] + ranks * rows, stops[..., None, :], *facts)
    return [jnp.sum(jnp.where(inside, fact, 0), -1, jnp.int32) for fact in facts]

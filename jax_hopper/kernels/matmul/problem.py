"""What every implementation of a matrix product is given, and what it is to make of the sums."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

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
    """The result is `activation(left_scale * (left @ right) * right_scale + bias) * (left @ up)`."""

    left: jax.Array
    right: jax.Array
    up: jax.Array | None = None
    left_scale: jax.Array | None = None
    right_scale: jax.Array | None = None
    bias: jax.Array | None = None
    group_sizes: jax.Array | None = None

    def given(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self._asdict().items() if array is not None}

    def operands(self) -> dict[str, jax.Array]:
        return {name: array for name, array in self.given().items() if name in ("left", "right", "up")}


# The inputs that meet the sums element by element.
TERMS = ("left_scale", "right_scale", "bias")
_RESULTS = ("result", "argument", "up_sums")


@dataclasses.dataclass(frozen=True)
class Problem:
    """Each array is [*batch, groups, rows, columns], but for `group_sizes`, which is [*batch, groups].

    Batch axes of size 1 are broadcast, as are any axes of the terms. Only ragged products have more than one group.
    """

    inputs: Inputs
    shape: tuple[int, ...]  # Of the result.
    dtype: Any  # One of `WRITTEN_TYPES`.
    precision: Any
    left_transposed: bool = False
    right_transposed: bool = False
    # Groups divide the rows, each with a right matrix of its own, or the depth, each with a result of its own.
    ragged: Literal["rows", "depth"] | None = None
    activation: str | None = None
    # Whether to write what the gradient needs: the activation's argument, and `left @ up`.
    keeps: bool = False

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[:-3]

    @property
    def depth(self) -> int:
        return self.inputs.left.shape[-2 if self.left_transposed else -1]

    @property
    def written(self) -> tuple[str, ...]:
        return written(self.inputs, self.keeps)

    @property
    def unwritten(self) -> dict[str, Any]:
        return dict.fromkeys(_RESULTS[len(self.written) :])

    @property
    def can_be_split(self) -> bool:
        """Along the depth, among blocks."""
        return self.inputs.up is None and self.ragged is None


def written(inputs: Inputs, keeps: bool) -> tuple[str, ...]:
    return _RESULTS[: 1 + keeps * (1 + (inputs.up is not None))]


def finish(inputs: Inputs, activation: str | None, sums: jax.Array, up_sums: Any = None) -> dict[str, jax.Array]:
    """The epilogue in plain JAX, in the type of the sums. The terms must broadcast against them."""
    for scale in (inputs.left_scale, inputs.right_scale):
        if scale is not None:
            sums *= scale.astype(sums.dtype)
    if inputs.bias is not None:
        sums += inputs.bias.astype(sums.dtype)
    return {"result": activate(activation, sums, up_sums), "argument": sums, "up_sums": up_sums}


def activate(activation: str | None, argument: jax.Array, up_sums: jax.Array | None = None) -> jax.Array:
    activated = argument if activation is None else ACTIVATIONS[activation](argument)
    return activated if up_sums is None else activated * up_sums


def group_bounds(sizes: jax.Array, length: int | jax.Array) -> jax.Array:
    """Zero, then where each group stops. Whatever the sizes, these never fall and never pass `length`."""
    sizes = jnp.pad(jnp.clip(sizes, 0, length), [(0, 0)] * (sizes.ndim - 1) + [(1, 0)])
    # The sum passes `length` before it can wrap, and the maximum remembers that.
    stops = jnp.minimum(jnp.cumsum(sizes, -1, jnp.uint32), jnp.asarray(length, jnp.uint32))
    return jax.lax.cummax(stops, sizes.ndim - 1).astype(jnp.int32)

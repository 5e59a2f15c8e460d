"""The public type for a quantised array."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_hopper.ops import checks
from jax_hopper.spec import blocks

_LEAVES = ("values", "scales", "zero_points")


class Parts(NamedTuple):
    """Checked arrays, whose blocks are as in `spec/blocks.py`. A plain array has its values alone."""

    values: jax.Array
    block_scales: jax.Array | None = None
    zero_points: jax.Array | None = None


class _BlockShape(tuple[int, ...]):
    """It remembers what is left for the last of several blocks, by which a shard that cuts across them is known."""

    remainders: tuple[int, ...] = ()


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array whose true values are `(values - zero_points) * scales`, with one scale for each block.

    Attributes:
        values: Of dtype `float8_e4m3fn`, `float8_e5m2`, `int8`, `int4`, `uint4` or `float4_e2m1fn`.
        scales: A scalar, or of the rank of `values`, with an entry for each block.
        zero_points: Likewise, or None.
        block_shape: The size of a block along the last axes. It is needed only if the blocks at an edge are partial.
    """

    values: Any
    scales: Any
    zero_points: Any = None
    block_shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        given = _BlockShape(() if self.block_shape is None else checked_block_shape(self.block_shape))
        object.__setattr__(self, "block_shape", given or None)
        # A tree of shardings has no shapes to check.
        if hasattr(self.values, "dtype"):
            narrow_dtype("values", self.values.dtype)
            last = zip(reversed(self.shape), reversed(given), strict=False)
            given.remainders = tuple(size % own * (size > own) for size, own in last)
            for name in _LEAVES[1:]:
                self._block(name, getattr(getattr(self, name), "shape", ()))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The true values, which are computed in float32 or float64 and then rounded."""
        return blocks.dequantized(*self.parts(), dtype)

    def parts(self) -> Parts:
        values = checks.array("values", self.values, jnp.number, "numbers")
        narrow_dtype("values", values.dtype)
        given = self.block_shape or ()
        last = zip(reversed(self.shape), reversed(given), getattr(given, "remainders", ()), strict=False)
        if any(remainder not in (0, size % own) for size, own, remainder in last):
            raise ValueError(
                f"values of shape {self.shape} were cut from ones whose last block of {given} is partial, so their "
                "scales may no longer line up. Shards inside shard_map must hold whole blocks."
            )
        zero_points = None if self.zero_points is None else self._in_whole_blocks("zero_points")
        return Parts(values, self._in_whole_blocks("scales"), zero_points)

    def _in_whole_blocks(self, name: str) -> jax.Array:
        """Where an edge's blocks are partial, all are cut into ones that divide the axis."""
        entries = checks.array(name, getattr(self, name), (jnp.floating, jnp.integer), "real numbers")
        if name == "scales" and entries.ndim and not jnp.issubdtype(entries.dtype, jnp.floating):
            raise TypeError(f"scales must be floats, got {entries.dtype}. Bitcast exponents to float8_e8m0fnu.")
        block = self._block(name, entries.shape)
        entries = entries.reshape(entries.shape or (1,) * len(block))
        for axis, (size, own) in enumerate(zip(self.shape, block, strict=True)):
            if size % own and size > own:
                entries = blocks.keeping_sharding(functools.partial(blocks.cut_evenly, axis, size, own), entries)
        return entries

    def _block(self, name: str, counts: tuple[int, ...]) -> tuple[int, ...]:
        shape, given = self.shape, tuple(self.block_shape or ())
        # A `scan` or a `vmap` may have taken leading axes away.
        while len(given) > len(shape) and given[0] == 1:
            given = given[1:]
        if not counts:
            return tuple(max(size, 1) for size in shape)
        if len(counts) == len(shape) >= len(given):
            even = [max(size // max(count, 1), 1) for size, count in zip(shape, counts, strict=True)]
            block, leading = (*even[: len(shape) - len(given)], *given), len(shape) - len(given)
            fits = (
                count * own == size or (size, count) == (0, 1) if axis < leading else count == -(-size // own)
                for axis, (size, count, own) in enumerate(zip(shape, counts, block, strict=True))
            )
            if all(fits):
                return block
        rule = f"an entry for each block of {given}" if given else "sizes that divide theirs, or else a block_shape"
        raise ValueError(
            f"{name} of shape {counts} do not fit values of shape {shape}. "
            f"They must be a scalar, or have the rank of the values and {rule}."
        )

    def tree_flatten_with_keys(self) -> Any:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES], self.block_shape

    @classmethod
    def tree_unflatten(cls, block_shape: Any, leaves: Any) -> "Quantized":
        """It checks nothing, since JAX puts any objects in a tree."""
        quantized = object.__new__(cls)
        vars(quantized).update(zip(_LEAVES, leaves, strict=True), block_shape=block_shape)
        return quantized


def _to_bytes(block_shape: _BlockShape | None) -> bytes:
    return json.dumps(block_shape and [block_shape, block_shape.remainders]).encode()


def _from_bytes(stored: bytes) -> _BlockShape | None:
    if (fields := json.loads(stored)) is None:
        return None
    block_shape = _BlockShape(fields[0])
    block_shape.remainders = tuple(fields[1])
    return block_shape


jax.export.register_pytree_node_serialization(
    Quantized, serialized_name="jax_hopper.Quantized", serialize_auxdata=_to_bytes, deserialize_auxdata=_from_bytes
)


def checked_block_shape(given: Any) -> tuple[int, ...]:
    if not isinstance(given, tuple | list):
        raise TypeError(f"block_shape must be a tuple of sizes, such as (128, 1), got {given!r}.")
    sizes = tuple(checks.whole_number("Each size in block_shape", size) for size in given)
    if min(sizes, default=1) < 1:
        raise ValueError(f"block_shape must have positive sizes, got {sizes}.")
    return sizes


def narrow_dtype(name: str, given: Any) -> Any:
    if (dtype := jnp.dtype(given)) not in blocks.NARROW_TYPES:
        raise TypeError(f"{name} must be one of {', '.join(map(str, blocks.NARROW_TYPES))}, got {dtype}.")
    return dtype

"""Makes the heads of a GQA group into further queries of one head, so that few queries still fill a tile.

The kernel knows nothing of it. Row `member * T + position` of a key head is that query of that member of its group.
"""

import jax
import jax.numpy as jnp

from jax_hopper.spec.attention import query_blocks
from jax_hopper.spec.attention.params import Inputs, Options, axes_of


def group_size(inputs: Inputs) -> int:
    return inputs.query.shape[-2] // max(inputs.key.shape[-2], inputs.value.shape[-2])


def packed(options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
    """Of a call without sinks."""
    options, inputs = query_blocks.without_positions(options, inputs)
    by_query = {name: x for name, x in inputs.given().items() if "queries" in axes_of(name)}
    return options, inputs.updated({name: _packed(inputs, axes_of(name), x) for name, x in by_query.items()})


def unpacked(inputs: Inputs, name: str, result: jax.Array) -> jax.Array:
    """`inputs` are as they were before packing."""
    places = [axes_of(name).index(axis) - len(axes_of(name)) for axis in ("heads", "queries")]
    rows, (length, heads) = jnp.moveaxis(result, places, (-2, -1)), inputs.query.shape[-3:-1]
    return jnp.moveaxis(rows.reshape(*rows.shape[:-2], heads, length), (-2, -1), places)


def _packed(inputs: Inputs, axes: tuple[str, ...], array: jax.Array) -> jax.Array:
    if "heads" not in axes:
        return _packed(inputs, ("heads", *axes), array[..., None, :])[..., 0, :]
    places, group = [axes.index(axis) - len(axes) for axis in ("heads", "queries")], group_size(inputs)
    *others, heads, length = (moved := jnp.moveaxis(array, places, (-2, -1))).shape
    if heads == length == 1:
        return array
    grouped = moved.reshape(*others, max(heads // group, 1), -1, length)
    rows = jnp.broadcast_to(grouped, (*grouped.shape[:-2], group, inputs.query.shape[-3]))
    return jnp.moveaxis(jax.lax.collapse(rows, rows.ndim - 2), (-2, -1), places)

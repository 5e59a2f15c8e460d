"""Attention over a paged cache, for a batch whose sequences all have room for the same number of queries."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.attention import arguments, fused, mods, scaled, window
from jax_hopper.ops.attention.scaled import Scaled
from jax_hopper.ops.attention.sizes import Sizes
from jax_hopper.ops.paged.arguments import value_size
from jax_hopper.spec import precision
from jax_hopper.spec.attention import xla
from jax_hopper.spec.attention.params import Inputs, Options, computed_type, lengths, with_nan_where


class Batch(NamedTuple):
    query: Scaled
    key_pages: Scaled
    value_pages: Scaled
    page_table: jax.Array
    lengths: jax.Array
    query_offset: jax.Array
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    ragged_query: jax.Array | None = None
    ragged_rows: jax.Array | None = None


def checked(function: str, given: SimpleNamespace, batch: Batch) -> tuple[Options, Inputs]:
    """`given` has the options of `paged_attention`."""
    query, key, value, table = batch[:4]
    (count, queries, heads, size), page_size = query.values.shape, key.values.shape[1]
    dtype = computed_type(query.values)
    sizes = Sizes((count,), heads, queries, table.shape[1] * page_size, size)
    is_invariant = checks.flag("batch_invariant", given.batch_invariant)
    fields = {
        "request": dispatch.request(function, given.implementation, is_invariant),
        **scaled.fields(query=query, key=_in_a_row(key), value=_in_a_row(value)),
        **{"page_table": table, "page_size": page_size, "key_length": batch.lengths},
        **{"ragged_query": batch.ragged_query, "ragged_rows": batch.ragged_rows},
        "value_size": value_size(given.value_size, key.values),
        **window.fields(sizes, None, given.is_causal, given.local_window_size, batch.query_offset, None),
        **arguments.scores(sizes, dtype, given.scale, given.softcap, None, given.sinks),
        **{"precision": precision.settled(None, dtype), "dropout_rate": 0.0, "reproducible": False},
    }
    fields |= mods.fields(sizes, fields, None, batch.query_offset, score_mod=batch.score_mod, mask_mod=batch.mask_mod)
    return arguments.separated(fields)


def _in_a_row(pages: Scaled) -> Scaled:
    """The slots of all pages, for the whole batch."""
    values, scale = pages
    if scale is not None and scale.shape[:2] != (1, 1):
        scale = jnp.broadcast_to(scale, values.shape[:2] + scale.shape[2:])
    return jax.tree.map(lambda x: x.reshape(1, len(x) * x.shape[1], *x.shape[2:]), Scaled(values, scale))


def attend(options: Options, inputs: Inputs, with_residual: bool, is_broken: jax.Array) -> dict[str, jax.Array]:
    """The outputs by name, which are NaN for each sequence that `is_broken`."""
    has_slots = lengths(options, inputs)[1] != 0
    plain = dispatch.for_plain_jax(options.request, inputs, options.refusal) if has_slots else inputs
    if plain is None:
        outputs = fused.attend(options, with_residual, with_nan_where(inputs, is_broken[:, None]))
    else:
        # Such a sequence reads nothing, or its NaN would reach the gradients of what it shares with the others.
        plain = plain._replace(key_length=jnp.where(is_broken, 0, plain.given()["key_length"]))
        if plain.ragged_rows is not None:
            # Nor does a query with no row, for which a function may give NaN.
            plain = plain._replace(query_length=(plain.ragged_rows >= 0).sum(-1, dtype=jnp.int32))
        whole = xla.forward(options, plain)
        outputs = {name: where(is_broken, jnp.nan, getattr(whole, name)) for name in ("output", "residual")}
    return outputs | {"output": outputs["output"][..., : options.value_size]}


def where(condition: jax.Array, chosen: Any, others: jax.Array) -> jax.Array:
    """`condition` is along the first axis."""
    return jnp.where(jnp.expand_dims(condition, range(1, others.ndim)), chosen, others)

"""The public call."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_hopper.ops import checks, dispatch
from jax_hopper.ops.attention import arguments, returns
from jax_hopper.ops.attention.api import attention
from jax_hopper.ops.ring import passes
from jax_hopper.ops.ring.layouts import Layout
from jax_hopper.ops.ring.schedule import RingSchedule
from jax_hopper.ops.transforms.meshes import typed
from jax_hopper.spec.attention import xla

_SIGNATURE = inspect.signature(attention)
# Each needs something for every pair of a query and a key.
_REFUSED = ("bias", "mask", "module", "qk_attn_weights_einsum", "attn_weights_value_einsum")


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    layout: str = "contiguous",
    **attention_options: Any,
) -> Any:
    """`attention` over a sequence that is sharded along `axis_name`. Call it inside `jax.shard_map`.

    Args:
        query: This device's slice, `[*batch, T / devices, N, D]`. Likewise `key` and `value`.
        axis_name: The mesh axis, or a tuple of them, along which the sequence is sharded.
        layout: `"contiguous"`: each device holds one slice, in axis order. `"zigzag"`: device `i` of `n` holds slices
            `i` and `2n - 1 - i` of `2n`, which balances causal work. See `to_zigzag`.
        **attention_options: Those of `attention`, but for `bias`, `mask`, `module` and the einsum hooks. Arrays with an
            entry for each position, such as `segment_ids`, are sharded as the query is. Lengths, offsets and the values
            of `key_ranges` count in the whole sequence, in its original order. So do the positions that `score_mod` and
            `mask_mod` get, so an array that they index by position must be whole on every device.

    Returns:
        This device's slice of what `attention` returns.
    """
    given = _bound(query, key, value, attention_options)
    try:
        order, device = Layout(layout, jax.lax.axis_size(axis_name)), jax.lax.axis_index(axis_name)
    except NameError:
        raise ValueError(f"axis_name must name an axis of an enclosing jax.shard_map, got {axis_name!r}.") from None
    if given.dropout_rng is not None:
        given.dropout_rng = jax.random.fold_in(checks.prng_key("dropout_rng", given.dropout_rng), device)
    positions = functools.partial(order.positions, device)
    options, inputs = arguments.checked("ring_attention", given, positions, order.devices)
    inputs, with_residual = inputs.dequantized(), checks.flag("return_residual", given.return_residual)
    if reason := dispatch.why_types_suit_no_kernel(inputs):
        raise ValueError(f"ring_attention cannot run: {reason}")
    schedule = RingSchedule.plan(axis_name, order, options, inputs)
    own_length = order.count_before(inputs.query_length, device, inputs.query.shape[-3])
    inputs, device = typed.vary_alike((inputs._replace(query_length=own_length), device))
    options = dataclasses.replace(options, window_left=None, window_right=None, is_part=True)
    if plain := dispatch.for_plain_jax(options.request, inputs, options.refusal):
        outputs = passes.plain(xla.forward, schedule, options, plain, device).given()
    else:
        outputs = returns.like_query(passes.attend(schedule, options, with_residual, inputs, device), inputs.query)
    return returns.returned(outputs, with_residual, axis_name)


# linen passes only the arguments that a signature shows, and would silently drop the others.
_OWN = [*inspect.signature(ring_attention).parameters.values()][:-1]
_OPTIONS = [option.replace(kind=option.KEYWORD_ONLY) for option in [*_SIGNATURE.parameters.values()][3:]]
ring_attention.__signature__ = inspect.Signature(_OWN + _OPTIONS)  # type: ignore[attr-defined]


def _bound(query: ArrayLike, key: ArrayLike, value: ArrayLike, options: dict[str, Any]) -> SimpleNamespace:
    if unknown := sorted(options.keys() - _SIGNATURE.parameters.keys()):
        raise TypeError(f"ring_attention got options that jax_hopper.attention does not have: {unknown}.")
    if refused := [name for name in _REFUSED if options.get(name) is not None]:
        raise ValueError(
            f"ring_attention cannot take {refused}, which would span the keys of every device. Say who sees whom "
            "with is_causal, local_window_size, segment_ids, key_ranges, lengths or mask_mod."
        )
    bound = _SIGNATURE.bind(query, key, value, **options)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)

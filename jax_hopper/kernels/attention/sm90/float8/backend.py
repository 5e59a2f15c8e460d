"""The float8 back end, and its config."""

import functools

import jax

from jax_hopper.kernels.attention.sm90 import forward_launch, heuristics
from jax_hopper.kernels.attention.sm90.config import SHARED_MEMORY, Float8Config, key_tile_width, tile_width
from jax_hopper.kernels.attention.sm90.float8.kernel import hopper_attention_float8
from jax_hopper.kernels.attention.sm90.float8.values import KEYS
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention.params import ForwardSpec, is_decoding, lengths
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_NARROWEST = 64


def _applies(spec: ForwardSpec, target: Target) -> bool:
    """Decoding is bound by memory, and would only lose accuracy."""
    is_decoded = is_decoding(*lengths(spec.options, spec.inputs))
    return spec.inputs.query.itemsize == 1 and not is_decoded and target.has(Feature.WGMMA)


def _why_not(spec: ForwardSpec, _: Target) -> str | None:
    options, sizes = spec.options, [x.shape[-1] for x in spec.inputs[1:3]]
    if any(size % 16 or size > 256 for size in sizes):
        return f"takes head sizes that are multiples of 16 up to 256, got {sizes[0]} and {sizes[1]}"
    if not isinstance(options.precision, jax.lax.Precision):
        return f"takes a precision of default, high or highest, got {options.precision}"
    if options.page_size and options.page_size % 8:
        return f"takes only pages of a multiple of 8 slots, got {options.page_size}"
    return "has no batch_invariant" if options.request.batch_invariant else None


def _config(spec: ForwardSpec, target: Target) -> Float8Config:
    key, value = (max(x.shape[-1], _NARROWEST) for x in spec.inputs[1:3])
    widths = key_tile_width(key), tile_width(value)
    *deeper, least = (
        Float8Config(2, KEYS.value, *widths, q, keys, output, narrow_stages=values)
        for q, keys, values, output in ((2, 4, 2, 128), (2, 2, 2, 128), (1, 2, 2, 64), (1, 2, 1, 128))
    )
    tiling = next((x for x in deeper if x.shared_memory <= SHARED_MEMORY - heuristics.ROOM_FOR_VECTORS // 2), least)
    return heuristics.with_packing_and_splits(spec, target, [tiling])


_run = functools.partial(forward_launch.run, kernel=hopper_attention_float8)
FORWARD = Backend("float8", Feature.WGMMA, _why_not, _config, _run, applies=_applies)

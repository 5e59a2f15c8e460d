"""The Hopper back ends."""

import jax
import jax.numpy as jnp

from jax_hopper.kernels.attention import pack_gqa
from jax_hopper.kernels.attention.sm90 import backward_launch, forward_launch, heuristics, self_test, tangent_launch
from jax_hopper.kernels.backend import Backend
from jax_hopper.spec.attention.params import Spec, is_by_token
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target


def _why_not(spec: Spec, _: Target) -> str | None:
    options, (query, key, value) = spec.options, spec.inputs[:3]
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"takes bfloat16 and float16, got {query.dtype}"
    # The backward kernel keeps each weight times its slope in bfloat16, whose sign would mark a dropped one.
    has_slope = options.score_mod is not None and options.score_mod.slope is not None
    if has_slope and (query.dtype == jnp.float16 or spec.inputs.key_noise is not None):
        return "takes float16 and dropout only with a score_mod that adds a term to the score"
    if not isinstance(options.precision, jax.lax.Precision):
        return f"takes a precision of default, high or highest, got {options.precision}"
    if any(x.shape[-1] % 8 or x.shape[-1] > 256 for x in (query, value)):
        return f"takes head sizes that are multiples of 8 up to 256, got {query.shape[-1]} and {value.shape[-1]}"
    if options.page_size and not (key.dtype == value.dtype == query.dtype or key.itemsize == value.itemsize == 1):
        return f"takes pages that both have 8 bits or are both {query.dtype}, got {key.dtype} and {value.dtype}"
    if options.page_size and any(x.shape[-1] * x.itemsize % 16 for x in (key, value)):
        return f"takes 8-bit heads whose sizes are multiples of 16, got {key.shape[-1]} and {value.shape[-1]}"
    if options.request.batch_invariant and is_by_token(spec.inputs.value_scale):
        return "has no batch_invariant with a scale for each token's value"
    if options.page_size and options.page_size % 8:
        return f"takes only pages of a multiple of 8 slots, got {options.page_size}"
    return None


def _why_no_tangent(spec: Spec, target: Target) -> str | None:
    return f"has no tangent with {' or '.join(spec.options.mods)}" if spec.options.mods else _why_not(spec, target)


FORWARD = Backend("hopper", Feature.WGMMA, _why_not, heuristics.forward, forward_launch.run, self_test.check)
TANGENT = Backend("hopper", Feature.WGMMA, _why_no_tangent, heuristics.tangent, tangent_launch.run)
_BACKWARD = Backend("hopper", Feature.WGMMA, _why_not, heuristics.backward, backward_launch.run, self_test.check)
BACKWARD = self_test.after_forward(pack_gqa.around(_BACKWARD, heuristics.packs_backward))

"""What the portable kernels take, and how they are launched."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import (
    block_mask,
    dense_mask,
    padding,
    pointers,
    preprocess,
    results,
    score,
    tiling,
)
from jax_hopper.kernels.attention.gradients import kernels as kernels
from jax_hopper.kernels.attention.gradients.launches import Passes
from jax_hopper.kernels.attention.portable.forward import portable_attention_forward
from jax_hopper.spec.attention import pages
from jax_hopper.spec.attention.params import Cotangents, Inputs, Options, Outputs, Saved, Wanted
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.architectures import Feature
from jax_hopper.toolchain.target import Target

_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def why_not_for(target: Target, options: Options, types: Mapping[str, Any]) -> str | None:
    if (dtype := types["query"].dtype) not in _DTYPES:
        return f"takes bfloat16, float16 and float32, got {dtype}"
    if options.precision not in pointers.PRECISIONS:
        return f"takes a precision of default, high or highest, got {options.precision}"
    if jnp.float8_e4m3fn in (types["key"].dtype, types["value"].dtype) and not target.has(Feature.FLOAT8):
        return f"cannot read float8_e4m3fn on {target.name}"
    return None


def forward(target: Target, options: Options, inputs: Inputs, with_remainder: bool) -> Outputs:
    inputs = dense_mask.with_mask_checked(target, inputs)
    batch, (length, heads, _) = inputs.batch, inputs.query.shape[-3:]
    tile, settings = tiling.settings("remainder" if with_remainder else "forward", target, options, inputs)
    if inputs.page_table is not None:
        inputs = inputs._replace(page_table=pages.live_table(options, inputs))
    # A NaN in a hidden query or key is masked with its score. Only values need their padding zeroed.
    query, key, value = pointers.qkv(options, inputs, batch, (None, None, padding.live_keys(target, options, inputs)))
    per_query = jax.ShapeDtypeStruct((*batch, heads, length), jnp.float32)
    output = jax.ShapeDtypeStruct((*batch, length, heads, inputs.value.shape[-1]), inputs.query.dtype)
    types, unwritten = results.output_types(output, with_remainder)
    saved = launch.launch(
        portable_attention_forward,
        target,
        ctas=math.prod(batch) * heads * cdiv(length, tile[0]) * pointers.parts(value),
        PARTS=pointers.parts(value),
        query=query,
        key=key,
        value=value,
        mask=block_mask.for_tiles(target, options, inputs, batch, tile, transposed=False),
        score_fn=score.function_of(options, inputs, batch),
        outputs={"log_sums": per_query, "shifts": per_query, **types},
        **unwritten,
        **settings,
    )
    return results.outputs(options, inputs, Saved(**saved))


def backward(
    target: Target, options: Options, inputs: Inputs, saved: Saved, cotangents: Cotangents, wanted: Wanted
) -> dict[str, jax.Array]:
    preprocessed = preprocess.preprocess(target, saved, cotangents, wanted["query"].shape[:-3]).statistics
    passes = Passes(target, options, inputs, cotangents, preprocessed, wanted)
    computed = {**passes.query_grad(), **passes.key_value_grads(), **passes.option_grads()}
    return results.gradients(options, inputs, cotangents, preprocessed, wanted, computed)

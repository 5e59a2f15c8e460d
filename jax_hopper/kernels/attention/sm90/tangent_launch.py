"""How the tangent kernel is launched."""

import jax
import jax.numpy as jnp
from triton import cdiv

from jax_hopper.kernels.attention import block_mask, padding, score, tangents
from jax_hopper.kernels.attention.sm90 import operands, schedule, vectors
from jax_hopper.kernels.attention.sm90.config import TangentConfig
from jax_hopper.kernels.attention.sm90.query_producer import Operands
from jax_hopper.kernels.attention.sm90.tangent import hopper_attention_tangent
from jax_hopper.kernels.attention.summaries import summarise
from jax_hopper.kernels.sm90.fragments import ROWS
from jax_hopper.spec.attention.params import TANGENT_RESULTS, TangentSpec, lengths
from jax_hopper.toolchain.launch import launch
from jax_hopper.toolchain.target import Target


def run(spec: TangentSpec, target: Target, config: TangentConfig) -> dict[str, jax.Array]:
    options, inputs, batch, summary = (
        spec.options,
        spec.inputs,
        spec.batch,
        summarise(target, spec.options, spec.inputs),
    )
    heads, (length, key_length) = inputs.query.shape[-2], lengths(options, inputs)

    def described(name: str, tile: tuple[int, int], live: jax.Array | None = None) -> tuple[operands.TmaOperand, ...]:
        return tuple(operands.tma_operand(x, batch, heads, tile, live) for x in spec.with_tangent(name))

    by_query, by_key = vectors.arrays(options, inputs, transposed=False)
    loaded = Operands(
        described("query", (ROWS.value, config.key_width)),
        described("key", (config.block_n, config.key_width)),
        described("value", (config.block_n, config.value_width), padding.live_keys(summary, options, inputs)),
        vectors.describe(by_query, batch, heads, length, ROWS.value),
        vectors.describe(by_key, batch, heads, key_length, config.block_n),
    )
    mask = block_mask.for_tiles(
        target, summary, options, inputs, batch, (config.block_m, config.block_n), transposed=False
    )
    outputs, tiles = {name: spec.wanted[name] for name in TANGENT_RESULTS}, cdiv(length, config.block_m)
    output, remainder = (jnp.broadcast_to(x, outputs["output_tangent"].shape) for x in spec.saved.parts())
    streamed = (*spec.with_tangent("key"), *spec.with_tangent("value"))
    return launch(
        hopper_attention_tangent,
        target,
        operands=loaded,
        output=output,
        remainder=remainder,
        **vectors.without_lookups(options, inputs, mask, score.function_of(options, inputs, batch)),
        params=tangents.params_of(spec),
        **schedule.for_queries(spec, target, batch, tiles, streamed),
        outputs=outputs,
        CONFIG=config,
    )

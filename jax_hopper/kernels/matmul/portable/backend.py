"""What the portable kernel takes, and how it is launched."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton.language as tl

from jax_hopper.kernels.common.strided import strided
from jax_hopper.kernels.matmul import epilogue, tile_scheduler
from jax_hopper.kernels.matmul.portable.kernel import Matrix, portable_matmul
from jax_hopper.spec.matmul.params import FLOAT8_TYPES, MatmulSpec
from jax_hopper.toolchain import launch
from jax_hopper.toolchain.target import Target

# XLA's default is TF32 too. The others are three products of split operands.
_PRECISIONS = {
    jax.lax.Precision.DEFAULT: "tf32",
    jax.lax.Precision.HIGH: "bf16x3",
    jax.lax.Precision.HIGHEST: "tf32x3",
}
_FEWEST_STEPS_IN_A_SPLIT = 4


class PortableConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int


def why_not_for(_: Target, spec: MatmulSpec) -> str | None:
    return tile_scheduler.why_too_large(spec)


def multiply(target: Target, spec: MatmulSpec) -> dict[str, jax.Array]:
    if spec.inputs.lhs.dtype in FLOAT8_TYPES:
        # Not every GPU has these types, and bfloat16 holds both exactly.
        widened = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype in FLOAT8_TYPES else x, spec.inputs)
        spec = dataclasses.replace(spec, inputs=widened)
    config, (rows, columns) = _config(spec), spec.shape[-2:]
    splits = 1
    if spec.can_split_k:
        count = math.prod(spec.batch) * math.ceil(rows / config.block_m) * math.ceil(columns / config.block_n)
        splits = max(1, min(2 * target.multiprocessors // count, spec.k // config.block_k // _FEWEST_STEPS_IN_A_SPLIT))
    return epilogue.with_split_k(spec, splits, lambda spec: _launch(target, spec, config))


def _config(spec: MatmulSpec) -> PortableConfig:
    """Three stages of the largest fit the 99 KiB of the smallest GPU."""
    rows_in_a_group = spec.shape[-2] // spec.inputs.rhs.shape[-3]
    is_split = spec.precision != jax.lax.Precision.DEFAULT
    is_narrow = spec.inputs.up is not None or is_split
    return PortableConfig(
        32 if rows_in_a_group <= 32 else 128, 64 if is_narrow else 128, 128 // spec.inputs.lhs.itemsize
    )


def _launch(target: Target, spec: MatmulSpec, config: PortableConfig) -> dict[str, jax.Array]:
    def operand(array: jax.Array, k_first: bool) -> Matrix:
        values = strided(array, spec.batch)
        return Matrix(values, array.shape[-1] // values.alignment.value, tl.constexpr(k_first))

    (lhs, rhs, up), schedule = spec.inputs[:3], tile_scheduler.make_schedule(spec, *config)
    alignment = math.gcd(spec.shape[-1], 8)
    is_float32 = lhs.dtype == jnp.float32
    return launch.launch(
        portable_matmul,
        target,
        ctas=schedule.tiles,
        warps=8 if config.block_m > 32 else 4,
        stages=2 if is_float32 else 3,
        lhs=operand(lhs, spec.lhs_transposed),
        rhs=operand(rhs, not spec.rhs_transposed),
        up=None if up is None else operand(up, not spec.rhs_transposed),
        schedule=schedule,
        epilogue_params=epilogue.make_epilogue(spec),
        width=spec.shape[-1] // alignment,
        **spec.unwritten,
        outputs=dict.fromkeys(spec.written, jax.ShapeDtypeStruct(spec.shape, spec.dtype)),
        CONFIG=config,
        ALIGNMENT=alignment,
        PRECISION=_PRECISIONS[spec.precision] if is_float32 else None,
    )
